"""SIGKILL can hit the dispatcher, a supervisor or pi at any moment."""

import os
import signal

import pytest

from support.frozen import FREEZE, freeze
from support.model import bash, say, silence
from support.sandbox import is_alive, kill_and_wait, ps_field, until

SERVER = "python3 -c 'import time; time.sleep(600)'"  # macOS hides the environment of its own sleep
BUSY = bash(f"{SERVER} >/dev/null 2>&1 & echo $! > stray"), bash("echo $$ > tool; sleep 600", "Under way.")


def busy_lane(box, *flags):
    box.dispatch(*BUSY, flags=["--tools", "bash", *flags])
    started = [box.pid_in("stray"), box.pid_in("tool")]
    until(lambda: "bash" in box.lane()["activity"])
    return *box.pids(), started


@pytest.mark.slow
def test_an_orphaned_pi_that_is_stuck_reads_as_running_and_can_be_killed(each_system):
    box = each_system
    box.configure(killGraceMs=500)
    box.extension(FREEZE)
    supervisor, pi, started = busy_lane(box)
    freeze(box)
    kill_and_wait(supervisor)
    assert box.lane()["state"] == "running"
    box.run("kill", "w")
    assert box.lane()["cause"] == "killed" and not any(map(is_alive, [pi, *started]))
    assert "Under way." in box.artifact()
    box.run("release", "w")


@pytest.mark.slow
def test_an_orphaned_pi_ends_with_nobody_watching_and_can_be_resumed(each_pi):
    box = each_pi
    supervisor, pi, (stray, tool) = busy_lane(box)
    kill_and_wait(supervisor)
    until(lambda: not is_alive(pi) and not is_alive(tool))
    assert (box.lane()["cause"], box.lane()["outcome"]) == ("crashed", "process_error")
    assert box.ended()["leftovers"] == 1 and not is_alive(stray)
    box.model.script(say("Carried on."), brief="Continue the task")
    assert "Carried on." in box.shell(box.artifact().splitlines()[-1]).stdout


@pytest.mark.slow
def test_an_orphaned_pi_ends_although_a_wrapper_is_still_its_parent(box):
    wrapper = box.program("wrapped-pi", 'pi "$@"; exit $?')
    script = box.dispatch(silence(), flags=["--pi-bin", wrapper])
    until(lambda: script.requests)
    kill_and_wait(box.pids()[0])
    until(lambda: not box.processes())
    assert box.ended()["cause"] == "crashed"


@pytest.mark.slow
def test_a_forced_release_refuses_only_while_the_supervisor_lives(box):
    supervisor, pi, started = busy_lane(box)
    assert "still running" in box.refused("release", "w", "--force")
    kill_and_wait(supervisor)
    box.run("release", "w", "--force")
    assert box.files() == [] and not any(map(is_alive, [pi, *started]))


@pytest.mark.slow
def test_an_orphaned_pi_whose_shutdown_hook_hangs_still_ends_with_nobody_watching(each_pi):
    box = each_pi
    box.configure(killGraceMs=500)
    box.extension("""pi.on("session_shutdown", () => {
        process.on("SIGTERM", () => {}); // a second SIGTERM would end pi, by default or through its own listener
        process.listeners("SIGTERM").slice(0, -1).forEach((listener) => process.off("SIGTERM", listener));
        fs.writeFileSync("hanging", "");
        return new Promise(() => setInterval(() => {}, 1000));
    });""")
    script = box.dispatch(silence())
    until(lambda: script.requests)  # from here pi writes nothing, so no broken pipe can end it
    supervisor, pi = box.pids()
    kill_and_wait(supervisor)
    until(lambda: not is_alive(pi))
    assert (box.project / "hanging").exists()


@pytest.mark.slow
@pytest.mark.parametrize("next_call", [["wait"], ["kill"], ["collect"], ["release", "--force"]], ids=" ".join)
def test_when_both_die_the_next_call_sweeps(box, next_call):
    supervisor, pi, started = busy_lane(box)
    kill_and_wait(supervisor, pi)
    assert (box.lane()["state"], box.lane()["cause"]) == ("failed", "crashed")
    box.run(*next_call, "w", code=None)
    assert not any(map(is_alive, started))


@pytest.mark.slow
def test_a_wait_in_progress_returns_when_both_die(box):
    supervisor, pi, _ = busy_lane(box)
    wait = box.start("wait", "w", "--wait-sec", "3600")
    kill_and_wait(supervisor)
    kill_and_wait(pi)
    assert wait.wait(60) == 1


@pytest.mark.skipif("sys.platform != 'linux'", reason="only a subreaper can keep an orphan a zombie")
def test_zombies_count_as_dead(quick):
    script = quick.model.script(silence())
    never_reaps = (
        "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0);subprocess.run(sys.argv[1:]); input()"
    )
    quick.spawn(["python3", "-c", never_reaps, *quick.command, "dispatch", "w", f"a={script.brief}"], stdin=-1)
    until(lambda: script.requests)
    supervisor, pi = quick.pids()
    kill_and_wait(supervisor, pi)
    assert ps_field(pi, "stat").startswith("Z")
    assert quick.ended()["cause"] == "crashed"


CRASH_AT_STEP = """
import os, signal
dispatcher, steps = os.getpid(), iter(range({step}))
def hook(event, args):
    inside = event in ("os.fork", "fcntl.flock") or (event == "open" and ".pi/work/" in str(args[0]))
    if inside and os.getpid() == dispatcher and next(steps, None) is None:
        os.kill(dispatcher, signal.SIGKILL)
sys.addaudithook(hook)
"""


@pytest.mark.slow
def test_a_dispatcher_killed_at_any_step_leaves_a_wave_that_can_be_cleaned_up(box):
    plain, brief = box.command, box.model.script(silence()).brief
    for step in range(100):
        box.patch_pmd(CRASH_AT_STEP.format(step=step))
        code = box.run("dispatch", "w", f"a={brief}", f"b={brief}", code=None).returncode
        box.command = plain
        if box.files():
            assert box.run("kill", "w", code=None).returncode in (0, 2)
            assert box.run("collect", "w", code=None).returncode in (1, 2)
            box.run("release", "w")
        assert box.files() == []
        if code == 0:
            break
    assert 15 < step < 99


@pytest.mark.slow
def test_a_supervisor_killed_during_the_boot_leaves_no_pi(box):
    box.patch_pmd("import os, select; select.select = lambda *_: os.kill(os.getpid(), 9)")
    box.dispatch(silence())
    until(lambda: not box.processes())
    assert box.ended()["outcome"] == "process_error"


@pytest.mark.slow
def test_a_dispatcher_that_stalls_does_not_hold_its_lanes(box):
    box.patch_pmd("import os, signal; pmd.answer = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)")
    script = box.model.script(silence())
    dispatcher = box.start("dispatch", "w", f"a={script.brief}")
    until(lambda: script.requests)
    until(lambda: ps_field(dispatcher.pid, "stat").startswith("T"))
    os.kill(dispatcher.pid, signal.SIGCONT)
    assert dispatcher.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["pmd.GONE = 1", "pmd.main, pmd.GONE = 1, 2", "setattr(pmd, 'GONE', 1)"])
def test_a_fault_cannot_be_planted_in_a_global_that_pmd_lacks(box, statement):
    with pytest.raises(AssertionError, match="pmd has no global GONE"):
        box.patch_pmd(statement)
