"""The main paths under a Mac's conditions: no /proc, no subreaper, Apple's ps and 256 descriptors."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from support.mac import hides_apples_environments, stage_mac
from support.model import bash, call, say, silence
from support.rpc import Session
from support.sandbox import PATIENCE, is_alive, kill_and_wait, until

WAIT = ["--wait", PATIENCE]


@pytest.fixture
def mac(box):
    return stage_mac(box)


def shown_by_ps(box, process):
    return box.call(["ps", "-E", "-ww", "-p", process.pid, "-o", "command="]).stdout


@pytest.mark.slow
def test_a_protected_macs_ps_shows_no_environment_for_pi_or_for_apples_own_programs(mac):
    ours = mac.spawn(["python3", "-c", "input()"], stdin=-1)
    apples = mac.spawn(["sleep", "600"])
    pi = Session(mac).process
    assert "SANDBOX=" in shown_by_ps(mac, ours)
    if hides_apples_environments():
        assert "SANDBOX=" not in shown_by_ps(mac, apples)
        assert shown_by_ps(mac, pi).split() == ["pi"]
    else:
        assert "SANDBOX=" in shown_by_ps(mac, apples)
        assert shown_by_ps(mac, pi).split()[0] == "pi"


@pytest.mark.slow
def test_a_wave_runs_from_dispatch_to_release(mac):
    script = mac.model.script(say("the answer"))
    started = mac.run("dispatch", "w", f"a={script.brief}").stdout
    assert "1 completed" in mac.shell(started.partition("Next: ")[2]).stdout
    assert "the answer" in mac.run("collect", "w", "--print").stdout
    mac.run("release", "w")
    assert mac.files() == []


def test_a_python_without_poll_can_delegate(mac):
    mac.patch_pmd("import select; vars(select).pop('poll', None)")  # as Apple's own
    script = mac.model.script(say("the answer", delay=0.3))
    report = mac.run("delegate", "mechanic", script.brief, "--tools", "", "--model", "scripted/one").stdout
    assert "the answer" in report


@pytest.mark.slow
def test_lanes_take_turns_in_order(mac):
    scripts = [mac.model.script(say("done", delay=0.3)) for _ in range(4)]
    mac.run("dispatch", "w", *(f"l{n}={script.brief}" for n, script in enumerate(scripts)), "--jobs", 1, *WAIT)
    assert mac.model.peak == 1 and scripts == sorted(scripts, key=lambda script: script.asked_at)


@pytest.mark.crowd
def test_more_lanes_than_descriptors_can_wait_and_be_killed(mac):
    script = mac.model.script(silence())
    mac.run("dispatch", "w", *(f"l{n}={script.brief}" for n in range(260)), "--jobs", 1)
    until(lambda: script.requests)
    mac.run("wait", "w", "--wait-sec", 1, code=3)
    assert {lane["outcome"] for lane in mac.json("kill", "w")["lanes"]} == {"aborted"}
    mac.run("release", "w", "--force")
    assert mac.files() == []


@pytest.mark.slow
def test_kill_ends_the_command_in_progress_and_a_server_left_in_the_background(mac):
    server = bash("python3 -c 'import time; time.sleep(600)' >/dev/null 2>&1 & echo $! > server")
    mac.dispatch(server, bash("echo $$ > tool; sleep 600"), flags=["--tools", "bash"])
    started = [mac.pid_in("server"), mac.pid_in("tool"), mac.pids()[1]]
    lane = mac.json("kill", "w")["lanes"][0]
    assert (lane["outcome"], lane["leftovers"]) == ("aborted", 1) and not any(map(is_alive, started))


@pytest.mark.slow
def test_a_job_that_a_check_leaves_behind_is_ended_although_ps_hides_its_environment(mac):
    mac.dispatch(flags=["--prepare", "sleep 600 & echo $! > early", "--check", "sleep 600 & echo $! > late"])
    assert mac.ended()["outcome"] == "completed"
    survivors = [pid for pid in map(mac.pid_in, ("early", "late")) if is_alive(pid)]
    kill_and_wait(*survivors)
    assert survivors == []


@pytest.mark.slow
def test_a_change_is_prepared_checked_applied_and_released(mac, real_repo):
    steps = ["--worktree", "--prepare", "test -f one.txt", "--check", "grep -q new one.txt"]
    mac.dispatch(bash("echo new >> one.txt"), say("done"), flags=["--tools", "bash", *steps, *WAIT])
    worktree = Path(mac.lane()["worktree"])
    mac.run("apply", "w")
    mac.run("release", "w")
    assert (mac.project / "one.txt").read_text() == "one\nnew\n"
    assert not worktree.exists() and mac.files() == [] and "pmd" not in mac.git("for-each-ref")


@pytest.mark.slow
def test_the_owner_is_pi_so_a_later_session_needs_no_force(mac):
    lane, session = mac.model.script(say("the answer")), Session(mac)
    line = shlex.join(["pmd", "dispatch", "w", f"a={lane.brief}", "--wait", str(PATIENCE)])
    session.prompt(mac.model.script(bash(f"sh -c {shlex.quote(line + '; true')}; true"), say("ok"), brief="Go").brief)
    assert json.loads((mac.work / "w-manifest.json").read_text())["owner"]["pid"] == session.process.pid
    later = {"env": {"PI_SESSION_ID": "later"}}
    assert "another pi session" in mac.refused("release", "w", **later)
    session.close()
    mac.run("release", "w", **later)


@pytest.mark.slow
def test_a_lane_whose_cwd_is_in_the_wrong_letter_case_runs_in_its_worktree(mac, real_repo):
    wrong = mac.root / "PROJECT"
    if sys.platform != "darwin":  # there the name leads to the folder, and realpath leaves it as it was spelled
        wrong.symlink_to("project")
        mac.patch_pmd("os.path.realpath = os.path.abspath")
    flags = ["--tools", "write", "--worktree", "--cwd", wrong / "sub", *WAIT]
    mac.dispatch(call("write", {"path": "new.txt", "content": "new\n"}), say("done"), flags=flags)
    assert os.listdir(mac.project / "sub") == ["two.txt"]
    mac.run("apply", "w")
    assert (mac.project / "sub/new.txt").read_text() == "new\n"
