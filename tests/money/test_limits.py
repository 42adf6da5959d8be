"""The guard stops a lane at its turn, cost or time limit, and asks for a checkpoint."""

import threading

import pytest

from support.model import REPLY_COST, bash, call, fail, say, silence
from support.sandbox import until

WORK = bash("echo x >> turns")
NOTES = say("Checkpoint: half done.")


def turns_run(box):
    return len((box.project / "turns").read_text().split())


def limited(box, *steps, limit, checkpoint=NOTES):
    script = box.dispatch(*steps, flags=["--tools", "bash", *limit.split()], checkpoint=checkpoint)
    return script, box.ended()


@pytest.mark.slow
def test_the_turn_limit_is_exact_and_ends_in_a_checkpoint(each_pi):
    script, lane = limited(each_pi, fail(503), WORK, limit="--max-turns 3")
    assert (lane["state"], lane["outcome"], turns_run(each_pi)) == ("settled", "turn_limit", 3)
    assert len(script.requests) == 1 + 3 + 1
    [result] = each_pi.json("collect", "w", "--print", code=1)["lanes"]
    assert result["suspect"] and "half done" in result["text"] and "limit of 3 turns" in result["text"]


@pytest.mark.slow
@pytest.mark.parametrize("defiance", [WORK, call("no_such_tool", {})], ids=["a real tool", "an unknown tool"])
def test_a_model_that_ignores_the_request_gets_no_further_turn(each_pi, defiance):
    script, lane = limited(each_pi, WORK, WORK, defiance, limit="--max-turns 2", checkpoint=None)
    assert (lane["outcome"], turns_run(each_pi), len(script.requests)) == ("turn_limit", 2, 3)


@pytest.mark.slow
def test_an_answer_on_the_last_allowed_turn_is_completed(each_pi):
    _, lane = limited(each_pi, WORK, say("real"), limit=f"--max-turns 2 --max-cost {REPLY_COST * 1.5}")
    assert lane["outcome"] == "completed" and each_pi.artifact() == "real"


@pytest.mark.slow
def test_a_slow_input_handler_of_the_users_does_not_lose_the_checkpoint(each_pi):
    each_pi.extension('pi.on("input", () => new Promise((done) => setTimeout(done, 300)));')
    _, lane = limited(each_pi, WORK, limit="--max-turns 1")
    assert lane["outcome"] == "turn_limit" and "half done" in each_pi.artifact()


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["--max-turns 2", f"--max-cost {REPLY_COST * 1.5}"])
def test_turns_that_an_extension_adds_count_too(each_pi, limit):
    each_pi.extension("""let left = 8;
        pi.on("agent_end", () => { if (left-- > 0) pi.sendUserMessage("Go on", {deliverAs: "followUp"}); });""")
    script, lane = limited(each_pi, say("Some text."), limit=limit)
    assert len(script.requests) == 2 and lane["outcome"].endswith("_limit") and "Some text." in each_pi.artifact()


@pytest.mark.slow
def test_the_cost_limit_stops_the_turn_that_reaches_it(each_pi):
    _, lane = limited(each_pi, WORK, limit=f"--max-cost {REPLY_COST * 2.5}")
    assert (lane["outcome"], turns_run(each_pi)) == ("cost_limit", 3)


def test_the_cost_limit_counts_what_status_counts(box):
    box.extension("""
        const usage = {input: 0, output: 0, cacheRead: 0, cacheWrite: 0, totalTokens: 0, cost: {total: 1}};
        pi.on("tool_result", () => { pi.appendUsage({kind: "x", provider: "p", model: "m", usage}); return {usage}; });
    """)
    _, lane = limited(box, WORK, limit="--max-cost 4")
    assert (lane["outcome"], turns_run(box)) == ("cost_limit", 2)
    assert lane["usage"]["cost"] == pytest.approx(4 + 3 * REPLY_COST)


@pytest.mark.slow
def test_a_busy_lane_is_asked_for_a_checkpoint_before_its_deadline(each_pi):
    _, lane = limited(each_pi, bash("sleep 0.5"), limit="--deadline 60 --grace 56")
    assert (lane["state"], lane["outcome"]) == ("settled", "timeout")
    assert "half done" in each_pi.artifact()


@pytest.mark.slow
@pytest.mark.parametrize("stuck", [bash("sleep 600"), silence()], ids=["in a tool", "on a silent model"])
def test_a_stuck_lane_is_interrupted_in_time_for_a_checkpoint(each_pi, stuck):
    _, lane = limited(each_pi, WORK, stuck, limit="--deadline 13 --grace 7")
    assert (lane["state"], lane["outcome"], lane["toolErrors"]) == ("settled", "timeout", 0)
    text = each_pi.artifact()
    assert "half done" in text
    assert ("## Interrupted tool calls\n- bash: sleep 600" in text) == bool(stuck.calls)


@pytest.mark.slow
def test_an_answer_that_ends_in_the_first_half_of_the_grace_is_completed(each_pi):
    _, lane = limited(each_pi, say(*"x" * 45, pace=0.2), limit="--deadline 60 --grace 59")
    assert lane["outcome"] == "completed" and each_pi.artifact() == "x" * 45


@pytest.mark.slow
def test_a_slow_compaction_after_the_answer_does_not_displace_it(box):
    box.settings(compaction={"keepRecentTokens": 1})
    box.model.unscripted.steps = [say("summary", before=threading.Event())]
    _, lane = limited(box, WORK, say("real", prompt_tokens=127_000), limit="--deadline 9 --grace 3")
    assert box.model.unscripted.requests and lane["outcome"] == "completed" and box.artifact() == "real"


@pytest.mark.slow
def test_the_hard_deadline_holds_when_no_checkpoint_comes(box):
    _, lane = limited(box, bash("sleep 600", "Starting."), limit="--deadline 9 --grace 3", checkpoint=silence())
    assert (lane["state"], lane["cause"], lane["outcome"]) == ("failed", "deadline", "timeout")
    assert "Starting." in box.artifact()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "outcome", "message"),
    [
        ("'export default ('", "configuration_error", "Failed to load extension"),
        ("pmd.GUARD.replace('this.turns +=', 'nothing.turns +=')", "process_error", "pmd's guard failed"),
        ("'export default function () {}'", "process_error", "without pmd's guard"),
    ],
    ids=["cannot load", "throws", "does nothing"],
)
def test_a_broken_guard_fails_the_lane_rather_than_lose_its_limits(each_pi, sabotage, outcome, message):
    each_pi.patch_pmd(f"pmd.GUARD = {sabotage}")
    _, lane = limited(each_pi, WORK, limit="--max-turns 2")
    assert (lane["state"], lane["outcome"]) == ("failed", outcome)
    assert message in lane["error"]
    until(lambda: not each_pi.processes())
