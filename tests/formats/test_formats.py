"""A wave that a released pmd wrote opens in every later one.

The fixtures folder holds a wave of each format. They never change.
Paths, the host, the guard and pi's prompt were scrubbed.
support/changes.py names the last commit that wrote each older format.

format-1-worktrees holds a whole project: its wave files, its commits, and the head and files of each checkout.
The user has an uncommitted edit in sub/two.txt, git ignores *.log, and no patch has been applied.
    lone/a       edited one.txt, added new.txt, and wrote notes.log with the write tool
    first/a      added first.txt
    second/a     carried on in the worktree of first/a, edited first.txt and added second.txt; it was collected
    copies/a, b  each carried on in a copy of that, and added copy-a.txt or copy-b.txt; b committed its file
    mechanic-*   was a delegate
"""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

import pmd
from support.changes import FORMAT_1_RELEASE, FORMAT_2_RELEASE, released_pmd
from support.model import bash, say
from support.sandbox import PATIENCE, is_alive, until, write

WAVES = Path(__file__).parent / "fixtures"
DELEGATE = "mechanic-90b04c"
START = {"one.txt": "one\n", "sub/two.txt": "two\nuncommitted\n"}
SECOND = {"first.txt": "first\nsecond\n", "second.txt": "second\n"}
WORK = {
    "lone/a": {"one.txt": "one\nlone\n", "new.txt": "new\n", "notes.log": "ignored\n"},
    "first/a": {"first.txt": "first\n"},
    "second/a": SECOND,
    "copies/a": SECOND | {"copy-a.txt": "a\n"},
    "copies/b": SECOND | {"copy-b.txt": "b\n"},
}


@pytest.fixture
def old_project(box):
    """format-1-worktrees as the released pmd left it, as if on this host and in this folder."""
    stored = WAVES / "format-1-worktrees"
    box.git("init", "-q")
    box.git("symbolic-ref", "HEAD", "refs/heads/main")
    box.git("fast-import", "--quiet", stdin=(stored / "commits.fast-import").read_text())
    box.git("reset", "-q", "--hard")
    for ref in box.git("for-each-ref", "--format=%(refname)", "refs/dangling").split():
        box.git("update-ref", "-d", ref, ref.rpartition("/")[2])  # fails unless the commit has its old id
    box.work.mkdir(0o700, parents=True)
    for folder, checkout in json.loads((stored / "checkouts.json").read_text()).items():
        if folder != ".":
            box.git("worktree", "add", "--detach", folder, checkout["head"])
        for name, text in checkout["files"].items():
            write(box.project / folder / name, text)
    for path in (stored / "work").iterdir():
        text = path.read_text("utf-8").replace("/project", str(box.project))
        write(box.work / path.name, text.replace('"elsewhere"', json.dumps(os.uname().nodename))).chmod(0o600)
    return box


def users_files(box):
    names = (path.relative_to(box.project) for path in box.project.rglob("*") if path.is_file())
    return {str(name): (box.project / name).read_text() for name in names if not name.parts[0].startswith(".")}


def collect_and_apply(box, wave, lane):
    box.git("apply", box.json("collect", wave, lane)["lanes"][0]["patch"])


def outcomes(status):
    return [lane["outcome"] for lane in status["lanes"]]


def assert_nothing_is_left(box):
    assert box.json("status")["waves"] == [] and box.files() == []
    assert len(box.git("worktree", "list").splitlines()) == 1
    assert box.git("for-each-ref", "--format=%(refname)") == box.git("symbolic-ref", "HEAD")


@pytest.mark.parametrize("version", range(1, pmd.FORMAT + 1))
def test_a_wave_of_each_format_opens_whole(box, version):
    shutil.copytree(WAVES / f"format-{version}", box.work)
    status = box.json("status", "old")
    assert [lane["outcome"] for lane in status["lanes"]] == ["completed", "turn_limit", "aborted"]
    assert status["usage"]["output"] == 250
    done, limited, killed = box.json("collect", "old", "--print", code=1)["lanes"]
    assert done["text"] == "The answer." and "Half done." in limited["text"] and "So far" in killed["text"]

    sequel = box.dispatch(flags=["--from", "old/limited", "--cwd", "."])
    assert box.artifact() == "the answer" and "Half done." in sequel.transcript()
    box.run("release", "old", "--force")
    assert not list(box.work.glob("old-*"))


@pytest.mark.slow
def test_old_worktree_waves_continuations_and_delegates_open(old_project):
    status = old_project.json("status")
    assert not status.get("errors")
    assert {wave["wave"]: outcomes(wave) for wave in status["waves"]} == {
        **{wave: ["completed"] for wave in ("lone", "first", "second", DELEGATE)},
        "copies": ["completed", "completed"],
    }
    for wave, answer in {"lone": "Lone", "second": "Second", "copies": "Copy a", DELEGATE: "The mechanic"}.items():
        assert old_project.json("collect", wave, "--print")["lanes"][0]["text"] == f"{answer} is done."
    assert users_files(old_project) == START


@pytest.mark.slow
@pytest.mark.parametrize("lane", WORK)
def test_an_old_lanes_patch_holds_the_work_up_to_its_end_and_none_that_came_later(old_project, lane):
    collect_and_apply(old_project, *lane.split("/"))
    assert users_files(old_project) == START | WORK[lane]


