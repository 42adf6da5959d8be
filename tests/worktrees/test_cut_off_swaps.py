"""A checkout in which `apply` has swapped only some files is not believed until `apply` has run again."""

from support.changes import START, applied, wave_names
from support.checkouts import assert_nothing_is_left, files, lanes, work
from support.sandbox import write

DIE_AT_THE_SECOND_FILE = """
import os, signal
caller = os.getpid()
real_rename = os.rename

def rename(source, target):
    if source.endswith("/project/sub/two.txt"):
        os.kill(caller, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    real_rename(source, target)

os.rename = rename
"""

LOG_DISK_CALLS = """
import os
real_fsync, real_rename = os.fsync, os.rename

def log(verb, path):
    with open(os.path.expanduser("~/disk.log"), "a") as file:
        print(verb, os.path.basename(path), file=file)

def fsync(file):
    log("fsync", file.name)
    real_fsync(file)

def rename(source, target):
    log("rename", source)
    real_rename(source, target)

os.fsync, os.rename = fsync, rename
"""


def cut_off_apply(repo):
    usual = repo.command
    repo.patch_pmd(DIE_AT_THE_SECOND_FILE)
    repo.run("apply", "w", code=None)
    repo.command = usual


def test_release_and_dispatch_refuse_until_apply_has_run_again(repo):
    work(repo, a="echo lane | tee one.txt sub/two.txt")
    cut_off_apply(repo)
    assert (repo.project / "one.txt").read_text() == "lane\n"
    assert (repo.project / "sub/two.txt").read_text() == START["sub/two.txt"]

    assert "cut off" in repo.refused("release", "w")
    assert "cut off" in repo.refused("dispatch", "next", *lanes(repo, a="true"), "--worktree")

    assert applied(repo, "w") == {"a": True}
    assert files(repo.project) == {"one.txt": "lane\n", "sub/two.txt": "lane\n"}
    assert wave_names(repo) == ["w"]
    work(repo, "next", a="true")
    repo.run("release", "--all")
    assert_nothing_is_left(repo)


def test_the_journal_and_what_replaces_uncommitted_work_are_on_disk_before_any_file_moves(repo):
    write(repo.project / "one.txt", "uncommitted\n")
    work(repo, a="echo lane | tee -a one.txt sub/two.txt")
    repo.patch_pmd(LOG_DISK_CALLS)

    repo.run("apply", "w")

    calls = (repo.root / "disk.log").read_text().splitlines()
    assert calls[:3] == ["fsync pmd-journal", "fsync one.txt", "rename one.txt"]
    assert files(repo.project)["one.txt"] == "uncommitted\nlane\n"


def test_files_that_have_landed_are_reported_so_although_git_cannot_record_it(repo):
    work(repo, a="touch new")
    [refs] = (repo.project / ".git/refs/pmd").iterdir()
    write(refs / "landed.lock", "")
    repo.patch_pmd("pmd.GIT_SETTINGS += ('core.filesRefLockTimeout=0',)")

    done = repo.run("apply", "w")

    assert "a: applied" in done.stdout and "landed.lock" in done.stderr
    assert files(repo.project) == START | {"new": ""}
    (refs / "landed.lock").unlink()
    repo.run("apply", "w", "a", "--undo")
    assert files(repo.project) == START
