import signal

import pytest

from support import toolchain
from support.mac import stage_mac
from support.sandbox import Sandbox, write

# A shell that starts the suite in the background has it, and so all that it starts, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def sandbox(folder, version):
    box = Sandbox(folder, version)
    yield box
    assert box.close() == [], "processes were left behind"


@pytest.fixture
def box(tmp_path):
    yield from sandbox(tmp_path, toolchain.NEWEST_PI)


@pytest.fixture(params=[toolchain.NEWEST_PI, toolchain.OLDEST_PI])
def each_pi(request, tmp_path):
    yield from sandbox(tmp_path, request.param)


@pytest.fixture(params=["with /proc", "as on a Mac"])
def each_system(request, box):
    box.has_proc = request.param == "with /proc"
    if not box.has_proc:
        stage_mac(box)
    return box


@pytest.fixture
def repo(box):
    write(box.project / "one.txt", "one\n")
    write(box.project / "sub/two.txt", "two\n")
    box.git("init", "-q")
    box.git("add", ".")
    box.git("commit", "-qm", "Start")
    return box
