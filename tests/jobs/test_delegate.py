"""One blocking, bounded worker with a role."""

import signal
import threading

import pytest

from support.model import bash, call, say, silence
from support.sandbox import is_alive, until, write
from support.terminal import Terminal

MODEL = ["--model", "scripted/one"]


def roles(box, content):
    return write(box.agent / "task-dispatcher.json", content)


@pytest.mark.slow
def test_the_report_goes_to_stdout_and_progress_to_stderr(each_pi):
    box = each_pi
    roles(box, {"mechanic": {"model": "scripted/two", "thinking": "low"}})
    write(box.agent / "APPEND_SYSTEM.md", "Always be polite.")
    script = box.model.script(call("ls", {"path": "."}, "Chatter."), say("All renamed."))
    result = box.run("delegate", "mechanic", script.brief, "--tools", "ls")
    *_, answer, summary = result.stdout.splitlines()
    assert answer == "| All renamed."
    assert summary.startswith("mechanic · scripted/two · thinking low · completed · ")
    assert summary.endswith("s · 2 turns · 2.1k tok · $0.026")
    assert "] ls: .\n" in result.stderr and "Chatter" not in result.stderr
    assert "You are a mechanic" in script.transcript() and "Always be polite." in script.transcript()


def test_no_tools_means_none_and_the_json_has_the_summary(box):
    script = box.model.script(say("Just thinking."))
    caller = {"PI_PROVIDER": "scripted", "PI_MODEL": "two", "PI_REASONING_LEVEL": "low"}
    result = box.json("delegate", "engineer", script.brief, "--tools", "", "--model", "inherit", env=caller)
    assert script.tools_offered() == [] and "You are an engineer" in script.transcript()
    assert [result[key] for key in ("role", "model", "thinking", "turns")] == [
        "engineer",
        "scripted/two",
        "low",
        1,
    ]
    assert result["lanes"][0]["text"] == "Just thinking." and result["durationSec"] > 0
    assert box.lane(result["wave"])["outcome"] == "completed"


@pytest.mark.slow
def test_a_roles_limit_ends_in_a_checkpoint_whose_command_continues_it(box):
    roles(box, {"mechanic": {"model": "scripted/one", "maxTurns": 1}})
    script = box.model.script(call("ls", {}), checkpoint=say("Half."))
    report = box.run("delegate", "mechanic", script.brief, "--tools", "ls", "--deadline", "25", code=1).stdout
    *_, command, summary = report.splitlines()
    assert "turn_limit" in summary and command.startswith("Resume: pmd resume mechanic-")
    sequel = box.model.script(say("Whole."), brief="Continue the task from where you stopped.")
    assert "Whole." in box.shell(command.removeprefix("Resume: ")).stdout
    assert "Half." in sequel.transcript() and "You are a mechanic" in sequel.transcript()


def test_the_worker_ends_when_the_process_that_called_pmd_is_killed(box):
    script = box.model.script(silence())
    shell = box.spawn(["sh", "-c", f"pmd delegate mechanic '{script.brief}' --tools ls {' '.join(MODEL)} >out 2>&1; :"])
    until(lambda: script.requests)
    shell.kill()
    [wave] = box.json("status")["waves"]
    assert box.ended(wave["wave"])["outcome"] == "aborted"


def test_tools_are_required(box):
    assert "--tools is required" in box.refused("delegate", "mechanic", "hello")


def test_an_unusable_role_model_names_the_file_and_the_remedy(box):
    report = box.run("delegate", "mechanic", "hello", "--tools", "", code=1).stdout
    assert "openai-codex" in report and "task-dispatcher.json, or pass --model inherit" in report


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"plumber": {}}, "use one of mechanic, engineer"),
        ({"engineer": {"turns": 3}}, "unknown key 'turns'"),
        ({"mechanic": {"maxTurns": 0}}, "an integer from 1"),
        ({"mechanic": {"model": "luna"}}, "provider/model or inherit"),
        ({"mechanic": {"timeoutSeconds": 30}}, "must be below timeoutSeconds"),
        ("{oops", "not valid JSON"),
    ],
)
def test_a_bad_roles_file_is_refused_by_name(box, content, message):
    path = roles(box, content)
    error = box.refused("delegate", "mechanic", "hello", "--tools", "")
    assert str(path) in error and message in error


@pytest.mark.slow
def test_silence_gets_a_heartbeat_and_many_calls_get_few_lines(box):
    go = threading.Event()
    script = box.model.script(call("ls", {}, before=go), *[call("ls", {})] * 80, say("ok"))
    worker = box.start("delegate", "mechanic", script.brief, "--tools", "ls", "--max-turns", "99", *MODEL)
    until(lambda: "waiting for the model" in worker.stderr.readline())
    go.set()
    assert 40 < len(worker.stderr.readlines()) <= 50 and worker.wait() == 0


def test_a_terminal_sees_the_text_as_it_streams(box):
    go = threading.Event()
    script = box.model.script(call("ls", {"path": "."}), say("Early words", after=go))
    with Terminal(box, "delegate", "engineer", script.brief, "--tools", "ls", *MODEL) as terminal:
        terminal.expect("s] ls: .")
        terminal.expect("Early words")
        go.set()
        terminal.expect("engineer · scripted/one")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "its reader goes"])
def test_the_worker_ends_when_its_caller_goes_away(box, how):
    script = box.model.script(bash("echo $$ > started; sleep 600"), silence())
    caller = box.start("delegate", "mechanic", script.brief, "--tools", "bash", *MODEL)
    tool = box.pid_in("started")
    caller.send_signal(how) if isinstance(how, int) else caller.stdout.close()
    [wave] = box.json("status")["waves"]
    lane = box.ended(wave["wave"])
    assert (lane["cause"], lane["outcome"]) == ("killed", "aborted") and not is_alive(tool)
    assert "sleep 600" in box.artifact(wave["wave"]) and len(script.requests) == 1
