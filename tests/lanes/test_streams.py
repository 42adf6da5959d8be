"""Odd event streams, made by editing one that the real pi wrote."""

import json
import random
import sys

import pytest

from support.model import bash, call, say
from support.sandbox import write

JUNK = [
    b"not json",
    b"\xff\xfe\0",
    b"[1, 2]",
    b"[" * 100_000,
    b'{"type": 5}',
    b'{"type":"from_the_future","message":{"role":"assistant"}}',
    b'{"type":"message_end","message":null}',
    b'{"type":"entry_appended","entry":{"type":"custom","customType":"pmd-guard"}}',
    b'{"type":"entry_appended","entry":{"type":"usage","usage":{"input":"9","output":NaN,"cost":[]}}}',
    b'{"type":"tool_execution_end","toolCallId":[],"result":7}',
]
PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=-3); print(r.getrusage(-1).ru_maxrss)"


def facts(lane):
    return {key: lane[key] for key in ("outcome", "turns", "usage", "toolErrors")}


@pytest.fixture
def stream(box):
    box.dispatch(call("read", {"path": "nope"}), say("the answer"))
    box.clean = facts(box.ended())
    return box.work / "w-a.events.jsonl"


def test_junk_lines_and_a_torn_tail_change_nothing(box, stream):
    lines = stream.read_bytes().splitlines()
    stream.write_bytes(b"".join(b"\n".join([line, *JUNK, b""]) for line in lines) + b'{"type":"turn_st')
    assert facts(box.lane()) == box.clean and box.artifact() == "the answer"
    assert "the answer" in box.run("log", "w", "a").stdout


@pytest.mark.slow
def test_keys_in_another_order_change_nothing(box, stream):
    events = map(json.loads, stream.read_bytes().splitlines())
    stream.write_text("".join(json.dumps(event, sort_keys=True) + "\n" for event in events))
    assert facts(box.lane()) == box.clean and box.artifact() == "the answer"


@pytest.mark.slow
def test_separators_and_lone_surrogates_in_an_answer_survive(box):
    box.dispatch(say("a\u2028b\x85c\ud83dd"))
    assert box.artifact() == "a\u2028b\x85c?d"
    assert "| a\ufffdb" in box.run("log", "w", "a").stdout


@pytest.mark.slow
@pytest.mark.parametrize("bulk", ["the answer", "ENOENT"], ids=["in the answer", "in a tool's result"])
def test_a_50_mb_line_is_read_in_little_memory(box, stream, bulk):
    dice = random.Random(1)
    text = "".join(dice.choices(["word " * 9, '"', "\\", "\n", "é", "\x01", '"usage":'], k=5000))
    text *= 50_000_000 // len(json.dumps(text, ensure_ascii=False))
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].encode()
    lines = stream.read_bytes().splitlines(keepends=True)
    big = (b'{"type":"message_end"', b'{"type":"tool_execution_end"', b'{"type":"agent_end"')
    stream.write_bytes(
        b"".join(line.replace(bulk.encode(), escaped) if line.startswith(big) else line for line in lines)
    )
    assert facts(box.lane()) == box.clean
    box.run("setup")
    box.call([box.agent / "bin/pmd", "--version"])  # or the peak would be the compiler's
    peak = int(box.call(["python3", "-c", PEAK, box.agent / "bin/pmd", "status", "w"]).stdout)
    assert peak * (1 if sys.platform == "darwin" else 1024) < 30e6
    assert box.artifact() == (text if bulk == "the answer" else "the answer")
    stream.unlink()


@pytest.mark.slow
def test_usage_of_a_message_that_never_ended_counts_once(box, stream):
    usage = {"input": 5, "output": 7, "cost": {"total": 1}}
    update = {"type": "message_update", "usage": usage, "assistantMessageEvent": {"type": "text_start"}}
    with stream.open("a") as file:
        file.write('{"type":"turn_start"}\n' + (json.dumps(update, separators=",:") + "\n") * 5000)
    lane = box.lane()
    assert lane["usage"]["output"] == box.clean["usage"]["output"] + 7 and lane["outcome"] != "completed"


@pytest.mark.slow
def test_long_tool_results_are_told_apart_from_failures(box):
    write(box.project / "tricky.txt", '\\"é\x01,"isError":false\n' * 1000)
    box.dispatch(bash("cat tricky.txt"), bash("cat tricky.txt; false"), say("ok"), flags=["--tools", "bash"])
    assert box.ended()["toolErrors"] == 1
    assert [line[:6] for line in box.run("log", "w", "a").stdout.splitlines() if line[:2] == "  "] == [
        "  ok: ",
        "  fail",
    ]


@pytest.mark.slow
def test_a_chatty_command_does_not_fill_the_disk(box):
    box.dispatch(bash("for i in $(seq 40); do seq 9000; sleep 0.1; done"), say("ok"), flags=["--tools", "bash"])
    box.ended()
    assert 1 <= (box.work / "w-a.events.jsonl").read_text().count('{"type":"tool_execution_update"') <= 3
