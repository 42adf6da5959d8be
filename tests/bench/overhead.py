"""The same job, done by a real pi through pi-subagents, through pmd, and with bare background pis.

The parent's model calls for a dispatch, then for the results. The lanes' model holds its one-word
answers until every lane has asked and memory has been read. All times are taken at the model.
"""

import json
import math
import shlex
import threading
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from support.model import bash, call, say, text_of
from support.sandbox import until

from .boxes import install_peer, install_pmd, sandboxes
from .parent import BARE_PI, PEER, PEER_WAIT, SETTLE, Parent, dispatch, new_wave_name, workflow

FLOOR = "bare pi"
MEASURES = {
    "first": "dispatch until every lane's first request, ms",
    "notice": "last answer until the parent's next request, ms",
    "memory": "memory for each lane beyond bare pi (PSS), MB",
    "returned": "characters returned for one-word answers",
    "dispatch": "dispatch call until it returns, ms",
    "prompt": "characters added to each request",
}
BEYOND_THE_FLOOR = ("memory", "prompt")


def with_bare_pi(box, briefs):
    fifo = shlex.quote(str(box.root / "ended"))  # its reader wakes when the last pi has closed it
    box.shell(f"rm -f {fifo}; mkfifo {fifo}")
    starts = [f"{BARE_PI} {shlex.quote(brief)} </dev/null >/dev/null 2>&1 3<>{fifo} &\n" for brief in briefs]
    return [bash("".join(starts)), bash(f"cat {fifo}")]


def with_peer(box, briefs):
    if len(briefs) == 1:
        return [call("subagent", {"agent": "delegate", "task": briefs[0], "async": True}), PEER_WAIT]
    return [workflow(briefs), PEER_WAIT]


def with_pmd(box, briefs):
    wave = new_wave_name()
    return [dispatch(wave, briefs), bash(f"pmd wait {wave} >/dev/null; pmd collect {wave} --print")]


def in_one_call(box, briefs):
    return [dispatch(new_wave_name(), briefs, "--wait", "300")]


CONTENDERS = {
    FLOOR: with_bare_pi,
    PEER: with_peer,
    "pmd": with_pmd,
    "pmd --wait": in_one_call,
    "lone file": with_pmd,
}


def equip(boxes):
    install_peer(boxes[PEER])
    for name in ("pmd", "pmd --wait", "lone file"):
        install_pmd(boxes[name])

    lone = boxes["lone file"]
    (lone.agent / "bin/pmd").unlink()
    (lone.bin / "pmd").symlink_to(lone.root / "pmd.py")


def pss_mb(pid):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    kilobytes = rollup.partition("\nPss:")[2].split()[0]
    return int(kilobytes) / 1024


def memory_without(box, parent):
    try:
        return sum(pss_mb(pid) for pid in box.processes() if pid != parent.session.process.pid)
    except OSError, IndexError:  # a passing process has ended
        return None


def figures_of(script, lanes):
    """What the model's record of the parent and its lanes shows."""
    calls = len(script.steps) - 1
    called_at = script.answered_at[0]
    all_asked_at = max(lane.asked_at[0] for lane in lanes)
    all_answered_at = max(lane.answered_at[0] for lane in lanes)
    replies = [message for message in script.requests[-1]["messages"][2:] if message["role"] != "assistant"]

    figures = {
        "first": 1000 * (all_asked_at - called_at),
        "notice": 1000 * (script.asked_at[calls] - all_answered_at),
        "returned": sum(len(text_of(reply)) for reply in replies),
        "dispatch": 1000 * (script.asked_at[1] - called_at),
        "prompt": len(json.dumps(script.requests[0])),
    }
    if calls == 1:  # the one call waits too
        figures["dispatch"] = math.nan
    return figures


def one_run(box, name, size):
    answer = threading.Event()
    ask_for_results = threading.Event()
    lanes = [box.model.script(say("pong", before=answer)) for _ in range(size)]
    start, *waits = CONTENDERS[name](box, [lane.brief for lane in lanes])
    calls = [start, *(replace(wait, before=ask_for_results) for wait in waits)]

    parent = Parent(box, calls)
    until(lambda: all(lane.requests for lane in lanes))
    until(lambda: len(parent.script.requests) == len(calls))
    time.sleep(SETTLE)
    memory = until(lambda: memory_without(box, parent))

    ask_for_results.set()
    time.sleep(SETTLE)
    answer.set()
    until(lambda: len(parent.script.requests) > len(calls))
    if name != FLOOR:
        # pi-subagents goes on sending notices after bg_wait has returned, and the answers are in the last.
        until(lambda: parent.script.transcript().count("pong") >= size)
    parent.close()

    return figures_of(parent.script, lanes) | {"memory": memory / size}


def medians(runs, key):
    figures = {name: median(run[key] for run in runs[name]) for name in CONTENDERS}
    if key in BEYOND_THE_FLOOR:
        return {name: figure - figures[FLOOR] for name, figure in figures.items()}
    return figures


def print_line(title, cells):
    print(f"{title:50}", *(f"{cell:>15}" for cell in cells), flush=True)


def report(size, runs):
    print_line(f"{size} lanes (and the ratio to {PEER})", CONTENDERS)
    for key, title in MEASURES.items():
        figures = medians(runs, key)
        print_line(title, [f"{figure:.1f} ({figure / figures[PEER]:.2f})" for figure in figures.values()])

    firsts = medians(runs, "first")
    ratios = [f"{first / firsts[FLOOR]:.2f}" for first in firsts.values()]
    print_line(f"the first request, as a ratio to {FLOOR}", ratios)


def compare(rounds=3, sizes=(1, 8)):
    """Time, memory and characters that a wave of N lanes adds, beside pi-subagents and bare pi."""
    with sandboxes(CONTENDERS) as boxes:
        equip(boxes)
        for name, box in boxes.items():
            one_run(box, name, 1)  # to warm the caches

        for size in sizes:
            runs = {name: [] for name in CONTENDERS}
            for _ in range(rounds):
                for name, box in boxes.items():
                    runs[name].append(one_run(box, name, size))
            report(size, runs)
