"""The user's repository, under a random choice of git settings, and ways to look at it."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from support import toolchain
from support.checkouts import git_lfs, put
from support.sandbox import write

from .edits import text_with_slots
from .files import assert_same, only, read_files, with_lf
from .plain_git import UNION_DRIVER

SETTINGS = ["submodule", "autocrlf", "drivers", "include_if", "reftable", "lfs", "linked"]
SHARE_OF_STORIES = 0.3  # that have any one setting
EMAIL = "user@localhost"
TRACKED = ["one.txt", "sub/two.txt", "sub/three.txt", "docs/four.txt", "deps.pin", "notes.md", "data.bin"]
IGNORED = {".env": "a secret\n", "build/mine.o": "the user's build\n"}
# What may grow. The refs are compared through git, since their files depend on the format.
STORES = {"objects", "lfs"}
REF_FILES = {"refs", "reftable", "packed-refs"}


def choose_settings(dice):
    return [setting for setting in SETTINGS if dice.random() < SHARE_OF_STORIES]


class Project:
    def __init__(self, box, settings):
        self.box = box
        self.settings = settings

        self.configure_user()
        self.create()
        if "linked" in settings:
            self.become_linked_worktree()
        if "submodule" in settings:
            self.add_submodule()
        put(box.project, IGNORED)

    def shell(self, line):
        return self.box.call(["sh", "-ec", line]).stdout

    def git(self, *args):
        return self.box.call(["git", *args]).stdout

    def configure_user(self):
        root = self.box.root
        identity = f"[user]\nname = user\nemail = {EMAIL}\n"
        config = "[init]\ndefaultBranch = main\n[user]\nuseConfigOnly = true\n"
        if "include_if" in self.settings:
            config += f'[includeIf "gitdir:{root}/project*/"]\npath = {write(root / "identity", identity)}\n'
        else:
            config += identity
        if "autocrlf" in self.settings:
            config += "[core]\nautocrlf = true\n"
        if "submodule" in self.settings:
            config += "[submodule]\nrecurse = true\n"
        if "reftable" in self.settings:
            config += "[init]\ndefaultRefFormat = reftable\n"
            (self.box.bin / "git").symlink_to(toolchain.git_with_reftable())
        write(root / ".gitconfig", config)

    def create(self):
        """Commit the files, with an `origin/main` that is one commit ahead."""
        self.git("init", "-q")
        attributes = ""
        if "drivers" in self.settings:
            attributes += "deps.pin merge=ours\nnotes.md merge=both\n"
            self.git("config", "merge.ours.driver", "true")
            self.git("config", "merge.both.driver", UNION_DRIVER)
        if "lfs" in self.settings:
            attributes += "*.bin filter=lfs diff=lfs merge=lfs -text\n"
            (self.box.bin / "git-lfs").symlink_to(git_lfs())
            self.git("lfs", "install", "--local")

        files = {name: text_with_slots(name) for name in TRACKED}
        files |= {".gitignore": "build/\n.env\n", ".worktreeinclude": ".env\n", ".gitattributes": attributes}
        if "lfs" not in self.settings:
            del files["data.bin"]
        put(self.box.project, files)
        self.shell("""
            git add .; git commit -qm Start
            echo upstream > upstream; git add .; git commit -qm Upstream
            git remote add origin ../nowhere; git update-ref refs/remotes/origin/main HEAD
            git rm -qr .; git reset -q --hard HEAD~1
        """)

    def become_linked_worktree(self):
        main = self.box.project.rename(self.box.root / "project-main")
        self.box.call(["git", "checkout", "-qb", "parked"], cwd=main)
        self.box.call(["git", "worktree", "add", "-q", self.box.project, "main"], cwd=main)

    def add_submodule(self):
        library = write(self.box.root / "project-library/code.c", "int code;\n").parent
        self.box.call(["sh", "-ec", "git init -q; git add .; git commit -qm Library"], cwd=library)
        self.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "lib")
        self.shell("""
            git commit -qm Submodule
            git checkout -q --detach; git cherry-pick origin/main
            git update-ref refs/remotes/origin/main HEAD; git checkout -q main
        """)
        shutil.rmtree(library)  # so that only the user's copy can serve

    @property
    def git_dir(self):
        main = self.box.root / "project-main" if "linked" in self.settings else self.box.project
        return main / ".git"

    def branch(self):
        return self.git("branch", "--show-current").strip()

    def on_disk(self):
        return read_files(self.box.project)

    def tracked(self):
        return self.git("ls-files").splitlines()

    def snapshot(self, also=()):
        """Tracked files, untracked ones that git does not ignore, and any of those named."""
        names = self.git("ls-files", "--cached", "--others", "--exclude-standard").splitlines()
        return with_lf(only(self.on_disk(), {*names, *also}))

    def git_state(self):
        """All in the user's `.git` that must stay as it is, and the names of the objects there."""
        refs = self.git("for-each-ref").splitlines()
        state = {ref: "" for ref in refs if "\trefs/pmd/" not in ref}
        objects = set()
        for folder, _, names in os.walk(self.git_dir):
            for path in (Path(folder, name) for name in names):
                parts = set(path.relative_to(self.git_dir).parts)
                if "objects" in parts:
                    objects.add(path)
                elif not parts & (STORES | REF_FILES):
                    state[str(path)] = path.read_bytes()
        return state, objects

    @contextmanager
    def git_untouched(self):
        state, objects = self.git_state()
        yield
        new_state, new_objects = self.git_state()
        changed = sorted({name for name, _ in state.items() ^ new_state.items()})
        assert not changed, f"pmd changed the user's repository: {changed}"
        assert objects <= new_objects, f"pmd deleted objects: {objects - new_objects}"

    @contextmanager
    def untouched(self):
        before = self.on_disk()
        with self.git_untouched():
            yield
        assert_same(self.on_disk(), before, "the user's files changed")
