"""Whether the checkout has a lane's work is read from the files, and every command gives the same answer."""

import pytest

from support.changes import START, applied, result_commit, said, unapplied
from support.checkouts import LINES, assert_nothing_is_left, carry_on, commit, files, substitute, work
from support.sandbox import write

EDIT = "echo lane > one.txt"
EDITED = START | {"one.txt": "lane\n"}


def assert_missing(repo):
    assert unapplied(repo) == ["a"]
    assert "pmd apply" in repo.run("collect", "w").stdout
    repo.refused("release", "w")


def assert_delivered(repo):
    assert unapplied(repo) == []
    assert "pmd apply" not in repo.run("collect", "w").stdout
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_work_that_the_user_typed_in_is_delivered(repo):
    work(repo, a=EDIT)
    assert_missing(repo)

    write(repo.project / "one.txt", "lane\n")

    assert_delivered(repo)


@pytest.mark.slow
def test_work_that_was_applied_and_then_restored_away_is_missing_and_lands_again_when_named(repo):
    work(repo, a=EDIT)
    repo.run("apply", "w")
    repo.git("checkout", ".")
    assert_missing(repo)

    assert applied(repo, "w", code=1) == {"a": False}
    assert files(repo.project) == START
    assert_missing(repo)

    assert applied(repo, "w", "a") == {"a": True}
    assert files(repo.project) == EDITED
    assert_delivered(repo)


@pytest.mark.slow
def test_work_is_missing_if_one_of_its_files_was_lost_although_another_was_reworded(repo):
    work(repo, a=f"{EDIT}; echo new > new.txt")
    repo.run("apply", "w")

    write(repo.project / "one.txt", "reworded\n")
    (repo.project / "new.txt").unlink()

    assert_missing(repo)


@pytest.mark.slow
def test_work_is_missing_while_it_is_stashed_or_on_another_branch(repo):
    work(repo, a=EDIT)
    repo.run("apply", "w")
    repo.git("stash", "-q")
    assert_missing(repo)

    repo.git("checkout", "-qb", "feature")
    repo.git("stash", "pop", "-q")
    repo.git("commit", "-qam", "Feature")
    repo.git("checkout", "-q", "-")
    assert_missing(repo)

    repo.git("merge", "-q", "feature")
    repo.git("branch", "-d", "feature")
    assert_delivered(repo)


def test_work_that_only_conflicts_and_never_landed_is_missing(repo):
    work(repo, a=EDIT)
    write(repo.project / "one.txt", "user\n")

    repo.run("apply", "w", code=1)

    assert unapplied(repo) == ["a"]
    repo.refused("release", "w")


@pytest.mark.slow
def test_naming_a_lane_merges_it_anew_although_it_was_reworded(repo):
    work(repo, a=EDIT)
    repo.run("apply", "w")
    write(repo.project / "one.txt", "reworded\n")

    repo.run("apply", "w")
    assert repo.json("apply", "w", "a", code=1)["lanes"][0]["conflicts"] == ["one.txt"]

    assert files(repo.project)["one.txt"] == "reworded\n"


@pytest.mark.slow
def test_release_prints_the_commit_of_reworded_work_and_not_of_work_that_is_unchanged(repo):
    work(repo, a=EDIT, b="echo new > new.txt")
    reworded = result_commit(repo, name="a")
    unchanged = result_commit(repo, name="b")
    repo.run("apply", "w")
    write(repo.project / "one.txt", "reworded\n")

    output = said(repo.run("release", "w"))

    assert reworded[:7] in output
    assert unchanged[:7] not in output


@pytest.mark.slow
def test_a_forced_release_prints_a_commit_from_which_the_work_comes_back(repo):
    work(repo, a=EDIT)
    dropped = result_commit(repo)

    assert dropped[:7] in said(repo.run("release", "w", "--force"))

    repo.git("cherry-pick", dropped)
    assert files(repo.project) == EDITED


@pytest.mark.slow
def test_work_that_a_continuation_rewrote_is_delivered_exactly_when_the_continuations_is(repo):
    commit(repo, {"lines.txt": LINES})
    work(repo, a=f"{substitute(1, 'first')}; touch scaffold")
    carry_on(repo, "w/a", a=f"{substitute('first', 'second')}; rm scaffold")
    repo.refused("release", "w")

    repo.run("apply", "more")
    assert unapplied(repo) == []

    repo.git("checkout", ".")
    assert unapplied(repo, "more") == ["a"]
    repo.refused("release", "w")

    repo.run("apply", "more", "a")
    repo.run("release", "w", "more")
    assert files(repo.project) == START | {"lines.txt": LINES.replace("1", "second")}
