"""A command acts on the project that it is run in, and looks for waves upward only."""

import shutil

import pytest

from support.changes import START, outcomes, wave_names
from support.checkouts import Gate, assert_nothing_is_left, carry_on, files, lanes, run_printed_apply, work
from support.sandbox import is_alive


def move_project(repo):
    repo.project = repo.project.rename(repo.root / "moved")


def test_apply_in_a_copy_of_the_project_changes_the_copy(repo):
    work(repo, a="touch new")
    copy = shutil.copytree(repo.project, repo.root / "copy", symlinks=True)

    repo.run("apply", "w", cwd=copy)

    assert files(copy) == START | {"new": ""}
    assert files(repo.project) == START


@pytest.mark.slow
def test_release_in_a_copy_leaves_the_original_its_work(repo):
    work(repo, a="touch new")
    copy = shutil.copytree(repo.project, repo.root / "copy", symlinks=True)

    repo.run("release", "w", "--force", cwd=copy)

    assert "refs/pmd" not in repo.git("for-each-ref", cwd=copy)
    assert "refs/pmd" in repo.git("for-each-ref")
    repo.run("apply", "w")
    assert files(repo.project) == START | {"new": ""}


def test_after_a_move_an_ended_and_a_running_lane_are_killed_collected_applied_and_released(repo):
    gate = Gate(repo).shut()
    repo.run("dispatch", "w", *lanes(repo, a="touch ended", b=f"touch running; {gate.command}"), "--worktree")
    tool = gate.reached()
    repo.run("wait", "w", "a")

    move_project(repo)
    repo.run("kill", "w")

    assert not is_alive(tool)
    assert outcomes(repo) == {"a": "completed", "b": "aborted"}
    repo.run("collect", "w", code=1)
    repo.run("apply", "w", "a", "b")
    assert files(repo.project) == START | {"ended": "", "running": ""}
    repo.run("release", "w")
    assert_nothing_is_left(repo)
    assert not (repo.root / "project").exists()


def test_after_a_move_a_lane_is_continued_in_a_folder_where_git_works(repo):
    work(repo, a="touch first")
    move_project(repo)

    carry_on(repo, "w/a", a="git log > /dev/null && touch second")
    repo.run("apply", "more")

    assert files(repo.project) == START | {"first": "", "second": ""}


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["project/api", "project", "."], ids=["beside", "above", "home"])
def test_a_wave_of_a_folder_beside_or_below_is_not_found(repo, folder):
    web = repo.project / "web"
    (web / ".pi").mkdir(parents=True)
    (repo.project / "api/.pi").mkdir(parents=True)
    work(repo, "fix", options={"cwd": web}, a="touch new")

    repo.refused("release", "fix", "--force", cwd=repo.root / folder)

    assert wave_names(repo, cwd=web) == ["fix"]


def test_a_printed_command_carries_the_work_directory_that_it_needs(repo):
    elsewhere = repo.root / "other waves"
    report = work(repo, flags=["--worktree", "--work-dir", elsewhere], a="touch new")

    run_printed_apply(repo, report.stdout)

    assert files(repo.project) == START | {"new": ""}
