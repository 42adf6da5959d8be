"""The four wire formats in which the scripted model reads a request and streams a reply.

A reply's `finish` is "stop", "length" or "tool_calls", which each format translates; ERROR_EVENT; or
a word of the format's own, such as "pause_turn" or "incomplete.content_filter", which is sent as it is.
"""

import itertools
import json
from dataclasses import dataclass

CACHED_TOKENS = 200
OUTPUT_TOKENS = 50
ERROR_EVENT = "error event"
FAILURE = "scripted failure in mid-stream"
IDS = itertools.count(1)


@dataclass(frozen=True)
class Block:
    """A chunk that begins a text block. Plain strings after it add to that block."""

    text: str
    phase: str | None = None  # "commentary" or "final_answer"; only Responses and Codex send it
    refusal: bool = False  # likewise


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def messages_of(request):
    """A request in any format as chat messages: the system prompt first, and tool results under the role `tool`."""
    system = request.get("system") or request.get("instructions")
    messages = [{"role": "system", "content": system}] if system else []
    for item in request.get("messages") or request["input"]:
        if item.get("type") == "function_call_output":
            messages.append({"role": "tool", "content": item["output"]})
        elif "role" in item:
            parts = item["content"] if isinstance(item.get("content"), list) else []
            results = [part for part in parts if part["type"] == "tool_result"]
            messages += [{"role": "tool", "content": result["content"]} for result in results]
            if not results or text_of(item):
                messages.append(item)
    return messages


def tools_of(request):
    return sorted(tool.get("function", tool)["name"] for tool in request.get("tools", []))


class Chat:
    """Chat completions. All text is one block."""

    def __init__(self, out, model, reply):
        self.out = out
        self.model = model
        self.reply = reply
        self.calls = itertools.count()

    def send(self, data):
        self.out.write(b"data: %s\n\n" % json.dumps(data).encode())

    def send_delta(self, delta, finish=None, **extra):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        self.send({"id": "scripted", "model": self.model, "choices": [choice], **extra})

    def begin(self):
        pass

    def text(self, chunk):
        self.send_delta({"content": chunk.text if isinstance(chunk, Block) else chunk})

    def call(self, name, arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"type": "function", "index": next(self.calls), "id": f"call_{next(IDS)}", "function": function}
        self.send_delta({"tool_calls": [call]})

    def error(self):
        self.send({"error": {"message": FAILURE}})

    def end(self):
        usage = {
            "prompt_tokens": self.reply.prompt_tokens,
            "completion_tokens": OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        }
        self.send_delta({}, self.reply.finish, usage=usage)
        self.out.write(b"data: [DONE]\n\n")


class NamedEvents:
    """What the other formats share: events with names, and numbered blocks that open and close."""

    def __init__(self, out, model, reply):
        self.out = out
        self.model = model
        self.reply = reply
        self.index = -1
        self.block = None  # the open text block
        self.said = ""  # all of its text so far

    def send(self, event, **fields):
        data = json.dumps({"type": event, **fields})
        self.out.write(f"event: {event}\ndata: {data}\n\n".encode())

    def next_block(self):
        if self.block:
            self.close_text()
        self.index += 1
        self.block = None
        self.said = ""

    def text(self, chunk):
        if isinstance(chunk, Block) or not self.block:
            self.next_block()
            self.block = chunk if isinstance(chunk, Block) else Block(chunk)
            self.open_text()
            chunk = self.block.text
        self.said += chunk
        self.add_text(chunk)


class Anthropic(NamedEvents):
    REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

    def begin(self):
        usage = {"input_tokens": self.reply.prompt_tokens - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
        message = {"id": f"msg_{next(IDS)}", "role": "assistant", "model": self.model, "content": [], "usage": usage}
        self.send("message_start", message=message)

    def open_text(self):
        self.send("content_block_start", index=self.index, content_block={"type": "text", "text": ""})

    def add_text(self, text):
        self.send("content_block_delta", index=self.index, delta={"type": "text_delta", "text": text})

    def close_text(self):
        self.send("content_block_stop", index=self.index)

    def call(self, name, arguments):
        self.next_block()
        block = {"type": "tool_use", "id": f"toolu_{next(IDS)}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        self.send("content_block_start", index=self.index, content_block=block)
        self.send("content_block_delta", index=self.index, delta=delta)
        self.send("content_block_stop", index=self.index)

    def error(self):
        self.send("error", error={"type": "overloaded_error", "message": FAILURE})

    def end(self):
        self.next_block()
        reason = self.REASONS.get(self.reply.finish, self.reply.finish)
        self.send("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": OUTPUT_TOKENS})
        self.send("message_stop")


class Responses(NamedEvents):
    """OpenAI's Responses. Its own endings are written "status" or "status.reason"."""

    STATUSES = {"stop": "completed", "length": "incomplete.max_output_tokens", "tool_calls": "completed"}

    def begin(self):
        self.id = next(IDS)
        self.send("response.created", response={"id": f"resp_{self.id}", "status": "in_progress"})

    def send_message(self, event, content):
        item = {"type": "message", "id": f"msg_{self.id}_{self.index}", "role": "assistant", "content": content}
        phase = {"phase": self.block.phase} if self.block.phase else {}
        self.send(event, output_index=self.index, item=item | phase)

    def open_text(self):
        self.send_message("response.output_item.added", [])

    def add_text(self, text):
        event = "response.refusal.delta" if self.block.refusal else "response.output_text.delta"
        self.send(event, output_index=self.index, content_index=0, delta=text)

    def close_text(self):
        if self.block.refusal:
            part = {"type": "refusal", "refusal": self.said}
        else:
            part = {"type": "output_text", "text": self.said}
        self.send_message("response.output_item.done", [part])

    def call(self, name, arguments):
        self.next_block()
        number = next(IDS)
        item = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}", "name": name}
        for stage, text in (("added", ""), ("done", json.dumps(arguments))):
            self.send(f"response.output_item.{stage}", output_index=self.index, item=item | {"arguments": text})

    def error(self):
        self.send("error", code="server_error", message=FAILURE)

    def end(self):
        self.next_block()
        status, _, reason = self.STATUSES.get(self.reply.finish, self.reply.finish).partition(".")
        usage = {
            "input_tokens": self.reply.prompt_tokens,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": self.reply.prompt_tokens + OUTPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        }
        response = {"id": f"resp_{self.id}", "model": self.model, "status": status, "usage": usage, **self.extras()}
        if reason:
            response["incomplete_details"] = {"reason": reason}
        if status == "failed":
            response["error"] = {"code": "server_error", "message": FAILURE}
        self.send(f"response.{status if status in ('incomplete', 'failed') else 'completed'}", response=response)

    def extras(self):
        return {}


class Codex(Responses):
    def extras(self):
        return {} if self.reply.end_turn is None else {"end_turn": self.reply.end_turn}


WIRES = {
    "/v1/chat/completions": Chat,
    "/v1/messages": Anthropic,
    "/v1/responses": Responses,
    "/v1/codex/responses": Codex,
}
