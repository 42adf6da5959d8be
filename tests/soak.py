"""`make soak`: hundreds of lanes on the real pi, each with a random fault and one right ending."""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support.checkouts import Gate, files
from support.model import bash, fail, say, silence, stall
from support.sandbox import Sandbox, is_alive, kill_and_wait, ps_field, until, write
from support.wires import messages_of

# Faults that only an extension can stage. The brief says which lane gets one.
EXTENSION = r"""
pi.on("input", ({ text }) => {
  if (text.includes("lingers")) setInterval(() => {}, 1000);
  if (text.includes("junk")) pi.on("turn_start", () => process.stderr.write("\x1b[2Jwarning\n"));
  if (text.includes("junk")) pi.on("session_shutdown", () => fs.writeSync(1, '\nnot json\n{"type":"turn_st'));
});"""
STRAYS = """
sleep 900 >/dev/null 2>&1 & echo $! >> ~/strays
nohup sh -c 'trap "" TERM; exec sleep 900' >/dev/null 2>&1 & echo $! >> ~/strays
python3 -c 'import os; os.setsid(); os.execlp("sleep", "sleep", "900")' >/dev/null 2>&1 & echo $! >> ~/strays
"""
BARE_STRAY = "env -i sleep 900 >/dev/null 2>&1 & echo $! >> ~/strays"
# Stops a lane in one of its steps, for as long as the file that asks for that is there.
HOLD = """
hold="$HOME/holds/$(basename "${PWD%/*}")-$1"
if [ -e "$hold" ]; then echo $$ > "$hold"; fi
while [ -e "$hold" ]; do sleep 0.2; done
exec cat"""
# A job's lanes, by their items. The second rival conflicts with the first, and two claims fail the check.
ITEMS = ["rival one", "rival two", "claim one", "claim two", "Plain $(x)", "plain (X)"]
SENT_BACK = ["rival two", "claim two"]
JOB = """
mkdir -p job
if [ -e "job/$PMD_ITEM" ]; then
  perl -ni -e 'print unless /^[<=>|]{7}/' rivals.txt
  rm -f "$PMD_ITEM.claim"
  exit
fi
case "$PMD_ITEM" in
  rival*) echo "$PMD_ITEM" >> rivals.txt ;;
  claim*) echo "$PMD_ITEM" > "$PMD_ITEM.claim" ;;
esac
echo "$PMD_ITEM" > "job/$PMD_ITEM"
"""
JOB_CHECK = 'test ! -e ~/flaky && test "$(ls | grep -c claim$)" -le 1'
LONGEST_WAVE = 900  # seconds
ANSWER = "ANSWER \u2028 of the lane"


class Fault(NamedTuple):
    outcome: str  # or several, where a race decides
    steps: list  # the model's replies, after one that plants strays
    strike: str = ""  # what is done to the lane once it is held, or else once its last reply is under way
    options: tuple = ()
    keeps: str = ANSWER  # what its artifact must hold
    held_in: str = ""  # a step
    sealed: bool = False  # whether its patch must hold its work


def faults_of_steps(hard):
    """Of lanes that take every step."""
    steps = {"worktree": True, "prepare": STRAYS + "hold prepare", "check": STRAYS + "hold check | grep -q ANSWER"}
    work = bash("echo WORK > work.sealed")

    def fault(outcome, strike="", held_in="", last=None, keeps=ANSWER, **options):
        early = held_in in ("worktree", "prepare") or "prepare" in options
        options = tuple((steps | options).items())
        keeps = "" if early and keeps == ANSWER else keeps
        return Fault(outcome, [work, last or say(ANSWER)], strike, options, keeps, held_in, sealed=not early)

    table = {
        "checked": fault("completed"),
        "prepare fails": fault("configuration_error", prepare=STRAYS + "expr 600 + 66; false", keeps="666"),
        "check fails": fault("check_failed", check=STRAYS + "false"),
        "prepare hangs": fault("timeout", held_in="prepare", **dict(hard)),
        "check hangs": fault("timeout", held_in="check", **dict(hard)),
        "pi killed in a worktree": fault("process_error", "pi", last=stall(ANSWER)),
    }
    for step in ("worktree", "prepare", "", "seal", "check"):
        place = {"held_in": step} if step else {"last": stall(ANSWER)}
        table[f"killed in {step or 'pi'}"] = fault("aborted", "kill kill", **place)
        table[f"orphaned in {step or 'pi'}"] = fault("process_error", "supervisor", **place)
    return table


