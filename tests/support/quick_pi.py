"""A program in pi's place, which follows the scripted model and starts in a few tens of milliseconds.

It runs the bash, read, ls, write and edit tools, prints pi's events and keeps pi's session file. It loads no extension,
so it has no guard: no limits, checkpoints, refusals or fence. Nor does it retry. Tests of those need the real pi.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

VERSION = "1.12.0"
STOP_REASONS = {"stop": "stop", "length": "length", "tool_calls": "toolUse"}
TERMINATED = 143
running_commands = set()


class ToolError(Exception):
    pass


def option(name, default=None):
    if name not in sys.argv:
        return default
    return sys.argv[sys.argv.index(name) + 1]


def emit(kind, **fields):
    print(encode({"type": kind, **fields}), flush=True)


def encode(value):
    return json.dumps(value, separators=(",", ":"))


def text_blocks(text):
    return [{"type": "text", "text": text}]


def timestamp():
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())


def read(path):
    with open(path, encoding="utf-8", errors="replace", newline="") as file:
        return file.read()


def ls(path="."):
    return "\n".join(sorted(os.listdir(path)))


def write(path, content):
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(content)
    return f"Successfully wrote to {path}"


def edit(path, edits):
    content = read(path)
    for change in edits:
        if content.count(change["oldText"]) != 1:
            raise ToolError(f"Could not find the exact text once in {path}")
        content = content.replace(change["oldText"], change["newText"])
    return write(path, content)


def bash(command):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    shell = subprocess.Popen(["bash", "-c", command], start_new_session=True, bufsize=0, **streams)
    running_commands.add(shell.pid)
    lines = []
    reader = threading.Thread(target=lines.extend, args=[iter(lambda: shell.stdout.read(1 << 16), b"")], daemon=True)
    reader.start()
    code = shell.wait()
    running_commands.remove(shell.pid)
    reader.join(0.5)  # a job in the background may keep the pipe open

    output = b"".join(lines).decode(errors="replace") or "(no output)"
    if code:
        raise ToolError(f"{output}\n\nCommand exited with code {code}")
    return output


TOOLS = {"bash": bash, "read": read, "ls": ls, "write": write, "edit": edit}


class Session:
    """The session file, which holds the history of a continuation."""

    def __init__(self, path):
        self.path = path
        self.entries = []
        if os.path.exists(path):
            self.entries = [json.loads(line) for line in read(path).split("\n") if line]
        if not self.entries:
            key = os.urandom(16).hex()
            self.store({"type": "session", "version": 3, "id": key, "timestamp": timestamp(), "cwd": os.getcwd()})

    @property
    def messages(self):
        return [entry["message"] for entry in self.entries if entry["type"] == "message"]

    def store(self, entry):
        self.entries.append(entry)
        with open(self.path, "a") as file:
            print(encode(entry), file=file)

    def append(self, kind, **fields):
        parent = self.entries[-1]["id"] if len(self.entries) > 1 else None
        entry = {"type": kind, **fields, "id": os.urandom(4).hex(), "parentId": parent, "timestamp": timestamp()}
        self.store(entry)
        return entry

    def add_message(self, role, **fields):
        message = {"role": role, **fields, "timestamp": int(time.time() * 1000)}
        self.append("message", message=message)
        emit("message_end", message=message)
        return message


class Model:
    """A client of the scripted model, as the agent folder declares it."""

    def __init__(self, instructions, tools):
        agent = os.environ["PI_CODING_AGENT_DIR"]
        settings = json.loads(read(f"{agent}/settings.json"))
        provider, _, self.name = option("--model", settings["defaultModel"]).rpartition("/")
        self.provider = provider or settings["defaultProvider"]
        declared = json.loads(read(f"{agent}/models.json"))["providers"][self.provider]
        self.port = int(declared["baseUrl"].removesuffix("/v1").rpartition(":")[2])
        self.prices = {model["id"]: model["cost"] for model in declared["models"]}[self.name]
        self.instructions = instructions
        self.tools = tools

    def post(self, messages):
        """Send the conversation, and give the lines of the response."""
        chat = [{"role": "system", "content": self.instructions}]
        for message in messages:
            chat.append({"role": message["role"].replace("toolResult", "tool"), "content": message["content"]})
        body = encode({"model": self.name, "messages": chat, "tools": [{"name": name} for name in self.tools]})
        with socket.socket() as connection:
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(
                f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            return connection.makefile(encoding="utf-8").readlines()

    def reply(self, messages):
        """The fields of the assistant's next message."""
        lines = self.post(messages)
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
        fields = {"api": "openai-completions", "provider": self.provider, "model": self.name}
        fields["content"] = content_of([choice["delta"] for choice in choices])
        fields["usage"] = self.usage(chunks[-1].get("usage") if chunks else None)
        if choices and choices[-1]["finish_reason"] in STOP_REASONS:
            return fields | {"stopReason": STOP_REASONS[choices[-1]["finish_reason"]]}
        return fields | {"stopReason": "error", "errorMessage": "".join(lines[-1:]).strip() or "Connection error."}

    def usage(self, reported):
        tokens = dict.fromkeys(self.prices, 0)
        if reported:
            tokens["cacheRead"] = reported["prompt_tokens_details"]["cached_tokens"]
            tokens["input"] = reported["prompt_tokens"] - tokens["cacheRead"]
            tokens["output"] = reported["completion_tokens"]
        cost = {kind: count * self.prices[kind] / 1e6 for kind, count in tokens.items()}
        return tokens | {"totalTokens": sum(tokens.values()), "cost": cost | {"total": sum(cost.values())}}


