"""A lane starts from the checkout as it stands, untracked files included."""

import sys

import pytest

from support.changes import START, checked, git_folder, outcomes, said, text_under_refs
from support.checkouts import LINES, commit, files, ignore, patched, put, substitute, work, worktree
from support.sandbox import write


def test_untracked_files_reach_the_lane_and_are_not_its_work(repo):
    ignore(repo, "*.log")
    put(repo.project, {"draft.txt": "draft\n", "notes/new/idea.txt": "idea\n", "debug.log": "ignored\n"})
    (repo.project / "one.txt").unlink()
    expected = files(repo.project) | {"new": ""}
    del expected["debug.log"]

    work(repo, a="touch new")

    assert files(worktree(repo)) == expected
    assert patched(repo) == ["new"]


@pytest.mark.slow
def test_a_whole_job_adds_only_objects_and_refs_to_the_users_repository(repo):
    put(repo.project, {"staged.txt": "staged\n", "draft.txt": "draft\n"})
    repo.git("add", "staged.txt")
    before = git_folder(repo)

    work(repo, flags=checked("true"), a="echo more >> draft.txt", b="echo more >> staged.txt")
    assert git_folder(repo) == before
    repo.run("apply", "w")
    assert git_folder(repo) == before
    repo.run("release", "w")
    assert git_folder(repo) == before


@pytest.mark.slow
def test_a_second_wave_has_the_files_that_the_first_added_without_a_commit(repo):
    commit(repo, {"main.sh": "true\n"})
    work(repo, a="echo 'echo helped' > helper.sh; echo '. ./helper.sh' > main.sh")
    repo.run("apply", "w")

    work(repo, "second", a="sh main.sh > output.txt")
    repo.run("apply", "second")

    assert files(repo.project)["output.txt"] == "helped\n"
    repo.run("release", "w", "second")


def test_an_untracked_file_of_the_start_merges_like_any_other(repo):
    put(repo.project, {"lines.txt": LINES, "obsolete.txt": "obsolete\n"})
    work(repo, a=f"{substitute(1, 'lane')}; rm obsolete.txt")
    write(repo.project / "lines.txt", LINES.replace("9", "user"))

    repo.run("apply", "w")

    assert files(repo.project) == START | {"lines.txt": LINES.replace("1", "lane").replace("9", "user")}
    assert repo.git("status", "--porcelain", "lines.txt") == "?? lines.txt\n"


def test_untracked_environments_repositories_large_files_and_crowded_folders_are_left_out_and_named(repo):
    put(repo.project, {"py-env/pyvenv.cfg": "home = /usr/bin\n", "py-env/lib/module.py": ""})
    write(repo.project / "cloned/file.txt", "cloned\n")
    repo.git("init", "-q", "cloned")
    write(repo.project / "dump.bin", bytes(11 * 2**20))
    put(repo.project, {f"samples/{number}": "" for number in range(1001)})
    write(repo.project / "draft.txt", "draft\n")

    output = said(work(repo, a="true"))

    assert files(worktree(repo)) == START | {"draft.txt": "draft\n"}
    for name in ("py-env", "cloned", "dump.bin", "samples"):
        assert name in output


@pytest.mark.slow
def test_what_is_tracked_or_within_the_limits_is_not_left_out(repo):
    commit(repo, {"tracked.bin": bytes(11 * 2**20)})
    write(repo.project / "untracked.bin", bytes(9 * 10**6))
    put(repo.project, {f"samples/{number}": "" for number in range(1000)})

    work(repo, a="true")

    assert files(worktree(repo)).keys() == files(repo.project).keys()


def test_a_file_that_was_left_out_of_the_start_is_never_overwritten(repo):
    dump = write(repo.project / "dump.bin", bytes(11 * 2**20))
    work(repo, a="echo small > dump.bin")

    repo.run("apply", "w", code=1)
    repo.run("apply", "w", "a", "--allow-conflicts", code=1)

    assert dump.stat().st_size == 11 * 2**20


def test_a_virtual_environment_is_not_copied_although_worktreeinclude_matches_it(repo):
    ignore(repo, ".venv/", ".env", "__pycache__/")
    commit(repo, {".worktreeinclude": ".venv/\n.env\n", "src/calc.py": "WORKS = True\n"})
    write(repo.project / ".env", "PORT=1\n")
    repo.call([sys.executable, "-m", "venv", "--without-pip", ".venv"])
    packages = next(repo.project.glob(".venv/lib/*/site-packages"))
    write(packages / "calc.pth", f"{repo.project}/src\n")
    flags = checked(".venv/bin/python -c 'import calc; assert calc.WORKS'")

    call = work(repo, flags=flags, options={"code": 1}, a="echo 'WORKS = False' > src/calc.py")

    assert outcomes(repo) == {"a": "check_failed"}
    assert "--prepare" in said(call)
    assert not (worktree(repo) / ".venv").exists()
    assert (worktree(repo) / ".env").exists()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["echo '*.tmp' > .gitignore", "rm .gitignore; git add -A", "git add -f .env"])
def test_a_secret_that_worktreeinclude_copied_is_in_no_patch_and_under_no_ref(repo, change):
    ignore(repo, ".env")
    commit(repo, {".worktreeinclude": ".env\n"})
    write(repo.project / ".env", "TOKEN=secret\n")

    work(repo, a=f"{change}; touch new")

    assert "new" in patched(repo)
    assert ".env" not in patched(repo)
    assert "TOKEN=secret" not in text_under_refs(repo)
