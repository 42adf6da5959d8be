"""Work that no result can hold is named, and `release` keeps it."""

import pytest

from support.changes import GIT, START, applied, is_kept, said
from support.checkouts import assert_nothing_is_left, commit, files, ignore, work, worktree


@pytest.mark.parametrize("folder", ["build", "node_modules"])
def test_files_that_a_lane_moved_into_an_ignored_folder_are_named_and_a_copy_stays(repo, folder):
    ignore(repo, f"{folder}/")
    commit(repo, {"scripts/deploy.sh": "deploy\n"})
    report = work(repo, options={"code": None}, a=f"mkdir {folder}; mv scripts {folder}/")
    folders = [repo.project, worktree(repo)]

    calls = [report, repo.run("apply", "w", "a", code=None), repo.run("release", "w", code=None)]

    assert any("deploy\n" in files(each).values() for each in folders)
    assert any(folder in said(call) for call in calls)


def test_a_repository_that_a_lane_made_in_a_new_vendor_folder_is_delivered_or_named_and_kept(repo):
    make = f"git init -q vendor/lib; cd vendor/lib; echo precious > lib.c; git add .; {GIT} commit -qm Lib"
    report = work(repo, options={"code": None}, a=make)

    repo.run("apply", "w", code=None)
    repo.run("release", "w", code=None)

    assert "vendor" in report.stdout
    assert is_kept(repo, "precious")


@pytest.mark.slow
@pytest.mark.parametrize(
    "put_aside",
    [f"{GIT} stash -q", f"git checkout -qb side; {GIT} commit -qam Side; git checkout -q -"],
    ids=["stash", "side branch"],
)
def test_work_that_a_lane_put_aside_is_kept_although_it_ran_gc(repo, put_aside):
    work(repo, options={"code": None}, a=f"echo precious > one.txt; {put_aside}; git gc -q; git pack-refs --all")
    folder = worktree(repo)

    repo.refused("release", "w")

    assert "+precious" in repo.git("log", "-p", "-m", "--all", cwd=folder)
    repo.run("release", "w", "--force")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_lane_that_only_ran_gc_is_released(repo):
    repo.git("branch", "users-own")
    work(repo, a=f"touch new; git add new; {GIT} commit -qm New; git gc -q")

    repo.run("apply", "w")
    repo.run("release", "w")

    assert repo.files() == []


@pytest.mark.slow
def test_a_lane_that_would_land_in_part_is_left_out_until_it_is_named(repo):
    nested = f"git init -q nested; cd nested; echo precious > file; git add .; {GIT} commit -qm Nested"
    work(repo, options={"code": None}, a=f"touch part; {nested}", b="touch whole")

    assert applied(repo, "w", code=1) == {"a": False, "b": True}
    assert files(repo.project) == START | {"whole": ""}

    assert applied(repo, "w", "a") == {"a": True}
    assert files(repo.project) == START | {"whole": "", "part": ""}
    assert "nested" in repo.refused("release", "w")


def test_ignored_build_output_does_not_make_a_lane_partial(repo):
    ignore(repo, "dist/", "*.o")
    before = files(repo.project)
    work(repo, a="touch main.c main.o; mkdir dist; touch dist/app")

    assert applied(repo, "w") == {"a": True}

    assert files(repo.project) == before | {"main.c": ""}
