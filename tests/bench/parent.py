"""A real pi as the parent, and the calls by which its model starts lanes."""

import json
import os
import shlex
import time

from support.model import bash, call, say
from support.rpc import Session
from support.sandbox import until

from .boxes import PATIENCE, lane_words

PEER = "pi-subagents"
BARE_PI = "pi --mode json --no-session -ns --no-mcp --tools read,grep,find,ls"
SETTLE = 1  # seconds for processes to come to rest
PEER_WAIT = call("bg_wait", {})


def new_wave_name():
    return f"w{os.urandom(2).hex()}"


def dispatch(wave, briefs, *flags):
    return bash(shlex.join(["pmd", "dispatch", wave, *lane_words(briefs), *flags]))


def workflow(briefs, **options):
    """The call by which a model has pi-subagents run these briefs side by side."""
    runs = [{"key": f"l{number}", "agent": "delegate", "task": brief} for number, brief in enumerate(briefs)]
    script = f"```js workflow\nreturn (await runs.all({json.dumps(runs)})).map((run) => run.output);\n```"
    return call("subagent", {"workflow": True, "async": True, **options}, script)


class Parent:
    """A pi whose model makes these calls, one a turn."""

    def __init__(self, box, calls):
        self.box = box
        self.script = box.model.script(*calls, say("Done."))
        self.session = Session(box, "--no-session")
        time.sleep(SETTLE)
        self.session.send(type="prompt", message=self.script.brief)

    @property
    def called_at(self):
        return self.script.answered_at[0]

    def hear_from(self, lanes):
        """Give the time of the first request after the last answer. bg_wait may return before that."""
        until(lambda: all(lane.answered_at for lane in lanes), PATIENCE)
        last_answer = max(lane.answered_at[0] for lane in lanes)
        calls = len(self.script.steps) - 1

        def later_requests():
            return [moment for moment in self.script.asked_at[calls:] if moment > last_answer]

        return until(later_requests, PATIENCE)[0]

    def close(self):
        self.session.close()
        until(lambda: not self.box.processes(), PATIENCE)
