"""Waves with worktrees that the last pmd of format 2 wrote, or still runs, open, continue, apply and release."""

import pytest

from support.changes import (
    FORMAT_2_RELEASE,
    START,
    Tally,
    applied,
    by_name,
    checked,
    outcomes,
    released_pmd,
    result_commit,
    rounds,
    run_scripts,
    unapplied,
)
from support.checkouts import Gate, assert_nothing_is_left, carry_on, files, ignore, lanes, patched, work, worktree
from support.sandbox import is_alive, kill_and_wait, ps_field, write

DIRTY = START | {"sub/two.txt": "uncommitted\n", "draft.txt": "untracked\n"}


@pytest.fixture
def old(repo):
    """A project with uncommitted work, which the old pmd treated differently."""
    write(repo.project / "sub/two.txt", DIRTY["sub/two.txt"])
    write(repo.project / "draft.txt", DIRTY["draft.txt"])
    return repo


def old_pmd(box):
    return released_pmd(box, FORMAT_2_RELEASE)


def release_all(box):
    box.run("release", "--all")
    assert_nothing_is_left(box)


# Ended waves


@pytest.mark.slow
def test_an_ended_wave_opens_applies_and_releases(old):
    with old_pmd(old):
        old.run("dispatch", "w", *lanes(old, a="echo lane >> one.txt; touch new", b="true"), "--worktree")
        old.run("wait", "w")
    old.git("gc", "-q", "--prune=now")

    assert outcomes(old) == {"a": "completed", "b": "completed"}
    assert by_name(old.json("collect", "w", "--print"), "text") == {"a": "ok", "b": "ok"}
    assert patched(old) == ["new", "one.txt"]
    assert unapplied(old) == ["a"]
    old.refused("release", "w")
    old.run("apply", "w")
    assert files(old.project) == DIRTY | {"one.txt": "one\nlane\n", "new": ""}
    release_all(old)


def test_an_old_result_is_a_commit_that_git_shows(old):
    with old_pmd(old):
        work(old, a="touch new")

    assert old.git("show", "--format=", "--name-only", result_commit(old)).split() == ["new"]


def test_work_that_the_old_pmd_applied_and_the_user_reworded_is_delivered(old):
    with old_pmd(old):
        work(old, a="echo lane > one.txt")
        old.run("apply", "w")

    write(old.project / "one.txt", "reworded\n")

    assert unapplied(old) == []
    release_all(old)


@pytest.mark.slow
def test_work_that_the_old_pmd_recorded_as_applied_is_missing_once_the_files_lack_it(old):
    with old_pmd(old):
        work(old, a="echo lane > one.txt")
        old.run("apply", "w")

    old.git("checkout", "one.txt")

    old.refused("release", "w")
    old.run("apply", "w", "a")
    assert files(old.project) == DIRTY | {"one.txt": "lane\n"}


def test_work_that_the_old_pmd_applied_can_be_undone(old):
    with old_pmd(old):
        work(old, a="echo lane > one.txt; touch new")
        old.run("apply", "w")

    old.run("apply", "w", "--undo")

    assert files(old.project) == DIRTY


@pytest.mark.slow
def test_what_an_old_prepare_and_check_made_is_neither_work_nor_a_hand_edit(old):
    flags = [*checked("touch report"), "--prepare", "touch installed; echo relocked >> one.txt"]
    with old_pmd(old):
        work(old, flags=flags, a="touch new")

    old.run("apply", "w")

    assert files(old.project) == DIRTY | {"new": ""}
    release_all(old)


def test_the_check_of_an_old_wave_of_this_users_runs_on_the_merge(old):
    with old_pmd(old):
        work(old, flags=checked("[ ! -e a ] || [ ! -e b ]"), a="touch a", b="touch b")

    assert applied(old, "w", code=1) == {"a": True, "b": False}


def test_release_keeps_a_hand_edit_in_an_old_folder_and_check_takes_it(old):
    with old_pmd(old):
        work(old, a="echo teh > new.txt")
    write(worktree(old) / "new.txt", "the\n")
    old.refused("release", "w")

    old.run("check", "w")
    old.run("apply", "w")

    assert files(old.project) == DIRTY | {"new.txt": "the\n"}
    release_all(old)


# Continuations


@pytest.mark.slow
@pytest.mark.parametrize("waves", [["more"], ["w", "more"]], ids=" then ".join)
def test_an_old_continuation_lands_with_or_after_its_source(old, waves):
    with old_pmd(old):
        work(old, a="echo first >> one.txt; touch first")
        carry_on(old, "w/a", a="echo second >> one.txt")

    for wave in waves:
        old.run("apply", wave)

    assert files(old.project) == DIRTY | {"one.txt": "one\nfirst\nsecond\n", "first": ""}
    release_all(old)


