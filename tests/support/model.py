"""A scripted model on loopback, which answers in the wire format that it is asked in.

`model.script(step, ...)` returns a Script whose `brief` carries a marker. Each request is answered
by the next step of the script that the conversation named last; the final step repeats.
"""

import json
import re
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from . import toolchain
from .wires import ERROR_EVENT, WIRES, messages_of, text_of, tools_of

PROMPT_TOKENS = 1000
PRICES = {"input": 10, "output": 100, "cacheRead": 1, "cacheWrite": 0}  # dollars a million
REPLY_COST = 0.0132  # what one reply costs at those prices, with the token counts here and in wires.py
node = lru_cache(toolchain.node)


@dataclass
class Reply:
    chunks: tuple = ()  # strings, and Blocks
    calls: tuple = ()
    finish: str | None = "stop"  # see wires.py; None drops the connection in mid-answer
    status: int = 200
    before: threading.Event | None = None  # silence until this is set
    after: threading.Event | None = None  # a stall, after the chunks, until this is set
    pace: float = 0  # seconds between chunks
    prompt_tokens: int = PROMPT_TOKENS
    routed_to: str | None = None  # the model that answers, if not the one asked for
    delay: float = 0  # seconds of silence before the answer
    end_turn: bool | None = None  # only Codex sends it


def say(*chunks, **options):
    return Reply(chunks=chunks, **options)


def call(tool, arguments, *chunks, **options):
    return Reply(chunks=chunks, calls=((tool, arguments),), finish="tool_calls", **options)


def bash(command, *chunks, **options):
    return call("bash", {"command": command}, *chunks, **options)


def fail(status):
    return Reply(status=status)


def silence():
    """A reply that never begins, unless the test sets its `before`."""
    return Reply(before=threading.Event())


def stall(*chunks):
    """A reply that never ends, unless the test sets its `after`."""
    return Reply(chunks=chunks, after=threading.Event())


def unzstd(body):
    """Codex requests are compressed, and Python has no zstd before 3.14."""
    program = "process.stdout.write(zlib.zstdDecompressSync(fs.readFileSync(0)))"
    return subprocess.run([node(), "-e", program], input=body, stdout=subprocess.PIPE).stdout


@dataclass
class Script:
    brief: str
    steps: tuple
    checkpoint: Reply | None  # the reply to a request for a checkpoint; None ignores it
    requests: list = field(default_factory=list)
    asked_at: list = field(default_factory=list)
    answered_at: list = field(default_factory=list)

    def next_reply(self, request):
        self.asked_at.append(time.monotonic())
        self.requests.append(request)
        last = messages_of(request)[-1]
        if self.checkpoint and last["role"] == "user" and "checkpoint now" in text_of(last):
            return self.checkpoint
        step = self.steps[min(len(self.requests), len(self.steps)) - 1]
        return step(request) if isinstance(step, Callable) else step

    def tools_offered(self):
        return tools_of(self.requests[0])

    def transcript(self):
        """All the text that the model saw in the last request."""
        return "\n".join(text_of(message) for message in messages_of(self.requests[-1]))


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        try:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Content-Encoding"] == "zstd":
                body = unzstd(body)
            self.answer(json.loads(body))
        except OSError, json.JSONDecodeError:
            pass  # the lane was killed in mid-request

    def answer(self, request):
        # The slot is freed before the ending is sent, or the lane's next request could find it taken.
        with self.server.slot() as admitted:
            if not admitted:
                self.send_failure(429)
                return
            script = self.server.script_for(request)
            reply = script.next_reply(request)
            wire = WIRES[self.path.partition("?")[0]](self.wfile, reply.routed_to or request["model"], reply)
            self.hold(reply.before)
            time.sleep(reply.delay)
            if reply.status == 200:
                self.send_content(wire, reply)
        if reply.status != 200:
            self.send_failure(reply.status)
        elif reply.finish == ERROR_EVENT:
            wire.error()
        elif reply.finish:
            wire.end()
        script.answered_at.append(time.monotonic())

    def send_head(self, status, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def send_failure(self, status):
        self.send_head(status, "application/json")
        self.wfile.write(b'{"error": {"message": "scripted failure %d"}}' % status)

    def send_content(self, wire, reply):
        self.send_head(200, "text/event-stream")
        wire.begin()
        for chunk in reply.chunks:
            wire.text(chunk)
            time.sleep(reply.pace)
        self.hold(reply.after)
        for name, arguments in reply.calls:
            wire.call(name, arguments)

    def hold(self, gate):
        """Wait for an event, if there is one, or until the model is closed."""
        while gate and not gate.wait(0.2):
            if self.server.closed:
                raise ConnectionAbortedError

    def log_message(self, *_):
        pass


class Model(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, limit=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.closed = False
        self.limit = limit  # of requests at once; one more gets a 429, and no script sees it
        self.peak = 0  # the most requests at once, counting one that was turned away
        self.active = 0
        self.turned_away = 0
        self.counting = threading.Lock()
        self.scripts = {}
        self.unscripted = Script("", (say("A summary of the work so far."),), None)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        """HTTPServer's own looks up the name of the host, which can stall for half a minute on a Mac."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/v1"

    @contextmanager
    def slot(self):
        """Count a request while it is answered, and give whether it is within the limit."""
        with self.counting:
            admitted = self.limit is None or self.active < self.limit
            self.peak = max(self.peak, self.active + 1)
            if admitted:
                self.active += 1
            else:
                self.turned_away += 1
        try:
            yield admitted
        finally:
            if admitted:
                with self.counting:
                    self.active -= 1

    def script(self, *steps, checkpoint=None, brief=None):
        script = Script(brief or f"Do task #{len(self.scripts) + 1}#", steps, checkpoint)
        self.scripts[script.brief] = script
        return script

    def script_for(self, request):
        """The script whose brief the conversation named last."""
        marker = re.compile("|".join(map(re.escape, list(self.scripts))) or "$^")
        messages = messages_of(request)
        if "summarization assistant" in text_of(messages[0]):  # pi is compacting
            return self.unscripted
        for message in reversed(messages):
            if message["role"] == "user" and (found := marker.search(text_of(message))):
                return self.scripts[found[0]]
        return self.unscripted

    def close(self):
        self.closed = True
        self.shutdown()
        self.server_close()
