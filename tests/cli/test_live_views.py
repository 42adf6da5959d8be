"""status --line and --watch, wait's progress, activity and log."""

import re
import threading

import pytest

from support.model import bash, call, fail, say, silence, stall
from support.sandbox import until
from support.terminal import Terminal

ESCAPE = re.compile(r"\x1b\[\d*[A-Za-z]|\r")


def test_the_line_counts_the_waves_in_flight_and_is_otherwise_empty(quick):
    assert quick.run("status", "--line").stdout == ""
    quick.run("dispatch", "old", "a=hello", "--wait", "60")
    hang = quick.model.script(silence()).brief
    quick.run("dispatch", "w", "done=hello", f"b={hang}", f"c={hang}", f"dead={hang}")
    quick.run("wait", "w", "done")
    quick.run("kill", "w", "dead")
    assert quick.run("status", "--line").stdout == "lanes: 2 running · 1 settled · 1 failed\n"
    quick.run("kill", "w")
    assert quick.run("status", "--line").stdout == ""


def test_activity_tells_a_tool_from_a_wait_a_stream_and_a_retry(box):
    box.settings(retry={"baseDelayMs": 600_000})
    steps = {"tool": bash("sleep 600"), "wait": silence(), "text": stall("So"), "retry": fail(503)}
    box.run(
        "dispatch",
        "w",
        *(f"{name}={box.model.script(step).brief}" for name, step in steps.items()),
        "--tools",
        "bash",
    )
    expected = [r"bash: sleep 600", "waiting for the model", "writing", r"retry 1/3: 503.*"]

    def activities_match():
        lanes = box.json("status", "w")["lanes"]
        return all(
            re.fullmatch(rf"{what} \([1-9]\d*s\)", lane["activity"]) for what, lane in zip(expected, lanes, strict=True)
        )

    until(activities_match)
    with Terminal(box, "status", "w", columns=50) as terminal:
        assert "bash: sleep 600" in terminal.finish()


def test_columns_align_and_fit_and_colour_needs_a_terminal(quick):
    wide = quick.model.script(call("read", {"path": "日本語" * 40}), say("ok")).brief
    quick.run(
        "dispatch",
        "w",
        f"a={wide}",
        f"longer-name={quick.model.script(fail(401)).brief}",
        "--wait",
        "60",
        code=1,
    )
    first, second, _ = quick.run("status", "w").stdout.splitlines()
    assert first.index("completed") == second.index("model_error") and first.index("$") == second.index("$")
    assert "\x1b" not in first
    with Terminal(quick, "status", "w", columns=140) as terminal:
        text = terminal.finish()
    assert "\x1b[32mcompleted\x1b[0m" in text
    assert 135 < max(len(line) + len(re.findall("[日本語]", line)) for line in ESCAPE.sub("", text).split("\n")) <= 140
    with Terminal(quick, "status", "w", env={"NO_COLOR": "1"}) as terminal:
        assert "\x1b" not in terminal.finish()


def test_watch_and_wait_redraw_in_place_until_the_wave_ends(quick):
    quick.configure(pollMs=100)
    go = threading.Event()
    quick.dispatch(say("ok", before=go))
    with Terminal(quick, "status", "w", "--watch") as watch, Terminal(quick, "wait", "w") as wait:
        for terminal in (watch, wait):
            terminal.expect("\x1b[2A", times=2)
        go.set()
        for terminal in (watch, wait):
            last_frame = terminal.finish().rpartition("\x1b[J")[2]
            assert "w: 1 completed" in last_frame and "running" not in last_frame


@pytest.mark.slow
def test_log_is_a_readable_transcript(box):
    steps = [
        fail(503),
        bash("echo hi", "Let me ", "see."),
        call("read", {"path": "nope"}),
        say("All ", "done."),
    ]
    script = box.dispatch(*steps, flags=["--tools", "bash,read"])
    box.ended()
    lines = box.run("log", "w", "a").stdout.splitlines()
    assert f"> {script.brief}" in lines
    starts = [
        "! 503",
        "· retrying",
        "| Let me see.",
        "→ bash: echo hi",
        "  ok: hi",
        "→ read: nope",
        "  failed: ENOENT",
    ]
    starts += ["| All done.", "a  completed"]
    assert [line[: len(start)] for line, start in zip(lines[-len(starts) :], starts, strict=True)] == starts


def test_log_follows_a_lane_to_its_end_and_repeats_nothing(box):
    go = threading.Event()
    box.dispatch(say("Streamed ", "words.", after=go))
    with Terminal(box, "log", "w", "a", "--follow") as terminal:
        terminal.expect("Streamed words.")
        go.set()
        text = terminal.finish()
    assert text.count("Streamed words.") == 1 and "completed" in text.splitlines()[-1]
