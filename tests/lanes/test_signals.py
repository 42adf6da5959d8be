"""pi gets exactly one SIGTERM, since a second one cuts its shutdown short."""

import os
import signal
import time

import pytest

from support.model import silence
from support.sandbox import is_alive, kill_and_wait, until

SLOW_HOOK = """
    process.on("SIGTERM", () => fs.appendFileSync("signals", "TERM "));
    pi.on("session_shutdown", async () => {
      await new Promise((done) => setTimeout(done, 2500));
      fs.writeFileSync("hook", "finished");
    });"""


def slow_to_close(box, *flags):
    box.extension(SLOW_HOOK)
    box.configure(killGraceMs=30_000)
    script = box.dispatch(silence(), flags=flags)
    until(lambda: script.requests)


def kill_twice(box):
    kills = [box.start("kill", "w") for _ in range(2)]
    assert [kill.wait() for kill in kills] == [0, 0]
    assert (box.project / "signals").read_text() == "TERM "
    assert (box.project / "hook").read_text() == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["the kills", "the deadline"])
def test_two_kills_racing_the_deadline_send_one_sigterm(box, first):
    slow_to_close(box, "--deadline", "12", "--grace", "0")
    if first == "the deadline":
        until((box.project / "signals").exists)
    else:
        until(lambda: box.record()["startedAt"] + 10.5 < time.time())
    kill_twice(box)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before any signal", "after its own SIGTERM"])
def test_two_kills_after_the_supervisor_died_add_no_second_sigterm(each_system, moment):
    box = each_system
    slow_to_close(box)
    supervisor, _ = box.pids()
    if moment == "after its own SIGTERM":
        os.kill(supervisor, signal.SIGTERM)
        until((box.project / "signals").exists)
    kill_and_wait(supervisor)
    kill_twice(box)


@pytest.mark.slow
def test_pis_that_ignore_sigterm_are_killed_side_by_side(box):
    box.extension("""pi.on("session_shutdown", () => {
        fs.appendFileSync("closing", "x");
        return new Promise(() => setInterval(() => {}, 1000));
    });""")
    box.configure(killGraceMs=3000)
    scripts = [box.model.script(silence()) for _ in range(3)]
    lanes = box.json("dispatch", "w", *(f"l{n}={script.brief}" for n, script in enumerate(scripts)))["lanes"]
    until(lambda: all(script.requests for script in scripts))
    kill = box.start("kill", "w")
    until(lambda: not all(is_alive(lane["pid"]) for lane in lanes))
    assert (box.project / "closing").read_text() == "xxx"
    assert kill.wait() == 0 and not any(is_alive(lane["pid"]) for lane in lanes)


def test_a_supervisor_that_is_told_to_stop_takes_its_lane_down_in_order(box):
    script = box.dispatch(silence())
    until(lambda: script.requests)
    os.kill(box.pids()[0], signal.SIGTERM)
    assert box.ended()["cause"] == "killed"
