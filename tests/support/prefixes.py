"""What a provider's prompt cache would make of recorded requests."""

import json
from itertools import takewhile


def without_marks(value):
    if isinstance(value, list):
        return [without_marks(item) for item in value]
    if isinstance(value, dict):
        return {key: without_marks(item) for key, item in value.items() if key != "cache_control"}
    return value


def parts_of(request):
    """What a provider caches, in its order."""
    head = [request.get(key) for key in ("tools", "system", "instructions")]
    return head + (request.get("messages") or request["input"])


def prompt_of(request):
    return "".join(json.dumps(part) for part in without_marks(parts_of(request)))


def after_shared_start(text, other):
    shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(text, other, strict=False)))
    return text[len(shared) :]


def uncached(request, earlier):
    """The end of a request's prompt, from where it first differs from that of an earlier request."""
    return after_shared_start(prompt_of(request), prompt_of(earlier))


def extends(request, earlier):
    return prompt_of(request).startswith(prompt_of(earlier))


def marked_blocks(request):
    """The blocks that have one of Anthropic's cache marks."""
    blocks = [*request.get("tools", []), *request.get("system", [])]
    for message in request["messages"]:
        if isinstance(message["content"], list):
            blocks += message["content"]
    return [block for block in blocks if "cache_control" in block]
