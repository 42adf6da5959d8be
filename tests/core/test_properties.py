"""Seeded checks of claims about all inputs. They call pmd's functions, to try thousands of cases."""

import json
import os
import random
from collections import Counter

import pytest

import pmd
from support.model import bash, fail, say
from support.records import WAVE, planned_lane
from support.sandbox import write

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 5, 100, 1.5, 10**400, float("nan"), [], {}, [[]], [1], ["read"], {"a": 1}),
    *("", " ", "a", "a-b", "A", "w/a", "inherit", "max", "read,bash", "*", "*a" * 40, "codemode", "mcp__x"),
    *("\0", "\ud800", "\udcff", "é", "-", "@", "@-", "@\0", "~", "~nobody/x", ".", "/", "x" * 5000, "%s {0}"),
]


@pytest.fixture
def inside(box, monkeypatch):
    """A sandbox that this process has entered, so that pmd's functions see its home and its project."""
    monkeypatch.setattr(os, "environ", box.env)
    monkeypatch.chdir(box.project)
    pmd.machine_key.cache_clear()
    return box


def status_of(data):
    return pmd.Status(WAVE, planned_lane(), pmd.Scanner().scan([data, b"\n"]), pmd.Record(pid=2))


def real_stream(box):
    box.dispatch(bash("echo hi", "Narration."), fail(503), say("The ", "answer."), flags=["--tools", "bash"])
    box.ended()
    return (box.work / "w-a.events.jsonl").read_bytes()


def test_a_prefix_of_a_real_stream_is_completed_only_if_it_holds_the_answer(each_pi):
    data = real_stream(each_pi)
    answered = data.index(b"\n", data.rindex(b'{"type":"message_end"'))
    ends = [index + 1 for index, byte in enumerate(data) if byte == 10]
    for size in [*ends, answered - 1, *random.Random(1).sample(range(len(data)), 500)]:
        assert (status_of(data[:size]).outcome == "completed") == (size >= answered), size


def mutate(value, dice):
    if dice.random() < 0.08:
        return dice.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: mutate(item, dice) for key, item in value.items() if dice.random() > 0.03}
    return [mutate(item, dice) for item in value] if isinstance(value, list) else value


def test_any_shape_of_event_can_be_derived_and_shown(box):
    events = list(map(json.loads, real_stream(box).splitlines()))
    dice = random.Random(2)
    for _ in range(200):
        mutants = [mutate(event, dice) for event in events]
        narrator = pmd.Narrator()
        lines = [json.dumps(mutant, separators=",:").encode() for mutant in mutants]
        status = status_of(b"\n".join(lines))
        assert pmd.status_lines(WAVE, [status]) and pmd.checkpoint(status, "")
        assert json.dumps(pmd.status_json(WAVE, [status]), allow_nan=False)
        assert all(isinstance(narrator.tell(pmd.parse_line(line)), str) for line in lines)


def test_any_manifest_gives_a_wave_or_a_refusal(inside):
    inside.dispatch()
    inside.ended()
    manifest = json.loads((inside.work / "w-manifest.json").read_text())
    home = pmd.WorkDir(str(inside.work))
    dice = random.Random(3)
    opened = 0
    for _ in range(2000):
        with pmd.Faults().gather():
            wave = pmd.load_manifest(json.dumps(mutate(manifest, dice)).encode(), home, "w")
            opened += bool(pmd.resumption(pmd.Follower(wave, wave.lanes[0]).status(), {}))
    assert 0 < opened < 2000


class Planned(Exception):
    pass


def stop_at_the_plan(plan, **_):
    stored = json.dumps(pmd.manifest_of(plan.wave)).encode()
    assert pmd.load_manifest(stored, plan.wave.home, plan.wave.name)._replace(manifest={}) == plan.wave
    raise Planned


def write_odd_files(box, dice):
    """A spec, a config and the roles, each of which may be damaged."""
    key = pmd.camel(dice.choice(list(pmd.SPEC_LANE_RULES)))
    lane = {"name": "a", "brief": "hi", key: dice.choice(ODD_VALUES)}
    contents = {
        box.project / "spec": {"wave": "w", "workDir": "d", "lanes": [lane]},
        box.agent / pmd.CONFIG_FILE: pmd.camel_keys(pmd.Config(worktree_dir="trees")._asdict()),
        box.agent / pmd.ROLES_FILE: {"mechanic": {"model": "a/b", "maxTurns": 1}},
    }
    for path, content in contents.items():
        write(path, json.dumps(mutate(content, dice)))


def odd_argv(dice):
    words = [str(value) for value in ODD_VALUES if "\0" not in str(value) and value != "\ud800"]
    flags = [option.flag for option in (*pmd.LANE_OPTIONS, *pmd.PACE_OPTIONS, pmd.WAIT_OPTION, *pmd.WITH_PI)]
    starts = [
        ["dispatch", "--spec", "spec"],
        ["dispatch", "w", "a=" + dice.choice(words)],
        ["dispatch", "w", "--each", "Go", dice.choice(words), dice.choice(words)],
        ["delegate", "mechanic", dice.choice(words), "--tools", "ls"],
    ]
    flag_and_value = [dice.choice(flags), dice.choice(words)]
    return dice.choice(starts) + flag_and_value[: dice.choice([0, 0, 1, 2, 2])]


def test_any_argv_config_or_spec_gives_a_plan_or_a_refusal(inside, monkeypatch):
    monkeypatch.setattr(pmd, "dispatch", stop_at_the_plan)
    dice = random.Random(4)
    endings = Counter()
    for _ in range(2000):
        write_odd_files(inside, dice)
        with pytest.raises((Planned, pmd.Refusal)) as raised:
            command, call = pmd.parse_call(odd_argv(dice))
            command.run(call)
        endings[raised.type] += 1
    assert endings[Planned] > 100
    assert endings[pmd.Refusal] > 100
