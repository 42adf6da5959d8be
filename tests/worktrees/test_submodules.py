"""A lane gets the user's submodules, and never changes the user's copies of them."""

import pytest

from support.changes import GIT, START, add_submodule, applied, checked, git_folder, is_kept, said
from support.checkouts import assert_nothing_is_left, files, patched, work
from support.sandbox import write


@pytest.mark.slow
def test_a_submodule_is_checked_out_from_the_users_copy(repo):
    add_submodule(repo)

    work(repo, flags=checked("grep first dep/lib.txt"), a="cp dep/lib.txt built.txt")

    assert patched(repo) == ["built.txt"]
    write(repo.project / "later.txt", "so that the merge must be checked\n")
    repo.run("apply", "w")
    assert files(repo.project)["built.txt"] == "first\n"
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_submodule_that_the_user_never_checked_out_does_not_stop_a_lane(repo):
    add_submodule(repo)
    repo.git("submodule", "deinit", "-q", "dep")

    work(repo, a="touch new")

    assert patched(repo) == ["new"]
    repo.run("apply", "w")
    repo.run("release", "w")


def test_submodule_recurse_does_not_let_a_job_change_the_users_submodule(repo):
    add_submodule(repo)
    write(repo.root / ".gitconfig", "[submodule]\nrecurse = true\n")
    write(repo.project / "dep/staged.txt", "staged\n")
    repo.git("add", "staged.txt", cwd=repo.project / "dep")
    checkout = files(repo.project)
    repository = git_folder(repo)

    work(repo, a="touch new")
    repo.run("apply", "w")
    repo.run("release", "w")

    assert files(repo.project) == checkout | {"new": ""}
    assert git_folder(repo) == repository
    assert repo.git("status", "--porcelain", cwd=repo.project / "dep") == "A  staged.txt\n"


@pytest.mark.slow
def test_a_lane_that_bumps_a_submodule_can_be_applied_and_the_bump_lands_or_is_named(repo):
    second = add_submodule(repo)
    bump = f"git -C dep checkout -q {second}; git update-index --cacheinfo 160000,{second},dep"
    work(repo, options={"code": None}, a=f"{bump}; touch new; git add new; {GIT} commit -qm Bump")

    applying = repo.run("apply", "w", "a")
    releasing = repo.run("release", "w", code=None)

    assert (repo.project / "new").exists()
    has_landed = files(repo.project)["dep/lib.txt"] == "second\n"
    assert has_landed or "dep" in said(applying) + said(releasing)


@pytest.mark.slow
def test_a_lane_with_edits_inside_a_submodule_lands_in_part_and_only_when_named(repo):
    add_submodule(repo)
    before = files(repo.project)
    report = work(repo, options={"code": None}, a="echo patched > dep/lib.txt; touch part", b="touch whole")
    assert "dep" in report.stdout

    assert applied(repo, "w", code=1) == {"a": False, "b": True}
    assert files(repo.project) == before | {"whole": ""}

    repo.run("apply", "w", "a")
    assert files(repo.project) == before | START | {"whole": "", "part": ""}
    assert "dep" in repo.refused("release", "w")
    assert is_kept(repo, "patched")