def content_of(deltas):
    text = "".join(delta.get("content", "") for delta in deltas)
    blocks = text_blocks(text) if text else []
    for delta in deltas:
        for call in delta.get("tool_calls", []):
            arguments = json.loads(call["function"]["arguments"])
            blocks.append(
                {"type": "toolCall", "id": call["id"], "name": call["function"]["name"], "arguments": arguments}
            )
    return blocks


def run_tool(session, call, offered):
    name = call["name"]
    if name in offered and name not in TOOLS:
        sys.exit(f"The quick pi has no {name} tool. This test needs the real pi.")
    identity = {"toolCallId": call["id"], "toolName": name}
    emit("tool_execution_start", **identity, args=call["arguments"])
    try:
        if name not in offered:
            raise ToolError(f"Tool {name} not found")
        content = text_blocks(TOOLS[name](**call["arguments"]))
        failed = False
    except (ToolError, OSError) as error:
        content = text_blocks(str(error))
        failed = True
    emit("tool_execution_end", **identity, result={"content": content}, isError=failed)
    session.add_message("toolResult", **identity, content=content, isError=failed)


def converse(session, model):
    """Take turns until the model calls no tool."""
    while True:
        emit("turn_start")
        message = session.add_message("assistant", **model.reply(session.messages))
        calls = [block for block in message["content"] if block["type"] == "toolCall"]
        for call in calls:
            run_tool(session, call, model.tools)
        emit("turn_end", message=message)
        if not calls:
            return


def first_message(session_path, guard):
    brief = session_path.removesuffix(".session.jsonl") + ".brief.md"
    parts = [read(brief), guard.get("note")]
    return text_blocks("\n\n".join(filter(None, parts)))


def terminate(*_):
    """End as pi does on SIGTERM: with the command in progress."""
    try:
        for pid in list(running_commands):
            os.killpg(pid, signal.SIGKILL)
    finally:
        os._exit(TERMINATED)


def end_with(parent):
    """The guard ends a pi whose supervisor has died."""
    while os.getppid() == parent:
        time.sleep(0.1)
    terminate()


def main():
    if "--version" in sys.argv:
        print(VERSION)
        return
    signal.signal(signal.SIGTERM, terminate)
    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
    guard = json.loads(os.environ.pop("PMD_GUARD", "{}"))
    tools = [name for name in option("--tools", "").split(",") if name]
    model = Model(guard.get("instructions", ""), tools)
    sys.stdin.buffer.read()

    session = Session(option("--session"))
    print(encode(session.entries[0]), flush=True)
    armed = {"armed": True, "thinking": option("--thinking", "medium")}
    emit("entry_appended", entry=session.append("custom", customType="pmd-guard", data=armed))
    emit("agent_start")
    session.add_message("user", content=first_message(session.path, guard))
    converse(session, model)
    emit("agent_end")
    emit("agent_settled")


if __name__ == "__main__":
    main()
