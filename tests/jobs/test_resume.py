"""`resume` carries lanes on as a new wave, with their names, histories, worktrees and settings."""

import json
import threading
from pathlib import Path

import pytest

from support import stand_in
from support.model import REPLY_COST, bash, call, fail, say
from support.sandbox import until, write


def manifest(box, wave):
    return json.loads((box.work / f"{wave}-manifest.json").read_text())


def resumed(box, *words, **options):
    """Resume, and give the new wave's manifest once it has ended."""
    wave = box.json("resume", *words, **options)["wave"]
    box.ended(wave)
    return manifest(box, wave)


@pytest.mark.slow
def test_the_command_that_ends_a_checkpoint_carries_the_lane_on_as_it_was(each_pi):
    box = each_pi
    (box.project / "sub").mkdir()
    flags = ["--tools", "ls,bash", "--model", "scripted/two", "--thinking", "low", "--cwd", "sub", "--max-turns", 2]
    steps = bash("echo FIRST"), call("ls", {}), say("unused"), bash("pwd"), say("Finished.")
    script = box.dispatch(*steps, flags=flags, checkpoint=say("Halfway."))
    line = box.artifact().splitlines()[-1]
    assert line.startswith("pmd resume w") and "| Finished." in box.shell(line).stdout
    first, last, seen = script.requests[0], script.requests[-1], script.transcript()
    assert all(first[key] == last[key] for key in ("model", "tools", "reasoning_effort")) and last["model"] == "two"
    assert seen.count(script.brief) == 1 and all(text in seen for text in ("FIRST", "Halfway.", f"{box.project}/sub"))
    assert box.lane()["outcome"] == "turn_limit"


def test_the_suspect_lanes_or_those_named_become_one_wave_under_a_free_name(box):
    stand_in.install(box, work='case $PMD_LANE in *-[bc]) [ -e "$HOME/go" ] || exit 1;; esac')
    box.run("dispatch", "w", "a=Go", "b=Go", "c=Go", "--wait", code=1)
    (box.root / "go").touch()
    started = box.json("resume", "w")
    assert set(started) == {"wave", "manifestPath", "lanes"} and [each["name"] for each in started["lanes"]] == [
        "b",
        "c",
    ]
    box.run("wait", started["wave"])
    assert "no lane of w-2 is unfinished" in box.refused("resume", started["wave"])
    named = box.json("resume", "w", "a", "--wait")
    assert [(each["name"], each["text"]) for each in named["lanes"]] == [("a", "the answer")]
    assert len({"w", started["wave"], named["wave"]}) == 3
    assert "no lane 'd'" in box.refused("resume", "w", "d")


def test_a_lane_that_still_runs_is_left_alone(box):
    stand_in.install(box, work=f"case $PMD_LANE in *-a) {stand_in.UNTIL_GO};; *) exit 1;; esac")
    box.run("dispatch", "w", "a=Go", "b=Go")
    box.run("wait", "w", "b", code=1)
    assert "still running" in box.refused("resume", "w", "a")
    assert [lane["name"] for lane in resumed(box, "w")["lanes"]] == ["b"]


def test_settings_are_kept_flags_override_them_and_none_lifts_them(box):
    stand_in.install(box, work="exit 1")
    kept = {"model": "x/y", "thinking": "high", "tools": "read,codemode", "mcp": True, "noExtensions": True}
    kept |= {"deadlineSec": 500, "checkpointGraceSec": 100, "keepBackground": True, "approve": False}
    liftable = {"maxTurns": 3, "maxCost": 0.5, "prepare": "true", "check": "true"}
    spec = {"wave": "w", "jobs": 2, "budget": 5, "lanes": [{"name": "a", "brief": "Go", **kept, **liftable}]}
    box.run("dispatch", "--spec", write(box.root / "spec.json", spec), "--wait", code=1)

    same = resumed(box, "w")
    assert (same["jobs"], same["budget"]) == (2, 5) and same["lanes"][0].items() >= (kept | liftable).items()

    changed = resumed(box, "w", "--jobs", 1, "--budget", 9, "--deadline", "1m", "--tools", "ls", "--max-turns", 7)
    expected = {"deadlineSec": 60, "checkpointGraceSec": 6, "tools": "ls", "mcp": False, "maxTurns": 7, "model": "x/y"}
    assert (changed["jobs"], changed["budget"]) == (1, 9) and changed["lanes"][0].items() >= expected.items()

    nones = (f"--{flag}=none" for flag in ("jobs", "budget", "max-turns", "max-cost", "prepare", "check"))
    lifted = resumed(box, "w", *nones)
    assert not any([lifted["jobs"], lifted["budget"], *map(lifted["lanes"][0].get, liftable)])


@pytest.mark.slow
def test_lanes_that_were_turned_away_start_over_by_the_printed_command_at_a_pace_that_fits(box):
    box.model.limit, go = 1, threading.Event()
    box.settings(retry={"enabled": False})
    script = box.model.script(say("Done.", before=go, delay=0.3))
    box.run("dispatch", "w", *(f"{name}={script.brief}" for name in "abc"))
    until(lambda: box.model.turned_away == 2)
    go.set()
    report = box.run("collect", "w", "--wait", code=1).stdout
    assert "2 completed" in box.shell(report.partition("Resume: ")[2].splitlines()[0]).stdout
    assert box.model.turned_away == 2
    assert script.transcript().count(script.brief) == 1 and "Continue" not in script.transcript()


