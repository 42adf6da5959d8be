"""Seeded checks of claims about all inputs. They call pmd's functions, to try thousands of cases."""

import json
import os
import random

import pmd
from support.model import bash, fail, say
from support.sandbox import write

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 5, 100, 1.5, 10**400, float("nan"), [], {}, [[]], [1], ["read"], {"a": 1}),
    *("", " ", "a", "a-b", "A", "w/a", "inherit", "max", "read,bash", "*", "*a" * 40, "codemode", "mcp__x"),
    *("\0", "\ud800", "\udcff", "é", "-", "@", "@-", "@\0", "~", "~nobody/x", ".", "/", "x" * 5000, "%s {0}"),
]


def status_of(data):
    lane = pmd.plan_lane({"name": "a"}, pmd.Config(), {})
    return pmd.derive(pmd.Status(lane, pmd.Scanner().scan([data, b"\n"]), pmd.Record(pid=2)))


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
    events, dice = list(map(json.loads, real_stream(box).splitlines())), random.Random(2)
    wave = pmd.parse_manifest((box.work / "w-manifest.json").read_bytes(), str(box.work), "w")
    for _ in range(200):
        mutants, narrator = [mutate(event, dice) for event in events], pmd.Narrator()
        lines = [json.dumps(mutant, separators=",:").encode() for mutant in mutants]
        status = status_of(b"\n".join(lines))
        assert pmd.status_lines(wave, [status]) and pmd.checkpoint(status, "")
        assert json.dumps(pmd.status_json(wave, [status]), allow_nan=False)
        assert all(isinstance(narrator.tell(pmd.parse_line(line)), str) for line in lines)


def test_any_manifest_gives_a_wave_or_a_refusal(box):
    box.dispatch()
    box.ended()
    manifest, dice, opened = json.loads((box.work / "w-manifest.json").read_text()), random.Random(3), 0
    for _ in range(2000):
        with pmd.Faults().gather():
            wave = pmd.parse_manifest(json.dumps(mutate(manifest, dice)).encode(), str(box.work), "w")
            opened += bool(pmd.resumption(pmd.Follower(wave, wave.lanes[0]).status(), {}))
    assert 0 < opened < 2000


class Planned(Exception):
    pass


def test_any_argv_config_or_spec_gives_a_plan_or_a_refusal(box, monkeypatch):
    def stop_at_the_plan(wave, *_, **__):
        assert pmd.parse_manifest(pmd.manifest_bytes(wave), wave.folder, wave.slug) == wave
        raise Planned

    monkeypatch.setattr(os, "environ", box.env)
    monkeypatch.setattr(pmd, "dispatch", stop_at_the_plan)
    monkeypatch.chdir(box.project)
    monkeypatch.setattr(pmd.Caller, "folder", str(box.project))
    monkeypatch.setattr(pmd.Caller, "work_dir", None)
    dice, plans, refusals = random.Random(4), 0, 0
    words = [str(value) for value in ODD_VALUES if "\0" not in str(value) and value != "\ud800"]
    flags = [option.flag.split()[0] for option in pmd.OPTIONS]
    for _ in range(2000):
        lane = {"name": "a", "brief": "hi", dice.choice(list(pmd.SPEC_LANE_RULES)): dice.choice(ODD_VALUES)}
        write(box.project / "spec", json.dumps(mutate({"wave": "w", "workDir": "d", "lanes": [lane]}, dice)))
        write(box.agent / pmd.CONFIG_FILE, json.dumps(mutate(pmd.to_json(pmd.Config(worktree_dir="trees")), dice)))
        write(
            box.agent / pmd.ROLES_FILE,
            json.dumps(mutate({"mechanic": {"model": "a/b", "maxTurns": 1}}, dice)),
        )
        starts = [["dispatch", "--spec", "spec"], ["dispatch", "w", "a=" + dice.choice(words)]]
        argv = dice.choice([*starts, ["delegate", "mechanic", dice.choice(words), "--tools", "ls"]])
        argv += [dice.choice(flags), dice.choice(words)][: dice.choice([0, 0, 1, 2, 2])]
        try:
            pmd.parse_arguments(argv)()
        except Planned:
            plans += 1
        except pmd.Refusal:
            refusals += 1
    assert plans > 100 and refusals > 100 and plans + refusals == 2000