def faults(deadline):
    hard = (("deadlineSec", deadline), ("checkpointGraceSec", 0))
    soft = (("deadlineSec", deadline + 12), ("checkpointGraceSec", 20))
    return faults_of_steps(hard) | {
        "clean": Fault("completed", [bash(BARE_STRAY), say(ANSWER)]),
        "lingers": Fault("completed", [say(ANSWER)]),
        "junk": Fault("completed", [say(ANSWER)]),
        "chatty": Fault("completed", [bash("for i in $(seq 9); do seq 9999; sleep 0.1; done"), say(ANSWER)]),
        "retried": Fault("completed", [fail(503), fail(503), say(ANSWER)]),
        "unauthorized": Fault("model_error", [fail(401)], keeps="Planting"),
        "truncated": Fault("incomplete", [say(ANSWER, finish="length")]),
        "misconfigured": Fault("configuration_error", [], options=(("tools", "reed"),), keeps="reed"),
        "turn limit": Fault("turn_limit", [bash("true")], options=(("maxTurns", 3),)),
        "stuck tool": Fault("timeout", [bash("sleep 900")], options=soft),
        "hard deadline": Fault("timeout", [stall(ANSWER)], options=hard),
        "racing kills": Fault("aborted", [stall(ANSWER)], "kill kill"),
        "pi killed": Fault("process_error", [bash(BARE_STRAY), stall(ANSWER)], "pi"),
        "both killed": Fault("process_error", [stall(ANSWER)], "supervisor pi"),
        "orphan killed": Fault("aborted process_error", [stall(ANSWER)], "supervisor kill kill"),
        "orphaned": Fault("process_error", [stall(ANSWER)], "supervisor"),
    }


def supervisor_above(pid):
    """The furthest ancestor that is a fork of the dispatcher."""
    found = None
    while pid > 1:
        found = pid if " dispatch --spec " in ps_field(pid, "command") else found
        pid = int(ps_field(pid, "ppid"))
    return found


def strike(box, wave, name, fault):
    stem, blows, hold = f"{wave}-{name}", fault.strike.split(), box.root / f"holds/{name}-{fault.held_in}"
    if fault.held_in:
        pids = {"supervisor": supervisor_above(int(until(hold.read_text, LONGEST_WAVE)))}
    else:
        until(lambda: b"ANSWER" in (box.work / f"{stem}.events.jsonl").read_bytes(), LONGEST_WAVE)
        pids = dict(zip(["supervisor", "pi"], box.pids(stem), strict=True))
    kill_and_wait(*(pids[blow] for blow in blows if blow in pids))
    kills = [box.start("kill", wave, name) for blow in blows if blow == "kill"]
    if fault.held_in == "seal":  # nothing interrupts that step
        until(lambda: not kills or (box.work / f"{stem}.kill").exists())
        hold.unlink()
    for kill in kills:
        kill.communicate()


def judge(result, kind, fault, script, totals):
    text, patch = (Path(result[key]).read_text("utf-8") if result.get(key) else "" for key in ("artifact", "patch"))
    wrong = result["outcome"] not in fault.outcome.split() or any(each["model"] != "two" for each in script.requests)
    lost = fault.keeps not in text or (fault.outcome == "completed" and text != ANSWER)
    undone = fault.sealed != ("+WORK" in patch)
    totals.update({"lanes": 1, "wrong states": wrong, "lost answers": lost, "lost work": undone})
    if wrong or lost or undone:
        print(f"{result['name']} ({kind}): {result}\n{text}")


