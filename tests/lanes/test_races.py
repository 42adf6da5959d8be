"""Calls that race leave valid files and one winner."""

import json
import random

import pytest

from support.model import silence
from support.sandbox import is_alive, until

pytestmark = pytest.mark.usefixtures("quick")


def race(box, *calls):
    racers = [box.start(*call, "--json") for call in calls]
    return [(json.loads(racer.communicate()[0]), racer.returncode) for racer in racers]


@pytest.mark.slow
def test_one_dispatch_wins_a_slug(box):
    results = race(box, *(["dispatch", "w", f"l{n}=hello"] for n in range(6)))
    assert sorted(code for _, code in results) == [0, 2, 2, 2, 2, 2]
    [winner] = (result["lanes"][0]["name"] for result, code in results if code == 0)
    assert box.ended()["name"] == winner
    assert {name.split(".")[0] for name in box.files()} == {"w", "w-manifest", "w-guard", f"w-{winner}"}


def test_one_dispatch_wins_a_stem_even_if_both_pass_the_checks(box):
    box.run("dispatch", "a-b", "c=hello", "--wait", "60")
    before = box.files()
    box.patch_pmd("pmd.clashes = lambda wave: []")
    assert "File exists" in box.refused("dispatch", "a", "first=hello", "b-c=hello")
    assert "claimed by another call" in box.refused("dispatch", "a-b", "d=hello")
    assert box.files() == before


@pytest.mark.slow
def test_one_release_wins_and_collects_see_all_or_nothing(box):
    box.dispatch()
    box.artifact()
    results = race(box, *[["collect", "w", "--print"], ["release", "w"], ["status", "w"]] * 3)
    assert sum("released" in result for result, _ in results) == 1
    assert all("no such wave" in result["error"] for result, code in results if code)
    assert all(lane["outcome"] == "completed" for result, _ in results for lane in result.get("lanes", []))
    assert box.files() == []


@pytest.mark.slow
def test_a_storm_of_calls_never_takes_a_live_lanes_files(box):
    brief, dice, pids = box.model.script(silence()).brief, random.Random(7), []
    calls = [
        ["dispatch", "w", f"a={brief}"],
        ["kill", "w"],
        ["collect", "w"],
        ["release", "w", "--force"],
        ["status"],
    ]
    for _ in range(10):
        for result, _ in race(box, *dice.sample(calls, len(calls))):
            assert "damaged" not in json.dumps(result)
            pids += [result["lanes"][0]["pid"]] if "manifestPath" in result else []
        alive = list(filter(is_alive, pids))
        lanes = [lane for wave in box.json("status")["waves"] for lane in wave["lanes"]]
        assert [lane["pid"] for lane in lanes if not lane["outcome"]] == alive
        assert {lane["cause"] for lane in lanes} <= {None, "killed"}
    assert len(pids) > 1


@pytest.mark.slow
def test_a_wait_whose_wave_is_released_reports_no_false_state(box):
    script = box.dispatch(silence())
    until(lambda: script.requests)
    box.patch_pmd(
        "import subprocess; wait = pmd.wait_for\n"
        "release = lambda: subprocess.run('pmd kill w; pmd release w --force', shell=True)\n"
        "pmd.wait_for = lambda *args, **options: (release(), wait(*args, **options))"
    )
    assert "no such wave" in box.refused("wait", "w")
