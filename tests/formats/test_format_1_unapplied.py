"""The unapplied work of a format-1 lane is listed, and outlasts git's pruning."""

import pytest

from support.changes import FORMAT_1_RELEASE, released_pmd, said, unapplied
from support.checkouts import files, lanes, work
from support.sandbox import write


@pytest.fixture
def old(real_repo):
    write(real_repo.project / "sub/two.txt", "uncommitted\n")
    return real_repo


@pytest.mark.slow
def test_an_unapplied_lane_is_listed(old):
    with released_pmd(old, FORMAT_1_RELEASE):
        work(old, a="echo precious > new.txt")

    assert unapplied(old) == ["a"]


def test_after_a_prune_a_continuations_work_is_delivered_from_its_folder_or_kept_and_named(old):
    with released_pmd(old, FORMAT_1_RELEASE):
        work(old, a="touch first")
        old.run("dispatch", "more", *lanes(old, a="echo precious > new.txt"), "--from", "w/a")
        old.run("wait", "more")
    folder = old.work / "w-a.worktree"
    old.git("gc", "-q", "--prune=now")

    calls = [old.run(command, "more", code=None) for command in ("collect", "apply", "release")]

    assert files(old.project)["sub/two.txt"] == "uncommitted\n"
    if files(old.project).get("new.txt") != "precious\n":
        assert (folder / "new.txt").read_text() == "precious\n"
        assert any(folder.name in said(call) for call in calls)
        assert unapplied(old, "more") == ["a"]
