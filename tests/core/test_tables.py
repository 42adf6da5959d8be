"""Tables for small pure functions: names, summaries, moved projects and inherited settings."""

import pytest

import pmd
from support.records import planned_lane

NAMES = {
    "no items": ([], []),
    "a path": (["src/My File.PY"], ["src-my-file-py"]),
    "equal names in two folders": (["a/x.py", "b/x.py"], ["a-x-py", "b-x-py"]),
    "repeats": (["x", "x", "X"], ["x", "x-2", "x-3"]),
    "an item that has a repeat's name": (["x", "x-2", "x"], ["x", "x-2", "x-3"]),
    "a repeat that has a later item's name": (["x", "x", "x-2"], ["x", "x-2", "x-2-2"]),
    "nothing to spell": (["日本語", "--", "$()"], ["item", "item-2", "item-3"]),
    "a long path keeps its end": (["d" * 99 + "/end.py"], ["d" * 33 + "-end-py"]),
    "a cut at a dash": (["start/" + "e" * 39], ["e" * 39]),
    "long paths that end alike": (["a" + "z" * 99, "b" + "z" * 99], ["z" * 40, "z" * 40 + "-2"]),
}


@pytest.mark.parametrize(("items", "expected"), NAMES.values(), ids=NAMES)
def test_the_names_for_items(items, expected):
    assert pmd.names_for(items) == expected
    assert all(map(pmd.NAME.accepts, expected))


def test_the_most_items_that_a_wave_can_have_get_valid_names_even_if_all_are_alike():
    names = pmd.names_for(["z" * 99] * pmd.MAX_LANES)
    assert len(set(names)) == pmd.MAX_LANES
    assert all(map(pmd.NAME.accepts, names))


SUMMARIES = {
    "nothing": ("", []),
    "loose files": ("a b c d e", ["a", "b", "c", "d", "e"]),
    "three in a folder": ("d/a d/b d/c", ["d/a", "d/b", "d/c"]),
    "four in a folder": ("d/a d/b d/c d/e", ["d/ (4 files)"]),
    "their deepest common folder": ("d/x/a d/x/b d/x/y/c d/x/y/e", ["d/x/ (4 files)"]),
    "names that only begin alike": ("d/ab/1 d/ab/2 d/ac/3 d/ac/4", ["d/ (4 files)"]),
    "a repository among them": ("d/a d/b d/c d/repo/", ["d/ (4 files)"]),
    "each folder by itself": ("d/a top d/b e/a d/c d/e", ["d/ (4 files)", "top", "e/a"]),
}


@pytest.mark.parametrize(("names", "expected"), SUMMARIES.values(), ids=SUMMARIES)
def test_the_summary_of_file_names(names, expected):
    assert pmd.summarise(names.split()) == expected


def plain(cwd):
    return planned_lane(cwd=cwd)


def in_worktree(repo, path="/trees/a"):
    return planned_lane(cwd=f"{path}/sub", worktree=True, site=pmd.Site(repo, path, "main"))


OLD = "/old/.pi/work"
NEW = "/new/.pi/work"
# The lane as it is stored, where its work directory was, where that is now, and the lane as it is to be read.
MOVES = {
    "no move": (plain("/old/sub"), OLD, OLD, plain("/old/sub")),
    "the root": (plain("/old"), OLD, NEW, plain("/new")),
    "a subfolder": (plain("/old/sub"), OLD, NEW, plain("/new/sub")),
    "a folder outside": (plain("/elsewhere"), OLD, NEW, plain("/elsewhere")),
    "a neighbour whose name begins alike": (plain("/old-2"), OLD, NEW, plain("/old-2")),
    "only the work directory moved": (plain("/old"), OLD, "/backup", plain("/old")),
    "a work directory that tells of no root": (plain("/old"), "/old/waves", "/new/waves", plain("/old")),
    "a worktree stays, and its checkout moves": (in_worktree("/old"), OLD, NEW, in_worktree("/new")),
    "a named work directory in the checkout": (in_worktree("/old"), "/old/waves", "/new/waves", in_worktree("/new")),
    "a checkout below the project": (in_worktree("/old/api"), OLD, NEW, in_worktree("/new/api")),
    "a checkout outside the project": (in_worktree("/elsewhere"), OLD, NEW, in_worktree("/elsewhere")),
    "format 1's worktree, in the work directory": (
        in_worktree("/old", f"{NEW}/w-a.worktree")._replace(cwd=f"{OLD}/w-a.worktree/sub"),
        OLD,
        NEW,
        in_worktree("/new", f"{NEW}/w-a.worktree"),
    ),
}


@pytest.mark.parametrize(("lane", "old_folder", "folder", "expected"), MOVES.values(), ids=MOVES)
def test_where_a_lane_is_after_its_work_directory_has_moved(lane, old_folder, folder, expected):
    assert pmd.relocate(lane, old_folder, folder) == expected


KEPT = {
    "model": "scripted/two",
    "proven_model": True,
    "thinking": "high",
    "tools": "bash,codemode",
    "mcp": True,
    "no_extensions": True,
    "approve": False,
    "cwd": "/project/sub",
    "worktree": True,
    "prepare": "uv sync",
    "check": "pytest",
    "keep_background": True,
    "deadline_sec": 600,
    "checkpoint_grace_sec": 200,
    "max_turns": 7,
    "max_cost": 1.5,
    "role": "mechanic",
    "item": "x.py",
}
NOT_KEPT = {"from_": "earlier/a", "resumes": "earlier/a", "title": "Go", "trusted": True}
SOURCE = planned_lane(**KEPT, **NOT_KEPT)._replace(site=pmd.Site("/project", "/trees/a"), cwd="/trees/a/sub")
# What the caller gives, and the settings that are then worked out anew.
OVERRIDES = {
    "nothing": ({}, []),
    "a limit": ({"max_turns": 9}, []),
    "none": ({"check": None, "max_cost": None}, []),
    "an opposite": ({"no_extensions": False, "worktree": False}, []),
    "a folder": ({"cwd": "/elsewhere"}, []),
    "a deadline": ({"deadline_sec": 100}, ["checkpoint_grace_sec"]),
    "a deadline and a grace": ({"deadline_sec": 100, "checkpoint_grace_sec": 50}, []),
    "tools": ({"tools": "read"}, ["mcp"]),
    "a model": ({"model": "scripted/one"}, ["proven_model"]),
}


@pytest.mark.parametrize(("overrides", "dropped"), OVERRIDES.values(), ids=OVERRIDES)
def test_the_settings_that_a_continuation_inherits(overrides, dropped):
    kept = {field: value for field, value in KEPT.items() if field not in dropped}
    assert pmd.inherited_settings(SOURCE, overrides) == kept | overrides


def test_every_stored_field_has_a_rule_or_it_would_be_written_and_never_read():
    from_the_wave = {"site", "wave", "number", "stem", "mark"}
    assert set(pmd.Record._fields) == set(pmd.RECORD_RULES)
    assert set(pmd.Lane._fields) - from_the_wave == set(pmd.LANE_RULES)
