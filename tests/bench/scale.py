"""pmd's commands on small and large inputs, through the launcher. Large streams repeat the real pi's turns."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median

from support.model import bash, call, fail, say, silence
from support.sandbox import until, write
from support.toolchain import ROOT

from .common import commit_files, install, sandboxes

BASELINE = [sys.executable, "-c", "import argparse, json"]
NODE_SCAN = """
let rest = "";
for await (const chunk of (await import("node:fs")).createReadStream(process.argv[1], "utf8")) {
  const lines = chunk.split("\\n");
  lines[0] = rest + lines[0];
  rest = lines.pop();
  for (const line of lines) JSON.parse(line);
}"""
# A child's peak memory starts at its parent's size, so a small process must be the parent.
TIMER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))"""


def timed(box, argv, repeats=1):
    """Median milliseconds, and peak megabytes."""
    runs = [box.call([sys.executable, "-Sc", TIMER, *argv]).stdout.split() for _ in range(repeats)]
    assert {code for _, _, code in runs} <= {"0", "1", "3"}, argv
    return 1000 * median(float(run[0]) for run in runs), max(float(run[1]) for run in runs)


def table(box, title, *calls, repeats):
    print(title)
    for words in calls:
        formats = [[]] if words.startswith("log") else [[], ["--json"]]
        results = [timed(box, [*box.command, *words.split(), *flags], repeats) for flags in formats]
        row(words, results)


def row(title, results):
    print(f"  {title:24}" + "   JSON".join(f"{ms:8.0f} ms {mb:4.0f} MB" for ms, mb in results), flush=True)


def table_row_with_reset(box, words, reset, rounds):
    """For a command that changes what it works on."""
    results = []
    for flags in ([], ["--json"]):
        runs = []
        for _ in range(rounds):
            runs.append(timed(box, [*box.command, *words.split(), *flags]))
            reset()
        results.append(tuple(map(median, zip(*runs))))
    row(words, results)


def cpu_seconds(pid):
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def live_lanes(box, rounds):
    scripts = [box.model.script(call("ls", {}), silence()) for _ in range(8)]
    box.run("dispatch", "w", *(f"l{number}={script.brief}" for number, script in enumerate(scripts)))
    until(lambda: all(len(script.requests) == 2 for script in scripts))
    time.sleep(2)
    table(box, "8 live lanes", "status w", "status --line", "log w l0", repeats=3 * rounds)
    argvs = [BASELINE, [*box.command, "status", "w"], [sys.executable, box.root / "pmd.py", "status", "w"]]
    runs = [[timed(box, argv)[0] for argv in argvs] for _ in range(10 * rounds)]
    baseline, launched, lone = map(median, zip(*runs))
    print(f"  status against `import argparse, json` ({baseline:.0f} ms): {launched / baseline:.2f}x,", end=" ")
    print(f"and {lone / baseline:.2f}x as a lone file")
    idlers = {"supervisor": box.pids("w-l0")[0]}
    idlers |= {words: box.start(*words.split()).pid for words in ("wait w", "status --watch", "log w l0 --follow")}
    time.sleep(1)
    before = {name: cpu_seconds(pid) for name, pid in idlers.items()}
    time.sleep(5)
    print(
        "  idle, % of a core:", {name: round((cpu_seconds(pid) - before[name]) * 20, 2) for name, pid in idlers.items()}
    )


def wake_up(box, rounds):
    delays = []
    for number in range(2 * rounds):
        go = threading.Event()
        script = box.dispatch(say("ok", before=go), wave=f"w{number}")
        waiter = box.start("wait", f"w{number}")
        until(lambda script=script: script.requests)
        go.set()
        waiter.stdout.read()
        delays.append(time.time() - box.record(f"w{number}-a")["endedAt"])
    print(f"wait returns {1000 * median(delays):.1f} ms after the lane's end (at worst {1000 * max(delays):.1f})")


def dispatch(box, wave, scripts, *flags):
    """Run a wave to its end, and give the milliseconds that dispatch took."""
    lanes = [f"l{number}={script.brief}" for number, script in enumerate(scripts)]
    took = timed(box, [*box.command, "dispatch", wave, *lanes, *flags])[0]
    box.spawn([*box.command, "wait", wave, "--wait-sec", "900"], stdout=subprocess.DEVNULL).wait()
    return took


def suspect_lanes(box, rounds):
    for size in (4, 40):
        took = dispatch(box, "w", [box.model.script(say("Half of", finish="length"), silence()) for _ in range(size)])
        title = f"{size} suspect lanes, dispatched in {took:.0f} ms"
        table(box, title, "status w", "wait w", "collect w --print", "kill w", repeats=rounds)
        table_row_with_reset(box, "resume w", lambda: discard_all_but(box, "w"), rounds)
        discard_all_but(box, None)


def discard_all_but(box, spared):
    for wave in {path.name.removesuffix("-manifest.json") for path in box.work.glob("*-manifest.json")} - {spared}:
        box.run("kill", wave)
        box.run("release", wave, "--force")


