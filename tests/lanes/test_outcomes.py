"""pi exits 0 on most failures. None of them may read as a success."""

import os
import signal

import pytest

from support.model import REPLY_COST, call, fail, say, silence, stall
from support.sandbox import until, write

LOOK = call("ls", {"path": "."}, "Let me look.")


def ending(lane):
    return lane["state"], lane["cause"], lane["outcome"]


@pytest.mark.parametrize(
    ("steps", "outcome", "error"),
    [
        pytest.param([fail(401)], "model_error", "401", id="a 401"),
        pytest.param([fail(503)], "model_error", "503", id="exhausted retries"),
        pytest.param([say("Half an", finish=None)], "model_error", "finish_reason", id="a cut stream"),
        pytest.param([say("Half an", finish="length")], "incomplete", "cut short", id="the token limit"),
        pytest.param([LOOK, say(" \n")], "incomplete", "empty", id="narration but no answer"),
    ],
)
def test_a_lane_without_a_whole_answer_is_suspect(each_pi, steps, outcome, error):
    each_pi.dispatch(*steps)
    [lane] = each_pi.json("wait", "w", code=1)["lanes"]
    assert ending(lane) == ("settled", None, outcome)
    assert error in lane["error"]


@pytest.mark.slow
def test_a_retry_that_succeeds_is_no_turn_and_leaves_no_error(each_pi):
    each_pi.dispatch(fail(503), fail(503), say("fine"))
    lane = each_pi.ended()
    assert (lane["outcome"], lane["turns"], lane["error"]) == ("completed", 1, None)


@pytest.mark.slow
def test_the_hard_deadline_holds_with_no_dispatcher(box):
    box.dispatch(silence(), flags=["--deadline", "2", "--grace", "0"])
    assert ending(box.ended()) == ("failed", "deadline", "timeout")


@pytest.mark.slow
def test_a_pi_that_dies_has_crashed(box):
    script = box.dispatch(stall("So far"))
    until(lambda: script.requests)
    os.kill(box.lane()["pid"], signal.SIGKILL)
    lane = box.ended()
    assert ending(lane) == ("failed", "crashed", "process_error") and "signal 9" in lane["error"]


@pytest.mark.slow
def test_a_lane_is_starting_until_the_header_and_overdue_past_its_deadline(box):
    box.program("pi", "trap '' TERM; while [ ! -e done ]; do sleep 0.1; done")
    box.configure(killGraceMs=60_000)
    box.dispatch(flags=["--deadline", "1"])
    until(lambda: box.lane()["overdue"])
    assert box.lane()["state"] == "starting"
    write(box.project / "done", "")


@pytest.mark.slow
def test_a_pi_that_cannot_be_executed_failed_to_spawn(box):
    write(box.root / "broken", "#!/no/such/interpreter\n").chmod(0o755)
    box.run("dispatch", "w", "a=hello", "--pi-bin", box.root / "broken")
    lane = box.ended()
    assert ending(lane) == ("failed", "spawn", "process_error") and "broken" in lane["error"]


@pytest.mark.slow
def test_a_lane_that_fails_to_spawn_does_not_stop_the_others(box):
    good = {"name": "good", "brief": box.model.script(say("fine")).brief}
    bad = {"name": "bad", "brief": "hello", "model": "x" * 3_000_000}  # too long for exec
    started = box.json("dispatch", "--spec", write(box.root / "spec", {"wave": "w", "lanes": [bad, good]}), code=1)
    assert started["lanes"][0]["pid"] is None and "too long" in started["lanes"][0]["spawnError"]
    assert [lane["outcome"] for lane in box.json("wait", "w", code=1)["lanes"]] == [
        "process_error",
        "completed",
    ]


@pytest.mark.slow
def test_usage_includes_tools_extensions_and_compaction(box):
    box.settings(compaction={"keepRecentTokens": 1})
    box.extension("""
        const usage = (n) => ({input: n, output: 0, cacheRead: 0, cacheWrite: 0, totalTokens: n, cost: {total: n}});
        pi.on("tool_result", () => {
          pi.appendUsage({kind: "test", provider: "p", model: "m", usage: usage(1)});
          return {usage: usage(2)};
        });""")
    box.dispatch(LOOK, say("done", prompt_tokens=127_200))
    lane, summaries = box.ended(), len(box.model.unscripted.requests)
    assert summaries > 0 and lane["outcome"] == "completed"
    assert lane["usage"]["input"] == 800 + 127_000 + 3 + 800 * summaries
    assert lane["usage"]["cost"] == pytest.approx((2 + summaries) * REPLY_COST + 1.262 + 3)


def test_warnings_and_failed_tool_calls_show_on_a_completed_lane(box):
    box.extension('console.error("Warning: something is stale");')
    box.dispatch(call("read", {"path": "missing.txt"}), say("done"))
    lane = box.ended()
    assert (lane["outcome"], lane["toolErrors"]) == ("completed", 1) and "is stale" in lane["errTail"]
    for text in (box.run("status", "w").stdout, box.run("collect", "w").stdout):
        assert "1 tool error (read: ENOENT" in text and "stderr: Warning: something is stale" in text
