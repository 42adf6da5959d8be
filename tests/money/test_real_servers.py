"""What real models and servers do: they ramble, queue, run out of room, and report usage late."""

import json
import re

import pytest

from support.model import PRICES, bash, say, silence, stall
from support.prefixes import extends
from support.sandbox import PATIENCE, write
from support.wires import OUTPUT_TOKENS

WAIT = ["--wait", PATIENCE]


def change_model(box, **fields):
    """Declare the default model anew, with only these fields."""
    path = box.agent / "models.json"
    models = json.loads(path.read_text())
    models["providers"]["scripted"]["models"][0] = {"id": "one", **fields}
    write(path, models)


def printed_resumes(text):
    return re.findall(r"pmd resume .*", text)


def resumed_transcript(box, *lanes):
    sequel = box.model.script(say("Finished."), brief="Continue")
    box.run("resume", "w", *lanes, "--deadline", PATIENCE, *WAIT)
    return sequel.transcript()


def test_a_rambling_model_is_interrupted_and_one_that_never_began_is_not_asked(each_pi):
    box = each_pi
    box.git("init", "-q")
    box.git("commit", "-qm", "Start", "--allow-empty")
    rambler = box.model.script(say("The cause is X.", *[" And"] * 600, pace=0.1), checkpoint=say("Half done."))
    queued = box.model.script(silence(), checkpoint=say("Invented."))
    flags = ["--worktree", "--deadline", 14, "--grace", 8]
    box.run("dispatch", "w", f"a={rambler.brief}", f"b={queued.brief}", *flags)

    a, b = box.json("wait", "w", code=1)["lanes"]
    assert (a["state"], a["outcome"]) == ("settled", "timeout")
    assert extends(rambler.requests[1], rambler.requests[0])
    assert "The cause is X." in box.artifact()
    assert "Half done." in box.artifact()
    assert "The cause is X." in resumed_transcript(box, "a")

    assert b["outcome"] == "timeout"
    assert len(queued.requests) == 1
    assert "--jobs" in b["error"]


def test_text_that_the_deadline_cuts_off_is_shown_and_carried_over_and_its_usage_is_marked(box):
    writer = box.model.script(stall("The cause", " is X."))
    queued = box.model.script(silence())
    flags = ["--deadline", 8, "--grace", 0]
    box.run("dispatch", "w", f"a={writer.brief}", f"b={queued.brief}", *flags)

    wave = box.json("wait", "w", code=1)
    assert [lane["usage"].get("partial") for lane in wave["lanes"]] == [True, None]
    assert wave["usage"]["partial"]

    report = box.run("collect", "w", "--print", code=1).stdout
    assert "The cause is X." in report
    assert "never answered" in report
    assert "at least" in report.splitlines()[-1]
    assert "The cause is X." in resumed_transcript(box, "a")


@pytest.mark.slow
def test_a_lane_whose_first_tool_comes_too_late_is_not_asked_for_a_checkpoint(each_pi):
    late = bash("touch ran", delay=1.5)
    flags = ["--tools", "bash", "--deadline", 60, "--grace", 59]
    script = each_pi.dispatch(late, flags=flags, checkpoint=say("Invented."))
    assert each_pi.ended()["outcome"] == "timeout"
    assert len(script.requests) == 1


def test_a_reply_that_reaches_max_tokens_is_incomplete_whatever_the_server_says(each_pi):
    change_model(each_pi, maxTokens=OUTPUT_TOKENS)
    each_pi.dispatch(say("The first half"))
    lane = each_pi.ended()
    assert lane["outcome"] == "incomplete"
    assert "maxTokens" in lane["error"]
    assert "The first half" in each_pi.artifact()


def test_a_full_context_is_named_and_another_model_carries_on(each_pi):
    box = each_pi
    change_model(box, contextWindow=2000, cost=PRICES)
    box.settings(compaction={"enabled": False})
    box.dispatch(say("The", finish="length"))
    lane = box.ended()
    assert lane["outcome"] == "incomplete"
    assert "context" in lane["error"]
    assert "--model" in lane["error"]
    assert printed_resumes(box.run("collect", "w", "--print", code=1).stdout) == []

    box.model.script(say("Finished."), brief="Continue")
    box.run("resume", "w", "--model", "scripted/two", *WAIT)


def test_the_resume_that_is_printed_for_an_unpriced_model_works(box):
    change_model(box)
    box.dispatch(flags=["--budget", 1])
    assert "price" in box.ended()["error"]
    commands = printed_resumes(box.run("collect", "w", "--print", code=1).stdout)
    assert all("--budget none" in command for command in commands)
    assert "the answer" in box.shell(commands[-1]).stdout


@pytest.mark.parametrize("flags", [[], pytest.param(["--model", "plugged/one"], marks=pytest.mark.slow)])
def test_no_extensions_is_named_when_the_provider_is_an_extension_and_the_printed_resume_works(box, flags):
    model = {"id": "one", "name": "one", "input": ["text"], "cost": PRICES, "contextWindow": 99_000, "maxTokens": 999}
    provider = {"baseUrl": box.model.url, "api": "openai-completions", "apiKey": "unused", "models": [model]}
    box.extension(f'pi.registerProvider("plugged", {json.dumps(provider)});')
    box.settings(defaultProvider="plugged")
    box.dispatch(flags=["--no-extensions", *flags])
    assert "--no-extensions" in box.ended()["error"]
    commands = printed_resumes(box.run("collect", "w", "--print", code=1).stdout)
    assert all("--extensions" in command for command in commands)
    assert "the answer" in box.shell(commands[-1]).stdout


@pytest.mark.slow
def test_doctor_finds_that_pi_has_no_usable_model(each_pi):
    (each_pi.agent / "models.json").unlink()
    checks = each_pi.json("doctor", code=1)["checks"]
    [model] = [check for check in checks if check["name"] == "model"]
    assert not model["ok"]
    assert "/login" in model["remedy"]
