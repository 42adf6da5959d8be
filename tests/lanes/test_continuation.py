"""--from starts a lane with another's history."""

import os
import signal

import pytest

from support.model import REPLY_COST, bash, call, say, silence
from support.sandbox import until, write

CONTINUE = "Continue the task from where you stopped."


@pytest.mark.slow
def test_a_checkpoints_command_works_when_pasted_in_a_subfolder(each_pi):
    box = each_pi
    home = write(box.project / "it's here/fact.txt", "the fact is 42").parent
    flags = ["--tools", "read,bash", "--max-turns", "2", "--cwd", home, "--model", "scripted/two"]
    box.dispatch(call("read", {"path": "fact.txt"}), flags=flags, checkpoint=say("Read it."))
    command = box.artifact().splitlines()[-1]
    session = (box.work / "w-a.session.jsonl").read_bytes()

    sequel = box.model.script(bash("pwd"), say("Finished."), brief=CONTINUE)
    assert "Finished." in box.shell(command, cwd=home).stdout
    assert all(text in sequel.transcript() for text in ("the fact is 42", "Read it.", f"{home}\n"))
    assert sequel.requests[0]["model"] == "two"
    assert (box.work / "w-a.session.jsonl").read_bytes() == session


@pytest.mark.slow
def test_a_lane_that_never_saw_its_brief_is_started_over(box):
    box.extension('if (!fs.existsSync("mended")) process.exit(7);')
    box.dispatch()
    command = box.artifact().splitlines()[-1]
    write(box.project / "mended", "")
    assert "the answer" in box.shell(command).stdout


@pytest.mark.parametrize("ending", ["kill", "SIGKILL"])
def test_a_lane_that_was_ended_inside_a_tool_can_be_continued(each_pi, ending):
    box = each_pi
    first = box.dispatch(bash("echo $$ > started; sleep 600", "Working on it."), flags=["--tools", "bash"])
    box.pid_in("started")
    box.run("kill", "w") if ending == "kill" else os.kill(box.lane()["pid"], signal.SIGKILL)
    box.ended()
    with (box.work / "w-a.session.jsonl").open("a") as session:
        session.write('{"type":"mess')
    sequel = box.dispatch(wave="more", flags=["--from", "w/a"])
    assert box.artifact("more") == "the answer"
    assert first.brief in sequel.transcript() and "Working on it." in sequel.transcript()


@pytest.mark.slow
def test_several_lanes_start_from_one_source_with_their_own_tools_and_limits(box):
    box.dispatch(bash("true"), bash("true"), say("Plan: A and B."), flags=["--tools", "bash"])
    box.ended()
    one, two = (box.model.script(call("ls", {}), say("ok")) for _ in range(2))
    flags = ["--from", "w/a", "--tools", "ls", "--max-turns", "2", "--max-cost", REPLY_COST * 1.5]
    box.run("dispatch", "more", f"a={one.brief}", f"b={two.brief}", *flags, "--wait", "60")
    for script, other in ((one, two), (two, one)):
        assert "Plan: A and B." in script.transcript() and other.brief not in script.transcript()
        assert script.tools_offered() == ["ls"]
    assert box.lane("more")["usage"]["cost"] == pytest.approx(2 * REPLY_COST)


@pytest.mark.slow
def test_a_session_file_of_pis_own_is_continued_in_the_callers_folder(box):
    earlier = box.model.script(say("I remember."))
    box.call(["pi", "-p", "--session", box.root / "mine.jsonl", earlier.brief], cwd=box.bin)
    sequel = box.dispatch(bash("pwd"), say("ok"), flags=["--from", box.root / "mine.jsonl", "--tools", "bash"])
    box.ended()
    assert "I remember." in sequel.transcript() and sequel.transcript().endswith(f"{box.project}\n")


def test_a_running_or_unusable_source_is_refused(quick):
    script = quick.dispatch(silence())
    until(lambda: script.requests)
    for source in ("w/a", ".pi/work/w-a.session.jsonl"):
        assert "still running" in quick.refused("dispatch", "more", "a=go", "--from", source)
    assert "no lane 'b'" in quick.refused("dispatch", "more", "a=go", "--from", "w/b")
    assert "holds no session" in quick.refused("dispatch", "more", "a=go", "--from", ".pi/work/w-a.brief.md")
