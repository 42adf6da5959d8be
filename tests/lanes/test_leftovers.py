"""However a lane ends, nothing that it started stays alive, and nothing else is touched."""

import os
import signal

import pytest

from support.model import bash, say, silence
from support.sandbox import is_alive, kill_and_wait, until

# Not sleep, whose environment macOS hides.
SLEEP = "python3 -c 'import time; time.sleep(600)'"
STRAYS = {
    "background": SLEEP,
    "nohup": f"nohup {SLEEP}",
    "setsid": "python3 -c 'import os, time; os.setsid(); time.sleep(600)'",
    "stubborn": f"(trap '' TERM; exec {SLEEP})",
    "bare": "env -i sleep 600",  # only a subreaper finds this one
}


def plant(box, then, flags=(), kinds=STRAYS):
    box.configure(killGraceMs=500)
    command = "".join(f"{STRAYS[kind]} >/dev/null 2>&1 & echo $! > {kind}\n" for kind in kinds)
    script = box.dispatch(bash(command), then, flags=["--tools", "bash", *flags])
    until(lambda: len(script.requests) == 2)
    return [box.pid_in(kind) for kind in kinds]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", ["completed", "aborted", pytest.param("timeout", marks=pytest.mark.slow), "process_error"]
)
def test_strays_are_ended_and_counted(each_system, ending):
    box = each_system
    bystander = box.spawn(["sleep", "600"])
    kinds = [kind for kind in STRAYS if box.has_proc or kind != "bare"]
    flags = ["--deadline", "8", "--grace", "0"] if ending == "timeout" else []
    strays = plant(box, say("done") if ending == "completed" else silence(), flags, kinds)
    if ending == "aborted":
        box.run("kill", "w")
    elif ending == "process_error":
        os.kill(box.lane()["pid"], signal.SIGKILL)
    lane = box.ended()
    assert (lane["outcome"], lane["leftovers"]) == (ending, len(strays))
    assert not any(map(is_alive, strays)) and bystander.poll() is None
    assert f"ended {len(strays)} background jobs" in box.run("collect", "w", code=None).stdout


@pytest.mark.slow
def test_keep_background_spares_them_after_a_clean_finish_even_through_release(box):
    strays = plant(box, say("done"), ["--keep-background"])
    box.artifact()
    box.run("kill", "w")
    box.run("release", "w")
    alive = list(map(is_alive, strays))
    kill_and_wait(*strays)
    assert all(alive)


@pytest.mark.slow
def test_keep_background_spares_nothing_after_a_kill(box):
    strays = plant(box, silence(), ["--keep-background"])
    box.run("kill", "w")
    assert not any(map(is_alive, strays))


@pytest.mark.slow
def test_one_lanes_end_leaves_another_lanes_jobs_alone(each_system):
    box = each_system
    job = bash(f"{SLEEP} >/dev/null 2>&1 & echo $! > job")
    lanes = [
        f"a={box.model.script(bash(SLEEP + ' &'), silence()).brief}",
        f"a-b={box.model.script(job, silence()).brief}",
    ]
    box.run("dispatch", "w", *lanes, "--tools", "bash")
    pid = box.pid_in("job")
    box.run("kill", "w", "a")
    assert is_alive(pid)


@pytest.mark.slow
def test_a_pi_that_lingers_after_its_answer_is_ended_and_the_lane_is_completed(each_pi):
    each_pi.extension("setInterval(() => {}, 1000);")
    each_pi.dispatch()
    lane = each_pi.ended()
    assert lane["outcome"] == "completed" and not is_alive(lane["pid"])


def test_deleting_the_work_directory_ends_its_lanes(box):
    script = box.dispatch(silence())
    until(lambda: script.requests)
    box.call(["rm", "-r", box.work])
    until(lambda: not box.processes())
