"""Arguments as people and models guess them work, or get the corrected command."""

import re

import pytest

from support import stand_in


@pytest.fixture
def canned(box):
    """A sandbox whose lanes answer at once, whatever their brief."""
    stand_in.install(box)
    return box


@pytest.mark.parametrize(("text", "seconds"), [("10m", 600), ("90s", 90), ("1.5h", 5400), ("2min", 120), ("45", 45)])
def test_a_time_may_have_a_unit(canned, text, seconds):
    assert (
        canned.json("dispatch", "w", "a=Go", "--deadline", text, "--grace", "5s")["lanes"][0]["deadlineSec"] == seconds
    )


@pytest.mark.parametrize("flag", ["--deadline=10x", "--deadline=0m", "--jobs=0", "--jobs=1.5", "--budget=nan"])
def test_a_value_that_means_nothing_is_refused(canned, flag):
    assert flag.partition("=")[0] in canned.refused("dispatch", "w", "a=Go", flag) and not canned.work.exists()


@pytest.mark.parametrize(
    "line",
    [
        "w a=Go --wait",
        "w --wait a=Go",
        "--wait w a=Go",
        "w a=Go --wait --budget '$5'",
        "w a=Go --wait 1m",
        "w --wait 1st=Go",
        "--wait 2fa a=Go",
    ],
)
def test_wait_needs_no_time_wherever_it_stands(canned, line):
    assert "| the answer" in canned.shell(f"pmd dispatch {line}").stdout


@pytest.mark.slow
def test_wait_takes_wait_and_a_lane_may_follow_a_slash(canned):
    canned.run("dispatch", "w", "a=Go", "b=Go")
    for words in (["--wait", 60], ["--wait"], ["--wait-sec", "1m"]):
        canned.run("wait", "w", *words)
    for verb in ("collect", "status", "wait", "kill"):
        assert [lane["name"] for lane in canned.json(verb, "w/b")["lanes"]] == ["b"]
    assert [lane["name"] for lane in canned.json("collect", "w/b", "w/a")["lanes"]] == ["b", "a"]
    assert "the answer" in canned.run("log", "w/a").stdout


@pytest.mark.parametrize(
    ("guess", "right"),
    [
        ("run w 'a=Say hi'", "dispatch w 'a=Say hi'"),
        ("dispach w a=Go", "dispatch w a=Go"),
        ("list", "status"),
        ("dispatch w a=Go --parallel 4", "dispatch w a=Go --jobs 4"),
        ("dispatch w a=Go -j 4", "dispatch w a=Go --jobs 4"),
        ("dispatch w a=Go --timeout=5m", "dispatch w a=Go --deadline=5m"),
        ("dispatch w a=Go --max_turns 3", "dispatch w a=Go --max-turns 3"),
        ("dispatch w --tool read a=Go", "dispatch w --tools read a=Go"),
    ],
)
def test_a_near_miss_gets_a_corrected_command_that_works(canned, guess, right):
    assert canned.shell(f"pmd {guess}", code=2).stderr.endswith(f" pmd {right}\n") and not canned.work.exists()
    canned.shell(f"pmd {right}")


@pytest.mark.slow
def test_a_name_in_use_gets_a_free_one_and_no_advice_to_release_the_source(box):
    box.run("dispatch", "q", "a=Go", "--wait")
    stand_in.install(box)
    box.run("dispatch", "q-2", "a=Go")
    refusal = box.refused("dispatch", "q", "a=More", "--from", "q/a")
    assert "release" not in refusal
    box.run("dispatch", re.findall(r"q-\d+", refusal)[-1], "a=More", "--from", "q/a")


@pytest.mark.slow
def test_from_keeps_the_tools_of_its_source_unless_others_are_given(box):
    box.run("dispatch", "q", "a=Go", "--tools", "read,bash,edit", "--wait")
    same = box.dispatch(wave="same", flags=["--from", "q/a", "--wait"])
    fewer = box.dispatch(wave="fewer", flags=["--from", "q/a", "--tools", "read", "--wait"])
    assert sorted(same.tools_offered()) == ["bash", "edit", "read"]
    assert sorted(fewer.tools_offered()) == ["read"]
