"""The host extension, inside the real pi: the footer, one notice for each wave, its cost, and /lanes."""

import fcntl
import threading
import time

import pytest

from support import stand_in
from support.model import bash, call, say, silence
from support.rpc import Session
from support.sandbox import until, write

POLLS = 3.5  # seconds; an absence can only be seen by letting the extension poll a few times
DOLLAR = 100_000  # prompt tokens


def start_wave(box, session, *flags, prefix=""):
    """Have a session dispatch the wave w, and give its script and the event that lets the lane answer."""
    go = threading.Event()
    lane = box.model.script(say("found it", before=go, prompt_tokens=DOLLAR))
    line = " ".join([f"{prefix}pmd dispatch w 'a={lane.brief}'", *flags])
    parent = box.model.script(bash(line), say("Started."), say("Noted."))
    session.prompt(parent.brief)
    return parent, go


def told_of(box, session):
    """The waves that a session has been told of. One more ends last, so that all others' notices come by then."""
    control = f"control-{len(box.children)}"
    box.run("dispatch", control, "a=hello", "--prepare", "false", env={"PI_SESSION_ID": session.id})
    until(lambda: any(control in notice for notice in session.notices()))
    waves = [notice.partition("collect ")[2].split()[0] for notice in session.notices()]
    return [wave for wave in waves if not wave.startswith("control")]


def lanes_share(session):
    """What a session's total holds beyond its own replies."""
    while True:
        total, messages = session.cost(), session.ask("get_messages")["messages"]
        if total == session.cost():
            return total - sum(each["usage"]["cost"]["total"] for each in messages if each["role"] == "assistant")


def test_the_footer_follows_a_wave_and_an_idle_session_is_told_once(each_pi):
    box = each_pi
    box.run("setup")
    session = Session(box)
    parent, go = start_wave(box, session)
    until(lambda: session.footer() == "lanes: 1 running")
    go.set()
    until(lambda: len(parent.requests) == 3)
    assert "w: 1 completed" in parent.transcript() and session.footer() is None
    assert told_of(box, session) == ["w"]
    assert "found it" in box.shell(session.notices()[0].partition("Next: ")[2]).stdout
    assert session.close() == 0


@pytest.mark.slow
def test_a_wave_that_is_dispatched_from_a_subfolder_has_its_footer_and_notice(real_repo):
    real_repo.run("setup")
    session = Session(real_repo)
    _, go = start_wave(real_repo, session, prefix="cd sub && ")
    until(session.footer)
    go.set()
    real_repo.ended()
    assert told_of(real_repo, session) == ["w"]


@pytest.mark.slow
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
    assert told_of(box, session) == []


@pytest.mark.slow
def test_a_wave_that_ends_while_pi_is_closed_is_told_and_paid_once_and_starts_no_turn(box):
    box.run("setup")
    session = Session(box)
    parent, go = start_wave(box, session)
    file = session.file
    session.close()
    go.set()
    cost = box.ended()["usage"]["cost"]
    for _ in range(2):
        session = Session(box, "--session", file)
        assert told_of(box, session) == ["w"] and lanes_share(session) == pytest.approx(cost)
        session.close()
    assert len(parent.requests) == 2


@pytest.mark.slow
def test_a_wave_that_ends_during_another_session_is_told_on_return(each_pi):
    box = each_pi
    box.run("setup")
    session = Session(box)
    _, go = start_wave(box, session)
    file = session.file
    session.ask("new_session")
    go.set()
    box.ended()
    assert told_of(box, session) == [] and session.cost() == 0
    session.ask("switch_session", sessionPath=file)
    assert told_of(box, session) == ["w"]


@pytest.mark.slow
def test_a_fork_is_told_and_can_release_the_wave_while_the_original_lives(box):
    box.run("setup")
    session = Session(box)
    _, go = start_wave(box, session)
    file = session.file
    session.prompt(box.model.script(say("A second thought.")).brief)
    session.ask("fork", entryId=session.ask("get_fork_messages")["messages"][-1]["entryId"])
    assert session.file != file
    go.set()
    cost = box.ended()["usage"]["cost"]
    assert told_of(box, session) == ["w"] and lanes_share(session) == pytest.approx(cost)
    fork = session.file
    session.ask("switch_session", sessionPath=file)
    assert told_of(box, session) == []

    parent = box.model.script(bash("pmd collect w; pmd release w"), say("Done."))
    box.call(["pi", "--session", fork, "-p", parent.brief])
    assert "w: released" in parent.transcript()


@pytest.mark.slow
def test_two_windows_on_one_session_get_one_notice_and_one_bill_between_them(box):
    box.run("setup")
    first = Session(box)
    _, go = start_wave(box, first)
    windows = first, Session(box, "--session", first.file)
    until(lambda: all(window.footer() for window in windows))
    go.set()
    cost = box.ended()["usage"]["cost"]
    until(lambda: not any(window.footer() for window in windows) and any(window.notices() for window in windows))
    time.sleep(POLLS)
    assert sum(len(window.notices()) for window in windows) == 1
    assert sum(map(lanes_share, windows)) == pytest.approx(cost)


