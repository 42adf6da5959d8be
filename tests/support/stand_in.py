"""A shell script in pi's place, for tests that need hundreds of lanes or dozens of waves, and nothing of pi."""

import json
import shlex

COST = 0.25
USAGE = {"input": 1000, "output": 10, "cost": {"total": COST}}
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "the answer"}], "stopReason": "stop"}
EVENTS = [
    {"type": "entry_appended", "entry": {"customType": "pmd-guard", "data": {"armed": True}}},
    {"type": "message_end", "message": {"role": "user", "content": "the brief"}},
    {"type": "message_end", "message": ANSWER | {"provider": "stand", "model": "in", "usage": USAGE}},
    {"type": "agent_settled"},
]
START = """
while read -r _; do :; done
until [ "$1" = --session ]; do shift; done
header='{"type":"session"}'; echo "$header"; echo "$header" >>"$2"
"""
UNTIL_GO = 'until [ -e "$HOME/go" ]; do sleep 0.2; done'


def install(box, boot=":", work=":"):
    """Like pi, it boots, reads its stdin to the end, works, and answers. `boot` and `work` are shell commands."""
    lines = shlex.join(json.dumps(event, separators=(",", ":")) for event in EVENTS)
    box.program("pi", f"{boot}{START}{work}\nprintf '%s\\n' {lines}")
