"""A bad call exits 2, names the cause and the remedy, and creates nothing."""

import json

import pytest

from support.sandbox import write


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Wave", "a=hi"], "kebab-case"),
        (["w" * 65, "a=hi"], "at most 64"),
        (["w", "../a=hi"], "kebab-case"),
        (["w", "a=hi", "a=ho"], "given twice"),
        (["w"], "no lanes"),
        ([], "give one of WAVE"),
        (["w", "a=hi", "--spec", "x"], "give one of WAVE"),
        (["w", "a=two", "words"], "quote a brief"),
        (["w", "a=brief.md"], "write @brief.md"),
        (["w", "a=./notes"], "write @./notes"),
        (["w", "a=@missing.md"], "cannot read missing.md"),
        (["w", "a=@."], "Is a directory"),
        (["w", "a= \n"], "blank"),
        (["w", "a=@-", "b=@-"], "only one brief"),
        (["w", "a=@/dev/zero"], "over 8 MB"),
        (["w", "a=hi", "--tools", " , "], "tools is empty"),
        (["w", "a=hi", "--tools", '"read,ls"'], "without quotes"),
        (["w", "a=hi", "--tools", "+bash"], "plain allowlist"),
        (["w", "a=hi", "--tools=read,-bash"], "plain allowlist"),
        (["w", "a=hi", "--tools", "*"], "would grant bash, edit, write"),
        (["w", "a=hi", "--tools", "edit,*it*"], "would grant write"),
        (["w", "a=hi", "--mcp"], "codemode or tool_search"),
        (["w", "a=hi", "--tools", "mcp__x__y"], "codemode or tool_search"),
        (["w", "a=hi", "--tools", "codemode,mcp__x__y", "--no-mcp"], "MCP is off"),
        (["w", "a=hi", "--thinking", "hard"], "off, minimal, low"),
        (["w", "a=hi", "--deadline", "0"], "--deadline must be an integer from 1"),
        (["w", "a=hi", "--deadline", "5", "--grace", "5"], "below the deadline"),
        (["w", "a=hi", "--max-cost", "nan"], "a number above 0"),
        (["w", "a=hi", "--wait", "3601"], "from 1s to 1h"),
        (["w", "a=hi", "--cwd", "nowhere"], "is not a folder"),
        (["w", "a=hi", "--pi-bin", "no-such-pi"], "not on PATH"),
        (["w", "a=hi", "--model", "inherit"], "only from pi's bash tool"),
        (["w", "a=hi", "--from", "old/a"], "no such wave 'old'"),
        (["w", "a=hi", "--from", "gone.jsonl"], "WAVE/LANE or a pi session file"),
        (["w", "a=hi", "--worktree"], "needs a git repository"),
        (["w", "a=@"], "write @FILE"),
        (["w", "a=hi", "--wait-sec", "5"], "run: pmd dispatch w a=hi --wait 5"),
        (["w", "a=hi", "--nonsense"], "is none of --each --spec --wait "),
    ],
)
def test_a_bad_dispatch_is_refused(box, arguments, message):
    result = box.run("dispatch", *arguments, "--json", code=2)
    assert message in result.stderr and message in json.loads(result.stdout)["error"]
    assert list(box.project.iterdir()) == []


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_a_brief_that_is_not_utf8_is_refused(box, encoding):
    write(box.project / "b.md", "Résumé".encode(encoding))
    assert "save it as UTF-8" in box.refused("dispatch", "w", "a=@b.md")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ('{"wave": "w", "lanes": [], "lane": 1}', "unknown key 'lane'; use one of wave, workDir, lanes"),
        ('{"wave": "w", "lanes": [{"name": "a", "brief": "x", "deadline": 5}]}', "unknown key 'deadline'"),
        ('{"wave": "w", "lanes": [{"name": "a"}]}', "exactly one of brief and briefPath"),
        ('{"wave": "w", "lanes": [{"name": "a", "brief": "x", "mcp": "yes"}]}', "true or false"),
        ('{"wave": "w", "wave": "v"}', "given twice"),
        ('{"wave": "w", "lanes": ["a"]}', "lane 1 must be a JSON object"),
        ('{"wave": "w",}', "line 1"),
    ],
)
def test_a_bad_spec_is_refused(box, spec, message):
    assert message in box.refused("dispatch", "--spec", "-", stdin=spec)


@pytest.mark.slow
def test_all_faults_are_listed_at_once(box):
    box.configure(pollMs=1)
    faults = box.refused("dispatch", "W", "a=@gone.md", "B=hi", "--thinking", "x", "--pi-bin", "nope")
    assert len(faults.splitlines()) == 6


@pytest.mark.parametrize("flag", ["PI_MINIMAL_DISPATCH_CHILD", "PI_TASK_DISPATCHER_WORKER"])
def test_recursion_is_refused(box, flag):
    assert flag in box.refused("dispatch", "w", "a=hi", env={flag: "1"})
    assert flag in box.refused("delegate", "mechanic", "hi", "--tools", "", env={flag: "1"})


def test_no_file_of_another_wave_or_of_the_user_is_overwritten(quick):
    quick.run("dispatch", "a-b", "c=hello")
    brief = write(quick.work / "w-a.md", "mine")
    before = quick.files()
    assert "such as a-b-2" in quick.refused("dispatch", "a-b", "d=hello")
    assert "would be overwritten" in quick.refused("dispatch", "a", "b-c=hello")
    assert "w-a.md would be overwritten" in quick.refused("dispatch", "w", f"a=@{brief}")
    assert set(quick.files()) <= set(before) and brief.read_text() == "mine"


def test_a_deleted_current_folder_is_named(box):
    assert "current folder" in box.shell("mkdir gone; cd gone; rmdir ../gone; pmd status", code=2).stderr


@pytest.mark.slow
def test_an_unknown_wave_or_lane_names_what_there_is(quick):
    quick.run("dispatch", "real", "a=hello")
    for command in ("status", "wait", "kill", "collect", "release"):
        assert f"no such wave 'typo' in {quick.work}; the waves there: real" in quick.refused(command, "typo")
    assert "no lane 'b'; it has a" in quick.refused("wait", "real", "b")
    assert "from 1s to 1h" in quick.refused("wait", "real", "--wait-sec", "0")
    assert "is none of dispatch" in quick.refused("--json", "status")
