"""Which checks have a say in a later `apply`, and what becomes of the files that a check writes."""

import pytest

from support.changes import START, applied, by_name, checked, rounds, run_scripts
from support.checkouts import commit, files, work
from support.sandbox import PATIENCE, write


@pytest.fixture
def half_applied(repo):
    """Lane a has landed. Lane b passes its own check, and was left out for turning that of a red."""
    copies = rounds(repo, "cp one.txt copy.txt")
    rewrites = rounds(repo, "echo other > one.txt", "true")
    lanes = [
        {"name": "a", "brief": copies.brief, "check": "cmp copy.txt one.txt"},
        {"name": "b", "brief": rewrites.brief, "check": "true"},
    ]
    spec = write(repo.root / "spec.json", {"wave": "w", "lanes": lanes})
    repo.run("dispatch", "--spec", spec, "--tools", "bash", "--worktree", "--wait", PATIENCE)
    assert applied(repo, "w", code=1) == {"a": True, "b": False}
    return repo


def test_a_second_apply_still_runs_the_check_of_a_lane_that_has_landed(half_applied):
    assert applied(half_applied, "w", code=1) == {"a": True, "b": False}

    assert files(half_applied.project) == START | {"copy.txt": "one\n"}


@pytest.mark.slow
def test_a_resumed_lane_that_has_not_mended_another_lanes_check_stays_out(half_applied):
    half_applied.run("resume", "w", "--wait", PATIENCE)

    assert applied(half_applied, "w", code=1) == {"a": True, "b": False}

    assert files(half_applied.project) == START | {"copy.txt": "one\n"}


@pytest.mark.slow
def test_what_lands_is_what_a_check_that_fixes_files_made_of_the_merge(repo):
    commit(repo, {"index.txt": ""})
    work(repo, flags=checked("ls sub > index.txt"), a="touch sub/lane")
    write(repo.project / "sub/user", "")

    repo.run("apply", "w")

    assert files(repo.project)["index.txt"] == "lane\ntwo.txt\nuser\n"


@pytest.mark.slow
def test_a_file_that_a_mistyped_check_emptied_lands_as_the_lane_wrote_it(repo):
    run_scripts(repo, "--check", "fromat one.txt > one.txt", code=1, a=rounds(repo, "echo precious > one.txt"))
    repo.run("check", "w", "--check", "true")

    repo.run("apply", "w")

    assert files(repo.project) == START | {"one.txt": "precious\n"}


@pytest.mark.slow
def test_check_none_lifts_a_check_that_failed(repo):
    run_scripts(repo, "--check", "false", code=1, a=rounds(repo, "touch new"))

    answer = repo.json("check", "w", "--check", "none")

    assert by_name(answer, "outcome") == {"a": "completed"}
    assert applied(repo, "w") == {"a": True}
