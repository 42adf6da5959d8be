"""--prepare runs before pi and --check after it, under the lane's one deadline, kill and sweep."""

import json

import pytest

from support.checkouts import (
    LINES,
    Gate,
    assert_nothing_is_left,
    carry_on,
    commit,
    files,
    ignore,
    patched,
    slow_filter,
    substitute,
    work,
)
from support.model import bash, fail, say
from support.sandbox import PATIENCE, is_alive, kill_and_wait, ps_field, until, write


def outcomes(box, wave="w"):
    return {
        lane["name"]: lane["outcome"] for lane in box.json("wait", wave, "--wait-sec", PATIENCE, code=None)["lanes"]
    }


def ending(lane):
    return lane["state"], lane["cause"], lane["outcome"]


def hold_at(box, step):
    """A shut gate within a step, and the flags for a lane that takes that step."""
    if step == "worktree":
        gate = slow_filter(box, "smudge").shut()
        commit(box, {"big.slow": "big\n"})
        return gate, ["--worktree"]
    gate = Gate(box).shut()
    return gate, ["--worktree", f"--{step}", f"echo litter > litter; echo under way; {gate.command}"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--worktree"]], ids=["plain", "worktree"])
def test_the_steps_run_in_order_in_the_lanes_folder_and_status_names_each(repo, flags):
    log, gates = repo.root / "log", {step: Gate(repo, step).shut() for step in ("prepare", "check")}
    commands = {step: f'echo {step} "$(pwd)" "$(cat)" >> {log}; {gate.command}' for step, gate in gates.items()}
    flags = [*flags, "--cwd", "sub", "--tools", "bash", "--prepare", commands["prepare"], "--check", commands["check"]]
    script = repo.dispatch(bash(f'echo pi "$(pwd)" >> {log}', "Looking."), say("the answer"), flags=flags)
    gates["prepare"].reached()
    lane = repo.lane()
    assert (lane["state"], lane["pid"], script.requests) == ("starting", None, []) and "prepare" in lane["activity"]
    gates["prepare"].open()
    gates["check"].reached()
    lane = repo.lane()
    assert (lane["state"], lane["outcome"]) == ("running", None) and "check" in lane["activity"]
    repo.run("collect", "w", code=3)
    repo.refused("release", "w", "--force")
    gates["check"].open()
    assert repo.artifact() == "the answer" and repo.lane()["outcome"] == "completed"
    folder = f"{lane.get('worktree') or repo.project}/sub"
    assert log.read_text().splitlines() == [f"prepare {folder} ", f"pi {folder}", f"check {folder} the answer"]


@pytest.mark.parametrize("flags", [[], ["--worktree"]], ids=["plain", "worktree"])
def test_a_failed_prepare_costs_no_model_call_and_shows_the_end_of_its_output(repo, flags):
    prepare = "touch litter; seq 500000; echo no such package >&2; exit 7"
    script = repo.dispatch(flags=[*flags, "--prepare", prepare, "--check", f"touch {repo.root}/checked"])
    lane = repo.ended()
    assert ending(lane) == ("failed", "spawn", "configuration_error") and "no such package" in lane["error"]
    output = repo.run("collect", "w", "--print", code=1).stdout
    assert "no such package" in output and len(output) < 12_000
    assert (lane["pid"], script.requests) == (None, []) and not (repo.root / "checked").exists()
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_check_validates_a_machine_readable_answer_on_its_stdin(quick):
    good = json.dumps({"routes": ["é" * 100] * 2000}, ensure_ascii=False)
    answers = {"good": good, "prose": "There are two routes.", "unread": good}
    validate = "python3 -c 'import json, sys; assert len(json.load(sys.stdin.buffer)[\"routes\"]) == 2000'"
    entries = [{"name": name, "brief": quick.model.script(say(text)).brief} for name, text in answers.items()]
    entries[-1]["check"] = "true"
    quick.run("dispatch", "--spec", "-", "--check", validate, stdin=json.dumps({"wave": "w", "lanes": entries}))
    assert outcomes(quick) == {"good": "completed", "prose": "check_failed", "unread": "completed"}
    passed, failed, _ = quick.json("collect", "w", "--print", code=1)["lanes"]
    assert passed["text"] == good and quick.json("status", "w")["lanes"][1]["state"] == "settled"
    assert failed["suspect"] and all(text in failed["text"] for text in (answers["prose"], "JSONDecodeError"))


@pytest.mark.slow
def test_a_check_that_cannot_run_or_dies_has_failed_and_none_runs_without_a_whole_answer(box):
    ran = f"touch {box.root}/checked"
    cases = {
        "missing": ([say("ok")], "no-such-program"),
        "signalled": ([say("ok")], "kill -9 $$"),
        "error": ([fail(400)], ran),
        "cut": ([say("Half", finish="length")], ran),
        "limited": ([bash("true"), say("So far.")], ran),
    }
    entries = [
        {"name": name, "brief": box.model.script(*steps).brief, "check": check}
        for name, (steps, check) in cases.items()
    ]
    entries[-1] |= {"maxTurns": 1, "tools": "bash"}
    box.run("dispatch", "--spec", "-", stdin=json.dumps({"wave": "w", "lanes": entries}))
    assert list(outcomes(box).values()) == ["check_failed", "check_failed", "model_error", "incomplete", "turn_limit"]
    assert not (box.root / "checked").exists()


@pytest.mark.slow
def test_what_only_prepare_changes_or_a_command_makes_is_not_the_lanes_work_nor_its_continuations(repo):
    ignore(repo, "*.out")
    commit(repo, {"lines.txt": LINES})
    expected = files(repo.project)
    prepare = f"echo locked > deps.lock; touch prepare.out; echo x >> sub/two.txt; {substitute(1, 'prepare')}"
    check = f"touch report.xml check.out; rm -f one.txt; {substitute(9, 'check')}"
    flags = ["--worktree", "--prepare", prepare, "--check", check]
    output = work(repo, flags=flags, a=f"cp deps.lock seen; {substitute(5, 'lane')}").stdout
    assert patched(repo) == ["lines.txt", "one.txt", "seen"]
    assert "sub/two.txt" in output and ".out" not in output

    carry_on(repo, "w/a", a="touch more")
    repo.run("apply", "more")
    # A file that the lane changed is whole, and the result is what passed the check.
    expected["lines.txt"] = LINES.replace("1", "prepare").replace("5", "lane").replace("9", "check")
    del expected["one.txt"]
    assert files(repo.project) == expected | {"seen": "locked\n", "more": ""}
    repo.run("release", "w", "more")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_lanes_edit_on_top_of_what_prepare_wrote_is_kept(repo):
    prepare = "echo prepare > one.txt; echo generated > made.txt"
    work(repo, flags=["--worktree", "--prepare", prepare], a="echo lane > one.txt; echo lane >> made.txt")
    repo.run("apply", "w")
    got = files(repo.project)
    assert got["one.txt"] == "lane\n" and got["made.txt"].endswith("lane\n")


@pytest.mark.slow
def test_a_lane_that_failed_its_check_is_resumed_with_the_output_and_checked_again(repo):
    check = "test -e mended || { echo $((6 * 7)) tests fail; exit 1; }"
    steps = bash("touch first"), say("Done."), bash("touch mended"), say("Mended.")
    script = repo.dispatch(*steps, flags=["--worktree", "--tools", "bash", "--check", check])
    assert repo.ended()["outcome"] == "check_failed" and patched(repo) == ["first"]
    repo.run("apply", "w", code=1)
    answer = repo.json("resume", "w", "--wait", PATIENCE)
    assert "42 tests fail" in script.transcript() and answer["lanes"][0]["outcome"] == "completed"
    repo.run("apply", answer["wave"])
    assert {"first", "mended"} <= files(repo.project).keys()
    repo.run("release", "w", answer["wave"])
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_neither_a_projects_config_nor_someone_elses_lane_supplies_a_command(quick):
    command = f"echo ran >> {quick.root}/ran"
    for key in ("prepare", "check"):
        config = quick.configure(**{key: command})
        assert key in quick.refused("dispatch", "w", "a=hello")
    config.unlink()
    work(quick, flags=["--prepare", command, "--check", command], a="true")
    quick.edit_manifest(lambda manifest: manifest.update(signature="0" * 64))
    assert "do not carry over" in carry_on(quick, "w/a", a="true").stderr
    assert (quick.root / "ran").read_text() == "ran\nran\n"


def test_resume_runs_no_command_from_a_wave_that_was_edited_or_came_from_another_machine(quick):
    quick.dispatch(flags=["--prepare", f"echo ran >> {quick.root}/ran; false"])
    quick.ended()
    assert "--prepare" in quick.refused("resume", "w", env={"XDG_STATE_HOME": str(quick.root / "another")})
    quick.edit_manifest(lambda manifest: manifest["lanes"][0].update(prepare=f"echo edited >> {quick.root}/ran"))
    assert "--prepare" in quick.refused("resume", "w")
    quick.run("resume", "w", "--prepare", "true", "--wait", PATIENCE)
    assert (quick.root / "ran").read_text() == "ran\n"


@pytest.mark.parametrize("step", ["worktree", "prepare", "check"])
def test_a_kill_ends_any_step_and_keeps_only_the_lanes_work(repo, step):
    gate, flags = hold_at(repo, step)
    script = repo.dispatch(bash("touch new"), say("the answer"), flags=[*flags, "--tools", "bash"])
    pid = gate.reached()
    repo.run("kill", "w")
    assert ending(repo.lane()) == ("failed", "killed", "aborted") and not is_alive(pid)
    text = repo.json("collect", "w", "--print", code=1)["lanes"][0]["text"]
    assert ("the answer" in text) == bool(script.requests) == (step == "check")
    assert patched(repo) == ["new"] * (step == "check")
    gate.open()
    repo.run("apply", "w", "a")
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["worktree", "prepare"])
def test_the_deadline_ends_a_step_before_pi_and_resume_starts_the_lane_over(repo, step):
    gate, flags = hold_at(repo, step)
    script = repo.dispatch(flags=[*flags, "--deadline", "2"])
    assert ending(repo.ended()) == ("failed", "deadline", "timeout") and script.requests == []
    until(lambda: not repo.processes())
    gate.open()
    assert repo.json("resume", "w", "--deadline", PATIENCE, "--wait", PATIENCE)["lanes"][0]["text"] == "the answer"


