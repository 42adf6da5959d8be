"""Times a command, and prints tables of such times."""

import sys
from statistics import median
from typing import NamedTuple

from .boxes import PATIENCE

ANSWERS = (0, 1, 3)  # pmd's exit codes, other than a refusal

# A child's peak memory starts at its parent's size, so a small process must be the parent.
TIMER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    """Of a command and the children that it waited for."""

    ms: float
    cpu_ms: float
    peak_mb: float  # of the largest process

    def __str__(self):
        return f"{self.ms:8.0f} ms {self.cpu_ms:8.0f} ms CPU {self.peak_mb:4.0f} MB"


def median_cost(costs):
    return Cost(*map(median, zip(*costs, strict=True)))


def total_cost(costs):
    return Cost(
        ms=sum(cost.ms for cost in costs),
        cpu_ms=sum(cost.cpu_ms for cost in costs),
        peak_mb=max(cost.peak_mb for cost in costs),
    )


def time_program(box, argv, codes=(0,)):
    timer = box.spawn([sys.executable, "-Sc", TIMER, *argv])
    output, errors = timer.communicate(timeout=PATIENCE)
    assert timer.returncode in codes, f"{argv} exited with {timer.returncode}\n{errors}"
    assert "Traceback" not in errors, errors

    seconds, cpu_seconds, kilobytes = map(float, output.split())
    return Cost(1000 * seconds, 1000 * cpu_seconds, kilobytes / 1024)


def time_pmd(box, *words, codes=(0,)):
    return time_program(box, [*box.command, *words], codes)


def time_repeatedly(box, words, rounds, reset=None):
    costs = []
    for _ in range(rounds):
        costs.append(time_pmd(box, *words, codes=ANSWERS))
        if reset:
            reset()
    return median_cost(costs)


def print_row(title, figures):
    print(f"  {title:28}{figures}", flush=True)


def print_command(box, command, rounds, reset=None):
    """Time a command, and its JSON if it has any. `reset` undoes what a call has changed."""
    words = command.split()
    figures = str(time_repeatedly(box, words, rounds, reset))
    if words[0] != "log":
        figures += f"   JSON{time_repeatedly(box, [*words, '--json'], rounds, reset)}"
    print_row(command, figures)


def print_table(box, title, commands, rounds):
    print(title)
    for command in commands:
        print_command(box, command, rounds)
