"""Lanes, continuations and forks send the longest prefix that a provider's cache can serve."""

import json

import pytest

from support.model import bash, call, say
from support.prefixes import extends, marked_blocks, prompt_of, uncached
from support.providers import declare_provider
from support.sandbox import PATIENCE, write
from support.wires import messages_of, text_of

RULES = "Indent with tabs.\n" * 100
SHARED = "Prüfe 🙂 the module that is named below.\n" * 100
WAIT = ["--wait", PATIENCE]
TAIL = 600  # characters of JSON; less than the rules, the shared text or pi's own prompt
WIRES = [
    "chat",
    "anthropic",
    pytest.param("responses", marks=pytest.mark.slow),
    pytest.param("codex", marks=pytest.mark.slow),
]


@pytest.fixture
def ruled(each_pi):
    """A repository with an AGENTS.md."""
    write(each_pi.project / "AGENTS.md", RULES)
    each_pi.git("init", "-q")
    each_pi.git("add", ".")
    each_pi.git("commit", "-qm", "Start")
    return each_pi


def two_lanes(box, wave, *flags, shared=""):
    """Run lanes a and b, whose briefs differ only after the shared text, and give their first requests."""
    scripts = [box.model.script(say("Done.")) for _ in "ab"]
    briefs = [f"{name}={shared}{script.brief}" for name, script in zip("ab", scripts, strict=True)]
    box.run("dispatch", wave, *briefs, *flags, *WAIT)
    return [script.requests[0] for script in scripts]


def one_lane(box, wave, *flags, steps=()):
    script = box.dispatch(*steps, wave=wave, flags=[*flags, *WAIT])
    return script.requests


def folders(box, wave):
    return [lane["worktree"] for lane in box.json("status", wave)["lanes"]]


def last_text(request):
    return text_of(messages_of(request)[-1])


def change_provider(box, name, **changes):
    path = box.agent / "models.json"
    models = json.loads(path.read_text())
    models["providers"][name].update(changes)
    write(path, models)


def parent_session(box, *flags):
    """Have a pi with a skill answer once, and give its session file and its request."""
    write(box.agent / "skills/brew/SKILL.md", "---\nname: brew\ndescription: Brews tea.\n---\nBoil water.\n")
    script = box.model.script(say("I remember."))
    session = box.root / "parent.jsonl"
    box.call(["pi", "-p", "--session", session, *flags, script.brief])
    assert "Brews tea." in prompt_of(script.requests[0])
    return session, script.requests[0]


def test_plain_lanes_differ_only_where_their_briefs_do_and_have_one_cache_key(ruled):
    a, b = two_lanes(ruled, "w", "--model", declare_provider(ruled, "responses"), shared=SHARED)
    assert len(uncached(b, a)) < 50
    assert a["prompt_cache_key"] == b["prompt_cache_key"]
    assert SHARED in last_text(b)
    assert str(ruled.project) in prompt_of(b)
    assert "20% cached" in ruled.run("status", "w").stdout


@pytest.mark.parametrize("wire", WIRES)
def test_lanes_in_worktrees_and_their_continuations_share_all_but_their_folders(ruled, wire):
    model = declare_provider(ruled, wire)
    a, b = two_lanes(ruled, "w", "--model", model, "--worktree", shared=SHARED)
    assert len(uncached(b, a)) < TAIL
    assert RULES in text_of(messages_of(b)[0])
    assert folders(ruled, "w")[1] in last_text(b)

    sequels = two_lanes(ruled, "more", "--from", "w/b")
    places = folders(ruled, "more")
    assert places[0] != places[1]
    for sequel, place in zip(sequels, places, strict=True):
        assert extends(sequel, b)
        assert place in last_text(sequel)

    if wire in ("responses", "codex"):
        assert len({request["prompt_cache_key"] for request in (a, b, *sequels)}) == 1
    if wire == "anthropic":
        assert marked_blocks(a)[-2] == marked_blocks(b)[-2]
        assert marked_blocks(b)[-2]["text"].endswith(SHARED)


