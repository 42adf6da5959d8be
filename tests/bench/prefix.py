"""How much of a lane's request a provider's cache could not serve, read from the requests that the model recorded."""

import json

from support.model import say
from support.prefixes import after_shared_start
from support.sandbox import write

from .boxes import commit_files, install_peer, install_pmd, sandbox
from .parent import PEER, PEER_WAIT, Parent, dispatch, workflow
from .timing import print_row

SENTENCE = "{} {:03}: keep each function short, and name it after what it gives back.\n"
RULES = "".join(SENTENCE.format("Rule", number) for number in range(160))  # about 3,000 tokens
BACKGROUND = "".join(SENTENCE.format("Note", number) for number in range(105))  # about 2,000


def as_cached(request):
    """A request in the order in which providers cache it."""
    return json.dumps([request.get("tools"), request["messages"]])


def calls_for(name, briefs, worktrees):
    if name == PEER:
        return [workflow(briefs, worktree=worktrees), PEER_WAIT]
    if worktrees:
        return [dispatch("w", briefs, "--worktree", "--wait")]
    return [dispatch("w", briefs, "--wait")]


def lane_requests(name, size, worktrees):
    """Run a wave, and give each lane's first request, in the order of their arrival."""
    with sandbox() as box:
        if name == PEER:
            install_peer(box)
        else:
            install_pmd(box)
        write(box.project / "AGENTS.md", RULES)
        commit_files(box, 10)

        lanes = [box.model.script(say("pong")) for _ in range(size)]
        parent = Parent(box, calls_for(name, [BACKGROUND + lane.brief for lane in lanes], worktrees))
        parent.hear_from(lanes)
        parent.close()

    lanes.sort(key=lambda lane: lane.asked_at[0])
    return [as_cached(lane.requests[0]) for lane in lanes]


def unshared(request, earlier):
    return min(len(after_shared_start(request, other)) for other in earlier)


def describe(requests):
    worst = max(unshared(requests[index], requests[:index]) for index in range(1, len(requests)))
    length = max(map(len, requests))
    has_rules = all(RULES.splitlines()[-1] in request for request in requests)
    remark = "" if has_rules else ", and AGENTS.md is not sent"
    return f"{worst:7,} of {length:,} ({worst / length:.1%}){remark}"


def compare(sizes=(3,)):
    """The part of a request that lanes do not share, in a wave of N (at least 2), beside pi-subagents."""
    for size in sizes:
        print(f"Characters after the longest prefix shared with an earlier request, in the worst of {size} lanes")
        print(f"(AGENTS.md has {len(RULES):,}, and the briefs share {len(BACKGROUND):,})")
        for title, worktrees in {"plain": False, "worktrees": True}.items():
            for name in (PEER, "pmd"):
                print_row(f"{name}, {title}", describe(lane_requests(name, size, worktrees)))
