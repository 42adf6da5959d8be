"""A continuation does not hide or lose what its source did."""

import pytest

from support.changes import START, add_submodule, applied, is_kept, rounds, run_scripts, unapplied
from support.checkouts import COMMIT, carry_on, commit, files, work, worktree
from support.sandbox import PATIENCE, write


def test_a_part_that_landed_before_a_resume_and_was_lost_lands_again_when_named(repo):
    run_scripts(repo, a=rounds(repo, "echo first > one.txt", "touch second"))
    repo.run("apply", "w")
    repo.run("resume", "w", "a", "--wait", PATIENCE)
    repo.git("checkout", ".")

    repo.run("apply", "w", code=1)
    assert unapplied(repo) == ["a"]
    repo.refused("release", "w")

    repo.run("apply", "w", "a")
    assert files(repo.project) == START | {"one.txt": "first\n", "second": ""}
    repo.run("release", "w")


@pytest.mark.slow
def test_a_continuation_that_erases_its_sources_work_does_not_make_that_look_delivered(repo):
    work(repo, a="echo precious > one.txt")
    carry_on(repo, "w/a", b="git checkout $PMD_BASE -- .")

    assert unapplied(repo) == ["a"]
    assert applied(repo, "w") == {"a": True}

    assert files(repo.project) == START | {"one.txt": "precious\n"}


def test_an_edit_in_a_submodule_that_the_user_has_bumped_survives_and_does_not_stop_resume(repo):
    second = add_submodule(repo)
    run_scripts(repo, a=rounds(repo, "echo precious > dep/lib.txt; touch new", "true"))
    repo.git("checkout", "-q", second, cwd=repo.project / "dep")

    report = repo.run("resume", "w", "a", "--wait", PATIENCE)

    assert "will not be merged" in report.stdout
    repo.run("release", "--all", code=None)
    assert is_kept(repo, "precious")


def test_a_commit_in_a_submodule_that_the_user_has_bumped_survives_resume(repo):
    second = add_submodule(repo)
    run_scripts(repo, a=rounds(repo, f"cd dep; echo precious > lib.txt; {COMMIT}", "true"))
    repo.git("checkout", "-q", second, cwd=repo.project / "dep")

    report = repo.run("resume", "w", "a", "--wait", PATIENCE)

    assert "will not be merged" in report.stdout
    repo.run("release", "--all", code=None)
    assert is_kept(repo, "precious")


@pytest.mark.slow
def test_a_continuations_repository_outlasts_the_users_gc(repo):
    run_scripts(repo, a=rounds(repo, "touch first", "touch second"))
    write(repo.project / "later.txt", "later\n")
    repo.run("resume", "w", "a", "--wait", PATIENCE)
    repo.run("apply", "w")

    repo.git("gc", "-q", "--prune=now")

    repo.git("status", cwd=worktree(repo, "w-2"))
    repo.run("release", "w-2")


@pytest.mark.slow
def test_a_repository_that_was_handed_on_outlasts_the_release_of_its_sources_and_a_gc(repo):
    run_scripts(repo, a=rounds(repo, "touch first", "touch second", "touch third"))
    commit(repo, {"later.txt": "later\n"})
    repo.run("resume", "w", "a", "--wait", PATIENCE)
    repo.run("resume", "w", "a", "--wait", PATIENCE)
    repo.run("apply", "w")
    repo.run("release", "w", "w-2")

    repo.git("gc", "-q", "--prune=now")

    repo.git("status", cwd=worktree(repo, "w-3"))
    repo.run("release", "w-3")