def run_wave(box, wave, size, dice, totals):
    chosen, lanes, pace = {}, [], dice.choice([{}, {"jobs": max(2, size // 3)}])
    for number, (kind, fault) in enumerate(dice.sample(list(faults(deadline=20 + size).items()), size)):
        name, script = f"l{number}", box.model.script(bash(STRAYS, "Planting"), *fault.steps, checkpoint=say(ANSWER))
        chosen[name] = kind, fault, script
        lanes.append({"name": name, "brief": f"{script.brief} {kind}", "tools": "bash", **dict(fault.options)})
        write(box.root / f"holds/{name}-{fault.held_in}", "")
    box.run("dispatch", "--spec", write(box.root / "spec", {"wave": wave, "lanes": lanes, **pace}))
    waiter = box.start("wait", wave, "--wait-sec", LONGEST_WAVE)
    struck = {name: fault for name, (_, fault, _) in chosen.items() if fault.strike}
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(lambda name: strike(box, wave, name, struck[name]), struck))
    waiter.communicate()
    racers = [box.start("collect", wave, "--json") for _ in range(2)]
    for result in [json.loads(racer.communicate()[0]) for racer in racers][0]["lanes"]:
        judge(result, *chosen[result["name"]], totals)


def run_queue(box, wave, dice, totals):
    """Strike lanes that work, stand by or wait under --jobs. The rest must get their turns, and only those."""
    go, fates = threading.Event(), {}
    scripts = {f"l{number}": box.model.script(say(ANSWER, before=go)) for number in range(8)}
    box.run("dispatch", wave, *(f"{name}={script.brief}" for name, script in scripts.items()), "--jobs", 2)
    until(lambda: scripts["l0"].requests and scripts["l1"].requests)
    orphan = dice.choice(list(scripts)[:4])  # those that have a pi
    kill_and_wait(box.pids(f"{wave}-{orphan}")[0])
    fates[orphan] = "process_error"
    for name in dice.sample(sorted(scripts.keys() - fates), 2):
        box.run("kill", wave, name)
        fates[name] = "aborted"
    spared = [script for name, script in scripts.items() if name not in fates]
    until(lambda: spared[0].requests and spared[1].requests)
    box.run("wait", wave, orphan, code=1)
    totals["wrong states"] += sum(bool(script.requests) for script in spared[2:])
    go.set()
    for result in box.json("collect", wave, "--wait", 150, code=None)["lanes"]:
        outcome = fates.get(result["name"], "completed")
        judge(result, "queued", Fault(outcome, [], keeps=""), scripts[result["name"]], totals)


def run_cut_dispatch(box, wave, dice, totals):
    """SIGKILL a dispatcher in mid-flight. What it started must still be killable and releasable."""
    brief = box.model.script(silence()).brief
    flags = dice.choice([[], ["--worktree"]]) + dice.choice([[], ["--jobs", 2]])
    dispatcher = box.start("dispatch", wave, *(f"l{number}={brief}" for number in range(8)), *flags)
    until(lambda: box.files())
    time.sleep(dice.uniform(0, 0.01))
    dispatcher.kill()
    dispatcher.wait()
    for lane in box.json("kill", wave, code=None).get("lanes", []):
        totals.update({"wrong states": lane["cause"] not in ("killed", "spawn")})
    box.run("collect", wave, code=None)
    totals["dispatchers killed"] += 1


def expect(totals, failure, holds, detail):
    totals[failure] += not holds
    if not holds:
        print(f"{failure}: {detail}")


def do_item(request):
    if messages_of(request)[-1]["role"] == "tool":
        return say(ANSWER)
    return bash(STRAYS + JOB)


def start_job(box, wave, gate, dice, totals):
    """Run a lane for each item while the check is flaky, then check again. Give the lanes' names by item."""
    script = box.model.script(do_item)
    flags = ["--tools", "bash", "--worktree", "--check", f"{STRAYS}{gate.command}; {JOB_CHECK}"]
    flags += dice.choice([[], ["--jobs", 2]])
    flaky = write(box.root / "flaky", "")
    box.run("dispatch", wave, "--each", script.brief, *ITEMS, *flags, "--wait", LONGEST_WAVE, code=1)
    flaky.unlink()

    requests = len(script.requests)
    lanes = box.json("check", wave, code=None)["lanes"]
    expect(totals, "wrong states", all(lane["outcome"] == "completed" for lane in lanes), lanes)
    expect(totals, "wrong states", len(script.requests) == requests, "check called the model")
    totals["lanes"] += len(lanes)
    return {lane["item"]: lane["name"] for lane in lanes}


def interrupt_apply(box, wave, gate, dice, totals):
    """Stop an `apply` in the middle of its check, before anything has passed."""
    before = files(box.project)
    gate.shut()
    applier = box.start("apply", wave)
    gate.reached()
    applier.send_signal(dice.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP]))
    applier.communicate()
    expect(totals, "lost work", files(box.project) == before, "an interrupted apply changed the checkout")

    with suppress(AssertionError):  # a stray that ignores SIGTERM gets its grace
        until(lambda: not box.processes(), patience=20)
    end_leftovers(box, wave, totals)
    gate.open()
    gate.arrivals.unlink()
    totals["applies interrupted"] += 1


def land_job(box, wave, names, totals):
    """Apply what passes, send the conflict and the red merge back, and apply those. Give the second wave."""
    reports = box.json("apply", wave, code=1)["lanes"]
    left_out = [report["name"] for report in reports if not report["applied"]]
    expect(totals, "wrong states", left_out == [names[item] for item in SENT_BACK], reports)

    resumed = box.json("resume", wave, "--wait", LONGEST_WAVE)
    expect(totals, "wrong states", [lane["name"] for lane in resumed["lanes"]] == left_out, resumed)
    totals["lanes"] += len(resumed["lanes"])

    box.run("apply", wave)
    landed = files(box.project)
    expect(totals, "lost work", all(f"job/{item}" in landed for item in ITEMS), landed)
    expect(totals, "lost work", sorted(landed["rivals.txt"].splitlines()) == ITEMS[:2], landed)
    return resumed["wave"]


def run_job(box, wave, dice, totals):
    """Take one job from --each to --undo, with strays planted by every run of the check."""
    gate = Gate(box)
    names = start_job(box, wave, gate, dice, totals)
    write(box.project / "mine.txt", str(dice.random()))  # so that no check has passed on any merge
    before = files(box.project)
    interrupt_apply(box, wave, gate, dice, totals)
    second_wave = land_job(box, wave, names, totals)

    box.run("apply", second_wave, "--undo")
    box.run("apply", wave, *(names[item] for item in ITEMS if item not in SENT_BACK), "--undo")
    expect(totals, "lost work", files(box.project) == before, files(box.project))
    box.run("release", second_wave, "--force")


def end_leftovers(box, wave, totals):
    strays = box.root / "strays"
    strays.touch()
    planted = list(map(int, strays.read_text().split()))
    left = {*box.processes(), *filter(is_alive, planted)}
    kill_and_wait(*left)
    strays.unlink()
    if left:
        print(f"{wave} left the processes", *left)
    totals.update({"strays planted": len(planted), "leftover processes": len(left)})


def clean_up(box, wave, totals):
    end_leftovers(box, wave, totals)
    shutil.rmtree(box.root / "holds", ignore_errors=True)
    box.run("release", wave, "--force")  # nothing stays applied
    left = [*box.files(), *box.root.glob("trees/*"), *box.git("for-each-ref", "refs/pmd").splitlines()]
    if left:
        print(f"{wave} left", *left)
    totals["leftover files"] += len(left)


def prepare(box):
    write(box.agent / "pi-minimal-dispatch.json", {"killGraceMs": 2000, "worktreeDir": str(box.root / "trees")})
    box.settings(defaultModel="two")  # a pi that missed its settings would take the first
    box.extension(EXTENSION)
    box.program("hold", HOLD)
    write(box.project / ".gitattributes", "*.made filter=made\n*.sealed filter=sealed\n")
    write(box.project / "file.made", "text\n")
    write(box.project / "rivals.txt", "")
    box.git("init", "-q")
    box.git("add", ".")
    box.git("commit", "-qm", "Start")
    box.git("config", "filter.made.smudge", "hold worktree")
    box.git("config", "filter.sealed.clean", "hold seal")


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=...")
    parser.add_argument("--lanes", type=int, default=300)
    parser.add_argument("--minutes", type=int, default=20, help="start no wave after this long")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    args = parser.parse_args()
    dice, totals, end = random.Random(args.seed), Counter(), time.monotonic() + 60 * args.minutes
    with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
        box = Sandbox(folder)
        try:
            prepare(box)
            while totals["lanes"] < args.lanes and time.monotonic() < end:
                run_wave(box, "w", dice.choice([4, 16, 32, 32]), dice, totals)
                clean_up(box, "w", totals)
                run_queue(box, "queue", dice, totals)
                clean_up(box, "queue", totals)
                run_cut_dispatch(box, "cut", dice, totals)
                clean_up(box, "cut", totals)
                run_job(box, "job", dice, totals)
                clean_up(box, "job", totals)
                print(f"seed {args.seed}:", ", ".join(f"{n} {what}" for what, n in totals.items()), flush=True)
        finally:
            box.close()
    failures = sum(totals[key] for key in totals if key.startswith(("wrong", "lost", "leftover")))
    if failures:
        sys.exit(1)
    if totals["lanes"] < args.lanes:
        sys.exit(f"Time ran out before {args.lanes} lanes. Give more --minutes, or fewer --lanes.")


if __name__ == "__main__":
    main()
