"""A job goes on after a reboot or a lost supervisor, and Ctrl-C is never lost."""

import os
import signal
import time
from contextlib import suppress

import pytest

from support.changes import START, by_name, outcomes, rounds
from support.checkouts import Gate, files
from support.model import bash, say, silence
from support.sandbox import is_alive, kill_and_wait, ps_field, until


def supervisor_of(box, name):
    pi = until(lambda: by_name(box.json("status", "w"), "pid")[name])
    return int(ps_field(pi, "ppid"))


def reboot(box):
    """End all of the sandbox's processes, and give none a chance to see another go."""
    pids = box.processes()
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    kill_and_wait(*pids)
    kill_and_wait(*box.processes())


@pytest.fixture
def rebooted(repo):
    """Three lanes were at work, and a fourth waited for its turn."""
    gate = Gate(repo).shut()
    scripts = {name: repo.model.script(bash(f"touch {name}; {gate.command}"), say("ok")) for name in "abcd"}
    briefs = [f"{name}={script.brief}" for name, script in scripts.items()]
    repo.run("dispatch", "w", *briefs, "--tools", "bash", "--worktree", "--jobs", 3)
    gate.reached(times=3)
    reboot(repo)
    gate.open()
    return repo


def test_after_a_reboot_the_first_collect_finds_that_every_lane_has_ended(rebooted):
    answer = rebooted.json("collect", "w", code=1)

    assert by_name(answer, "outcome") == dict.fromkeys("abcd", "process_error")


@pytest.mark.slow
def test_after_a_reboot_one_resume_carries_every_lane_on(rebooted):
    answer = rebooted.json("resume", "w", "--wait")

    assert by_name(answer, "outcome") == dict.fromkeys("abcd", "completed")
    rebooted.run("apply", "w")
    assert files(rebooted.project) == START | dict.fromkeys("abcd", "")


@pytest.mark.slow
def test_a_check_whose_supervisor_is_killed_ends_with_nobody_watching_and_the_queue_goes_on(repo):
    working = Gate(repo, "working").shut()
    checking = Gate(repo, "checking").shut()
    first = rounds(repo, f"touch slow; {working.command}")
    second = rounds(repo, "true")
    check = f"[ ! -e slow ] || {{ {checking.command}; }}"
    flags = ["--tools", "bash", "--worktree", "--jobs", 1, "--deadline", 15, "--check", check]
    repo.run("dispatch", "w", f"a={first.brief}", f"b={second.brief}", *flags)
    working.reached()
    supervisor = supervisor_of(repo, "a")
    working.open()
    check_pid = checking.reached()

    kill_and_wait(supervisor)

    try:
        until(lambda: not is_alive(check_pid), patience=30)
    finally:
        checking.open()
    until(lambda: second.requests)
    repo.run("wait", "w", code=1)
    assert outcomes(repo) == {"a": "process_error", "b": "completed"}


@pytest.mark.slow
def test_a_check_that_has_cleared_its_environment_ends_with_its_supervisor_too(repo):
    working = Gate(repo, "working").shut()
    check = "exec env -i /bin/sh -c 'echo $$ > check.pid; exec /bin/sleep 600'"
    repo.run("dispatch", "w", f"a={rounds(repo, working.command).brief}", "--tools", "bash", "--check", check)
    working.reached()
    supervisor = supervisor_of(repo, "a")
    working.open()
    check_pid = repo.pid_in("check.pid")

    kill_and_wait(supervisor)

    try:
        until(lambda: not is_alive(check_pid), patience=20)
    finally:
        if is_alive(check_pid):
            kill_and_wait(check_pid)
    assert repo.ended()["outcome"] == "process_error"


def test_a_waiting_supervisor_that_is_stopped_does_not_stall_the_queue(repo):
    gate = Gate(repo).shut()
    scripts = {"a": rounds(repo, gate.command), "b": rounds(repo, "true"), "c": rounds(repo, "true")}
    briefs = [f"{name}={script.brief}" for name, script in scripts.items()]
    repo.run("dispatch", "w", *briefs, "--tools", "bash", "--jobs", 1)
    gate.reached()
    waiting = supervisor_of(repo, "b")

    os.kill(waiting, signal.SIGSTOP)
    gate.open()

    try:
        until(lambda: scripts["c"].requests, patience=30)
    finally:
        os.kill(waiting, signal.SIGCONT)
    repo.run("wait", "w")


def interrupt_as_a_timer_fires(call):
    """While the call is stopped its timer runs out, so both signals arrive together."""
    call.send_signal(signal.SIGSTOP)
    time.sleep(0.3)
    call.send_signal(signal.SIGINT)
    call.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_ctrl_c_ends_a_waiting_delegate_although_a_timer_fires_with_it(repo):
    script = repo.model.script(silence())
    call = repo.start("delegate", "mechanic", script.brief, "--tools", "", "--model", "scripted/one")
    until(lambda: script.requests)

    interrupt_as_a_timer_fires(call)

    assert call.wait(20) != 0
    until(lambda: not repo.processes())


@pytest.mark.slow
def test_ctrl_c_ends_a_log_that_follows_although_a_timer_fires_with_it(repo):
    repo.dispatch(bash("true", "Early words"), silence(), flags=["--tools", "bash"])
    call = repo.start("log", "w", "a", "--follow")
    until(lambda: "Early words" in call.stdout.readline())
    time.sleep(0.2)

    interrupt_as_a_timer_fires(call)

    assert call.wait(20) != 0
    assert outcomes(repo) == {"a": None}
