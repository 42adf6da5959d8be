"""Many lanes in one call: their pace, their budget, the size of their report, and what they take of the machine."""

import shlex
import threading
import time

import pytest

from support import stand_in
from support.model import REPLY_COST, call, say, silence
from support.sandbox import is_alive, kill_and_wait, ps_field, until, write

NOTES_ITS_BOOT = 'fs.appendFileSync(`${process.env.HOME}/booted`, process.env.PMD_LANE.split("-").at(-1));'


def dispatch(box, scripts, *flags):
    """Start lanes a, b, c and so on."""
    box.extension(NOTES_ITS_BOOT)
    return box.run(
        "dispatch", "w", *(f"{name}={each.brief}" for name, each in zip("abcdefgh", scripts, strict=False)), *flags
    )


def booted(box):
    return (box.root / "booted").read_text() if (box.root / "booted").exists() else ""


def outcomes(box, code=1):
    return [lane["outcome"] for lane in box.json("wait", "w", "--wait", 150, code=code)["lanes"]]


def pids(box, name):
    pid = until(lambda: box.json("status", "w", name)["lanes"][0]["pid"])
    return int(ps_field(pid, "ppid")), pid


def own_words(report):
    return "".join(line for line in report.splitlines(keepends=True) if not line.startswith("| "))


@pytest.mark.slow
def test_lanes_take_turns_in_order_in_a_sliding_window_after_the_dispatcher_has_gone(each_system):
    box, gates = each_system, [threading.Event() for _ in range(5)]
    scripts = [box.model.script(say("ok", before=gate)) for gate in gates]
    dispatch(box, scripts, "--jobs", 2)
    until(lambda: scripts[0].requests and scripts[1].requests and len(booted(box)) == 4)
    waiting = box.json("status", "w")["lanes"][2:]
    assert all(lane["state"] == "starting" and "slot" in lane["activity"] for lane in waiting), waiting
    assert waiting[-1]["pid"] is None
    for index in (2, 3, 4):  # a holds its turn throughout
        assert not any(each.requests for each in scripts[index:])
        gates[index - 1].set()
        until(lambda index=index: scripts[index].requests)
    gates[0].set(), gates[4].set()
    assert outcomes(box, code=0) == ["completed"] * 5 and box.model.peak == 2


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "most"), [(1, 2), (10, 14)])
def test_only_a_few_pis_are_booted_ahead_of_their_turn(box, jobs, most):
    stand_in.install(box, boot='printf x >>"$HOME/booted"', work=stand_in.UNTIL_GO)
    box.run("dispatch", "w", *(f"l{n}=Go" for n in range(30)), "--jobs", jobs)
    until(lambda: len(booted(box)) > jobs)
    box.run("wait", "w", "--wait", 1, code=3)
    assert len(booted(box)) <= most
    box.run("kill", "w")
    assert len(booted(box)) <= most and outcomes(box) == ["aborted"] * 30


@pytest.mark.slow
def test_a_turn_covers_prepare_and_check_and_lanes_of_all_kinds_keep_their_order(repo):
    enter, leave = (f'echo {word} "${{PMD_LANE##*-}}" >>"$HOME/log"' for word in ("in", "out"))
    stand_in.install(repo, work=f"case $PMD_LANE in *-[bce]) {enter};; esac")
    kinds = {"a": {"prepare": enter}, "b": {}, "c": {"worktree": True}, "d": {"prepare": enter}, "e": {}}
    lanes = [{"name": name, "brief": "Go", "check": f"sleep 0.2; {leave}", **more} for name, more in kinds.items()]
    repo.run("dispatch", "--spec", write(repo.root / "spec.json", {"wave": "w", "jobs": 1, "lanes": lanes}), "--wait")
    assert (repo.root / "log").read_text() == "".join(f"in {name}\nout {name}\n" for name in kinds)


@pytest.mark.slow
def test_a_killed_lane_or_supervisor_frees_its_turn_and_its_place_in_line(box):
    scripts = [box.model.script(step) for step in (silence(), silence(), say("never"), say("ok"))]
    dispatch(box, scripts, "--jobs", 1)
    until(lambda: scripts[0].requests)
    box.run("kill", "w", "c")
    assert not scripts[1].requests
    box.run("kill", "w", "a")
    until(lambda: scripts[1].requests)
    assert not scripts[3].requests
    kill_and_wait(pids(box, "b")[0])
    until(lambda: scripts[3].requests)
    assert outcomes(box) == ["aborted", "process_error", "aborted", "completed"] and not scripts[2].requests


