"""A wave that the system cannot hold is refused before anything is made."""

import re
import resource
import shutil
import sys
from pathlib import Path

import pytest

from support import stand_in
from support.sandbox import PATIENCE, write

LANES = [f"l{number}=Go" for number in range(40)]
FLAGS = ["--model", "a/b", "--thinking", "off", "--tools", "ls", "--deadline", 60, "--max-turns", 1, "--max-cost", 1]


def leave_room_for(box, processes):
    """Show pmd a limit that leaves it so many processes. A real one would not bind root, and counts other tests'."""
    usual = Path(shutil.which("ps", path=box.env["PATH"]))
    if usual.parent == box.bin:
        usual = usual.rename(box.bin / "staged-ps")
    box.program("ps", f'case " $* " in *" -U "*) echo "1 0 S then";; *) exec {usual} "$@";; esac')
    box.patch_pmd(f"""
import resource
getrlimit = resource.getrlimit
limits = {{resource.RLIMIT_NPROC: ({processes + 1}, {processes + 1})}}
resource.getrlimit = lambda kind: limits.get(kind) or getrlimit(kind)
""")


def test_a_wave_that_the_limit_on_processes_cannot_hold_is_refused_with_a_pace_that_fits(each_system):
    box = each_system
    stand_in.install(box)
    leave_room_for(box, 150)
    error = box.refused("dispatch", "w", *LANES)
    assert "ulimit -u" in error
    assert box.files() == []

    jobs = int(re.search(r"--jobs (\d+)", error)[1])
    assert "ulimit -u" in box.refused("dispatch", "w", *LANES, "--jobs", jobs + 1)
    assert "40 completed" in box.run("dispatch", "w", *LANES, "--jobs", jobs, "--wait", PATIENCE).stdout


def test_a_wave_that_no_pace_would_fit_is_to_have_fewer_lanes(box):
    stand_in.install(box)
    leave_room_for(box, 39)
    error = box.refused("dispatch", "w", *LANES)
    assert "fewer lanes" in error
    assert "--jobs" not in error
    box.run("dispatch", "w", *LANES[:2], "--wait", PATIENCE)


def capped(kind, limit):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (limit, limit))}


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["{}", "[]"], ids=["blank lanes", "faulty lanes"])
def test_a_spec_of_millions_of_lanes_is_refused_within_a_gigabyte(box, entry):
    spec = write(box.root / "spec.json", '{"wave":"w","lanes":[' + ",".join([entry] * 2_500_000) + "]}")
    cap = {} if sys.platform == "darwin" else capped(resource.RLIMIT_AS, 2**30)  # macOS cannot cap an address space
    error = box.refused("dispatch", "--spec", spec, *FLAGS, **cap)
    assert "at most 1,000 lanes" in error
    assert len(error.splitlines()) == 1
    assert box.files() == []
