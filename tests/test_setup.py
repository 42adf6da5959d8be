"""The skill and the host extension, inside the real pi."""

import json
import threading
import time

from support.model import bash, say, silence, text_of
from support.rpc import Session
from support.sandbox import until, write

FILES = ["skills/pmd/SKILL.md", "extensions/pmd.js"]
POLLS = 3.5  # seconds; an absence can only be seen by letting the extension poll a few times


def notices(script):
    return [text for m in script.requests[-1]["messages"] if "A wave has ended" in (text := text_of(m))]


def test_setup_can_be_repeated_and_undone(box):
    def contents():
        return [(box.agent / name).read_text() for name in FILES]

    box.run("setup")
    first = contents()
    box.run("setup")
    assert contents() == first and "evidence, not proof" in first[0]
    assert len(box.json("setup", "--remove")["removed"]) == 2
    assert not list(box.agent.glob("**/pmd*")) and box.json("setup", "--remove") == {"removed": []}


def test_setup_never_touches_a_file_that_is_not_its_own(box):
    mine = write(box.agent / FILES[1], "// mine")
    assert str(mine) in box.refused("setup") and not (box.agent / FILES[0]).exists()
    box.run("setup", "--remove")
    assert mine.read_text() == "// mine"


def test_pi_learns_of_pmd_for_under_900_characters(each_pi):
    script = each_pi.model.script(say("ok"))
    each_pi.call(["pi", "-p", script.brief])
    each_pi.run("setup")
    each_pi.call(["pi", "-p", script.brief])
    before, after = (json.dumps(request) for request in script.requests)
    assert "sub-agents" in after and len(after) - len(before) < 900


def test_the_footer_follows_a_wave_and_an_idle_session_is_told_once(each_pi):
    box, go = each_pi, threading.Event()
    box.run("setup")
    lane = box.model.script(say("found it", before=go))
    parent = box.model.script(bash(f"pmd dispatch w 'a={lane.brief}'"), say("Started."), say("Noted."))
    session = Session(box)
    session.prompt(parent.brief)
    until(lambda: "lanes: 1 running" in session.ui("setStatus", "statusText"))
    session.send(type="prompt", message="/lanes w")
    assert "w: 1 running" in until(lambda: session.ui("notify", "message"))[0]

    go.set()
    [notice] = until(lambda: notices(parent))
    assert "w: 1 completed" in notice and "found it" in box.shell(notice.partition("Next: ")[2]).stdout
    time.sleep(POLLS)
    assert len(parent.requests) == 3 and session.ui("setStatus", "statusText")[-1] is None
    assert session.close() == 0


def test_no_notice_comes_for_a_collected_wave_a_cancelled_delegate_or_somebody_elses_wave(box):
    box.run("setup")
    cancelled = "pmd delegate mechanic hello --tools ls --model inherit 2>&1 | true"
    parent = box.model.script(bash(f"pmd dispatch mine a=hello --wait 60; {cancelled}"), say("Done."), say("Noted."))
    session = Session(box)
    box.run("dispatch", "theirs", "a=hello", env={"PI_SESSION_ID": "another"})
    session.prompt(parent.brief)
    silent = [wave["wave"] for wave in box.json("status")["waves"]]
    assert len(silent) == 3
    for wave in silent:
        box.ended(wave)

    # This wave ends last, so a notice of any other would come before its notice or with it.
    box.run("dispatch", "control", "a=hello", env={"PI_SESSION_ID": session.id})
    told = until(lambda: "control" in (text := "\n".join(notices(parent))) and text)
    assert told.count("A wave has ended") == 1 and len(parent.requests) == 3, told


def test_the_extension_starts_no_process_while_idle_and_never_holds_pi_open(box):
    odd_home = box.root / 'it\'s "odd" ${x}`\\'
    odd_home.mkdir()
    box.command = [(box.bin / "pmd").rename(odd_home / "pmd")]
    box.run("setup")
    box.run("dispatch", "old", "a=hello", "--wait", "60")
    source = box.command[0].read_text()
    write(box.command[0], source.replace("\n    main()", "\n    open('calls', 'a').close()\n    main()"))
    session = Session(box)
    session.prompt(box.model.script(bash("true"), say("ok")).brief)
    time.sleep(POLLS)
    assert not (box.project / "calls").exists()

    box.dispatch(silence())
    until(lambda: "lanes: 1 running" in session.ui("setStatus", "statusText"))
    assert session.close() == 0
    until(lambda: len(box.processes()) == 2)  # the lane and its supervisor


def test_a_new_session_shows_a_wave_that_is_already_in_flight(box):
    box.run("setup")
    box.configure(workDir="waves")
    box.dispatch(silence())
    session = Session(box)
    until(lambda: "lanes: 1 running" in session.ui("setStatus", "statusText"))
