"""`apply` gives git whole trees, so what lands is what `git merge` would give."""

import os
import time

import pytest

from support.changes import applied, by_name, said
from support.checkouts import LINES, commit, files, substitute, work
from support.sandbox import PATIENCE, write

MODULE = {"old/lines.txt": LINES, "old/other.txt": "other\n"}


def test_a_merge_driver_that_would_drop_a_lanes_edit_gives_a_conflict(repo):
    repo.git("config", "merge.ours.driver", "true")
    commit(repo, {".gitattributes": "lock.txt merge=ours\n", "lock.txt": LINES})
    work(repo, a=substitute(1, "a", "lock.txt"), b=substitute(9, "b", "lock.txt"))

    answer = repo.json("apply", "w", code=1)

    assert by_name(answer, "applied") == {"a": True, "b": False}
    assert by_name(answer, "conflicts")["b"] == ["lock.txt"]
    assert files(repo.project)["lock.txt"] == LINES.replace("1", "a")
    repo.refused("release", "w")


@pytest.mark.slow
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_an_edit_follows_its_file_into_a_folder_that_another_lane_moved(repo, order):
    commit(repo, MODULE)
    work(repo, a="mv old new", b=substitute(5, "b", "old/lines.txt"))

    repo.run("apply", "w", *order)

    assert files(repo.project / "new") == {"lines.txt": LINES.replace("5", "b"), "other.txt": "other\n"}
    assert not (repo.project / "old").exists()
    repo.run("release", "w")


def test_a_file_added_to_a_folder_that_another_lane_moved_conflicts_as_in_git(repo):
    commit(repo, MODULE)
    work(repo, a="mv old new", b="echo added > old/added.txt")

    assert applied(repo, "w", code=1) == {"a": True, "b": False}

    assert not (repo.project / "old").exists()


@pytest.mark.slow
def test_a_file_added_to_a_moved_folder_follows_it_if_git_is_set_to_do_that(repo):
    repo.git("config", "merge.directoryRenames", "true")
    commit(repo, MODULE)
    work(repo, a="mv old new", b="echo added > old/added.txt")

    repo.run("apply", "w")

    assert files(repo.project)["new/added.txt"] == "added\n"
    assert not (repo.project / "old").exists()


def test_a_rename_that_changes_only_case_lands_or_is_named(repo):
    commit(repo, {"Button.js": "button\n", "app.js": "import Button\n"})
    repo.git("config", "core.ignorecase", "true")
    work(repo, options={"code": None}, a="git mv Button.js button.js; echo import button > app.js")

    call = repo.run("apply", "w", code=None)

    buttons = [name for name in os.listdir(repo.project) if name.lower() == "button.js"]
    is_named = "button.js" in said(call).lower()
    assert buttons == ["button.js"] or (buttons == ["Button.js"] and is_named)


def test_a_folder_whose_only_file_is_renamed_is_not_made_anew_under_the_users_shell(repo):
    work(repo, a="mv sub/two.txt sub/renamed.txt")
    shell = os.open(repo.project / "sub", os.O_RDONLY)

    repo.run("apply", "w")

    seen_from_the_shell = os.listdir(shell)
    os.close(shell)
    assert seen_from_the_shell == ["renamed.txt"]


@pytest.mark.parametrize("autocrlf", ["true", "input"])
def test_a_script_that_the_lane_pinned_to_lf_lands_with_lf_in_a_crlf_checkout(repo, autocrlf):
    repo.git("config", "core.autocrlf", autocrlf)
    commit(repo, {"run.sh": "old\r\n"})
    work(repo, a="echo '*.sh text eol=lf' > .gitattributes; echo edited > run.sh; echo added > new.sh")

    repo.run("apply", "w")

    assert files(repo.project)["run.sh"] == "edited\n"
    assert files(repo.project)["new.sh"] == "added\n"


def test_a_link_into_the_lanes_own_worktree_does_not_land_to_dangle(repo):
    report = work(repo, options={"code": None}, a='ln -s "$PWD/one.txt" shortcut; touch new')

    repo.run("apply", "w", "a")
    repo.run("release", "w", "--force")

    link = repo.project / "shortcut"
    assert (repo.project / "new").exists()
    assert "shortcut" in report.stdout
    assert link.exists() or not link.is_symlink()


def start_staging(repo, wave):
    """Start to apply a wave, and return once its files are being staged."""
    applying = repo.start("apply", wave)
    while applying.poll() is None and not (repo.project / ".pmd-apply").exists():
        time.sleep(0.001)
    return applying


@pytest.mark.slow
def test_a_large_file_that_an_editor_saves_while_it_is_staged_survives(repo):
    tries = 20
    text = "a line of a large file\n" * 450_000
    commit(repo, {"large.txt": text})
    work(repo, a="echo lane >> large.txt")
    applying = start_staging(repo, "w")
    began = time.monotonic()
    applying.wait(PATIENCE)
    staging = time.monotonic() - began

    for number in range(tries):
        write(repo.project / "large.txt", text)
        work(repo, f"try-{number}", a="echo lane >> large.txt")
        saved = write(repo.root / "saved", f"saved\n{text}")
        applying = start_staging(repo, f"try-{number}")
        time.sleep(staging * number / tries)

        saved.replace(repo.project / "large.txt")
        applying.wait(PATIENCE)

        assert (repo.project / "large.txt").read_text()[:6] == "saved\n", f"at try {number}"
        repo.run("release", f"try-{number}", "--force")


def test_an_edit_is_not_lost_where_the_lane_renamed_its_file_and_the_new_name_exists_already(repo):
    commit(repo, {"old.txt": LINES})
    work(repo, a="mv old.txt new.txt")
    repo.run("apply", "w")
    repo.git("restore", ".")  # this leaves new.txt, which is untracked
    repo.shell(substitute(5, "user", "old.txt"))

    answer = repo.json("apply", "w", "a", code=1)

    assert by_name(answer, "conflicts") == {"a": ["old.txt"]}
    assert files(repo.project)["old.txt"] == LINES.replace("5", "user")
