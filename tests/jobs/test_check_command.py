"""`check` takes a lane's folder as it stands and runs the check again, with no model call."""

import pytest

from support.changes import START, Tally, applied, by_name, checked, outcomes, result_commit, rounds, run_scripts, said
from support.checkouts import Gate, assert_nothing_is_left, files, lanes, patched, work, worktree
from support.model import fail
from support.sandbox import write


@pytest.mark.slow
def test_a_flaky_check_is_run_again_without_the_model_and_the_lane_then_lands(repo):
    script = rounds(repo, "touch new")
    run_scripts(repo, "--check", f"test -e {repo.root}/network", a=script, code=1)
    (repo.root / "network").touch()

    answer = repo.json("check", "w", "--print")

    assert by_name(answer, "outcome") == outcomes(repo) == {"a": "completed"}
    assert by_name(answer, "text") == {"a": "ok"}
    assert answer == repo.json("collect", "w", "--print")
    assert len(script.requests) == 2
    assert applied(repo, "w") == {"a": True}
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_corrected_command_takes_the_place_of_a_mistyped_one_in_apply_too(repo):
    runs = Tally(repo)
    work(repo, flags=checked("tset -e new"), options={"code": 1}, a="touch new")

    repo.run("check", "w", "--check", f"{runs.command}; test -e new")
    write(repo.project / "later.txt", "later\n")

    assert applied(repo, "w") == {"a": True}
    assert runs.take() == ["ran", "ran"]


@pytest.mark.slow
def test_a_completed_lane_that_fails_the_new_check_is_suspect_and_is_not_applied(repo):
    work(repo, a="touch new")

    report = repo.run("check", "w", "--check", "echo broken $((40 + 2)); false", code=1)

    assert "broken 42" in report.stdout
    assert outcomes(repo) == {"a": "check_failed"}
    repo.run("apply", "w", code=None)
    assert files(repo.project) == START


@pytest.mark.slow
def test_only_the_named_lanes_are_checked(repo):
    work(repo, flags=checked("false"), options={"code": 1}, a="touch a.txt", b="touch b.txt")

    repo.run("check", "w", "b", "--check", "true")

    assert outcomes(repo) == {"a": "check_failed", "b": "completed"}


@pytest.mark.slow
def test_apply_leaves_out_a_lane_that_was_edited_by_hand_until_check_takes_the_edit(repo):
    work(repo, flags=checked("true"), a="echo teh > new.txt", b="touch other")
    old_commit = result_commit(repo)
    write(worktree(repo) / "new.txt", "the\n")
    write(worktree(repo) / "added.txt", "added\n")

    assert "pmd check w" in said(repo.run("apply", "w", code=1))
    assert files(repo.project) == START | {"other": ""}

    repo.run("check", "w", "a")
    assert result_commit(repo) != old_commit
    assert patched(repo) == ["added.txt", "new.txt"]
    repo.run("apply", "w")
    assert files(repo.project) == START | {"other": "", "new.txt": "the\n", "added.txt": "added\n"}
    repo.run("release", "w")


def test_a_hand_edit_is_taken_also_in_a_lane_that_has_no_check(repo):
    work(repo, a="echo teh > new.txt")
    write(worktree(repo) / "new.txt", "the\n")
    assert "pmd check w" in said(repo.run("apply", "w", code=1))

    repo.run("check", "w")
    repo.run("apply", "w")

    assert files(repo.project) == START | {"new.txt": "the\n"}


@pytest.mark.slow
def test_no_check_applies_the_result_as_it_was_and_release_keeps_the_hand_edit(repo):
    work(repo, flags=checked("true"), a="echo teh > new.txt")
    edited = write(worktree(repo) / "new.txt", "the\n")

    repo.run("apply", "w", "--no-check")

    assert files(repo.project) == START | {"new.txt": "teh\n"}
    repo.refused("release", "w")
    assert edited.read_text() == "the\n"


@pytest.mark.slow
def test_a_hand_edit_mends_a_failed_check_and_what_the_checks_made_stays_out(repo):
    flags = checked("touch report.txt; grep the new.txt")
    work(repo, flags=flags, options={"code": 1}, a="echo teh > new.txt")
    write(worktree(repo) / "new.txt", "the\n")

    repo.run("check", "w")

    assert outcomes(repo) == {"a": "completed"}
    assert patched(repo) == ["new.txt"]


def test_a_lane_without_a_worktree_is_checked_in_its_folder_with_its_answer_on_stdin(repo):
    work(repo, flags=["--cwd", "sub", "--check", "false"], options={"code": 1}, a="true")

    repo.run("check", "w", "--check", "test -e two.txt && grep -qx ok")

    assert outcomes(repo) == {"a": "completed"}


@pytest.mark.slow
def test_a_passing_check_does_not_complete_a_lane_that_gave_no_answer(repo):
    repo.dispatch(fail(400), flags=checked("true"))
    repo.ended()

    repo.run("check", "w", code=1)

    assert outcomes(repo) == {"a": "model_error"}


@pytest.mark.slow
def test_a_lane_that_still_runs_is_not_checked(repo):
    gate = Gate(repo).shut()
    runs = Tally(repo)
    repo.run("dispatch", "w", *lanes(repo, a=gate.command, b="true"), *checked(runs.command))
    gate.reached()
    repo.run("wait", "w", "b")
    runs.take()

    repo.run("check", "w", code=3)

    assert runs.take() == ["ran"]
    assert outcomes(repo) == {"a": None, "b": "completed"}
