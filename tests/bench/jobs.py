"""Two whole jobs beside pi-subagents, each called for by a real pi. All times are taken at the model."""

import shlex
import shutil
import threading
import time
from statistics import median

from support import toolchain
from support.model import bash, call, say
from support.rpc import Session
from support.sandbox import until

from .common import BARE_PI, commit_files, install, sandboxes, workflow

PATIENCE = 600  # seconds
FILES, WORKTREES = 20_000, 8
WIDTH, JOBS, MODEL_SECONDS = 24, 4, 2


def dispatch(box, lanes, flags):
    words = shlex.join(f"l{number}={lane.brief}" for number, lane in enumerate(lanes))
    return bash(f"pmd dispatch w{len(box.model.scripts)} {words} {flags}")


def prompt(box, *calls):
    """Start a parent whose model makes these calls, and give its session and its script."""
    parent, session = box.model.script(*calls, say("Done.")), Session(box, "--no-session")
    time.sleep(1)  # for its extensions to come to rest
    session.send(type="prompt", message=parent.brief)
    return session, parent


def finish(box, session, parent, lanes):
    """Give the time of the parent's first request after the last answer: bg_wait may return before that."""
    until(lambda: all(lane.answered_at for lane in lanes), PATIENCE)
    last = max(lane.answered_at[0] for lane in lanes)
    heard = until(lambda: [moment for moment in parent.asked_at[len(parent.steps) - 1 :] if moment > last], PATIENCE)
    session.close()
    until(lambda: not box.processes(), PATIENCE)
    return heard[0]


def equip(boxes):
    install(boxes["pmd"])
    boxes["pi-subagents"].settings(packages=[str(toolchain.peer())])


def report(title, runs):
    figures = {name: median(seconds) for name, seconds in runs.items()}
    cells = (f"{name} {figure:.2f} s ({figure / figures['pi-subagents']:.2f})" for name, figure in figures.items())
    print(f"  {title:28}", "   ".join(cells), flush=True)


def in_worktrees(box, name):
    """Seconds until the dispatch returns, and until every lane has asked the model."""
    answer = threading.Event()
    lanes = [box.model.script(say("pong", before=answer)) for _ in range(WORKTREES)]
    if name == "pmd":
        calls = dispatch(box, lanes, "--worktree"), bash(f"pmd collect w{len(box.model.scripts)} --wait")
    else:
        calls = workflow([lane.brief for lane in lanes], worktree=True), call("bg_wait", {})
    session, parent = prompt(box, *calls)
    until(lambda: all(lane.requests for lane in lanes), PATIENCE)
    answer.set()
    finish(box, session, parent, lanes)
    if name == "pmd":
        box.start("release", "--all").communicate(timeout=PATIENCE)
    return parent.asked_at[1] - parent.answered_at[0], max(lane.asked_at[0] for lane in lanes) - parent.answered_at[0]


def one_checkout(box):
    began = time.monotonic()
    box.git("worktree", "add", "-q", "--detach", box.root / "plain")
    took = time.monotonic() - began
    box.git("worktree", "remove", box.root / "plain")
    return took


def worktree(rounds=1):
    print(f"{WORKTREES} lanes in worktrees of {FILES:,} files (and the ratio to pi-subagents)", flush=True)
    with sandboxes(["pi-subagents", "pmd"]) as boxes:
        equip(boxes)
        commit_files(boxes["pmd"], FILES)
        shutil.copytree(boxes["pmd"].project, boxes["pi-subagents"].project, dirs_exist_ok=True)
        for box in boxes.values():
            box.git("status")  # as in a checkout in use, the index knows the files' times
        runs, checkouts = {name: [] for name in boxes}, []
        for _ in range(rounds):
            checkouts.append(one_checkout(boxes["pmd"]))
            for name, box in boxes.items():
                runs[name].append(in_worktrees(box, name))
    for index, title in enumerate(["dispatch returns", "all lanes are at work"]):
        report(title, {name: [run[index] for run in results] for name, results in runs.items()})
    print(f"  {'one git worktree add':28} {median(checkouts):.2f} s\n")


def at_a_pace(box, name):
    """Seconds from the parent's call until its first request after the last answer."""
    lanes = [box.model.script(say("pong", delay=MODEL_SECONDS)) for _ in range(WIDTH)]
    briefs = [lane.brief for lane in lanes]
    calls = {
        "pi-subagents": [workflow(briefs, options={"globalConcurrencyLimit": JOBS}), call("bg_wait", {})],
        "xargs": [bash(f"printf '%s\\0' {shlex.join(briefs)} | xargs -0 -n1 -P{JOBS} {BARE_PI} >/dev/null")],
        "pmd": [dispatch(box, lanes, f"--jobs {JOBS} --wait")],
    }[name]
    session, parent = prompt(box, *calls)
    heard = finish(box, session, parent, lanes)
    assert [len(lane.answered_at) for lane in lanes] == [1] * WIDTH, parent.transcript()
    # The model's own count would include the parent's requests.
    spans = [(lane.asked_at[0], lane.asked_at[0] + MODEL_SECONDS) for lane in lanes]
    peak = max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
    assert peak <= JOBS, f"{name} had {peak} requests at once"
    return heard - parent.answered_at[0], peak


def wide(rounds=1):
    print(f"{WIDTH} lanes, {JOBS} at a time, on a model that takes {MODEL_SECONDS} s", flush=True)
    with sandboxes(["pi-subagents", "xargs", "pmd"]) as boxes:
        equip(boxes)
        runs = {name: [] for name in boxes}
        for _ in range(rounds):
            for name, box in boxes.items():
                runs[name].append(at_a_pace(box, name))
    report("until all answers are back", {name: [run[0] for run in results] for name, results in runs.items()})
    peaks = (f"{name} {max(run[1] for run in results)}" for name, results in runs.items())
    print(f"  {'most requests at once':28}", "   ".join(peaks) + "\n")
