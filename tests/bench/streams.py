"""The commands on large event streams, which repeat a turn of the real pi's."""

import os
from statistics import median

from support.model import call, say
from support.sandbox import PMD, write
from support.toolchain import ROOT

from .boxes import installed
from .timing import print_table, time_program, time_repeatedly

TURN_START = b'{"type":"turn_start"}'
READERS = ["status w", "collect w --print", "log w a"]
LARGEST_TO_PRINT = 100  # megabytes; beyond this, only status is timed, and once
NODE_SCAN = """
let rest = "";
for await (const chunk of (await import("node:fs")).createReadStream(process.argv[1], "utf8")) {
  const lines = chunk.split("\\n");
  lines[0] = rest + lines[0];
  rest = lines.pop();
  for (const line of lines) JSON.parse(line);
}"""


def inflate(path, events, size):
    """Write these events, with the second turn repeated to fill this many bytes."""
    start = events.index(TURN_START, events.index(b'"turn_end"'))
    end = events.rindex(TURN_START)
    turn = events[start:end]
    with path.open("wb") as file:
        file.write(events[:start])
        file.writelines([turn] * (size // len(turn)))
        file.write(events[end:])
        os.fsync(file.fileno())


def print_stream(box, title, path, commands, rounds):
    print_table(box, f"{title}, {path.stat().st_size / 1e6:.0f} MB", commands, rounds)
    scan = ["node", "--input-type=module", "-e", NODE_SCAN, path]
    node = median(time_program(box, scan).ms for _ in range(rounds))
    status = time_repeatedly(box, ["status", "w"], rounds).ms
    print(f"  Node parses every line in {node:.0f} ms: status is {node / status:.1f} times as fast")


def print_streams(box, title, turn, rounds, sizes):
    box.dispatch(turn, turn, say("ok"))
    box.ended()
    path = box.work / "w-a.events.jsonl"
    events = path.read_bytes()

    for megabytes in sizes:
        inflate(path, events, megabytes * 10**6)
        if megabytes <= LARGEST_TO_PRINT:
            print_stream(box, title, path, READERS, rounds)
        else:
            print_stream(box, title, path, ["status w"], 1)


def tool_results(rounds=3, sizes=(100, 1000)):
    """Reading N MB of events that are mostly tool results."""
    code = PMD.read_bytes()[20_000:68_000].decode(errors="ignore")
    with installed() as box:
        write(box.project / "code.py", code)
        print_streams(box, "tool results", call("read", {"path": "code.py"}, "Reading."), rounds, sizes)


def deltas(rounds=3, sizes=(100, 1000)):
    """Reading N MB of events that are mostly single words."""
    words = [word + " " for word in (ROOT / "LICENSE").read_text().split()] * 6
    with installed() as box:
        print_streams(box, "deltas", call("ls", {}, *words), rounds, sizes)


def long_answer(rounds=3):
    """Reading an answer of 10 MB."""
    chunk = 'A line of "prose" for a long answer.\n' * 2700
    with installed() as box:
        box.settings(compaction={"enabled": False})
        box.dispatch(say(*[chunk] * 100))
        box.ended()
        print_table(box, "a 10 MB answer", READERS, rounds)