def test_a_booted_pi_that_is_killed_or_loses_its_supervisor_while_it_waits_never_calls_the_model(each_pi):
    box = each_pi
    scripts = [box.model.script(silence()) for _ in "abcd"]
    dispatch(box, scripts, "--jobs", 2)
    until(lambda: len(booted(box)) == 4 and scripts[0].requests and scripts[1].requests)
    supervisor, pi = pids(box, "c")
    kill_and_wait(supervisor)
    until(lambda: not is_alive(pi))
    box.run("kill", "w")
    assert [len(each.requests) for each in scripts] == [1, 1, 0, 0]
    assert outcomes(box) == ["aborted", "aborted", "process_error", "aborted"]


@pytest.mark.slow
def test_waiting_for_a_turn_is_not_on_the_deadline(box):
    go, deadline = threading.Event(), 6
    first, second = box.model.script(say("ok", before=go)), box.model.script(call("ls", {}), say("ok"))
    lanes = [{"name": "a", "brief": first.brief}, {"name": "b", "brief": second.brief, "deadlineSec": deadline}]
    box.extension(NOTES_ITS_BOOT)
    box.run("dispatch", "--spec", write(box.root / "spec.json", {"wave": "w", "jobs": 1, "lanes": lanes}))
    overdue_at = time.time() + deadline + 1
    until(lambda: booted(box) == "ab" and time.time() > overdue_at)
    assert not box.json("status", "w", "b")["lanes"][0]["overdue"]
    go.set()
    assert outcomes(box, code=0) == ["completed"] * 2


def test_a_spent_budget_ends_working_lanes_after_their_turn_and_starts_no_more(each_pi):
    box = each_pi
    slow_has_asked = threading.Event()
    go = threading.Event()
    slow = box.model.script(call("ls", {}, "Slow so far.", before=go))
    busy = box.model.script(call("ls", {}, "Busy so far.", before=slow_has_asked))
    waiting = [box.model.script(say("never")) for _ in "cde"]
    dispatch(box, [slow, busy, *waiting], "--jobs", 2, "--budget", 2.5 * REPLY_COST)
    until(lambda: slow.requests)
    slow_has_asked.set()
    box.run("wait", "w", "b", code=1)
    go.set()
    assert outcomes(box) == ["cost_limit"] * 5
    assert [len(each.requests) for each in (slow, busy, *waiting)] == [1, 3, 0, 0, 0]
    report = box.run("collect", "w", "--print", code=1).stdout
    assert "Slow so far." in report and "Busy so far." in report and "budget" in report
    assert "c, d, e" in report and report.count("pmd resume w --budget") == 1


@pytest.mark.slow
def test_the_budget_counts_what_status_counts(box):
    """Replies, a tool's own usage, an extension's and a compaction count; the history that came along does not."""
    box.dispatch(wave="old")
    box.ended("old")
    box.settings(compaction={"keepRecentTokens": 1})
    box.extension("""
        const usage = (total) => ({ input: 1, output: 1, cacheRead: 0, cacheWrite: 0, totalTokens: 2,
          cost: { input: total, output: 0, cacheRead: 0, cacheWrite: 0, total } });
        pi.registerTool({ name: "paid", label: "paid", description: "paid", parameters: { type: "object" },
          async execute() {
            pi.appendUsage({ kind: "test", provider: "p", model: "m", usage: usage(1e-7) });
            return { content: [{ type: "text", text: "ok" }], details: {}, usage: usage(2) };
          } });
    """)
    steps = call("paid", {}), say("ok", prompt_tokens=127_000)
    box.dispatch(*steps, flags=["--tools", "paid", "--from", "old/a", "--budget", 100])
    lane = box.ended()
    assert lane["outcome"] == "completed" and box.model.unscripted.requests and lane["usage"]["cost"] > 3
    entered = sum(map(float, (box.work / "w.spent").read_text().split()))
    assert entered == pytest.approx(lane["usage"]["cost"], abs=1e-9)


@pytest.mark.crowd
def test_forty_files_are_migrated_in_one_call_on_a_provider_that_allows_four_requests(real_repo):
    real_repo.model.limit, lanes = 4, []
    for n in range(40):
        edit = call("write", {"path": f"src/file{n}.js", "content": "migrated\n"}, delay=0.2)
        lanes.append(f"file{n}={real_repo.model.script(edit, say(f'Migrated {n}.')).brief}")
    flags = ["--tools", "write", "--worktree", "--jobs", 4, "--budget", 5, "--wait", 150]
    done = real_repo.run("dispatch", "migrate", *lanes, *flags, code=None)
    while done.returncode == 3:  # on a slow machine
        done = real_repo.run("collect", "migrate", "--wait", 150, code=None)
    assert (done.returncode, real_repo.model.turned_away) == (0, 0), done.stdout
    assert all(f"| Migrated {n}.\n" in done.stdout for n in range(40))
    assert len(own_words(done.stdout + done.stderr)) < 3000, done.stdout
    real_repo.shell(done.stdout.partition("Apply: ")[2].splitlines()[0])
    assert len(list(real_repo.project.glob("src/*.js"))) == 40


