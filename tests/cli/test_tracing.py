"""A failure can be debugged: pmd shows what it runs, names a git command that fails, and keeps a fork's traceback."""

import shlex
import shutil

import pytest

from support.checkouts import lanes, work
from support.sandbox import PATIENCE

TRACED = {"env": {"PMD_TRACE": "1"}}


def traced_commands(text):
    return [shlex.split(line.removeprefix("pmd: + ")) for line in text.splitlines() if line.startswith("pmd: + ")]


def git_words(text):
    return {word for argv in traced_commands(text) if argv[0] == "git" for word in argv}


def test_a_trace_shows_the_commands_of_a_call_on_stderr_and_those_of_its_forks_in_the_lanes_file(repo):
    flags = ["--worktree", "--check", "test -e new"]
    call = work(repo, flags=flags, options=TRACED, a="touch new")
    assert "write-tree" in git_words(call.stderr)
    assert traced_commands(call.stdout) == []

    of_forks = (repo.work / "w-a.trace").read_text()
    assert "read-tree" in git_words(of_forks)
    assert "test -e new" in [argv[-1] for argv in traced_commands(of_forks)]

    repo.run("release", "w", "--force")
    assert repo.files() == []


@pytest.mark.slow
def test_nothing_is_traced_unless_that_is_asked_for(repo):
    assert traced_commands(work(repo, a="touch new").stderr) == []
    assert "w-a.trace" not in repo.files()
    assert repo.run("collect", "w", env={"PMD_TRACE": "0"}).stderr == ""


def test_a_git_error_names_its_command_its_folder_and_gits_complaint(repo):
    failing = 'case " $* " in *" write-tree "*) echo "fatal: out of luck" >&2; exit 128;; esac'
    repo.program("git", f'{failing}\nexec {shlex.quote(shutil.which("git"))} "$@"')
    error = repo.refused("dispatch", "w", "a=Go", "--worktree")
    assert "git write-tree" in error
    assert str(repo.project) in error
    assert "out of luck" in error
    assert repo.files() == []


FAULT_IN_A_FORK = """
import os
caller = os.getpid()

def planted_fault(event, args):
    if event == "subprocess.Popen" and "read-tree" in args[1] and os.getpid() != caller:
        raise ZeroDivisionError("planted")

sys.addaudithook(planted_fault)
"""


def test_a_forks_traceback_is_kept_in_the_lanes_file_which_its_error_names(repo):
    repo.patch_pmd(FAULT_IN_A_FORK)
    repo.run("dispatch", "w", *lanes(repo, a="true"), "--worktree", "--wait", PATIENCE, code=1)
    lane = repo.lane()
    trace = repo.work / "w-a.trace"
    assert lane["outcome"] == "process_error"
    assert "ZeroDivisionError: planted" in lane["error"]
    assert str(trace) in lane["error"]
    assert "Traceback" in trace.read_text()
    assert "in planted_fault" in trace.read_text()
