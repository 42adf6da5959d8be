"""What a lane is given: its brief, model, tools and folder."""

import json
import os

import pytest

from support.model import bash, say
from support.sandbox import write


@pytest.mark.slow
def test_briefs_come_from_text_files_and_stdin_and_are_copied(quick):
    text, file, piped = (quick.model.script(say("ok")) for _ in range(3))
    path = write(quick.project / "my brief.md", f"\ufeff{file.brief}\r\nÜber 日本語")
    nasty = f"{text.brief} $(touch pwned) `id` --help a=b 'x'"
    quick.run("dispatch", "w", f"a={nasty}", "b=@my brief.md", "c=@-", stdin=piped.brief)
    path.write_text("changed too late")
    quick.run("wait", "w")
    assert nasty in text.transcript() and not (quick.project / "pwned").exists()
    assert "Über 日本語" in file.transcript() and "\ufeff" not in file.transcript()
    assert piped.requests


@pytest.mark.slow
def test_a_lane_is_read_only_by_default_and_gets_no_skills(box):
    write(box.agent / "skills/x/SKILL.md", "---\nname: x\ndescription: a peculiar skill\n---\n")
    script = box.dispatch()
    box.ended()
    assert script.tools_offered() == ["find", "grep", "ls", "read"]
    assert "peculiar" not in script.transcript()


def test_a_specs_lanes_override_the_flags_one_by_one(box):
    plain, special = box.model.script(say("ok")), box.model.script(bash("pwd; env"), say("ok"))
    write(box.project / "sub/brief.md", special.brief)
    overrides = {"model": "scripted/one", "thinking": "high", "tools": " bash , r*d,bash", "cwd": "sub"}
    lanes = [{"name": "a", "brief": plain.brief}, {"name": "b", "briefPath": "sub/brief.md", **overrides}]
    spec = json.dumps({"wave": "w", "workDir": "elsewhere", "lanes": lanes})
    flags = ["--model", "scripted/two", "--thinking", "low", "--tools", "ls", "--work-dir", "unused"]
    next_step = box.run("dispatch", "--spec", "-", *flags, stdin=spec).stdout.partition("Next: ")[2]
    box.shell(next_step)

    given = [(s.requests[0]["model"], s.requests[0]["reasoning_effort"], s.tools_offered()) for s in (plain, special)]
    assert given == [("two", "low", ["ls"]), ("one", "high", ["bash", "read"])]
    for line in (f"{box.project}/sub\n", "PI_MINIMAL_DISPATCH_CHILD=1", "PI_TASK_DISPATCHER_WORKER=1"):
        assert line in special.transcript()
    assert (box.project / "elsewhere/w-manifest.json").exists() and not (box.project / "unused").exists()


@pytest.mark.slow
def test_inherit_takes_the_callers_model_and_thinking_level(box):
    caller = {"PI_PROVIDER": "scripted", "PI_MODEL": "two", "PI_REASONING_LEVEL": "high"}
    script = box.dispatch(flags=["--model", "inherit"], env=caller)
    assert box.ended()["model"] == "scripted/two"
    assert script.requests[0]["reasoning_effort"] == "high"


@pytest.mark.slow
def test_status_names_the_model_that_answered_a_partial_name(box):
    box.dispatch(flags=["--model", "tw"])
    assert box.ended()["model"] == "scripted/two"


@pytest.mark.slow
def test_status_names_the_model_that_a_router_chose(box):
    box.dispatch(say("ok", routed_to="other"))
    assert box.ended()["model"] == "scripted/other"


@pytest.mark.slow
def test_a_brief_that_starts_like_an_image_is_still_text(box):
    script = box.model.script(say("ok"))
    box.run("dispatch", "w", f"a=GIF89a is a signature. {script.brief}", "--wait", "60")
    assert "GIF89a is a signature" in script.transcript()


@pytest.mark.slow
def test_no_extensions_keeps_the_users_extensions_out(box):
    box.extension('fs.writeFileSync("loaded", "");')
    box.dispatch(flags=["--no-extensions"])
    assert box.ended()["outcome"] == "completed" and not (box.project / "loaded").exists()


@pytest.mark.slow
def test_a_lane_cannot_start_lanes(box):
    script = box.dispatch(bash("pmd dispatch inner a=hello"), say("ok"), flags=["--tools", "bash"])
    box.ended()
    assert "a lane cannot start lanes" in script.transcript()


@pytest.mark.slow
def test_a_lane_keeps_none_of_the_callers_descriptors_and_ignores_an_open_stdin(box):
    script = box.model.script(bash("while [ ! -e go ]; do sleep 0.1; done"), say("ok"))
    (reader, writer), (stdin, held_open) = os.pipe(), os.pipe()
    box.start("dispatch", "w", f"a={script.brief}", "--tools", "bash", pass_fds=[writer], stdin=stdin).communicate()
    os.close(writer)
    assert os.read(reader, 1) == b""
    write(box.project / "go", "")
    assert box.ended()["outcome"] == "completed"
    for descriptor in (reader, stdin, held_open):
        os.close(descriptor)


def test_dispatch_works_with_every_standard_stream_closed(box):
    box.shell(f"pmd dispatch w 'a={box.model.script(say('ok')).brief}' <&- >&- 2>&-")
    assert box.artifact() == "ok"


def test_odd_paths_and_an_ascii_locale_change_nothing(box):
    folder = box.root / "mein Projekt 日本 'x' $y"
    script = box.model.script(say("Grüße"))
    write(folder / "заметка.md", script.brief)
    ascii_only = {"env": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, "cwd": folder}
    assert "Grüße" in box.run("dispatch", "w", "a=@заметка.md", "--wait", "60", **ascii_only).stdout
    assert box.lane(cwd=folder)["outcome"] == "completed"
    box.run("release", "w", **ascii_only)


@pytest.mark.slow
def test_a_variable_whose_name_no_shell_can_spell_reaches_pi(box):
    box.extension('fs.writeFileSync("seen", process.env["my.api-key"] ?? "lost");')
    box.dispatch(env={"my.api-key": "kept"})
    box.ended()
    assert (box.project / "seen").read_text() == "kept"
