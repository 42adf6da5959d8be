"""A lane's own checkouts, resets and rebases neither add to its work nor take from it."""

import pytest

from support.changes import GIT, START, applied, is_kept, rounds, run_scripts, unapplied
from support.checkouts import COMMIT, commit, files, patched, put, work
from support.sandbox import PATIENCE, write


def add_branch(repo, name, contents):
    repo.git("checkout", "-qb", name)
    commit(repo, contents)
    repo.git("checkout", "-q", "-")


def test_a_merge_is_the_lanes_work_although_it_looked_at_that_branch_first(repo):
    add_branch(repo, "feature", {"feature.txt": "feature\n"})

    work(repo, a=f"git checkout -q feature; git checkout -q -; {GIT} merge feature")

    assert patched(repo) == ["feature.txt"]


def test_a_file_that_the_lane_moved_away_before_a_rebase_stays_deleted(repo):
    add_branch(repo, "upstream", {"upstream.txt": "upstream\n"})
    write(repo.project / "draft.txt", "draft\n")
    moves = "mv one.txt moved.txt; mv draft.txt final.txt; git add -A"
    work(repo, a=f"{moves}; {COMMIT}; {GIT} rebase -q upstream")

    repo.run("apply", "w")

    assert files(repo.project) == {"moved.txt": "one\n", "final.txt": "draft\n", "sub/two.txt": "two\n"}


def test_a_mixed_reset_that_leaves_a_draft_intact_is_no_move(repo):
    put(repo.project, {"one.txt": "draft\n", "notes.txt": "notes\n"})
    work(repo, a="git reset -q HEAD~; echo finished > one.txt")

    repo.run("apply", "w")

    assert files(repo.project) == START | {"one.txt": "finished\n", "notes.txt": "notes\n"}


def test_a_reset_that_may_have_moved_the_files_gives_a_conflict_that_resume_mends(repo):
    write(repo.project / "one.txt", "draft\n")
    seen = repo.root / "seen.txt"
    resets = "git reset -q HEAD~; echo finished > one.txt"
    run_scripts(repo, a=rounds(repo, resets, f"cp one.txt {seen}; echo finished > one.txt"), code=1)

    assert applied(repo, "w", code=1) == {"a": False}
    assert files(repo.project) == START | {"one.txt": "draft\n"}
    assert unapplied(repo) == ["a"]
    repo.refused("release", "w")
    assert is_kept(repo, "finished")

    repo.run("resume", "w", "--wait", PATIENCE)
    assert "draft\n" in seen.read_text()
    assert "finished\n" in seen.read_text()
    repo.run("apply", "w")
    assert files(repo.project) == START | {"one.txt": "finished\n"}


@pytest.mark.slow
def test_a_continuations_hard_reset_does_not_take_its_earlier_work_away(repo):
    commits = f"echo precious > one.txt; {COMMIT}"
    tries_and_gives_up = "echo attempt >> sub/two.txt; git reset -q --hard"
    run_scripts(repo, a=rounds(repo, commits, tries_and_gives_up))
    write(repo.project / "notes.txt", "later\n")
    repo.run("resume", "w", "a", "--wait", PATIENCE)

    repo.run("apply", "w")

    assert files(repo.project) == START | {"one.txt": "precious\n", "notes.txt": "later\n"}


@pytest.mark.slow
def test_a_folder_that_the_lane_emptied_at_another_commit_keeps_the_users_new_file(repo):
    add_branch(repo, "upstream", {"upstream.txt": "upstream\n"})
    write(repo.project / "sub/draft.txt", "draft\n")
    work(repo, a="git reset -q --hard upstream; mkdir other; mv sub/two.txt other")

    repo.run("apply", "w")

    assert files(repo.project) == {"one.txt": "one\n", "other/two.txt": "two\n", "sub/draft.txt": "draft\n"}
