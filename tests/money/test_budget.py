"""Once a wave's budget is spent, no lane calls the model again."""

import threading

import pytest

from support.model import REPLY_COST, bash, call, say
from support.sandbox import PATIENCE, until


def test_eight_lanes_overdraw_the_budget_by_no_more_than_the_turns_under_way(each_pi):
    box = each_pi
    go = threading.Event()
    scripts = [box.model.script(call("ls", {}, "Looking.", before=go), checkpoint=say("Paid for.")) for _ in range(8)]
    briefs = [f"l{number}={script.brief}" for number, script in enumerate(scripts)]
    box.run("dispatch", "w", *briefs, "--jobs", 4, "--budget", 1.99 * REPLY_COST)
    until(lambda: all(script.requests for script in scripts[:4]))
    go.set()

    wave = box.json("wait", "w", code=1)
    assert [lane["outcome"] for lane in wave["lanes"]] == ["cost_limit"] * 8
    assert sum(len(script.requests) for script in scripts) <= 5
    assert "partial" not in wave["usage"]

    checkpoint = box.artifact()
    assert "Looking." in checkpoint
    assert "budget" in checkpoint


def test_the_last_turn_runs_its_tools_and_is_neither_summarised_nor_lost(each_pi):
    box = each_pi
    box.settings(compaction={"keepRecentTokens": 1})
    steps = [bash("true"), bash("echo the fact is $((6 * 7))", prompt_tokens=127_000)]
    script = box.dispatch(*steps, flags=["--tools", "bash", "--budget", 1, "--max-turns", 2])
    assert box.ended()["outcome"] == "turn_limit"
    assert len(script.requests) == 2
    assert box.model.unscripted.requests == []

    box.settings(compaction={"enabled": False})
    sequel = box.model.script(say("Finished."), brief="Continue")
    box.run("resume", "w", "--wait", PATIENCE)
    assert "the fact is 42" in sequel.transcript()


@pytest.mark.slow
def test_a_failed_request_is_not_retried_once_another_lane_has_spent_the_budget(box):
    go = threading.Event()
    failing = box.model.script(say(status=503, before=go))
    spender = box.model.script(lambda _: until(lambda: failing.requests) and say("Done."))
    box.run("dispatch", "w", f"a={failing.brief}", f"b={spender.brief}", "--budget", REPLY_COST / 2)
    box.run("wait", "w", "b")
    go.set()
    assert box.ended()["outcome"] == "cost_limit"
    assert len(failing.requests) == 1