def test_the_patches_of_an_old_lane_and_of_its_continuations_apply_in_turn(old_project):
    for lane in ("first/a", "second/a", "copies/a", "copies/b"):
        collect_and_apply(old_project, *lane.split("/"))
    assert users_files(old_project) == START | WORK["copies/a"] | WORK["copies/b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lane", "history"),
    [
        ("lone/a", ["Work alone", "Lone is done."]),
        ("second/a", ["First is done.", "Second is done."]),
        ("copies/b", ["First is done.", "Second is done.", "Copy b is done."]),
    ],
)
def test_an_old_worktree_lane_is_continued_with_its_files_and_history(old_project, lane, history):
    box, files = old_project, START | WORK[lane]
    step = bash(f"cat {' '.join(files)}; echo more > more.txt")
    sequel = box.dispatch(step, say("ok"), flags=["--from", lane, "--tools", "bash"])
    assert box.artifact() == "ok" and users_files(box) == START
    for text in [*history, "".join(files.values())]:
        assert text in sequel.transcript()

    collect_and_apply(box, *lane.split("/"))
    collect_and_apply(box, "w", "a")
    assert users_files(box) == files | {"more.txt": "more\n"}


@pytest.mark.slow
def test_an_old_delegate_is_continued_with_its_history(old_project):
    sequel = old_project.dispatch(flags=["--from", f"{DELEGATE}/worker"])
    assert old_project.artifact() == "the answer" and "The mechanic is done." in sequel.transcript()


@pytest.mark.slow
def test_release_keeps_old_work_that_is_not_applied(old_project):
    old_project.run("collect", "lone")
    old_project.refused("release", "lone")
    collect_and_apply(old_project, "lone", "a")
    assert users_files(old_project) == START | WORK["lone/a"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [list, reversed], ids=["oldest first", "newest first"])
def test_old_waves_are_released_without_force_once_applied_and_leave_nothing(old_project, order):
    for lane in WORK:
        collect_and_apply(old_project, *lane.split("/"))
    applied = users_files(old_project)
    for wave in order(["lone", "first", "second", "copies", DELEGATE]):
        old_project.run("release", wave)
    assert_nothing_is_left(old_project)
    assert users_files(old_project) == applied


def test_releasing_an_old_wave_keeps_the_work_of_the_lane_that_carried_on_in_its_worktree(old_project):
    old_project.run("release", "first", "--force")
    collect_and_apply(old_project, "second", "a")
    assert users_files(old_project) == START | WORK["second/a"]


@pytest.mark.slow
@pytest.mark.parametrize("lane", WORK)
def test_apply_merges_an_old_lane_beside_the_users_edit_and_that_is_recorded(old_project, lane):
    box, (wave, name), edit = old_project, lane.split("/"), {"sub/two.txt": "edited again\n"}
    write(box.project / "sub/two.txt", edit["sub/two.txt"])
    assert box.json("apply", wave, name)["lanes"] == [{"name": name, "applied": True}]
    assert users_files(box) == START | WORK[lane] | edit
    for path in WORK[lane]:
        write(box.project / path, "reworded\n")
    box.run("collect", wave)
    assert f"lane {name} " not in box.run("release", wave, code=None).stderr


@pytest.mark.slow
@pytest.mark.parametrize("order", [list, reversed], ids=["oldest first", "newest first"])
def test_old_waves_are_applied_in_either_order_and_then_released(old_project, order):
    for wave in order(["lone", "first", "second", "copies"]):
        old_project.run("apply", wave)
        old_project.run("collect", wave)
    assert users_files(old_project) == START | WORK["lone/a"] | WORK["copies/a"] | WORK["copies/b"]
    old_project.run("collect", DELEGATE)
    old_project.run("release", "--all")
    assert_nothing_is_left(old_project)


def test_an_old_lanes_patch_holds_only_its_own_work_after_its_continuation_is_released(old_project):
    old_project.run("release", "second", "--force")
    old_project.git("gc", "-q", "--prune=now")
    collect_and_apply(old_project, "first", "a")
    assert users_files(old_project) == START | WORK["first/a"]


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "outcome", "code"), [("wait", "completed", 0), ("kill", "aborted", 1)])
@pytest.mark.parametrize("release", [FORMAT_1_RELEASE, FORMAT_2_RELEASE], ids=["format 1", "format 2"])
def test_a_wave_that_a_released_pmd_still_runs_is_seen_to_its_end(real_repo, release, ending, outcome, code):
    box, go = real_repo, threading.Event()
    write(box.project / "sub/two.txt", START["sub/two.txt"])
    steps = {"tree": "echo more >> one.txt; echo new > new.txt", "plain": "true"}
    scripts = {name: box.model.script(bash(step, "So far."), say("Done.", before=go)) for name, step in steps.items()}
    lanes = [{"name": name, "brief": script.brief, "worktree": name == "tree"} for name, script in scripts.items()]
    spec = json.dumps({"wave": "old", "lanes": lanes})
    with released_pmd(box, release):
        box.run("dispatch", "--spec", "-", "--tools", "bash", stdin=spec)
    until(lambda: all(len(script.requests) == 2 for script in scripts.values()))
    until(lambda: [lane["turns"] for lane in box.json("status", "old")["lanes"]] == [1, 1])

    running = box.json("status", "old")["lanes"]
    assert [lane["state"] for lane in running] == ["running", "running"]
    box.run("collect", "old", code=3)
    box.refused("release", "old", "--force")
    call = box.start(ending, "old", "--json")
    if ending == "wait":
        go.set()
    assert outcomes(json.loads(call.communicate(timeout=PATIENCE)[0])) == [outcome, outcome] and call.returncode == 0
    assert not any(is_alive(lane["pid"]) for lane in running)

    tree, plain = box.json("collect", "old", "--print", code=code)["lanes"]
    assert all(("So far." if code else "Done.") in lane["text"] for lane in (tree, plain))
    assert "patch" not in plain and users_files(box) == START
    box.git("apply", tree["patch"])
    assert users_files(box) == START | {"one.txt": "one\nmore\n", "new.txt": "new\n"}
    box.run("release", "old")
    assert_nothing_is_left(box)
