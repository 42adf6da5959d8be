"""The main job: dispatch, follow, collect and clean up, each from a process of its own."""

import json
import threading
from pathlib import Path

import pytest

from support.model import REPLY_COST, call, say, silence
from support.sandbox import is_alive, until, write


@pytest.mark.slow
def test_a_wave_outlives_its_dispatcher_and_is_collected_and_released(each_pi):
    box, go = each_pi, threading.Event()
    write(box.project / "notes.txt", "the secret is 42")
    reader = box.model.script(call("read", {"path": "notes.txt"}), say("It is ", "42.", before=go))
    other = box.model.script(say("Done.", before=go))

    started = box.json("dispatch", "w", f"a={reader.brief}", f"b={other.brief}")
    until(lambda: len(reader.requests) == 2 and other.requests)
    running = box.json("status", "w")["lanes"]
    assert [(lane["state"], lane["outcome"]) for lane in running] == [("running", None)] * 2
    assert [lane["pid"] for lane in running] == [lane["pid"] for lane in started["lanes"]]
    assert "the secret is 42" in reader.transcript()

    go.set()
    status = box.json("wait", "w")
    assert [(lane["outcome"], lane["turns"]) for lane in status["lanes"]] == [
        ("completed", 2),
        ("completed", 1),
    ]
    tokens = {"input": 2400, "output": 150, "cacheRead": 600, "cacheWrite": 0}
    assert status["usage"] == {**tokens, "cost": pytest.approx(3 * REPLY_COST)}
    assert not any(is_alive(lane["pid"]) for lane in running)

    lanes = box.json("collect", "w")["lanes"]
    assert [Path(lane["artifact"]).read_text() for lane in lanes] == ["It is 42.", "Done."]
    box.run("release", "w")
    assert box.files() == []


@pytest.mark.slow
def test_the_json_of_each_command_has_the_documented_fields(quick):
    started = quick.json("dispatch", "w", "a=" + quick.model.script(say("yes")).brief)
    assert started["manifestPath"] == str(quick.work / "w-manifest.json")
    assert set(started["lanes"][0]) == {"name", "pid", "deadlineSec", "briefPath", "eventsPath", "errPath"}
    lane = quick.ended()
    assert lane.pop("lastEventAgeSec") >= 0 and lane.pop("usage")["input"] == 800
    assert lane == {
        "name": "a",
        "title": "Do task #1#",
        "pid": started["lanes"][0]["pid"],
        "state": "settled",
        "outcome": "completed",
        "overdue": False,
        "turns": 1,
        "stopReason": "stop",
        "model": "scripted/one",
        "toolErrors": 0,
        "leftovers": 0,
        **dict.fromkeys(["cause", "activity", "error", "spawnError", "errTail"]),
    }
    assert quick.json("collect", "w", "--print")["lanes"] == [
        {"name": "a", "artifact": str(quick.work / "w-a.md"), "suspect": False}
        | {"stopReason": "stop", "outcome": "completed", "text": "yes"}
    ]
    assert [wave["wave"] for wave in quick.json("status")["waves"]] == ["w"]
    assert quick.json("release", "w") == {"wave": "w", "released": True, "kept": []}


@pytest.mark.slow
def test_dispatch_with_wait_does_the_whole_job_and_concludes_last(box):
    brief = box.model.script(say("forty-two")).brief
    lines = box.run("dispatch", "w", "--wait", "60", f"a={brief}").stdout.splitlines()
    assert lines == [
        "== a: completed · .pi/work/w-a.md",
        "| forty-two",
        "w: 1 completed · scripted/one · 1.1k tok · 20% cached · $0.013",
    ]


@pytest.mark.slow
def test_a_wait_that_runs_out_exits_3_and_leaves_the_lane_running(quick):
    brief = quick.model.script(silence()).brief
    [lane] = quick.json("dispatch", "w", f"a={brief}", "--wait", "1", code=3)["lanes"]
    assert (lane["artifact"], lane["reason"]) == (None, "still running")
    assert "w: 1 running" in quick.run("wait", "w", "--wait-sec", "1", code=3).stdout


def test_wait_wakes_on_the_event_and_any_answers_for_the_ended_lanes(box):
    box.configure(pollMs=3_600_000)
    quick, slow = box.model.script(say("done")), box.model.script(silence())
    box.run("dispatch", "w", f"quick={quick.brief}", f"slow={slow.brief}")
    assert [lane["outcome"] for lane in box.json("wait", "w", "--any")["lanes"]] == ["completed", None]
    assert [lane["name"] for lane in box.json("wait", "w", "quick")["lanes"]] == ["quick"]
    box.run("wait", "w", "slow", "--any", "--wait-sec", "1", code=3)
    box.run("kill", "w", "slow")
    box.run("wait", "w", "--any", code=1)


@pytest.mark.slow
def test_kill_ends_only_the_named_lanes_and_can_be_repeated(each_pi):
    box = each_pi
    first, second = box.model.script(silence()), box.model.script(silence())
    box.run("dispatch", "w", f"a={first.brief}", f"b={second.brief}")
    until(lambda: first.requests and second.requests)
    box.run("kill", "w", "a")
    box.run("kill", "w", "a")
    killed, spared = box.json("status", "w")["lanes"]
    assert (killed["state"], killed["cause"], killed["outcome"]) == ("failed", "killed", "aborted")
    assert spared["state"] == "running" and is_alive(spared["pid"]) and not is_alive(killed["pid"])


@pytest.mark.slow
def test_kill_leaves_an_ended_lane_as_it_was(quick):
    quick.dispatch()
    quick.ended()
    assert quick.json("kill", "w")["lanes"][0]["outcome"] == "completed"


@pytest.mark.slow
def test_a_waves_files_are_private_and_invisible_to_git(repo):
    repo.dispatch()
    repo.artifact()
    assert {path.stat().st_mode & 0o077 for path in [repo.work, *repo.work.iterdir()]} == {0}
    assert repo.git("status", "--porcelain") == ""
    assert not (repo.agent / "sessions").exists()


def test_the_manifest_has_a_version_the_settings_and_the_owner(quick):
    quick.dispatch(flags=["--deadline", "77"], env={"PI_SESSION_ID": "s-1"})
    manifest = json.loads((quick.work / "w-manifest.json").read_text())
    assert manifest["formatVersion"] == 3
    assert set(manifest["owner"]) == {"sessionId", "pid", "host", "startedAt", "machine", "pidSpace"}
    assert manifest["owner"]["sessionId"] == "s-1"
    [lane] = manifest["lanes"]
    assert (lane["deadlineSec"], lane["checkpointGraceSec"], lane["tools"]) == (77, 7, "read,grep,find,ls")


@pytest.mark.slow
def test_version_and_help_work_for_every_command(box):
    assert box.run("--version").stdout.startswith("pmd 0.")
    listing = box.run("--help").stdout
    for name in [
        "dispatch",
        "status",
        "wait",
        "kill",
        "collect",
        "apply",
        "resume",
        "release",
        "log",
        "delegate",
        "doctor",
        "setup",
    ]:
        assert f"\n  {name} " in listing
        assert f"examples:\n  pmd {name}" in box.run(name, "--help").stdout
