"""Locks say whether a lane lives, whatever becomes of pids, ps and the name of the host."""

import json
import shlex
import shutil
import subprocess

import pytest

from support.frozen import FREEZE, freeze, thaw
from support.model import silence
from support.sandbox import is_alive, kill_and_wait, ps_field, until, write


def orphan(box, **options):
    """A pi that outlives its supervisor, since it is stuck."""
    box.configure(killGraceMs=500)
    box.extension(FREEZE)
    script = box.dispatch(silence(), **options)
    until(lambda: script.requests)
    supervisor, pi = box.pids()
    freeze(box)
    kill_and_wait(supervisor)
    return pi


def amend_record(box, **facts):
    write(box.work / "w-a.record.jsonl", json.dumps(box.record() | facts) + "\n")


@pytest.mark.slow
def test_a_reused_pid_reads_as_ended_and_is_never_signalled(each_system):
    """A wave from before a reboot looks just like this."""
    box = each_system
    kill_and_wait(orphan(box))
    bystander = box.spawn(["sleep", "600"])
    amend_record(box, pid=bystander.pid, lstart="Thu Jan  1 00:00:00 2026")
    assert box.lane()["cause"] == "crashed"
    box.run("kill", "w")
    box.run("release", "w", "--force")
    assert bystander.poll() is None


@pytest.mark.slow
def test_a_forged_record_cannot_aim_a_signal(each_system):
    box = each_system
    kill_and_wait(orphan(box))
    bystander = box.spawn(["sleep", "600"])
    lstart = box.call(["ps", "-o", "lstart=", "-p", bystander.pid], env={"TZ": "UTC"}).stdout.strip()
    amend_record(box, pid=bystander.pid, lstart=lstart)
    box.run("kill", "w")
    box.run("release", "w", "--force")
    assert bystander.poll() is None


def test_another_time_zone_or_locale_changes_nothing(box):
    pi = orphan(box, env={"TZ": "JST-9"})
    abroad = {"env": {"TZ": "PST8", "LC_ALL": "de_DE.UTF-8", "COLUMNS": "20"}}
    assert box.lane(**abroad)["state"] == "running"
    box.run("kill", "w", **abroad)
    assert not is_alive(pi)


@pytest.mark.slow
@pytest.mark.parametrize("ps", ["echo 'ps: bad -o argument' >&2; exit 1", None], ids=["busybox", "none"])
def test_without_ps_an_orphan_reads_as_running_until_it_has_ended_and_can_then_be_released(box, ps):
    if ps:
        box.program("ps", ps)
    blind = {"env": {"PATH": str(box.bin)}}
    box.configure(killGraceMs=500)
    box.extension(FREEZE)
    script = box.dispatch(silence(), **blind)
    until(lambda: script.requests)
    pi = box.lane(**blind)["pid"]
    freeze(box)
    kill_and_wait(int(ps_field(pi, "ppid")))
    assert box.lane(**blind)["state"] == "running"
    thaw(box)
    assert box.ended(**blind)["cause"] == "crashed" and not is_alive(pi)
    box.run("collect", "w", code=1, **blind)
    box.run("release", "w", **blind)


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="elsewhere only ps can find a process")
def test_without_ps_a_stuck_orphan_can_still_be_killed(box):
    pi = orphan(box)
    box.run("kill", "w", env={"PATH": str(box.bin)})
    assert not is_alive(pi)


@pytest.mark.slow
def test_a_supervised_lane_needs_no_ps_at_all(quick):
    blind = {"env": {"PATH": str(quick.bin)}}
    script = quick.dispatch(silence(), **blind)
    until(lambda: script.requests)
    assert quick.lane(**blind)["state"] == "running"
    assert quick.json("kill", "w", **blind)["lanes"][0]["cause"] == "killed"
    quick.run("release", "w", "--force", **blind)


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["host", "machine"], ids=["a new host name", "a lost state folder"])
def test_a_wave_stays_ours_when_one_of_the_machines_names_changes(box, changed):
    pi = orphan(box)
    box.edit_manifest(lambda manifest: manifest["owner"].update({changed: "before"}))
    assert box.json("kill", "w")["lanes"][0]["cause"] == "killed" and not is_alive(pi)
    box.run("collect", "w", code=1)
    box.run("release", "w")


def move_abroad(box):
    box.edit_manifest(lambda manifest: manifest["owner"].update(host="elsewhere", machine="another"))


@pytest.mark.slow
def test_a_held_lock_is_enough_to_kill_another_hosts_lane(quick):
    script = quick.dispatch(silence())
    until(lambda: script.requests)
    move_abroad(quick)
    assert quick.json("kill", "w")["lanes"][0]["cause"] == "killed"
    quick.run("collect", "w", code=1)
    assert "elsewhere" in quick.refused("release", "w")
    quick.run("release", "w", "--force")


def test_a_wave_from_another_host_is_judged_by_its_deadline_and_not_by_local_pids(box):
    kill_and_wait(orphan(box))
    move_abroad(box)
    assert box.lane()["state"] == "running"
    record = box.record()
    amend_record(box, startedAt=1000)
    assert box.ended()["state"] == "failed"
    amend_record(box, **record)
    assert "elsewhere" in box.refused("release", "w")
    box.run("release", "w", "--force")
    assert box.files() == []


@pytest.mark.slow
def test_a_caller_in_another_pid_namespace_records_nothing_false(box):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip(f"this system does not allow {shlex.join(unshare)}")
    pi, inside = orphan(box), [*unshare, *box.command]
    calls = [box.spawn([*inside, verb, "w"]) for verb in ("kill", "collect", "release")]  # each waits for pi to end
    assert [call.wait() for call in calls] == [3, 3, 2]
    assert json.loads(box.call([*inside, "status", "w", "--json"]).stdout)["lanes"][0]["state"] == "running"
    assert is_alive(pi) and "endedAt" not in box.record()
    thaw(box)
    until(lambda: not is_alive(pi))
    assert "aborted" in box.call([*inside, "wait", "w"], code=1).stdout
    box.call([*inside, "release", "w", "--force"])
