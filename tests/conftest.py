"""Sandboxes. `box`, `each_pi` and `real_repo` have the real pi; `quick` and `repo` have support/quick_pi.py.

A test that asks for several of these gets one sandbox under each name, unless one of them is `each_pi`.
"""

import signal
import sys

import pytest

from support import toolchain
from support.mac import stage_mac
from support.sandbox import Sandbox, write
from support.subject import PMD

# A shell that starts the suite in the background has it, and so all that it starts, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.insert(0, str(PMD.parent))  # for `import pmd`


def sandbox(folder, version):
    box = Sandbox(folder, version)
    box.use_bytecode()
    yield box
    assert box.close() == [], "processes were left behind"


@pytest.fixture
def box(tmp_path):
    """An empty project, with the real pi."""
    yield from sandbox(tmp_path, toolchain.NEWEST_PI)


@pytest.fixture
def quick(box):
    """An empty project, with the quick pi."""
    box.use_quick_pi()
    return box


@pytest.fixture
def lone(box):
    """An empty project, in which `pmd` is a plain copy of pmd.py."""
    box.use_lone_file()
    return box


@pytest.fixture(params=[toolchain.NEWEST_PI, pytest.param(toolchain.OLDEST_PI, marks=pytest.mark.slow)])
def each_pi(request, tmp_path):
    """An empty project, once with the newest pi and once with the oldest."""
    yield from sandbox(tmp_path, request.param)


@pytest.fixture(params=["with /proc", "as on a Mac"])
def each_system(request, box):
    box.has_proc = request.param == "with /proc"
    if not box.has_proc:
        stage_mac(box)
    return box


@pytest.fixture
def real_repo(box):
    """A repository with one commit, and the real pi."""
    write(box.project / "one.txt", "one\n")
    write(box.project / "sub/two.txt", "two\n")
    box.git("init", "-q")
    box.git("add", ".")
    box.git("commit", "-qm", "Start")
    return box


@pytest.fixture
def repo(real_repo):
    """A repository with one commit, and the quick pi."""
    real_repo.use_quick_pi()
    return real_repo
