"""Tables for the pure core: from events and a record to a state, and from text to what is printed."""

import json

import pytest

import pmd
from pmd import Step, Stop
from support.records import WAVE, planned_lane

STARTED = [{"type": "session"}, {"type": "message_end", "message": {"role": "user"}}, {"type": "turn_start"}]
SETTLED = {"type": "agent_settled"}


def reply(text="Done.", stop="stop", **more):
    message = {"role": "assistant", "content": [{"type": "text", "text": text}], "stopReason": stop, **more}
    return {"type": "message_end", "message": message}


def guard(**data):
    return {"type": "entry_appended", "entry": {"customType": "pmd-guard", "data": data}}


ANSWERED = [*STARTED, reply(), SETTLED]
CHECK = {"check": "true"}
# What pi said, what the supervisor recorded, the lane's options, and the state, cause and outcome.
VERDICTS = {
    "an answer": (ANSWERED, {}, {}, "settled None completed"),
    "an answer, then a kill": (ANSWERED, {"stop": Stop.KILLED}, {}, "settled None completed"),
    "an answer, then another turn": ([*ANSWERED, STARTED[2]], {"code": -9}, {}, "failed crashed process_error"),
    "an answer that is not sealed": (ANSWERED, {"step_to_seal": Step.PI}, {}, "failed crashed process_error"),
    "a check that passed": (ANSWERED, {"checked": True}, CHECK, "settled None completed"),
    "a check that failed": (ANSWERED, {"stop": Stop.CHECK}, CHECK, "settled None check_failed"),
    "a check that was killed": (ANSWERED, {"stop": Stop.KILLED}, CHECK, "failed killed aborted"),
    "a check that ran out of time": (ANSWERED, {"stop": Stop.DEADLINE}, CHECK, "failed deadline timeout"),
    "a check that never ran": (ANSWERED, {"code": 0}, CHECK, "failed crashed process_error"),
    "a checkpoint": ([guard(), *STARTED, guard(limit="turn_limit"), reply()], {}, CHECK, "settled None turn_limit"),
    "no checkpoint": ([*STARTED, guard(limit="timeout"), SETTLED], {}, {}, "settled None timeout"),
    "an empty answer": ([*STARTED, reply(" "), SETTLED], {}, {}, "settled None incomplete"),
    "the token limit": ([*STARTED, reply(stop="length"), SETTLED], {}, {}, "settled None incomplete"),
    "a pause": ([*STARTED, reply(rawStopReason="pause_turn"), SETTLED], {}, {}, "settled None incomplete"),
    "more to come": ([*STARTED, reply(endTurn=False), SETTLED], {}, {}, "settled None incomplete"),
    "an error": ([*STARTED, reply(stop="error", errorMessage="401"), SETTLED], {}, {}, "settled None model_error"),
    "an error, while retrying": ([*STARTED, reply(stop="error")], {"stop": Stop.KILLED}, {}, "failed killed aborted"),
    "a refusal": ([STARTED[0], guard(refused="tool")], {}, {}, "failed spawn configuration_error"),
    "a failed prepare": ([], {"stop": Stop.PREPARE, "pid": None}, {}, "failed spawn configuration_error"),
    "a spent budget": ([], {"stop": Stop.BUDGET, "pid": None}, {}, "settled None cost_limit"),
    "no spawn": ([], {"pid": None}, {}, "failed spawn process_error"),
    "no interpreter": ([], {"code": 127}, {}, "failed spawn process_error"),
}


@pytest.mark.parametrize(("events", "facts", "options", "expected"), VERDICTS.values(), ids=VERDICTS)
def test_an_ended_lanes_verdict(events, facts, options, expected):
    progress = pmd.Scanner().scan(json.dumps(event, separators=",:").encode() + b"\n" for event in events)
    record = pmd.Record(step=Step.PI, pid=2)._replace(**facts)
    status = pmd.Status(WAVE, planned_lane(**options), progress, record)
    verdict = pmd.verdict(status)
    assert f"{verdict.state} {verdict.cause} {verdict.outcome}" == expected
    assert bool(verdict.error) == status.suspect


@pytest.mark.parametrize("text", ["word " * 9000, "語" * 30_000, "x\n" * 9000, "\x1b" * 30_000, "short"])
@pytest.mark.parametrize("allowance", [0, 100, 5000, 48_000])
def test_an_excerpt_fits_its_allowance_and_is_quoted_throughout(text, allowance):
    shown = pmd.excerpt(text, allowance, "there")
    assert len(shown.encode()) <= allowance and len(shown) <= allowance / 2 and shown.count("\n") <= allowance / 24
    assert all(line.startswith("| ") or line == "[cut; the whole text: there]" for line in shown.splitlines())
    assert shown or allowance <= 100
