"""`apply --undo` takes landed work out again, and leaves every other edit."""

import os

import pytest

from support.changes import START, Tally, applied, checked, git_folder, said, unapplied
from support.checkouts import LINES, assert_nothing_is_left, commit, files, ignore, substitute, work
from support.sandbox import write


@pytest.mark.slow
def test_undo_takes_out_edits_new_files_deletions_and_modes_and_the_users_edits_stay(repo):
    commit(repo, {"lines.txt": LINES})
    work(repo, a=f"{substitute(1, 'lane')}; mkdir new; touch new/file; rm sub/two.txt; chmod +x one.txt")
    repo.run("apply", "w")
    repo.shell(f"{substitute(9, 'user')}; echo draft > draft.txt")
    repository = git_folder(repo)

    repo.run("apply", "w", "--undo")

    assert files(repo.project) == START | {"lines.txt": LINES.replace("9", "user"), "draft.txt": "draft\n"}
    assert not os.access(repo.project / "one.txt", os.X_OK)
    assert not (repo.project / "new").exists()
    assert git_folder(repo) == repository
    assert unapplied(repo) == ["a"]
    repo.refused("release", "w")


@pytest.mark.slow
def test_undo_takes_the_named_lane_or_else_all_that_landed(repo):
    work(repo, a="echo a > a.txt", b="echo b > b.txt", c="echo c > c.txt")
    repo.run("apply", "w")

    repo.run("apply", "w", "b", "--undo")
    assert files(repo.project) == START | {"a.txt": "a\n", "c.txt": "c\n"}

    repo.run("apply", "w", "--undo")
    assert files(repo.project) == START


@pytest.mark.slow
def test_the_best_of_three_is_found_by_applying_and_undoing_each(repo):
    work(repo, a="echo a > one.txt", b="echo b > one.txt", c="echo c > one.txt")

    for name in "abc":
        repo.run("apply", "w", name)
        assert files(repo.project) == START | {"one.txt": f"{name}\n"}
        repo.run("apply", "w", name, "--undo")
        assert files(repo.project) == START

    repo.run("apply", "w", "b")
    assert unapplied(repo) == ["a", "c"]
    repo.refused("release", "w")
    repo.run("release", "w", "--force")
    assert files(repo.project) == START | {"one.txt": "b\n"}
    assert_nothing_is_left(repo)


def test_undo_of_a_wave_passes_over_its_rivals_that_never_landed(repo):
    work(repo, a="echo a > one.txt", b="echo b > one.txt")
    repo.run("apply", "w", "b")

    repo.run("apply", "w", "--undo")

    assert files(repo.project) == START


@pytest.mark.slow
def test_a_lane_that_was_undone_lands_again_when_it_is_named(repo):
    work(repo, a="touch new")
    repo.run("apply", "w")
    repo.run("apply", "w", "--undo")

    assert applied(repo, "w", "a") == {"a": True}

    assert files(repo.project) == START | {"new": ""}


def test_an_undo_that_conflicts_with_the_users_rewording_changes_nothing(repo):
    work(repo, a="echo lane > one.txt; touch new")
    repo.run("apply", "w")
    write(repo.project / "one.txt", "reworded\n")
    before = files(repo.project)

    call = repo.run("apply", "w", "--undo", code=1)

    assert "one.txt" in said(call)
    assert files(repo.project) == before


def test_undo_does_not_delete_a_new_file_that_the_user_has_added_to(repo):
    work(repo, a="echo lane > new.txt")
    repo.run("apply", "w")
    write(repo.project / "new.txt", "lane\nuser\n")

    repo.run("apply", "w", "--undo", code=1)

    assert files(repo.project)["new.txt"] == "lane\nuser\n"


@pytest.mark.slow
def test_undo_does_not_overwrite_an_ignored_file_that_took_a_deleted_ones_place(repo):
    work(repo, a="rm one.txt")
    repo.run("apply", "w")
    ignore(repo, "one.txt")
    write(repo.project / "one.txt", "mine\n")

    repo.run("apply", "w", "--undo", code=1)

    assert files(repo.project)["one.txt"] == "mine\n"


@pytest.mark.slow
def test_undo_works_after_the_work_was_committed_and_runs_no_check(repo):
    runs = Tally(repo)
    work(repo, flags=checked(runs.command), a="touch new")
    repo.run("apply", "w")
    commit(repo, {"later.txt": "later\n"})
    head = repo.git("rev-parse", "HEAD")
    runs.take()

    repo.run("apply", "w", "--undo")

    assert files(repo.project) == START | {"later.txt": "later\n"}
    assert repo.git("rev-parse", "HEAD") == head
    assert runs.take() == []


@pytest.mark.slow
def test_an_undo_with_markers_is_reported_as_undone(repo):
    work(repo, a="echo lane > one.txt")
    repo.run("apply", "w")
    write(repo.project / "one.txt", "reworded\n")

    [lane] = repo.json("apply", "w", "a", "--undo", "--allow-conflicts", code=1)["lanes"]

    assert lane == {"name": "a", "applied": False, "undone": True, "conflicts": ["one.txt"]}


@pytest.mark.slow
def test_what_the_merges_check_fixed_in_one_lanes_file_stays_when_another_lane_is_undone(repo):
    fixes_once_merged = "[ ! -e a.txt ] || [ ! -e b.txt ] || echo fixed > a.txt"
    work(repo, flags=checked(fixes_once_merged), a="echo a > a.txt", b="echo b > b.txt")
    repo.run("apply", "w")

    repo.run("apply", "w", "b", "--undo")

    assert files(repo.project) == START | {"a.txt": "fixed\n"}
