"""Lanes that write in worktrees, and ways to look at a checkout."""

import os
import re
import shutil
from pathlib import Path

from . import toolchain
from .model import bash, say
from .sandbox import PATIENCE, until, write

COMMIT = "git -c user.name=a -c user.email=a@localhost commit -qam change"
LINES = "1\n2\n3\n4\n5\n6\n7\n8\n9\n"


def substitute(old, new, name="lines.txt"):
    """A command that edits a file in place, on any system."""
    return f"perl -pi -e s/{old}/{new}/ {name}"


def lanes(box, **commands):
    """Dispatch's arguments for lanes that each run one command, and then answer."""
    briefs = (f"{name}={box.model.script(bash(command), say('ok')).brief}" for name, command in commands.items())
    return [*briefs, "--tools", "bash"]


def work(box, wave="w", flags=("--worktree",), options=None, **commands):
    """Run such lanes to their end, and collect them."""
    return box.run("dispatch", wave, *lanes(box, **commands), *flags, "--wait", PATIENCE, **options or {})


def carry_on(box, source, wave="more", **commands):
    """Run such lanes as continuations of another."""
    return work(box, wave, ["--from", source], **commands)


def run_printed_apply(box, output, **options):
    [command] = re.findall(r"(?m)^(?:Apply|If they belong together): (.*)", output)
    box.shell(command, **options)


def worktree(box, wave="w", name="a", **options):
    [lane] = [lane for lane in box.json("status", wave, **options)["lanes"] if lane["name"] == name]
    return Path(lane["worktree"])


def patch(box, wave="w", name="a", **options):
    """Collect a lane, and give the path of its patch."""
    return Path(box.json("collect", wave, name, code=None, **options)["lanes"][0]["patch"])


def patched(box, wave="w", name="a", **options):
    """The names of the files in a lane's patch."""
    lines = patch(box, wave, name, **options).read_text(errors="replace").splitlines()
    return sorted({line.rpartition(" b/")[2] for line in lines if line.startswith("diff --git ")})


def put(folder, contents):
    """Write files, given by name."""
    for name, content in contents.items():
        write(folder / name, content)


def commit(box, contents):
    put(box.project, contents)
    box.git("add", "-A")
    box.git("commit", "-qm", "More")


def ignore(box, *patterns):
    """Commit a .gitignore."""
    commit(box, {".gitignore": "".join(f"{pattern}\n" for pattern in patterns)})


def files(folder):
    """The text of each file in a checkout, or where it leads, outside git's and pi's own folders."""
    contents = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if name.parts[0] in (".git", ".pi"):
            continue
        if path.is_symlink():
            contents[str(name)] = f"-> {os.readlink(path)}"
        elif path.is_file():
            contents[str(name)] = path.read_bytes().decode("latin-1")
    return contents


def assert_nothing_is_left(box):
    assert box.files() == []
    assert not list(box.root.glob(".local/state/pmd/worktrees/*"))
    assert len(box.git("worktree", "list").splitlines()) == 1
    assert box.git("for-each-ref", "--format=%(refname)") == box.git("symbolic-ref", "HEAD")


class Gate:
    """A shell command that, while the gate is shut, says that it has come and waits."""

    def __init__(self, box, name="gate"):
        self.flag = box.root / f"{name}.shut"
        self.arrivals = box.root / f"{name}.pids"
        self.command = (
            f"[ ! -e {self.flag} ] || echo $$ >> {self.arrivals}; while [ -e {self.flag} ]; do sleep 0.1; done"
        )

    def shut(self):
        self.flag.touch()
        return self

    def open(self):
        self.flag.unlink()

    def reached(self, times=1):
        """Wait for so many arrivals, and give the first one's pid."""
        until(lambda: self.arrivals.exists() and self.arrivals.read_text().count("\n") >= times)
        return int(self.arrivals.read_text().split()[0])


def slow_filter(box, direction):
    """Hold git up whenever it checks out ("smudge") or takes in ("clean") a file named *.slow."""
    gate = Gate(box, direction)
    write(box.project / ".git/info/attributes", "*.slow filter=slow\n")
    box.git("config", f"filter.slow.{direction}", f"{gate.command}; cat")
    return gate


def heed_permissions(box):
    """Root may read and write any file, so it runs pmd without that power."""
    if os.geteuid() == 0:
        assert shutil.which("setpriv"), "as root, this test needs setpriv (util-linux); or run it as another user"
        powers = "-dac_override,-dac_read_search"
        box.command = ["setpriv", f"--bounding-set={powers}", f"--inh-caps={powers}", *box.command]


def git_lfs():
    return toolchain.program("git-lfs")
