"""`apply --undo` reverses what `apply` changed in the checkout, which may be less or more than the lane's patch."""

import pytest

from support.changes import START, applied, rounds, run_scripts, unapplied
from support.checkouts import LINES, commit, files, substitute, work
from support.sandbox import PATIENCE, write


@pytest.fixture
def with_markers(repo):
    """A checkout into which `apply` has written conflict markers."""
    work(repo, a="echo lane > one.txt")
    commit(repo, {"one.txt": "user\n"})
    repo.run("apply", "w", "--allow-conflicts", code=1)
    assert "<<<<<<<" in files(repo.project)["one.txt"]
    return repo


@pytest.mark.slow
def test_an_edit_that_an_earlier_lane_made_too_stays(repo):
    commit(repo, {"lines.txt": LINES})
    shared = substitute(1, "import")
    work(repo, a=f"{shared}; {substitute(5, 'A')}", b=f"{shared}; {substitute(9, 'B')}")
    repo.run("apply", "w")

    repo.run("apply", "w", "b", "--undo")

    assert files(repo.project)["lines.txt"] == LINES.replace("1", "import").replace("5", "A")


@pytest.mark.slow
def test_an_edit_that_the_user_had_made_too_stays(repo):
    work(repo, a="echo fixed > one.txt; touch new")
    write(repo.project / "one.txt", "fixed\n")
    repo.run("apply", "w")

    repo.run("apply", "w", "--undo")

    assert files(repo.project) == START | {"one.txt": "fixed\n"}


@pytest.mark.slow
def test_both_parts_go_of_a_lane_that_was_applied_resumed_and_applied_again(repo):
    run_scripts(repo, a=rounds(repo, "touch first", "touch second"))
    repo.run("apply", "w")
    repo.run("resume", "w", "a", "--wait", PATIENCE)
    repo.run("apply", "w")
    assert files(repo.project) == START | {"first": "", "second": ""}

    repo.run("apply", "w", "--undo")

    assert files(repo.project) == START


@pytest.mark.slow
def test_undo_takes_conflict_markers_out(with_markers):
    with_markers.run("apply", "w", "--undo")

    assert files(with_markers.project) == START | {"one.txt": "user\n"}
    assert unapplied(with_markers) == ["a"]


def test_work_is_missing_once_its_markers_are_thrown_away(with_markers):
    with_markers.git("checkout", ".")

    assert unapplied(with_markers) == ["a"]
    assert applied(with_markers, "w", code=1) == {"a": False}
    assert "unapplied" in with_markers.refused("release", "w")
