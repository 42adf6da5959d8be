"""The same job, done by a real pi through pi-subagents, through pmd, and with bare background pis.

The parent's model calls for a dispatch, then for the results. The lanes' model holds its one-word
answers until every lane has asked and memory has been read. All times are taken at the model.
"""

import json
import shlex
import threading
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from support import toolchain
from support.model import bash, call, say, text_of
from support.rpc import Session
from support.sandbox import until

from .common import BARE_PI, install, sandboxes, workflow

SETTLE = 1  # seconds for processes to reach their resting size, and for a wait to be in place
MEASURES = {
    "first": "dispatch until every lane's first request, ms",
    "notice": "last answer until the parent's next request, ms",
    "memory": "memory for each lane beyond bare pi (PSS), MB",
    "returned": "characters returned for one-word answers",
    "dispatch": "dispatch call until it returns, ms",
    "prompt": "characters added to each request",
}


def with_floor(box, briefs):
    lane = BARE_PI + " {} </dev/null >/dev/null 2>&1"
    fifo = shlex.quote(str(box.root / "ended"))  # its reader wakes when the last pi has closed it
    starts = "".join(lane.format(shlex.quote(brief)) + f" 3<>{fifo} &\n" for brief in briefs)
    box.shell(f"rm -f {fifo}; mkfifo {fifo}")
    return bash(starts), bash(f"cat {fifo}")


def with_pmd(box, briefs):
    install(box)
    wave = f"w{len(box.model.scripts)}"
    lanes = shlex.join(f"l{number}={brief}" for number, brief in enumerate(briefs))
    return bash(f"pmd dispatch {wave} {lanes}"), bash(f"pmd wait {wave} >/dev/null; pmd collect {wave} --print")


def in_one_call(box, briefs):
    dispatch, _ = with_pmd(box, briefs)
    return bash(dispatch.calls[0][1]["command"] + " --wait 300"), None


def with_lone_file(box, briefs):
    calls = with_pmd(box, briefs)
    (box.agent / "bin/pmd").unlink()
    (box.bin / "pmd").symlink_to(box.root / "pmd.py")
    return calls


def with_peer(box, briefs):
    box.settings(packages=[str(toolchain.peer())])
    if len(briefs) == 1:
        return call("subagent", {"agent": "delegate", "task": briefs[0], "async": True}), call("bg_wait", {})
    return workflow(briefs), call("bg_wait", {})


CONTENDERS = {
    "bare pi": with_floor,
    "pi-subagents": with_peer,
    "pmd": with_pmd,
    "pmd --wait": in_one_call,
    "lone file": with_lone_file,
}


def memory_mb(pids):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(rollup.partition("\nPss:")[2].split()[0]) for rollup in rollups) / 1024


def one_run(box, contender, size):
    answer, ask_for_results = threading.Event(), threading.Event()
    lanes = [box.model.script(say("pong", before=answer)) for _ in range(size)]
    dispatch, wait = contender(box, [lane.brief for lane in lanes])
    calls = [dispatch, replace(wait, before=ask_for_results)] if wait else [dispatch]
    parent = box.model.script(*calls, say("Done."))
    session = Session(box, "--no-session")
    time.sleep(SETTLE)
    session.send(type="prompt", message=parent.brief)
    until(lambda: all(lane.requests for lane in lanes) and len(parent.requests) == len(calls))
    time.sleep(SETTLE)
    memory = until(lambda: memory_without(box, session.process.pid))
    ask_for_results.set()
    time.sleep(SETTLE)
    answer.set()
    until(lambda: len(parent.requests) > len(calls))
    # pi-subagents goes on sending notices after bg_wait has returned, and the answers are in the last.
    until(lambda: contender is with_floor or parent.transcript().count("pong") >= size)
    session.close()
    until(lambda: not box.processes())
    messages = parent.requests[-1]["messages"][2:]
    return {
        "first": 1000 * (max(lane.asked_at[0] for lane in lanes) - parent.answered_at[0]),
        "notice": 1000 * (parent.asked_at[len(calls)] - max(lane.answered_at[0] for lane in lanes)),
        "memory": memory / size,
        "returned": sum(len(text_of(message)) for message in messages if message["role"] != "assistant"),
        "dispatch": 1000 * (parent.asked_at[1] - parent.answered_at[0]) if wait else float("nan"),
        "prompt": len(json.dumps(parent.requests[0])),
    }


def memory_without(box, parent):
    try:
        return memory_mb(pid for pid in box.processes() if pid != parent)
    except (OSError, IndexError):  # a passing process has ended
        return None


def report(size, runs):
    print(f"{f'{size} lanes (and the ratio to pi-subagents)':50}", *(f"{name:>15}" for name in CONTENDERS))
    for key, title in MEASURES.items():
        figures = [median(run[key] for run in runs[name]) for name in CONTENDERS]
        if key in ("memory", "prompt"):
            figures = [figure - figures[0] for figure in figures]
        print(f"{title:50}", *(f"{figure:8.1f} ({figure / figures[1]:.2f})" for figure in figures))
    firsts = [median(run["first"] for run in runs[name]) for name in CONTENDERS]
    print(f"{'the first request, as a ratio to bare pi':50}", *(f"{first / firsts[0]:15.2f}" for first in firsts))
    print(flush=True)


def main(rounds=3):
    with sandboxes(CONTENDERS) as boxes:
        for name, contender in CONTENDERS.items():
            one_run(boxes[name], contender, 1)  # to warm the caches
        for size in (1, 8):
            runs = {name: [] for name in CONTENDERS}
            for _ in range(rounds):
                for name, contender in CONTENDERS.items():
                    runs[name].append(one_run(boxes[name], contender, size))
            report(size, runs)
