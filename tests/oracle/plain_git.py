"""The judge: a real `git merge` in a scratch repository, which knows nothing of pmd or of the user's repository."""

import os
import subprocess
from typing import NamedTuple

from support.sandbox import write

from .files import differing, read_files

UNION_DRIVER = "git merge-file --union %A %O %B"


class Merge(NamedTuple):
    files: dict
    conflicts: list
    clean_changes: list  # the files that it changes with no conflict


def commit_command(branch, files, parent=None):
    """A commit, in the language of `git fast-import`."""
    lines = [f"reset refs/heads/{branch}", f"commit refs/heads/{branch}", "committer judge <> 0 +0000", "data 0"]
    if parent:
        lines += [f"from refs/heads/{parent}", "deleteall"]
    for name, file in files.items():
        lines += [f"M {file.mode} inline {name}", f"data {len(file.text)}", file.text]
    return "\n".join(lines) + "\n\n"


def with_twins(base, ours, theirs):
    """Git loses an edit of a renamed file if both sides have the same file at the new name, unless the base has too."""
    is_edited_and_deleted = any(
        name not in one and name in other and other[name] != base[name]
        for name in base
        for one, other in ((ours, theirs), (theirs, ours))
    )
    if not is_edited_and_deleted:
        return base
    return {name: file for name, file in ours.items() if theirs.get(name) == file} | base


class PlainGit:
    def __init__(self, folder):
        self.folder = folder
        self.known = {}

        folder.mkdir()
        self.git("init", "-q", "--initial-branch=ours", "--template=")
        self.git("config", "user.name", "judge")
        self.git("config", "user.email", "judge@localhost")
        self.git("config", "merge.both.driver", UNION_DRIVER)
        # Here pmd must differ from git, which lets this driver drop the lane's side without a word.
        self.git("config", "merge.ours.driver", "false")
        # Two pointers of LFS never merge.
        write(folder / ".git/info/attributes", "*.bin -merge\n")

    def git(self, *args, stdin="", codes=(0,)):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        done = subprocess.run(["git", *args], cwd=self.folder, env=env, input=stdin.encode(), capture_output=True)
        assert done.returncode in codes, done.stderr
        return done

    def merge(self, base, ours, theirs):
        if theirs in (base, ours):
            return Merge(ours, [], [])
        key = tuple(frozenset(files.items()) for files in (base, ours, theirs))
        if key not in self.known:
            self.known[key] = self.really_merge(with_twins(base, ours, theirs), ours, theirs)
        return self.known[key]

    def really_merge(self, base, ours, theirs):
        commits = commit_command("base", base)
        commits += commit_command("ours", ours, parent="base")
        commits += commit_command("theirs", theirs, parent="base")
        self.git("fast-import", "--quiet", "--force", stdin=commits)
        self.git("reset", "-q", "--hard")

        merged = self.git("merge", "--no-commit", "--no-ff", "theirs", codes=(0, 1))
        files = read_files(self.folder)
        if merged.returncode == 0:
            return Merge(files, [], differing(ours, files))

        unmerged = self.git("diff", "--name-only", "--diff-filter=U").stdout.decode().splitlines()
        clean_changes = [name for name in differing(ours, files) if name not in unmerged]
        return Merge(files, unmerged or ["(a folder)"], clean_changes)