@pytest.mark.crowd
def test_without_jobs_the_lanes_that_were_turned_away_share_a_line_and_one_resume(box):
    box.model.limit, go = 4, threading.Event()
    box.settings(retry={"enabled": False})
    script = box.model.script(say("Migrated.", before=go))
    box.run("dispatch", "migrate", *(f"file{n}={script.brief}" for n in range(40)))
    for ended in range(36):
        until(lambda ended=ended: box.model.turned_away > ended)
    go.set()
    report = box.run("collect", "migrate", "--wait", code=1).stdout
    assert "36 model_error" in report and len(report) < 3000, report
    [resume] = [line for line in report.splitlines() if "pmd resume" in line]
    assert "--jobs 4" in resume and report.count("scripted failure") == 1
    assert len(box.run("status", "migrate").stdout) < 3000


@pytest.mark.parametrize("flags", [[], ["--worktree"]])
@pytest.mark.crowd
def test_forty_lanes_that_fail_alike_before_any_work_get_a_short_report(repo, flags):
    lanes = [f"file{n}=Go" for n in range(40)]
    done = repo.run("dispatch", "w", *lanes, *flags, "--prepare", "echo no such package; false", "--wait", code=1)
    assert len(done.stdout + done.stderr) < 1500 and done.stdout.count("no such package") == 1, done.stdout


@pytest.mark.parametrize("lanes", [1001, 10_000])
def test_more_than_a_thousand_lanes_are_refused_before_any_is_looked_at(box, lanes):
    spec = {"wave": "w", "lanes": [{"name": f"l{n}", "briefPath": "missing.md"} for n in range(lanes)]}
    refusal = box.refused("dispatch", "--spec", write(box.root / "spec.json", spec))
    assert "1,000" in refusal and len(refusal) < 200 and not box.work.exists()


@pytest.mark.slow
def test_a_thousand_lanes_are_not_too_many(box):
    refusal = box.refused("dispatch", "w", *(f"l{n}=@missing.md" for n in range(1000)))
    assert "missing.md" in refusal and "at most" not in refusal and len(refusal) < 300


@pytest.mark.crowd
def test_every_command_takes_300_lanes_within_256_descriptors_and_a_gigabyte(box):
    def limited(*words, code=0):
        # macOS cannot limit the address space.
        return box.shell(f"ulimit -n 256; ulimit -v 1000000; exec pmd {shlex.join(words)}", code=code).stdout

    stand_in.install(box, work=stand_in.UNTIL_GO)
    assert "300 lanes started" in limited("dispatch", "w", *(f"l{n}=Go" for n in range(300)), "--jobs", "8")
    assert "300 running" in limited("wait", "w", "--wait", "1", code=3)
    assert "300 running" in limited("wait", "w", "--wait", "1", "--any", code=3)
    assert "300 running" in limited("status", "--line") and "300 running" in limited("status")
    assert "300 aborted" in limited("kill", "w")
    (box.root / "go").touch()
    assert "300 completed" in limited("resume", "w", "--jobs", "none", "--wait", "150")
    limited("collect", "w", code=1)
    limited("release", "--all")
    assert box.files() == []


@pytest.mark.slow
def test_only_the_end_of_a_flood_on_stderr_is_kept(box):
    stand_in.install(box, work="yes flood | head -c 200000000 >&2; echo the last words >&2; exit 7")
    box.run("dispatch", "w", "a=Go")
    assert box.ended()["errTail"].endswith("the last words")
    assert sum(path.stat().st_size for path in box.work.iterdir()) < 4_000_000


@pytest.mark.slow
def test_a_supervisor_does_not_hold_its_lanes_history(box):
    stand_in.install(box, work=f'printf x >>"$HOME/booted"; {stand_in.UNTIL_GO}')
    history = write(box.root / "long.jsonl", b'{"type": "session"}\n' + (b'"' + b"x" * 999_997 + b'"\n') * 80)
    box.run("dispatch", "w", "a=Go", "--from", history)
    until(lambda: booted(box))
    assert int(ps_field(pids(box, "a")[0], "rss")) < 50_000  # kilobytes
    box.run("kill", "w")
    box.run("release", "w", "--force")
    history.unlink()
