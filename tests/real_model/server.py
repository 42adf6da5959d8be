"""A llama-server on loopback, and a sandbox whose pi talks to it."""

import json
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from support.sandbox import Sandbox, until, write

from . import tools

CONTEXT = 32768
MAX_TOKENS = 64  # of a reply
PATIENCE = 150  # seconds for a wave
OPTIONS = {
    "--host": "127.0.0.1",
    "--ctx-size": CONTEXT,
    "--parallel": 1,  # requests queue, so each finds the cache that the one before it left
    "--threads": 1,
    "--threads-batch": 1,
    "--temp": 0,
    "--chat-template-file": Path(__file__).with_name("template.jinja"),
}
SWITCHES = ["--metrics", "--no-warmup", "--offline"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, model, flags, log):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log

        argv = [tools.llama_server(), "--model", model, "--port", port, *SWITCHES, *flags]
        for name, value in OPTIONS.items():
            argv += [name, value]
        with log.open("wb") as output:
            self.process = subprocess.Popen(map(str, argv), stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def request(self, path, body=None):
        with DIRECT.open(self.url + path, body, timeout=PATIENCE) as response:
            return response.read().decode()

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text(errors="replace")
        try:
            self.request("/health")
        except OSError:
            return False
        return True

    def metric(self, name):
        lines = self.request("/metrics").splitlines()
        values = dict(line.split() for line in lines if not line.startswith("#"))
        return int(float(values[f"llamacpp:{name}"]))

    def evaluated(self):
        """How many tokens of all prompts so far were not in the cache."""
        return self.metric("prompt_tokens_total")

    def count_tokens(self, text):
        answer = self.request("/tokenize", json.dumps({"content": text}).encode())
        return len(json.loads(answer)["tokens"])

    def close(self):
        self.process.kill()
        self.process.wait()


def connect(box, server, max_tokens):
    provider = {
        "baseUrl": f"{server.url}/v1",
        "api": "openai-completions",
        "apiKey": "unused",
        "models": [{"id": "small", "contextWindow": CONTEXT, "maxTokens": max_tokens}],
    }
    write(box.agent / "models.json", {"providers": {"llama": provider}})
    box.settings(defaultProvider="llama", defaultModel="small", compaction={"enabled": False})


@contextmanager
def serving(model, *flags, max_tokens=MAX_TOKENS):
    """Give a sandbox, and its server with an empty cache."""
    with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
        box = Sandbox(folder)
        server = Server(model, flags, box.root / "server.log")
        try:
            until(server.is_ready)
            connect(box, server, max_tokens)
            yield box, server
        finally:
            server.close()
            left = box.close()
        assert not left, f"processes were left behind: {left}"


def true_outcome(lane):
    """The model may answer, or ramble until it is cut off."""
    if lane["usage"]["output"] >= MAX_TOKENS:
        return "incomplete"
    return "completed"


def run_wave(box, server, wave, *words):
    """Run a wave to its end, and give its lanes. What they report as input must be what the server evaluated."""
    before = server.evaluated()
    box.run("dispatch", wave, *words)
    lanes = box.json("wait", wave, "--wait-sec", PATIENCE, code=None)["lanes"]
    for lane in lanes:
        assert lane["outcome"] == true_outcome(lane), lane

    evaluated = server.evaluated() - before
    reported = sum(lane["usage"]["input"] for lane in lanes)
    assert reported == evaluated, f"the server evaluated {evaluated} tokens, and pmd reports {reported}"
    return lanes