def test_a_subscriptions_requests_get_no_more_marks_than_anthropic_allows(box):
    model = declare_provider(box, "anthropic")
    change_provider(box, "scripted-anthropic", apiKey="sk-ant-oat-unused")
    request, _ = two_lanes(box, "w", "--model", model, shared=SHARED)
    marked = marked_blocks(request)
    assert len(request["system"]) == 2
    assert len(marked) == 4
    assert request["system"][-1] in marked
    assert marked[-2]["text"].endswith(SHARED)


@pytest.mark.parametrize("wire", WIRES)
def test_a_fork_with_the_sessions_tools_keeps_its_prefix_also_in_a_worktree(ruled, wire):
    session, parent = parent_session(ruled, "--model", declare_provider(ruled, wire))
    [fork] = one_lane(ruled, "fork", "--from", session, "--tools", "write,edit,bash,read", "--worktree")
    assert extends(fork, parent)
    assert fork.get("prompt_cache_key") == parent.get("prompt_cache_key")
    assert folders(ruled, "fork")[0] in last_text(fork)
    assert "unattended" in last_text(fork)


@pytest.mark.slow
def test_a_fork_and_its_continuation_keep_a_prompt_that_an_extension_writes_whole(ruled):
    ruled.extension('pi.on("before_agent_start", (event) => ({ systemPrompt: `${event.systemPrompt}\\nBe kind.` }));')
    session, parent = parent_session(ruled)
    tools = ["--tools", "read,bash,edit,write"]
    [fork] = one_lane(ruled, "fork", "--from", session, *tools)
    [sequel] = one_lane(ruled, "more", "--from", "fork/a", *tools)
    assert "Be kind." in prompt_of(parent)
    assert extends(fork, parent)
    assert extends(sequel, fork)


@pytest.mark.slow
def test_a_fork_gets_only_its_own_tools_and_the_rules_as_they_now_stand(ruled):
    session, _ = parent_session(ruled)
    write(ruled.project / "AGENTS.md", "Indent with spaces.\n")
    script = ruled.dispatch(bash("touch ran"), say("Tried."), flags=["--from", session, *WAIT])
    assert script.tools_offered() == ["find", "grep", "ls", "read"]
    assert not (ruled.project / "ran").exists()
    assert "with spaces" in script.transcript()
    assert "with tabs" not in script.transcript()


@pytest.mark.slow
def test_a_lane_that_returns_to_its_historys_first_folder_is_told_so(ruled):
    one_lane(ruled, "w")
    [away] = one_lane(ruled, "away", "--from", "w/a", "--worktree")
    [back] = one_lane(ruled, "back", "--from", "away/a", "--no-worktree")
    assert extends(back, away)
    assert f"but {ruled.project}\n" in last_text(back)


def test_a_brief_is_text_whatever_it_looks_like(each_pi):
    box = each_pi
    write(box.agent / "prompts/review.md", "The template ran.")
    box.extension('pi.registerCommand("review", { handler() {} });')
    briefs = ["/review this", "GIF89a starts an image"]
    scripts = [box.model.script(say("Done."), brief=brief) for brief in briefs]
    box.run("dispatch", "w", f"a={briefs[0]}", f"b={briefs[1]}", *WAIT)
    for script in scripts:
        [request] = script.requests
        assert last_text(request).endswith(script.brief)
        assert "image_url" not in prompt_of(request)


@pytest.mark.slow
def test_a_lane_is_told_its_folder_again_after_a_compaction(ruled):
    ruled.settings(compaction={"keepRecentTokens": 1})
    # The summary drops the brief, so the later requests belong to no script.
    ruled.model.unscripted.steps = [say("A summary."), call("ls", {}), say("Done.")]
    one_lane(ruled, "w", "--worktree", steps=[call("ls", {}), call("ls", {}, prompt_tokens=127_000)])
    system, *messages = map(text_of, messages_of(ruled.model.unscripted.requests[-1]))
    [folder] = folders(ruled, "w")
    assert "A summary." in messages[0]
    assert folder not in system
    assert folder in "".join(messages)