def unapply_files(box):
    box.git("reset", "-q", "--hard")
    box.git("clean", "-qfd")


def changes(box, rounds):
    commit_files(box, 2000)
    for size in (3, 30):
        edits = [f"echo more | tee -a d{number}/f[0-4].txt > d{number}/new.txt" for number in range(size)]
        dispatch(box, "w", [box.model.script(bash(edit), say("ok")) for edit in edits], "--worktree", "--tools", "bash")
        table(box, f"{size} changes of 6 files among 2,000", "collect w", "status", repeats=rounds)
        refs = box.git("for-each-ref", "--format=update %(refname) %(objectname)", "refs/pmd")

        def unapply(refs=refs):
            assert len(box.git("status", "--porcelain").splitlines()) == 6 * refs.count("/result")
            unapply_files(box)
            box.git("update-ref", "--stdin", stdin=refs)

        table_row_with_reset(box, "apply w", unapply, rounds)
        box.run("apply", "w")
        row("release --all", [timed(box, [*box.command, "release", "--all"])])
        assert not box.files()
        unapply_files(box)


def old_waves(box, rounds):
    box.run("dispatch", "seed", "a=hello", "b=hello", "--wait", "60")
    seed = {path.name: path.read_bytes() for path in box.work.glob("seed[-.]*")}
    box.run("release", "seed")
    commit_files(box, 10)

    def restore():
        assert not box.files()
        for name, content in seed.items():
            for number in range(size):
                (box.work / name.replace("seed", f"w{number}")).write_bytes(
                    content.replace(b'"seed"', b'"w%d"' % number)
                )

    for size in (50, 500, 5000):
        restore()
        repeats = 1 if size == 5000 else rounds
        table(box, f"{size} old waves of 2 lanes", "status", "status --line", "status w7", repeats=repeats)
        if size == 5000:
            one_more_wave(box)
        row("release --all", [timed(box, [*box.command, "release", "--all"])])
        if size < 5000:
            restore()
            row("release --all --json", [timed(box, [*box.command, "release", "--all", "--json"])])


def one_more_wave(box):
    scripts = [box.model.script(bash("echo text > new.txt"), say("ok")), box.model.script(fail(401))]
    print(f"  {'dispatch --worktree':24}{dispatch(box, 'new', scripts, '--worktree', '--tools', 'bash'):8.0f} ms")
    for words in ("collect new", "apply new", "resume new --json"):
        row(words, [timed(box, [*box.command, *words.split()])])
    for path in box.work.glob("new*-manifest.json"):
        box.run("kill", wave := path.name.removesuffix("-manifest.json"))
        box.run("release", wave, "--force")


def stream(box, title, steps, rounds):
    box.dispatch(*steps)
    box.ended()
    path = box.work / "w-a.events.jsonl"
    data = path.read_bytes()
    first, last = data.index(b'{"type":"turn_start"}', data.index(b'"turn_end"')), data.rindex(b'{"type":"turn_start"}')
    for size, commands, repeats in ((10**8, ["collect w --print", "log w a"], rounds), (10**9, [], 1)):
        with path.open("wb") as file:
            file.writelines([data[:first], *[data[first:last]] * (size // (last - first)), data[last:]])
            os.fsync(file.fileno())
        table(box, f"{title}, {path.stat().st_size / 1e6:.0f} MB", "status w", *commands, repeats=repeats)
        node = timed(box, ["node", "--input-type=module", "-e", NODE_SCAN, path], repeats)[0]
        status = timed(box, [*box.command, "status", "w"], repeats)[0]
        print(f"  Node parses every line in {node:.0f} ms: status is {node / status:.1f}x as fast")


def tool_results(box, rounds):
    write(box.project / "code.py", (ROOT / "pmd.py").read_bytes()[20_000:68_000].decode(errors="ignore"))
    stream(box, "tool results", [*[call("read", {"path": "code.py"}, "Reading.")] * 2, say("ok")], rounds)


def deltas(box, rounds):
    words = [word + " " for word in (ROOT / "LICENSE").read_text().split()] * 6
    stream(box, "deltas", [*[call("ls", {}, *words)] * 2, say("ok")], rounds)


def long_answer(box, rounds):
    box.settings(compaction={"enabled": False})
    box.dispatch(say(*['A line of "prose" for a long answer.\n' * 2700] * 100))
    box.ended()
    table(box, "a 10 MB answer", "status w", "collect w --print", "log w a", repeats=rounds)


def part(*jobs):
    def main(rounds=3):
        for job in jobs:
            with sandboxes([job]) as boxes:
                install(boxes[job])
                job(boxes[job], rounds)
        print()

    return main


PARTS = {
    "live": part(live_lanes, wake_up),
    "resume": part(suspect_lanes),
    "apply": part(changes),
    "waves": part(old_waves),
    "streams": part(tool_results, deltas, long_answer),
}