def test_one_deadline_covers_all_the_steps_and_ends_a_check_that_ignores_sigterm(box):
    """The supervisor's clock is moved on by hand, so that a slow boot cannot use up the deadline."""
    skipped, gate = write(box.root / "skipped", ""), Gate(box).shut()
    box.configure(killGraceMs=100)
    box.patch_pmd(f"import os, time; now = time.time; time.time = lambda: now() + 400 * os.path.getsize('{skipped}')")
    skip = f"printf x >> {skipped}"
    box.dispatch(
        flags=["--deadline", "700", "--prepare", skip, "--check", f"trap '' TERM; echo slow test; {gate.command}"]
    )
    pid = gate.reached()
    write(skipped, "xx")
    assert ending(box.ended()) == ("failed", "deadline", "timeout") and not is_alive(pid)
    assert all(text in box.artifact() for text in ("the answer", "slow test"))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["worktree", "prepare", "check"])
def test_a_supervisor_that_dies_in_a_step_gives_no_success_and_leaves_no_process(repo, step):
    gate, flags = hold_at(repo, step)
    repo.dispatch(bash("touch new"), say("the answer"), flags=[*flags, "--tools", "bash"])
    pid = supervisor = gate.reached()
    while (parent := int(ps_field(supervisor, "ppid"))) in repo.processes():
        supervisor = parent
    kill_and_wait(supervisor)
    assert repo.ended()["outcome"] == "process_error"
    repo.run("collect", "w", code=1)
    repo.run("apply", "w", "a", "--no-check")
    assert files(repo.project).keys() & {"new", "litter"} == ({"new"} if step == "check" else set())
    assert not is_alive(pid)
    repo.run("release", "w", "--force")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_server_that_prepare_starts_serves_the_lane_and_the_check_and_all_is_swept_at_the_end(each_system):
    box, alive = each_system, "kill -0 $(cat prepare.pid)"
    start = {step: f"sleep 600 & echo $! > {step}.pid" for step in ("prepare", "check")}
    flags = ["--prepare", start["prepare"], "--check", f"{start['check']}; {alive}"]
    work(box, flags=flags, a=f"{alive} && touch served")
    assert (box.project / "served").exists() and box.lane()["leftovers"] == 2
    assert not any(is_alive(box.pid_in(f"{step}.pid")) for step in start)
