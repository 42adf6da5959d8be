"""Two whole jobs beside pi-subagents, each called for by a real pi. All times are taken at the model."""

import shlex
import shutil
import threading
import time
from statistics import median

from support.model import bash, say
from support.sandbox import until

from .boxes import PATIENCE, commit_files, install_peer, install_pmd, sandboxes
from .parent import BARE_PI, PEER, PEER_WAIT, Parent, dispatch, new_wave_name, workflow
from .timing import print_row

WORKTREES = 8
JOBS = 4
MODEL_SECONDS = 2


def report(title, runs, key):
    figures = {name: median(run[key] for run in results) for name, results in runs.items()}
    cells = [f"{name} {figure:.2f} s ({figure / figures[PEER]:.2f})" for name, figure in figures.items()]
    print_row(title, "   ".join(cells))


def calls_for_worktrees(name, briefs):
    if name == PEER:
        return [workflow(briefs, worktree=True), PEER_WAIT]
    wave = new_wave_name()
    return [dispatch(wave, briefs, "--worktree"), bash(f"pmd collect {wave} --wait")]


def in_worktrees(box, name):
    """Seconds until the dispatch returns, and until every lane has asked the model."""
    answer = threading.Event()
    lanes = [box.model.script(say("pong", before=answer)) for _ in range(WORKTREES)]
    parent = Parent(box, calls_for_worktrees(name, [lane.brief for lane in lanes]))
    until(lambda: all(lane.requests for lane in lanes), PATIENCE)

    answer.set()
    parent.hear_from(lanes)
    parent.close()
    if name == "pmd":
        box.start("release", "--all").communicate(timeout=PATIENCE)

    return {
        "returned": parent.script.asked_at[1] - parent.called_at,
        "at work": max(lane.asked_at[0] for lane in lanes) - parent.called_at,
    }


def one_checkout(box):
    began = time.monotonic()
    box.git("worktree", "add", "-q", "--detach", box.root / "plain")
    took = time.monotonic() - began
    box.git("worktree", "remove", box.root / "plain")
    return took


def compare_worktrees(boxes, files, rounds):
    print(f"{WORKTREES} lanes in worktrees of {files:,} files (and the ratio to {PEER})", flush=True)
    commit_files(boxes["pmd"], files)
    shutil.copytree(boxes["pmd"].project, boxes[PEER].project, dirs_exist_ok=True)
    for box in boxes.values():
        box.git("status")  # as in a checkout in use, the index knows the files' times

    runs = {name: [] for name in boxes}
    checkouts = []
    for _ in range(rounds):
        checkouts.append(one_checkout(boxes["pmd"]))
        for name, box in boxes.items():
            runs[name].append(in_worktrees(box, name))

    report("dispatch returns", runs, "returned")
    report("all lanes are at work", runs, "at work")
    print_row("one git worktree add", f"{median(checkouts):.2f} s")


def worktree(rounds=1, sizes=(20_000,)):
    """Starting 8 lanes in worktrees of N files, beside pi-subagents."""
    for files in sizes:
        with sandboxes([PEER, "pmd"]) as boxes:
            install_peer(boxes[PEER])
            install_pmd(boxes["pmd"])
            compare_worktrees(boxes, files, rounds)


def calls_for_a_pace(name, briefs):
    if name == PEER:
        return [workflow(briefs, options={"globalConcurrencyLimit": JOBS}), PEER_WAIT]
    if name == "xargs":
        return [bash(f"printf '%s\\0' {shlex.join(briefs)} | xargs -0 -n1 -P{JOBS} {BARE_PI} >/dev/null")]
    return [dispatch(new_wave_name(), briefs, "--jobs", str(JOBS), "--wait")]


def most_at_once(lanes):
    """The model's own count would include the parent's requests."""
    starts = [lane.asked_at[0] for lane in lanes]

    def open_at(moment):
        return sum(start <= moment < start + MODEL_SECONDS for start in starts)

    return max(map(open_at, starts))


def at_a_pace(box, name, width):
    """Seconds from the parent's call until its first request after the last answer."""
    lanes = [box.model.script(say("pong", delay=MODEL_SECONDS)) for _ in range(width)]
    parent = Parent(box, calls_for_a_pace(name, [lane.brief for lane in lanes]))
    heard_at = parent.hear_from(lanes)
    parent.close()

    assert all(len(lane.answered_at) == 1 for lane in lanes), parent.script.transcript()
    peak = most_at_once(lanes)
    assert peak <= JOBS, f"{name} had {peak} requests at once"
    return {"seconds": heard_at - parent.called_at, "peak": peak}


def compare_paces(boxes, width, rounds):
    print(f"{width} lanes, {JOBS} at a time, on a model that takes {MODEL_SECONDS} s", flush=True)
    runs = {name: [] for name in boxes}
    for _ in range(rounds):
        for name, box in boxes.items():
            runs[name].append(at_a_pace(box, name, width))

    report("until all answers are back", runs, "seconds")
    peaks = [f"{name} {max(run['peak'] for run in results)}" for name, results in runs.items()]
    print_row("most requests at once", "   ".join(peaks))


def wide(rounds=1, sizes=(24,)):
    """N lanes, four at a time, beside pi-subagents and xargs."""
    with sandboxes([PEER, "xargs", "pmd"]) as boxes:
        install_peer(boxes[PEER])
        install_pmd(boxes["pmd"])
        for width in sizes:
            compare_paces(boxes, width, rounds)
