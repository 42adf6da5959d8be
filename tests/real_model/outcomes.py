"""Lanes on the whole model. It talks nonsense, so only outcomes and counts are asserted."""

from support.sandbox import until

from . import tools
from .server import run_wave, serving

DEADLINE = 12  # seconds; enough for pi to boot and for the model to begin


def wave_and_continuation():
    with serving(tools.whole_model()) as (box, server):
        briefs = ["a=What is the capital of France? Answer in one word.", "b=What is the capital of Italy?"]
        lanes = run_wave(box, server, "first", *briefs, "--tools", "read")
        generated = server.metric("tokens_predicted_total")
        assert sum(lane["usage"]["output"] for lane in lanes) == generated, (lanes, generated)
        outcomes = " and ".join(lane["outcome"] for lane in lanes)
        print(f"A wave: {outcomes}, on the {generated} tokens that the server generated", flush=True)

        brief = "a=And what is the capital of Spain?"
        [lane] = run_wave(box, server, "second", brief, "--from", "first/a", "--tools", "read")
        usage = lane["usage"]
        assert usage["cacheRead"] > usage["input"], usage
        print(f"A continuation: {lane['outcome']}, {usage['cacheRead']} tokens cached and {usage['input']} evaluated")


def deadline():
    with serving(tools.whole_model(), "--ignore-eos", max_tokens=20_000) as (box, server):
        box.run("dispatch", "endless", "a=Tell a long story.", "--tools", "ls", "--deadline", DEADLINE, "--grace", 3)
        lane = box.ended("endless")
        assert lane["outcome"] == "timeout", lane
        assert server.metric("n_decode_total") > 0, "the deadline came before the model began"

        until(lambda: server.metric("requests_processing") == 0, patience=20)
        box.run("collect", "endless", code=1)
        print("A deadline: a model that never stops ended as a timeout, and the server is idle again", flush=True)
