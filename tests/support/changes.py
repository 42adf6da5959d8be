"""Ways to set up a user's repository, and to see what became of a lane's work."""

import shutil
from contextlib import contextmanager

from . import toolchain
from .checkouts import files
from .model import bash, say
from .sandbox import PATIENCE, write
from .wires import messages_of

START = {"one.txt": "one\n", "sub/two.txt": "two\n"}
GIT = "git -c user.name=lane -c user.email=lane@localhost"
# The last released commit that wrote each format.
FORMAT_1_RELEASE = "83053e9"
FORMAT_2_RELEASE = "b74b878"


# Lanes


def rounds(box, *commands):
    """A script that runs one command and answers, and does so with the next each time that it is carried on."""
    steps = [step for command in commands for step in (bash(command), say("ok"))]
    return box.model.script(*steps)


def shared_script(box, command):
    """A script for any number of lanes, each of which runs the command and answers."""

    def step(request):
        if messages_of(request)[-1]["role"] == "tool":
            return say("ok")
        return bash(command)

    return box.model.script(step)


def run_scripts(box, *flags, wave="w", code=0, **scripts):
    """Run a lane with a worktree for each script, to its end."""
    briefs = [f"{name}={script.brief}" for name, script in scripts.items()]
    return box.run("dispatch", wave, *briefs, "--tools", "bash", "--worktree", *flags, "--wait", PATIENCE, code=code)


def run_each(box, command, items, *flags, code=0):
    """Run a lane with a worktree for each item, to its end."""
    brief = shared_script(box, command).brief
    options = ["--tools", "bash", "--worktree", *flags, "--wait", PATIENCE]
    return box.run("dispatch", "w", "--each", brief, *items, *options, code=code)


def checked(command):
    """The flags for lanes with worktrees and this check."""
    return ["--worktree", "--check", command]


class Tally:
    """A shell command that notes a line each time that it runs."""

    def __init__(self, box, name="tally", note="ran"):
        self.path = write(box.root / f"{name}.txt", "")
        self.command = f'echo "{note}" >> {self.path}'

    def take(self):
        """The lines since the last look."""
        lines = self.path.read_text().splitlines()
        self.path.write_text("")
        return lines


# What pmd says


def said(call):
    return call.stdout + call.stderr


def by_name(answer, field):
    return {lane["name"]: lane.get(field) for lane in answer["lanes"]}


def applied(box, *words, **options):
    """Apply, and give whether each lane landed."""
    return by_name(box.json("apply", *words, **options), "applied")


def outcomes(box, wave="w", **options):
    return by_name(box.json("status", wave, **options), "outcome")


def unapplied(box, wave="w", **options):
    waves = box.json("status", **options)["waves"]
    return next(each["unapplied"] for each in waves if each["wave"] == wave)


def wave_names(box, **options):
    return [each["wave"] for each in box.json("status", **options)["waves"]]


def result_commit(box, wave="w", name="a"):
    return box.json("collect", wave, name, code=None)["lanes"][0]["commit"]


# Where work can be


def worktrees_folder(box):
    return box.root / ".local/state/pmd/worktrees"


def text_under_refs(box, *refs, **options):
    """Every change that these refs hold, or that any does, as text."""
    return box.git("log", "-p", "-m", "--text", *refs or ["--all"], **options)


def is_kept(box, text):
    """Whether the text is in the checkout, in a lane's folder, or under a ref of the user's."""
    folders = [box.project, worktrees_folder(box)]
    if any(text in content for folder in folders for content in files(folder).values()):
        return True
    return text in text_under_refs(box)


def git_folder(box):
    """The files of the user's repository, apart from the objects and refs that pmd may add."""
    found = files(box.project / ".git")
    return {name: text for name, text in found.items() if not name.startswith(("objects/", "refs/pmd/"))}


# Repositories


def add_origin(box):
    """Give the project a remote on disk whose `main` is the current commit."""
    origin = box.root / "origin.git"
    box.git("init", "-q", "--bare", origin)
    box.git("remote", "add", "origin", origin)
    box.git("push", "-q", "origin", "HEAD:refs/heads/main")
    return origin


def add_submodule(box):
    """Commit a submodule `dep` at its first version, and give the commit of its second.

    Its origin is then deleted, so the user's copy is the only one.
    """
    origin = box.root / "dep"
    box.git("init", "-q", origin)
    for version in ("first", "second"):
        write(origin / "lib.txt", f"{version}\n")
        box.git("add", ".", cwd=origin)
        box.git("commit", "-qm", version, cwd=origin)
    second = box.git("rev-parse", "HEAD", cwd=origin).strip()

    box.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", origin, "dep")
    box.git("checkout", "-q", "HEAD~", cwd=box.project / "dep")
    box.git("commit", "-qam", "Add dep")
    shutil.rmtree(origin)
    return second


@contextmanager
def released_pmd(box, release):
    """Within the block, the sandbox runs pmd as it was at this commit."""
    shown = box.call(["git", "-C", toolchain.ROOT, "show", f"{release}:pmd.py"], code=None)
    assert shown.returncode == 0, f"this test needs commit {release}; run it in a full clone (git fetch --unshallow)"
    current = box.command
    box.command = ["python3", write(box.root / f"{release}/pmd.py", shown.stdout)]
    try:
        yield
    finally:
        box.command = current
