"""pis that boot together contend for the locks on their settings. No lane may fail or differ for it."""

import os
import time

import pytest

from support import stand_in
from support.model import say
from support.sandbox import ps_field, until, write

HANGS_IN_BOOT = """
    const name = process.env.PMD_LANE.split("-").at(-1);
    fs.appendFileSync("booted", name);
    while (name === "a" && !fs.existsSync("go")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50);
"""


def hold(lock):
    """pi's locks are folders, which go stale with age."""
    lock.mkdir()
    os.utime(lock, (time.time() + 3600,) * 2)
    return lock


def boots(box):
    return (box.work / "w-a.record.jsonl").read_text().count('"pid"')


@pytest.mark.parametrize("name", ["agent/settings.json", "agent/trust.json", "project/.pi/settings.json"])
def test_a_pi_that_is_locked_out_of_its_settings_boots_again(each_pi, name):
    box = each_pi
    write(box.agent / "trust.json", {str(box.project): True})
    write(box.project / ".pi/settings.json", {"defaultModel": "two"})
    lock = hold(box.root / f"{name}.lock")
    script = box.dispatch()
    until(lambda: boots(box) > 1 or script.requests)
    assert not script.requests
    lock.rmdir()
    lane = box.ended()
    assert (lane["outcome"], lane["model"], lane["errTail"]) == ("completed", "scripted/two", None)
    assert len(script.requests) == 1


@pytest.mark.slow
def test_a_lock_that_a_dead_pi_left_is_outlasted(box):
    box.settings(defaultModel="two")
    (box.agent / "settings.json.lock").mkdir()
    box.dispatch()
    assert box.ended()["model"] == "scripted/two"


@pytest.mark.slow
def test_a_boot_that_failed_leaves_nothing_to_the_next(each_pi):
    box = each_pi
    box.settings(defaultModel="two")
    box.extension("""
        pi.on("session_start", () => {
          fs.writeFileSync("mine", "", { flag: "wx" });
          pi.sendMessage({ customType: "hello", content: "GREETING" });
          setInterval(() => {}, 1000);
        });
        pi.on("session_shutdown", () => fs.unlinkSync("mine"));
    """)
    lock = hold(box.agent / "settings.json.lock")
    script = box.dispatch()
    until(lambda: "refused" in (box.work / "w-a.events.jsonl").read_text())
    lock.rmdir()
    lane = box.ended()
    assert (lane["outcome"], lane["model"], lane["errTail"]) == ("completed", "scripted/two", None)
    assert script.transcript().count("GREETING") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "outcome"), [("settings", "configuration_error"), ("trust", "process_error")])
def test_a_lock_that_stays_fails_the_lane_with_the_remedy(box, name, outcome):
    hold(box.agent / f"{name}.json.lock")
    box.patch_pmd("pmd.REBOOT_PAUSES = [0, 0]")
    script = box.dispatch()
    lane = box.ended()
    assert (lane["outcome"], script.requests, boots(box)) == (outcome, [], 2)
    assert "remove" in lane["error"] and str(box.agent) in lane["error"]


@pytest.mark.slow
def test_a_lane_can_be_killed_between_boots(box):
    hold(box.agent / "settings.json.lock")
    box.patch_pmd("pmd.REBOOT_PAUSES = [0, 900]")
    box.dispatch()
    _, pi = box.pids()
    until(lambda: not ps_field(pi, "stat"))
    assert box.json("kill", "w")["lanes"][0]["outcome"] == "aborted"


@pytest.mark.slow
def test_work_is_never_repeated_for_a_lock(box):
    box.extension('console.error({ code: "ELOCKED" }); pi.on("turn_end", () => process.exit(1));')
    script = box.dispatch()
    box.ended()
    assert (len(script.requests), boots(box)) == (1, 1)


def dispatch_crowd(box, boots_at_once, names="abcd"):
    """Lane a's boot hangs until the file `go` exists."""
    box.extension(HANGS_IN_BOOT)
    box.patch_pmd(f"pmd.BOOTS_AT_ONCE = {boots_at_once}")
    brief = box.model.script(say("ok")).brief
    lanes = box.json("dispatch", "w", *(f"{name}={brief}" for name in names))["lanes"]
    until((box.project / "booted").exists)
    return [lane["pid"] for lane in lanes]


@pytest.mark.slow
def test_a_crowd_takes_turns_to_boot_and_a_waiting_lane_can_be_killed(each_system):
    box = each_system
    pids = dispatch_crowd(box, boots_at_once=1)
    assert box.json("kill", "w", "d")["lanes"][0]["outcome"] == "aborted"
    assert (box.project / "booted").read_text() == "a"
    (box.project / "go").touch()
    assert [lane["pid"] for lane in box.json("wait", "w", "a", "b", "c")["lanes"]] == pids[:3] and all(pids)
    assert (box.project / "booted").read_text() == "abc"


@pytest.mark.slow
def test_a_boot_that_hangs_does_not_hold_the_rest(box):
    dispatch_crowd(box, boots_at_once=2, names="abc")
    box.run("wait", "w", "b", "c")
    assert box.lane()["state"] == "starting"
    (box.project / "go").touch()
    box.run("wait", "w")


@pytest.mark.slow
def test_the_deadline_ends_a_boot_that_hangs_but_not_the_lanes_that_wait_behind_it(box):
    stand_in.install(box, boot="case $PMD_LANE in *-a) exec sleep 900;; esac")
    box.patch_pmd("pmd.BOOTS_AT_ONCE = 1")
    lanes = [{"name": name, "brief": "Go", "deadlineSec": 5 if name == "a" else 3} for name in "abcdefghij"]
    box.run("dispatch", "--spec", write(box.root / "spec.json", {"wave": "w", "lanes": lanes}))
    assert [lane["outcome"] for lane in box.json("wait", "w", code=1)["lanes"]] == ["timeout", *["completed"] * 9]


@pytest.mark.slow
def test_a_lane_that_boots_again_keeps_its_turn(box):
    lock = hold(box.agent / "settings.json.lock")
    scripts = [box.model.script(say("ok")) for _ in "ab"]
    box.run("dispatch", "w", f"a={scripts[0].brief}", f"b={scripts[1].brief}", "--jobs", 1)
    until(lambda: boots(box) > 1)
    lock.rmdir()
    box.run("wait", "w", "--wait", 80)
    assert scripts[0].asked_at < scripts[1].asked_at and [len(each.requests) for each in scripts] == [1, 1]


@pytest.mark.slow
def test_a_boot_that_hangs_ahead_of_its_turn_does_not_keep_the_lane_whose_turn_it_is_from_booting(box):
    box.extension('if (process.env.PMD_LANE.endsWith("-b")) for (fs.writeFileSync("hung", ""); ; );')
    box.configure(killGraceMs=100)
    box.patch_pmd("pmd.LONGEST_BOOT = 1")
    first = {"name": "a", "brief": "hello", "prepare": "until [ -e hung ]; do sleep 0.1; done"}
    spec = {"wave": "w", "jobs": 1, "lanes": [first, {"name": "b", "brief": "hello"}]}
    box.run("dispatch", "--spec", write(box.root / "spec", spec))
    box.run("wait", "w", "a", "--wait-sec", "60")
