"""--prepare in a folder that already has a lane's work, or the user's."""

import pytest

from support.changes import START, Tally, by_name, outcomes, rounds, run_scripts
from support.checkouts import assert_nothing_is_left, commit, files, worktree
from support.sandbox import PATIENCE, write


def send_back_a_conflict_in_the_lock_file(repo, steps, second_round):
    """Markers in the lock file make --prepare fail. Gives the lane's script."""
    commit(repo, {"deps.lock": "base\n"})
    install = "if grep -q '^<<<<<<<' deps.lock; then echo UNREADABLE | tr A-Z a-z; exit 1; fi"
    flags = ["--prepare", f"{install}; {steps.command}", "--check", f"echo checked >> {steps.path}"]
    script = rounds(repo, "echo lane > deps.lock", second_round)
    run_scripts(repo, *flags, a=script)
    write(repo.project / "deps.lock", "user\n")
    repo.run("apply", "w", code=1)
    steps.take()
    return script


@pytest.mark.slow
def test_a_continuation_is_told_that_prepare_failed_mends_that_and_is_prepared_and_checked(repo):
    steps = Tally(repo, note="prepared")
    script = send_back_a_conflict_in_the_lock_file(repo, steps, "echo both > deps.lock")

    resumed = repo.json("resume", "w", "--wait", PATIENCE)

    assert by_name(resumed, "outcome") == {"a": "completed"}
    assert "unreadable" in script.transcript()
    assert steps.take() == ["prepared", "checked"]
    repo.run("apply", "w")
    assert files(repo.project) == START | {"deps.lock": "both\n"}


def test_a_continuation_that_does_not_mend_prepare_fails_its_check(repo):
    steps = Tally(repo, note="prepared")
    send_back_a_conflict_in_the_lock_file(repo, steps, "true")

    report = repo.run("resume", "w", "--wait", PATIENCE, code=1)

    assert outcomes(repo, "w-2") == {"a": "check_failed"}
    assert "unreadable" in report.stdout
    assert steps.take() == []
    repo.run("apply", "w", code=1)
    assert files(repo.project) == START | {"deps.lock": "user\n"}


def test_prepare_does_not_overwrite_a_continuations_earlier_work(repo):
    script = rounds(repo, "echo first >> one.txt", "echo second >> one.txt")
    run_scripts(repo, "--prepare", "echo prepared > one.txt", a=script)
    repo.run("resume", "w", "a", "--wait", PATIENCE)

    repo.run("apply", "w")

    assert files(repo.project) == START | {"one.txt": "prepared\nfirst\nsecond\n"}


@pytest.mark.slow
def test_resume_takes_in_the_edit_by_which_the_user_mended_prepare(repo):
    run_scripts(repo, "--prepare", "grep mended one.txt", code=1, a=rounds(repo, "touch new"))
    write(worktree(repo) / "one.txt", "mended\n")

    repo.run("resume", "w", "--wait", PATIENCE)

    repo.run("apply", "w")
    assert files(repo.project) == START | {"one.txt": "mended\n", "new": ""}
    repo.run("release", "--all")
    assert_nothing_is_left(repo)
