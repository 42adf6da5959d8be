"""The sandboxes and projects that the benchmarks run in."""

import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

from support import toolchain
from support.model import bash, say
from support.sandbox import PMD, Sandbox, write

FILES_IN_A_FOLDER = 50
PATIENCE = 900  # seconds


@contextmanager
def sandbox():
    with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
        box = Sandbox(folder)
        try:
            yield box
        finally:
            box.close()


@contextmanager
def sandboxes(names):
    with ExitStack() as stack:
        yield {name: stack.enter_context(sandbox()) for name in names}


@contextmanager
def installed():
    with sandbox() as box:
        install_pmd(box)
        yield box


@contextmanager
def quick_repository(files):
    """For measures of git's work, in which pi's start would be only a wait."""
    with installed() as box:
        box.use_quick_pi()
        commit_files(box, files)
        yield box


def install_pmd(box):
    """Run setup, and leave its launcher as the only pmd that can be found."""
    source = box.root / "pmd.py"
    shutil.copy(PMD, source)
    (box.bin / "pmd").unlink()
    box.call([source, "setup"])
    box.command = [str(box.agent / "bin/pmd")]
    box.run("--version")  # this fills its cache


def install_peer(box):
    box.settings(packages=[str(toolchain.peer())])


def file_name(number):
    folder, name = divmod(number, FILES_IN_A_FOLDER)
    return f"d{folder}/f{name}.txt"


def commit_files(box, count):
    """Make a repository of files of 1 KB."""
    for number in range(count):
        write(box.project / file_name(number), f"Line of file {number:6}\n" * 50)
    box.git("init", "-q")
    box.git("add", ".")
    box.git("-c", "gc.auto=0", "commit", "-qm", "Start")
    box.git("gc", "-q")


def lane_words(briefs):
    return [f"l{number}={brief}" for number, brief in enumerate(briefs)]


def wait_for(box, wave):
    """Give the exit code of `wait`."""
    return box.start("wait", wave, "--wait-sec", PATIENCE, stdout=subprocess.DEVNULL).wait()


def run_commands(box, wave, commands, *flags):
    """Run a wave in which each lane runs one of these shell commands, and completes."""
    briefs = [box.model.script(bash(command), say("ok")).brief for command in commands]
    box.run("dispatch", wave, *lane_words(briefs), "--tools", "bash", *flags)
    assert wait_for(box, wave) == 0, box.run("status", wave).stdout


def discard_waves(box, pattern):
    for manifest in list(box.work.glob(f"{pattern}-manifest.json")):
        wave = manifest.name.removesuffix("-manifest.json")
        box.run("kill", wave)
        box.run("release", wave, "--force")
