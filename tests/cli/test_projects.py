"""Waves and the config belong to the project, from whichever of its folders pmd is called."""

from pathlib import Path

import pytest

from support import stand_in
from support.sandbox import write


def work_dir_from(box, folder, *flags):
    stand_in.install(box)
    folder.mkdir(parents=True, exist_ok=True)
    return Path(box.json("dispatch", "w", "a=Go", *flags, cwd=folder)["manifestPath"]).parent


@pytest.mark.slow
def test_a_wave_from_a_subfolder_runs_there_and_is_found_from_anywhere(repo):
    stand_in.install(repo, work="touch here")
    write(repo.project / "sub/brief.md", "Go")
    started = repo.run("dispatch", "w", "a=@brief.md", cwd=repo.project / "sub").stdout
    assert "1 completed" in repo.shell(started.partition("Next: ")[2]).stdout
    assert (repo.project / "sub/here").exists() and not (repo.project / "sub/.pi").exists()
    (other := repo.project / "other/deep").mkdir(parents=True)
    assert [wave["wave"] for wave in repo.json("status", cwd=other)["waves"]] == ["w"]
    printed = repo.run("collect", "w", cwd=other).stdout.split()
    assert (other / next(word for word in printed if word.endswith("w-a.md"))).read_text() == "the answer"
    repo.run("release", "w", cwd=other)


@pytest.mark.parametrize(
    ("marks", "root"),
    [
        (["project/.git"], "project"),
        (["project/.git", "project/a/.pi"], "project/a"),
        (["project/.pi", "project/a/.git"], "project/a"),
        (["project/.pi"], "project"),
        ([], "project/a/b"),
        ([".pi"], "project/a/b"),
        ([".git"], "project/a/b"),
    ],
)
def test_the_root_is_the_nearest_pi_folder_within_the_repository_and_below_home(box, marks, root):
    for mark in marks:
        (box.root / mark).mkdir(parents=True)
    assert work_dir_from(box, box.project / "a/b") == box.root / root / ".pi/work"


def test_a_linked_worktree_is_a_project_of_its_own(repo):
    repo.configure()
    repo.git("worktree", "add", "-q", "linked")
    assert work_dir_from(repo, repo.project / "linked/sub") == repo.project / "linked/.pi/work"


def test_the_config_and_its_work_dir_start_from_the_root(repo):
    repo.configure(workDir="waves", deadlineSec=77)
    assert work_dir_from(repo, repo.project / "sub") == repo.project / "waves"
    assert repo.json("dispatch", "v", "a=Go", cwd=repo.project / "sub")["lanes"][0]["deadlineSec"] == 77


def test_a_work_dir_on_the_command_line_starts_from_the_callers_folder(repo):
    assert work_dir_from(repo, repo.project / "sub", "--work-dir", "waves") == repo.project / "sub/waves"


def test_a_wave_that_was_stored_in_a_subfolder_opens_from_there_and_elsewhere_only_by_its_work_dir(repo):
    old = work_dir_from(repo, repo.project / "sub", "--work-dir", ".pi/work")
    (repo.project / "other").mkdir()
    repo.run("wait", "w", cwd=repo.project / "sub")
    for folder in (".", "other"):
        assert "no such wave" in repo.refused("wait", "w", cwd=repo.project / folder)

    for words in (["resume", "w", "a", "--wait"], ["collect", "w"], ["release", "w", "w-2"]):
        repo.run(*words, "--work-dir", old)
    assert not list(old.glob("w-*"))


def test_the_roots_waves_are_found_from_a_subfolder_that_has_its_own(repo):
    work_dir_from(repo, repo.project)
    (repo.project / "sub/.pi/work").mkdir(parents=True)
    repo.run("wait", "w", cwd=repo.project / "sub")
