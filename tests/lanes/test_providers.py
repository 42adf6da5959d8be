"""Each provider has its own ways to end a reply, to mark its text and to cache a prompt."""

import pytest

from support.model import REPLY_COST, call, fail, say
from support.providers import APIS, declare_provider
from support.sandbox import PATIENCE, write
from support.wires import ERROR_EVENT, Block

PLAN = Block("I'll start by reading the tests.", "commentary")
ROUTES = Block('{"routes": 2}', "final_answer")


def half(finish):
    return say("Half an", finish=finish)


EVERY_WIRE = {
    "whole": (say("The answer."), "completed"),
    "empty": (say(), "incomplete"),
    "token-limit": (half("length"), "incomplete"),
    "cut-stream": (half(None), "model_error"),
    "error-event": (half(ERROR_EVENT), "model_error"),
    "bad-request": (fail(400), "model_error"),
}
RESPONSES = {
    "final-answer": (say(ROUTES), "completed"),
    "refusal": (say(Block("I cannot help with that.", refusal=True)), "completed"),  # pi shows it as plain text
    "commentary-only": (say(PLAN), "incomplete"),
    "empty-final-answer": (say(PLAN, Block("", "final_answer")), "incomplete"),
    "final-answer-at-token-limit": (say(ROUTES, finish="length"), "incomplete"),
    "queued": (half("queued"), "incomplete"),
    "in-progress": (half("in_progress"), "incomplete"),
    "content-filter": (half("incomplete.content_filter"), "model_error"),
    "incomplete-for-no-reason": (half("incomplete"), "model_error"),
    "failed": (half("failed"), "model_error"),
    "cancelled": (half("cancelled"), "model_error"),
    "final-answer-in-cut-stream": (say(ROUTES, finish=None), "model_error"),
}
ENDINGS = {
    "chat": {
        "end": (say("The answer.", finish="end"), "completed"),
        "tool-calls-without-a-call": (half("tool_calls"), "incomplete"),
        "content-filter": (half("content_filter"), "model_error"),
        "network-error": (half("network_error"), "model_error"),
        "unknown-reason": (half("novel"), "model_error"),
    },
    "anthropic": {
        "stop-sequence": (say("The answer.", finish="stop_sequence"), "completed"),
        "pause-turn": (half("pause_turn"), "incomplete"),
        "context-window": (half("model_context_window_exceeded"), "incomplete"),
        "tool-use-without-a-call": (half("tool_use"), "incomplete"),
        "refusal": (half("refusal"), "model_error"),
        "sensitive": (half("sensitive"), "model_error"),
        "schema-enforcement-failed": (half("schema_enforcement_failed"), "model_error"),
    },
    "responses": RESPONSES,
    "codex": {
        **RESPONSES,
        "end-turn-true": (say("The answer.", end_turn=True), "completed"),
        "end-turn-false": (say(PLAN.text, end_turn=False), "incomplete"),
        "end-turn-false-after-final-answer": (say(ROUTES, end_turn=False), "incomplete"),
        "end-turn-true-after-commentary": (say(PLAN, end_turn=True), "incomplete"),
    },
}


def run_wave(box, replies):
    """Run a lane for each `name: (wire, reply)`, and give what was collected by name."""
    lanes = [
        {"name": name, "model": declare_provider(box, wire), "brief": box.model.script(reply).brief}
        for name, (wire, reply) in replies.items()
    ]
    spec = write(box.root / "spec.json", {"wave": "w", "lanes": lanes})
    return {lane["name"]: lane for lane in box.json("dispatch", "--spec", spec, "--wait", PATIENCE, code=None)["lanes"]}


def answers(box, reply, wires):
    lanes = run_wave(box, {wire: (wire, reply) for wire in wires})
    return {name: (lane["outcome"], lane["text"].strip()) for name, lane in lanes.items()}


@pytest.mark.slow
@pytest.mark.parametrize("wire", APIS)
def test_only_a_whole_final_answer_completes_a_lane(each_pi, wire):
    endings = EVERY_WIRE | ENDINGS[wire]
    lanes = run_wave(each_pi, {name: (wire, reply) for name, (reply, _) in endings.items()})
    assert {name: lane["outcome"] for name, lane in lanes.items()} == {
        name: outcome for name, (_, outcome) in endings.items()
    }


def test_commentary_is_left_out_of_a_final_answer(each_pi):
    wires = ["responses", "codex"]
    assert answers(each_pi, say(PLAN, ROUTES), wires) == dict.fromkeys(wires, ("completed", ROUTES.text))


@pytest.mark.slow
def test_a_sentence_split_over_text_blocks_arrives_whole(each_pi):
    pieces = ["The API has ", "two rou", "tes", ".\n\nBoth are tested."]
    reply = say(*(Block(piece, "final_answer") for piece in pieces))
    assert answers(each_pi, reply, APIS) == dict.fromkeys(APIS, ("completed", "".join(pieces)))


@pytest.mark.slow
@pytest.mark.parametrize("wire", APIS)
def test_tools_limits_and_costs_work_with_every_provider(each_pi, wire):
    box = each_pi
    write(box.project / "fact.txt", "the fact is 42")
    flags = ["--model", declare_provider(box, wire), "--tools", "read,ls", "--max-turns", "1"]
    script = box.dispatch(call("read", {"path": "fact.txt"}, "Looking."), flags=flags, checkpoint=say("Read it."))
    lane = box.ended()
    assert lane["outcome"] == "turn_limit" and "Read it." in box.artifact()
    assert lane["usage"]["cost"] == pytest.approx(2 * REPLY_COST)
    assert script.tools_offered() == ["ls", "read"]
    assert all(text in script.transcript() for text in ("<cwd>", script.brief, "Looking.", "the fact is 42"))


def without_markers(value):
    if isinstance(value, dict):
        return {key: without_markers(item) for key, item in value.items() if key != "cache_control"}
    return [without_markers(item) for item in value] if isinstance(value, list) else value


def prompt_of(request):
    """What a provider caches, in its order."""
    head = [request.get(key) for key in ("tools", "system", "instructions")]
    return without_markers(head + (request.get("messages") or request["input"]))


@pytest.mark.slow
@pytest.mark.parametrize("place", [[], ["--worktree"]], ids=["in the checkout", "in a worktree"])
@pytest.mark.parametrize("wire", ["anthropic", "responses", "codex"])
def test_a_continuation_keeps_the_prompt_cache(real_repo, wire, place):
    write(real_repo.project / "AGENTS.md", "The system prompt names this file by its full path.\n")
    real_repo.git("add", "AGENTS.md")
    flags = ["--model", declare_provider(real_repo, wire), "--tools", "read,write", *place]
    first = real_repo.dispatch(call("write", {"path": "new.txt", "content": "new\n"}), say("Written."), flags=flags)
    assert real_repo.ended()["outcome"] == "completed"
    sequel = real_repo.dispatch(wave="more", flags=[*flags, "--from", "w/a"])
    assert real_repo.ended("more")["outcome"] == "completed"

    before, after = first.requests[-1], sequel.requests[0]
    assert prompt_of(after)[: len(prompt_of(before))] == prompt_of(before)
    if wire != "anthropic":
        assert after["prompt_cache_key"] == before["prompt_cache_key"]
