"""A real pi as the caller, driven through its RPC mode."""

import json
import os
import subprocess
import threading

from .sandbox import until
from .wires import text_of


class Session:
    def __init__(self, box, *flags):
        self.process = box.spawn(["pi", "--mode", "rpc", *flags], stdin=subprocess.PIPE, stderr=None)
        self.events = []
        threading.Thread(target=self.listen, daemon=True).start()
        self.ask("get_state")

    @property
    def id(self):
        return self.ask("get_state")["sessionId"]

    @property
    def file(self):
        return self.ask("get_state")["sessionFile"]

    def listen(self):
        self.events.extend(map(json.loads, self.process.stdout))

    def send(self, **command):
        print(json.dumps(command), file=self.process.stdin, flush=True)

    def ask(self, kind, **fields):
        """Send a command, and give the data of its response."""
        key = os.urandom(4).hex()
        self.send(type=kind, id=key, **fields)
        [response] = until(lambda: [event for event in self.of_type("response") if event.get("id") == key])
        assert response["success"], response
        return response.get("data")

    def of_type(self, kind):
        return [event for event in list(self.events) if event["type"] == kind]

    def ui(self, method, field):
        """One field of each call that an extension has made to this method of the UI."""
        return [event.get(field) for event in self.of_type("extension_ui_request") if event["method"] == method]

    def footer(self):
        """What the footer shows now, or None."""
        return [None, *self.ui("setStatus", "statusText")][-1]

    def notices(self):
        """The lines that pmd's extension has added to the conversation."""
        messages = [each for each in self.ask("get_messages")["messages"] if each.get("customType") == "pmd"]
        return [line for message in messages for line in text_of(message).splitlines()]

    def cost(self):
        return self.ask("get_session_stats")["cost"]

    def slash(self, line):
        """Type a command, and give what it shows."""
        shown = len(self.ui("notify", "message"))
        self.send(type="prompt", message=line)
        return until(lambda: self.ui("notify", "message")[shown:])[0]

    def prompt(self, text):
        """Send a message, and wait until the agent is idle again."""
        settled = len(self.of_type("agent_settled"))
        self.send(type="prompt", message=text)
        until(lambda: len(self.of_type("agent_settled")) > settled)

    def close(self):
        self.process.stdin.close()
        return self.process.wait(60)
