"""Artifacts, checkpoints and what is printed of them."""

import json
import signal

import pytest

from support.model import Reply, bash, call, say, silence, stall
from support.sandbox import until, write


def section(checkpoint, title):
    return checkpoint.partition(f"## {title}\n")[2].partition("\n## ")[0].strip().replace("> \n", "\n")


@pytest.mark.slow
def test_a_checkpoint_tells_what_was_done_and_what_was_interrupted(each_pi):
    box = each_pi
    both = (("bash", {"command": "echo $$ > started; sleep 600"}), ("ls", {"path": "."}))
    steps = [
        call("write", {"path": "new.txt", "content": "x"}),
        Reply(("Now the tests.",), both, "tool_calls"),
    ]
    script = box.dispatch(*steps, flags=["--tools", "write,bash,ls"])
    box.pid_in("started")
    until(lambda: "ls:" not in box.lane()["activity"])
    box.run("kill", "w")
    text = box.artifact()
    assert section(text, "Why it stopped") == "aborted: killed"
    assert section(text, "Task") == f"> {script.brief}"
    assert section(text, "Last text") == "> Now the tests."
    assert section(text, "Completed tool calls") == "- write: new.txt\n- ls: ."
    assert section(text, "Interrupted tool calls") == "- bash: echo $$ > started; sleep 600"
    assert section(text, "Files written by edit or write") == "- new.txt"
    assert section(text, "Effects on disk").startswith(f"May remain in {box.project}, from bash, write")
    assert text.splitlines()[-1] == "pmd resume w a --wait"


def test_files_with_long_or_spaced_names_are_listed_exactly(box):
    name = "two  spaces/" + "long" * 40 + ".txt"
    box.dispatch(call("write", {"path": name, "content": "x"}), flags=["--tools", "write", "--max-turns", "1"])
    assert section(box.artifact(), "Files written by edit or write") == f"- {name}"


@pytest.mark.slow
def test_streamed_fragments_survive_a_kill(each_pi):
    box = each_pi
    box.dispatch(call("ls", {}, "First I look."), stall("The cause ", "is a race"))
    until(lambda: "is a race" in (box.work / "w-a.events.jsonl").read_text())
    box.run("kill", "w")
    text = box.artifact()
    assert section(text, "Last text") == "> First I look.\n\n> The cause is a race"
    assert "Effects on disk" not in text


def test_short_answers_are_printed_whole_and_long_ones_share_the_rest(quick):
    answers = {"short": "tiny", "big": "A" + "b" * 40_000 + "Z", "huge": "c" * 2_000_000}
    lanes = [f"{name}={quick.model.script(say(text)).brief}" for name, text in answers.items()]
    printed = quick.run("dispatch", "w", *lanes, "--wait", "90").stdout
    assert "\n| tiny\n" in printed and 22_000 < len(printed) <= 24_000
    assert all(piece in printed for piece in ("| Abb", "bbZ\n", "text: .pi/work/w-big.md", "text: .pi/work/w-huge.md"))
    assert {name: (quick.work / f"w-{name}.md").read_text() for name in answers} == answers


def test_model_text_cannot_put_escapes_on_a_terminal(quick):
    nasty = "a\x1b]0;title\x07b\x9b31mc\rd\u2028e"
    quick.dispatch(bash("printf '\\033[2J' >&2; false # \x1b[1m"), say(nasty), flags=["--tools", "bash"])
    assert quick.artifact() == nasty.replace("\r", "\n") and b"\r" in (quick.work / "w-a.md").read_bytes()
    for words in (["collect", "w", "--print"], ["status"], ["log", "w", "a"], ["status", "--json"]):
        assert not set(quick.run(*words).stdout) & set("\x1b\x07\x9b")
    assert quick.json("collect", "w", "--print")["lanes"][0]["text"] == nasty


def test_collect_does_not_overwrite_what_the_user_wrote(quick):
    quick.dispatch()
    quick.ended()
    mine = write(quick.work / "w-a.md", "my notes")
    [lane] = json.loads(quick.run("collect", "w", "--print", "--json", code=1).stdout)["lanes"]
    assert mine.read_text() == "my notes"
    assert lane["text"] == "the answer" and "move it" in lane["reason"]
    assert "not collected" in quick.refused("release", "w")


@pytest.mark.slow
def test_a_reader_that_goes_away_causes_no_traceback(quick):
    quick.dispatch(say("line\n" * 100_000))
    quick.ended()
    assert quick.shell("pmd log w a | head -1").stderr == ""


@pytest.mark.slow
def test_interrupting_a_waiting_dispatch_leaves_the_lanes_running(quick):
    script = quick.model.script(silence())
    call = quick.start("dispatch", "w", f"a={script.brief}", "--wait", "600")
    until(lambda: script.requests)
    call.send_signal(signal.SIGINT)
    assert call.communicate()[1].endswith("Stop: pmd kill w\n") and call.returncode == 130
    assert quick.lane()["state"] == "running"
