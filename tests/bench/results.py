"""What it costs to deliver a result that is large, or that has a check."""

import os
import shlex
import subprocess
import time
from pathlib import Path

from support.sandbox import write

from .boxes import quick_repository, run_commands
from .changes import assert_landed, changes
from .timing import median_cost, print_row, time_pmd

FILES = 2000


def peak_so_far_mb(pid):
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) / 1024
    return 0  # it has ended


def watch_memory(box, *words):
    """Run pmd. Give its own peak in megabytes, and the highest among it and its children."""
    process = box.start(*words, stdout=subprocess.DEVNULL)
    own = 0
    while True:
        own = max(own, peak_so_far_mb(process.pid))
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            assert status == 0, process.stderr.read()
            return own, usage.ru_maxrss / 1024
        time.sleep(0.005)


def binary(sizes=(200,)):
    """Peak memory of collect and apply on a result that is a binary file of N MB."""
    for megabytes in sizes:
        print(f"A binary result of {megabytes} MB", flush=True)
        size = megabytes * 10**6
        with quick_repository(10) as box:
            run_commands(box, "w", [f"head -c {size} /dev/urandom > large.bin"], "--worktree")
            for command in ("collect", "apply"):
                began = time.monotonic()
                own, highest = watch_memory(box, command, "w")
                took = time.monotonic() - began
                print_row(command, f"{took:.1f} s, {own:.0f} MB in pmd, {highest:.0f} MB in the largest process")
            assert (box.project / "large.bin").stat().st_size == size


def apply_with_a_check(box, size):
    """Give the cost of apply, and how often it ran the check. The check itself takes next to no time."""
    tally = write(box.root / "check-runs", "")
    run_commands(box, "w", changes(size), "--worktree", "--check", f"printf x >> {shlex.quote(str(tally))}")
    box.run("collect", "w")
    assert len(tally.read_text()) == size, "each lane runs its check once"

    cost = time_pmd(box, "apply", "w")
    assert_landed(box, size)
    return cost, len(tally.read_text()) - size


def print_apply(size, rounds):
    costs = []
    most_runs = 0
    for _ in range(rounds):
        with quick_repository(FILES) as box:
            cost, runs = apply_with_a_check(box, size)
        costs.append(cost)
        most_runs = max(most_runs, runs)
    print_row("apply", f"{median_cost(costs)}   runs of the check: {most_runs}")


def green(rounds=1, sizes=(40,)):
    """Applying N lanes that passed their check: the time, and the runs of the check."""
    for size in sizes:
        print(f"{size} green lanes, among {FILES:,} files", flush=True)
        print_apply(size, rounds)


def checked(rounds=1):
    """The same for one lane, whose check has passed on exactly the files that will land."""
    print("One lane whose check has passed on exactly these files", flush=True)
    print_apply(1, rounds)