@pytest.mark.slow
def test_two_old_continuations_of_one_lane_land_after_their_source_is_released(old):
    with old_pmd(old):
        work(old, a="touch first")
        carry_on(old, "w/a", a="touch left", b="touch right")
    old.run("release", "w", "--force")
    old.git("gc", "-q", "--prune=now")

    old.run("apply", "more")

    assert files(old.project) == DIRTY | {"first": "", "left": "", "right": ""}
    release_all(old)


def test_an_old_chain_is_continued_with_its_history_its_work_and_its_dependencies(old):
    ignore(old, "node_modules/")
    before = files(old.project)
    first = rounds(old, "mkdir node_modules; echo installed > node_modules/lib; echo first >> one.txt")
    with old_pmd(old):
        run_scripts(old, a=first)
        carry_on(old, "w/a", a="echo second >> one.txt")
    seen = Tally(old, note="$(cat node_modules/lib)")
    last = rounds(old, f"{seen.command}; echo third >> one.txt")

    old.run("dispatch", "last", f"a={last.brief}", "--from", "more/a", "--tools", "bash", "--wait")

    assert first.brief in last.transcript()
    assert seen.take() == ["installed"]
    old.run("apply", "last")
    assert files(old.project) == before | {"one.txt": "one\nfirst\nsecond\nthird\n"}
    release_all(old)


@pytest.mark.slow
def test_an_old_lane_that_failed_its_check_is_resumed_with_that_check_and_followed(old):
    script = rounds(old, "touch half", "touch done")
    with old_pmd(old):
        run_scripts(old, "--check", "test -e done || { echo missing $((40 + 2)); false; }", a=script, code=1)

    old.run("resume", "w", "--wait")

    assert "missing 42" in script.transcript()
    old.run("apply", "w")
    assert files(old.project) == DIRTY | {"half": "", "done": ""}
    release_all(old)


@pytest.mark.slow
def test_a_lane_that_the_old_pmd_resumed_lands_from_the_newer_wave(old):
    with old_pmd(old):
        run_scripts(old, "--check", "test -e done", a=rounds(old, "touch half", "touch done"), code=1)
        old.run("resume", "w", "--wait")

    old.run("apply", "w-2")

    assert files(old.project) == DIRTY | {"half": "", "done": ""}
    old.run("release", "w", "w-2")
    assert_nothing_is_left(old)


# Live waves


def start_live_wave(old, *flags):
    """Under the old pmd, lane a is at work and lane b waits for its turn."""
    gate = Gate(old).shut()
    briefs = lanes(old, a=f"touch a; {gate.command}", b="touch b")
    with old_pmd(old):
        old.run("dispatch", "w", *briefs, "--jobs", 1, *flags)
    gate.reached()
    return gate


@pytest.mark.slow
def test_a_live_wave_is_seen_to_its_end_and_applied(old):
    gate = start_live_wave(old, *checked("true"))
    assert by_name(old.json("status", "w"), "state") == {"a": "running", "b": "starting"}
    old.run("collect", "w", code=3)
    old.refused("release", "w", "--force")

    gate.open()
    old.run("collect", "w", "--wait")

    old.run("apply", "w")
    assert files(old.project) == DIRTY | {"a": "", "b": ""}
    release_all(old)


@pytest.mark.slow
def test_a_live_wave_is_killed_and_resumed(old):
    gate = start_live_wave(old, "--worktree")

    old.run("kill", "w", "b")
    old.run("kill", "w")

    assert not is_alive(gate.reached())
    assert outcomes(old) == {"a": "aborted", "b": "aborted"}
    old.run("collect", "w", code=1)
    old.run("resume", "w", "--wait")
    old.run("apply", "w-2")
    assert files(old.project) == DIRTY | {"a": "", "b": ""}
    release_all(old)


@pytest.mark.slow
def test_live_continuations_are_seen_to_their_end_and_applied(old):
    with old_pmd(old):
        work(old, "source", a="touch first")
    gate = start_live_wave(old, "--from", "source/a")

    gate.open()
    old.run("collect", "w", "--wait")

    old.run("apply", "w")
    assert files(old.project) == DIRTY | {"first": "", "a": "", "b": ""}
    release_all(old)


@pytest.mark.slow
def test_the_work_of_an_old_lane_whose_supervisor_died_is_sealed_and_lands(old):
    gate = Gate(old).shut()
    with old_pmd(old):
        old.run("dispatch", "w", *lanes(old, a=f"touch new; {gate.command}"), "--worktree")
    gate.reached()

    kill_and_wait(int(ps_field(old.lane()["pid"], "ppid")))

    assert old.ended()["outcome"] == "process_error"
    old.run("collect", "w", code=1)
    old.run("apply", "w", "a")
    assert files(old.project) == DIRTY | {"new": ""}
    old.run("release", "w")
    assert_nothing_is_left(old)