@pytest.mark.slow
def test_after_esc_the_caller_knows_that_lanes_run_and_the_notice_starts_no_turn(each_pi):
    box, go = each_pi, threading.Event()
    box.run("setup")
    lane = box.model.script(say("found it", before=go))
    parent = box.model.script(bash(f"pmd dispatch w 'a={lane.brief}' --wait"), say("Noted."))
    session = Session(box)
    session.send(type="prompt", message=parent.brief)
    until(lambda: lane.requests and "pmd kill w" in str(session.of_type("tool_execution_update")))
    session.ask("abort")
    assert "pmd kill w" in str(until(lambda: session.of_type("tool_execution_end")))
    go.set()
    assert box.ended()["outcome"] == "completed" and told_of(box, session) == ["w"]
    assert len(session.of_type("agent_start")) == 1

    session.prompt("Go on.")
    assert "w: 1 completed" in parent.transcript()


@pytest.mark.slow
def test_after_the_tools_time_out_the_caller_knows_that_lanes_run(box):
    box.run("setup")
    line = f"pmd dispatch w 'a={box.model.script(silence()).brief}' --wait"
    parent = box.model.script(call("bash", {"command": line, "timeout": 5}), say("Noted."))
    box.call(["pi", "-p", parent.brief])
    assert "pmd kill w" in parent.transcript() and box.lane()["outcome"] is None


@pytest.mark.slow
@pytest.mark.parametrize("then", ["true", "pmd collect w; pmd release w"])
def test_what_a_lane_spends_is_in_the_sessions_total_once(box, then):
    box.run("setup")
    lane = box.model.script(say("found it", prompt_tokens=DOLLAR))
    parent = box.model.script(bash(f"pmd dispatch w 'a={lane.brief}' --wait; {then}"), bash("pmd collect w"), say("."))
    session = Session(box)
    session.prompt(parent.brief)
    assert lanes_share(session) == pytest.approx(1, abs=0.2)
    assert told_of(box, session) == [] and lanes_share(session) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_lanes_shows_what_needs_attention_and_kills_a_wave(each_pi):
    box = each_pi
    box.run("setup")
    session = Session(box)
    stand_in.install(box)
    box.run("dispatch", "read", "a=Go", "--wait")
    box.run("dispatch", "unread", "a=Go")
    box.ended("unread")
    stand_in.install(box, work=stand_in.UNTIL_GO)
    box.dispatch()
    conclusion = session.slash("/lanes").splitlines()[-1]
    assert "w, unread" in conclusion and " read" not in conclusion
    assert "w: 1 running" in session.slash("/lanes w")
    assert "no such wave" in session.slash("/lanes kill nope") and box.lane()["outcome"] is None
    assert "w: 1 aborted" in session.slash("/lanes kill w") and box.lane()["outcome"] == "aborted"
    assert not session.of_type("agent_start")


@pytest.mark.slow
def test_the_extension_asks_pmd_at_the_start_and_after_a_change_and_never_holds_pi_open(box):
    box.use_lone_file()
    odd_home = box.root / 'it\'s "odd" ${x}`'
    box.env["PI_CODING_AGENT_DIR"] = str(box.agent.rename(odd_home))
    box.run("setup")
    box.run("dispatch", "old", "a=hello", "--wait", "60")
    calls = box.root / "calls"
    counted = box.bin / "pmd"
    write(counted, counted.read_text().replace("\n    main()", f"\n    print(file=open('{calls}', 'a'))\n    main()"))
    session = Session(box)
    session.prompt(box.model.script(bash("true"), say("ok")).brief)
    until(calls.exists)
    time.sleep(POLLS)
    assert calls.read_text() == "\n"

    box.dispatch(silence())
    until(lambda: session.footer() == "lanes: 1 running")
    assert session.close() == 0
    until(lambda: len(box.processes()) == 2)  # the lane and its supervisor


@pytest.mark.slow
def test_a_new_session_shows_a_wave_that_is_already_in_flight(box):
    box.run("setup")
    box.configure(workDir="waves")
    box.dispatch(silence())
    session = Session(box)
    until(lambda: session.footer() == "lanes: 1 running")


@pytest.mark.slow
def test_a_config_that_was_faulty_at_the_start_does_not_silence_the_extension_for_good(box):
    box.run("setup")
    box.configure(deadlineSec="soon")
    session = Session(box)
    assert "deadlineSec" in session.slash("/lanes")
    box.configure()
    _, go = start_wave(box, session)
    until(session.footer)
    go.set()


@pytest.mark.slow
def test_a_wave_that_is_still_being_dispatched_when_the_extension_looks_gets_its_footer(box):
    box.run("setup")
    box.dispatch(silence())
    with (box.work / "w-manifest.json").open() as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)
        session = Session(box)
        time.sleep(POLLS)
    until(session.footer, patience=30)
