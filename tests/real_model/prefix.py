"""How many tokens the server must evaluate when it has seen most of a request before.

The counts depend on the tokenizer, the template and the cache, and not on the weights. So these run on the model's
first layer alone, and a grammar supplies the answer.
"""

from support.rpc import Session
from support.sandbox import write

from . import tools
from .server import run_wave, serving

TARGET = 250
RULES_TOKENS = 3000
SHARED_TOKENS = 2000
CONVERSATION_TOKENS = 7400  # with the tools, the system prompt and the rules, a session of 12,000
PARENT_TOOLS = "read,bash,edit,write"
TASKS = {"a": "the parser", "b": "the cache", "c": "the scheduler"}
GRAMMAR = 'root ::= "Done."'


def filler(server, subject, tokens):
    """Numbered sentences that come to about this many tokens."""
    sentence = "{} {:03}: keep each function short, and name it after what it gives back.\n"
    count = round(tokens / server.count_tokens(sentence.format(subject, 0)))
    return "".join(sentence.format(subject, number) for number in range(count))


def make_project(box, server):
    write(box.project / "AGENTS.md", filler(server, "Rule", RULES_TOKENS))
    box.git("init", "-q")
    box.git("add", ".")
    box.git("commit", "-qm", "Start")


def briefs(server):
    shared = filler(server, "Background", SHARED_TOKENS)
    return [f"{name}={shared}\nReview {task}." for name, task in TASKS.items()]


def worst_later_lane(lanes):
    """The lane that was served first found nothing in the cache."""
    usages = sorted((lane["usage"] for lane in lanes), key=lambda usage: usage["cacheRead"])
    return max(usages[1:], key=lambda usage: usage["input"])


def plain(box, server):
    return worst_later_lane(run_wave(box, server, "wave", *briefs(server)))


def worktrees(box, server):
    return worst_later_lane(run_wave(box, server, "wave", *briefs(server), "--worktree"))


def continuation(box, server):
    run_wave(box, server, "source", briefs(server)[0], "--worktree")
    [first] = run_wave(box, server, "first", "a=Now list its risks.", "--from", "source/a")
    [second] = run_wave(box, server, "second", "a=Now suggest a test.", "--from", "source/a")
    assert second["worktree"] != first["worktree"], second
    return second["usage"]


def fork(box, server):
    box.run("setup")  # so that the parent has a skill, which its fork will not load
    parent = Session(box, "--tools", PARENT_TOOLS)
    parent.prompt(filler(server, "Note", CONVERSATION_TOKENS))
    history = parent.file
    parent.close()

    [lane] = run_wave(box, server, "fork", "a=Try the other approach.", "--from", history, "--tools", PARENT_TOOLS)
    return lane["usage"]


ROWS = {
    "plain": ("Each later lane of a wave", plain),
    "worktrees": ("The same, in worktrees", worktrees),
    "continuation": ("A second continuation of a lane, in a new folder", continuation),
    "fork": ("A fork of a 12,000-token session, with its tools", fork),
}


def table(names):
    """Print these rows, and give the names of those that miss the target."""
    print(f"{f'Tokens (the target is under {TARGET} evaluated)':50}{'evaluated':>10}{'cached':>10}", flush=True)
    missed = []
    for name in names:
        title, measure = ROWS[name]
        with serving(tools.one_layer_model(), "--grammar", GRAMMAR) as (box, server):
            make_project(box, server)
            usage = measure(box, server)

        print(f"{title:50}{usage['input']:10,}{usage['cacheRead']:10,}", flush=True)
        if usage["input"] >= TARGET:
            missed.append(name)
    return missed