def test_a_lane_that_never_saw_its_brief_starts_over_with_the_history_that_it_was_given(box):
    box.dispatch(say("THE PAST"), wave="old")
    box.ended("old")
    script = box.dispatch(flags=["--from", "old/a", "--model", "scripted/nope"])
    assert box.ended()["outcome"] == "configuration_error"
    box.run("resume", "w", "--model", "scripted/two", "--wait")
    assert script.transcript().count(script.brief) == 1 and "THE PAST" in script.transcript()


@pytest.mark.slow
def test_a_lane_that_the_budget_kept_from_starting_gets_its_brief_and_a_worktree(real_repo):
    first, second = (
        real_repo.model.script(say("ok")),
        real_repo.model.script(call("write", {"path": "b", "content": "b"}), say(".")),
    )
    flags = ["--jobs", 1, "--budget", REPLY_COST / 2, "--worktree", "--tools", "write", "--cwd", "sub", "--wait"]
    real_repo.run("dispatch", "w", f"a={first.brief}", f"b={second.brief}", *flags, code=1)
    assert not second.requests
    wave = real_repo.json("resume", "w", "b", "--budget", 1, "--wait")["wave"]
    assert not (real_repo.project / "sub/b").exists()
    real_repo.run("apply", wave)
    assert (real_repo.project / "sub/b").read_text() == "b"


@pytest.mark.slow
def test_an_answer_that_spends_the_last_of_the_budget_is_completed_and_not_resumed(box):
    box.dispatch(flags=["--budget", REPLY_COST / 2])
    assert box.ended()["outcome"] == "completed"


@pytest.mark.slow
def test_a_lane_that_failed_its_check_is_given_the_output_in_its_worktree_and_checked_again(repo):
    steps = bash("echo 1 >first"), say("Done."), bash("cp first second"), say("Mended.")
    check = "test -e second || { echo SECOND IS $((40 + 2)) MISSING; false; }"
    script = repo.dispatch(*steps, flags=["--worktree", "--tools", "bash", "--check", check])
    before = repo.ended()
    assert before["outcome"] == "check_failed"
    done = repo.json("resume", "w", "--wait")
    assert "SECOND IS 42 MISSING" in script.transcript() and done["lanes"][0]["worktree"] == before["worktree"]
    assert Path(done["lanes"][0]["artifact"]).read_text() == "Mended."
    repo.run("apply", done["wave"])
    assert (repo.project / "first").exists() and (repo.project / "second").exists()
    repo.run("collect", "w", code=1)
    repo.run("release", "w", done["wave"])


@pytest.mark.slow
def test_a_resumption_that_is_turned_away_can_be_resumed_without_losing_the_work(real_repo):
    real_repo.settings(retry={"enabled": False})
    script = real_repo.dispatch(
        bash("echo 1 >first"), fail(429), fail(429), say("Done."), flags=["--worktree", "--tools=bash"]
    )
    real_repo.ended()
    second = real_repo.json("resume", "w", "--wait", code=1)["wave"]
    real_repo.run("apply", real_repo.json("resume", second, "--wait")["wave"])
    assert (real_repo.project / "first").exists() and script.transcript().count(script.brief) == 1


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["another machine", "an edited manifest"])
def test_commands_never_come_from_a_wave_that_this_user_did_not_dispatch(box, origin):
    stand_in.install(box, work='[ -e "$HOME/go" ] || exit 1')
    theirs = {"XDG_STATE_HOME": str(box.root / "elsewhere")} if origin == "another machine" else {}
    flags = ["--prepare", "touch prepared", "--check", "touch checked", "--approve"]
    box.run("dispatch", "w", "a=Go", *flags, "--wait", env=theirs, code=1)
    if not theirs:
        box.edit_manifest(lambda manifest: manifest["lanes"][0].update(check="touch checked too"))
    (box.project / "prepared").unlink()
    (box.root / "go").touch()
    refusal = box.refused("resume", "w")
    assert all(flag in refusal for flag in ("--prepare", "--check", "--approve"))
    assert "--check" in box.refused("resume", "w", "--prepare", "none", "--no-approve")
    box.run("resume", "w", "--prepare", "none", "--check", "touch mine", "--no-approve", "--wait")
    assert sorted(path.name for path in box.project.iterdir()) == [".pi", "mine"]


def test_the_pi_that_a_wave_names_is_used_again_only_if_this_user_chose_it(box):
    stand_in.install(box)
    chosen, other = (box.program(name, f"echo {name} >>ran; exit 1") for name in ("chosen", "other"))
    box.run("dispatch", "w", "a=Go", "--pi-bin", chosen, "--wait", code=1)
    box.run("resume", "w", "--wait", code=1)
    box.edit_manifest(lambda manifest: manifest.update(piBin=str(other)), wave="w-2")
    box.run("resume", "w", "--wait")
    assert (box.project / "ran").read_text() == "chosen\nchosen\n"


@pytest.mark.slow
def test_the_printed_command_names_the_fresh_budget_and_a_number_in_the_name_stays(box):
    script = box.model.script(call("ls", {}), checkpoint=say("Half."))
    report = box.run("dispatch", "bug-123", f"a={script.brief}", "--budget", "0.01", "--wait", code=1).stdout
    assert "Resume: pmd resume bug-123 --budget 0.01 --wait\n" in report
    assert box.json("resume", "bug-123")["wave"] == "bug-123-2"
