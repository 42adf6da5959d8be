"""The commands on live and on suspect lanes, with the real pi."""

import sys
import threading
import time
from pathlib import Path
from statistics import median

from support.model import call, say, silence
from support.sandbox import until

from .boxes import discard_waves, installed, lane_words, wait_for
from .timing import print_command, print_row, print_table, time_pmd, time_program

BASELINE = "import argparse, json"
IDLE_SECONDS = 5


def print_start_up(box, rounds):
    programs = {
        "baseline": [sys.executable, "-c", BASELINE],
        "launcher": [*box.command, "status", "w"],
        "lone file": [sys.executable, box.root / "pmd.py", "status", "w"],
    }
    times = {name: [] for name in programs}
    for _ in range(rounds):
        for name, argv in programs.items():
            times[name].append(time_program(box, argv).ms)

    baseline = median(times.pop("baseline"))
    print(f"status, against the {baseline:.0f} ms of `{BASELINE}`")
    for name, milliseconds in times.items():
        print_row(name, f"{median(milliseconds) / baseline:.2f} times as long")


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    nanoseconds = sum(int(thread.read_text().split()[0]) for thread in threads)
    return nanoseconds / 1e9


def print_idling(box):
    supervisor, _ = box.pids("w-l0")
    idlers = {"supervisor": supervisor}
    for command in ("wait w", "status --watch", "log w l0 --follow"):
        idlers[command] = box.start(*command.split()).pid
    time.sleep(1)

    before = {name: cpu_seconds(pid) for name, pid in idlers.items()}
    time.sleep(IDLE_SECONDS)
    print("While nothing happens")
    for name, pid in idlers.items():
        share = (cpu_seconds(pid) - before[name]) / IDLE_SECONDS
        print_row(name, f"{share:.2%} of a core")


def live(rounds=3):
    """status and log on 8 live lanes, and what waiting costs."""
    with installed() as box:
        scripts = [box.model.script(call("ls", {}), silence()) for _ in range(8)]
        box.run("dispatch", "w", *lane_words(script.brief for script in scripts))
        until(lambda: all(len(script.requests) == 2 for script in scripts))
        time.sleep(2)

        print_table(box, "8 live lanes", ["status w", "status --line", "log w l0"], 3 * rounds)
        print_start_up(box, 10 * rounds)
        print_idling(box)


def wake_up_ms(box, wave):
    answer = threading.Event()
    script = box.dispatch(say("ok", before=answer), wave=wave)
    waiter = box.start("wait", wave)
    until(lambda: script.requests)

    answer.set()
    waiter.stdout.read()
    woke_at = time.time()
    return 1000 * (woke_at - box.record(f"{wave}-a")["endedAt"])


def wake(rounds=6):
    """How soon wait returns after a lane's end."""
    with installed() as box:
        delays = [wake_up_ms(box, f"w{number}") for number in range(rounds)]
    print(f"wait returns {median(delays):.1f} ms after the lane's end (at worst {max(delays):.1f})")


def print_suspect(box, size, rounds):
    scripts = [box.model.script(say("Half of", finish="length"), silence()) for _ in range(size)]
    cost = time_pmd(box, "dispatch", "w", *lane_words(script.brief for script in scripts))
    wait_for(box, "w")

    title = f"{size} suspect lanes, dispatched in {cost.ms:.0f} ms"
    print_table(box, title, ["status w", "wait w", "collect w --print", "kill w"], rounds)
    print_command(box, "resume w", rounds, reset=lambda: discard_waves(box, "w-*"))


def suspect(rounds=3, sizes=(4, 40)):
    """The commands on N suspect lanes, and resuming them."""
    for size in sizes:
        with installed() as box:
            print_suspect(box, size, rounds)
