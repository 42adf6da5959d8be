"""`apply` checks the merged files in a lane's worktree. The check sees only what will land, and loses nothing there."""

import re

import pytest

from support.changes import START, Tally, add_submodule, applied, checked, is_kept
from support.checkouts import Gate, files, ignore, work, worktree
from support.sandbox import PATIENCE, write


def work_on(repo):
    """Change the checkout, so that `apply` has to check anew."""
    write(repo.project / "later.txt", "later\n")


def test_a_check_that_passed_only_thanks_to_an_ignored_file_is_red(repo):
    ignore(repo, "data/")
    work(repo, flags=checked("test -f data/fixture"), a="mkdir data; echo precious > data/fixture; touch new")

    assert applied(repo, "w", code=1) == {"a": False}

    assert files(worktree(repo))["data/fixture"] == "precious\n"
    assert "new" not in files(repo.project)


@pytest.mark.slow
def test_the_lanes_ignored_files_are_hidden_from_the_check_and_are_back_afterwards(repo):
    ignore(repo, "*.local")
    views = Tally(repo, note="$(cat notes.local)")
    work(repo, flags=checked(views.command), a="echo precious > notes.local; touch new")
    assert views.take() == ["precious"]
    work_on(repo)

    repo.run("apply", "w")

    assert views.take() == [""]
    assert files(worktree(repo))["notes.local"] == "precious\n"
    assert "notes.local" in repo.refused("release", "w")


def test_a_check_that_makes_an_ignored_file_anew_does_not_replace_the_lanes(repo):
    ignore(repo, "*.local")
    check = "[ -e notes.local ] || echo check > notes.local"
    work(repo, flags=checked(check), a="echo precious > notes.local; touch new")
    work_on(repo)

    repo.run("apply", "w")

    assert files(worktree(repo))["notes.local"] == "precious\n"


def test_a_check_that_passed_only_thanks_to_an_edit_in_a_submodule_is_red(repo):
    add_submodule(repo)
    work(repo, flags=checked("cmp one.txt dep/lib.txt"), a="echo new | tee one.txt dep/lib.txt")

    assert applied(repo, "w", "a", code=1) == {"a": False}

    assert files(repo.project)["one.txt"] == START["one.txt"]
    assert files(worktree(repo))["dep/lib.txt"] == "new\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["notes.local", "dep/lib.txt"])
def test_what_the_user_wrote_in_the_worktree_is_still_kept_after_the_check(repo, name):
    add_submodule(repo)
    ignore(repo, "*.local")
    work(repo, flags=checked("true"), a="touch new")
    write(worktree(repo) / name, "precious\n")
    work_on(repo)

    repo.run("apply", "w", "a")

    assert name in repo.refused("release", "w")
    assert is_kept(repo, "precious")


def test_an_edit_in_the_worktree_during_the_check_is_in_a_commit_that_apply_names(repo):
    gate = Gate(repo)
    work(repo, flags=checked(gate.command), a="touch new")
    folder = worktree(repo)
    work_on(repo)
    gate.shut()
    applying = repo.start("apply", "w")
    gate.reached()

    write(folder / "one.txt", "precious\n")
    gate.open()
    _, warnings = applying.communicate(timeout=PATIENCE)

    [commit] = re.findall(r"\b[0-9a-f]{40}\b", warnings)
    assert "one.txt" in warnings
    assert repo.git("show", f"{commit}:one.txt") == "precious\n"
    assert files(repo.project) == START | {"new": "", "later.txt": "later\n"}


def test_a_prepare_that_cannot_run_twice_gets_a_new_folder(repo):
    ignore(repo, "build")
    work(repo, flags=[*checked("test -f build/made"), "--prepare", "mkdir build && touch build/made"], a="touch new")
    work_on(repo)

    assert applied(repo, "w") == {"a": True}


@pytest.mark.slow
def test_the_check_can_use_a_submodule_whose_repository_the_lanes_git_has_absorbed(repo):
    add_submodule(repo)
    repo.git("config", "submodule.recurse", "true")
    versions = Tally(repo, note="$(git -C dep log -1 --format=%s)")
    work(repo, flags=checked(versions.command), a="git reset -q --hard; touch new")
    assert (worktree(repo) / "dep/.git").is_file()
    versions.take()
    work_on(repo)

    assert applied(repo, "w") == {"a": True}

    assert versions.take() == ["first"]
    assert repo.git("log", "-1", "--format=%s", cwd=worktree(repo) / "dep") == "first\n"
    repo.run("release", "w")
