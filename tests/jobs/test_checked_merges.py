"""`apply` runs the lanes' checks on the merged files, and lands only what passes."""

import json
import signal

import pytest

from support.changes import (
    START,
    Tally,
    applied,
    by_name,
    checked,
    run_each,
    said,
    shared_script,
    unapplied,
    worktrees_folder,
)
from support.checkouts import Gate, assert_nothing_is_left, commit, files, ignore, lanes, work, worktree
from support.sandbox import PATIENCE, until, write

NOT_BOTH = "if [ -e a.txt ] && [ -e b.txt ]; then seq 100000; echo clash $((40 + 2)); exit 1; fi"


def edit_the_checkout(repo):
    """Make the merged files differ from any that a check has passed on."""
    write(repo.project / "later.txt", "later\n")


# What lands


@pytest.mark.slow
def test_a_lane_that_turns_the_merge_red_is_left_out_with_the_end_of_the_output(repo):
    work(repo, flags=checked(NOT_BOTH), a="touch a.txt", b="touch b.txt", c="touch c.txt")

    answer = repo.json("apply", "w", code=1)

    assert by_name(answer, "applied") == {"a": True, "b": False, "c": True}
    assert "clash 42" in by_name(answer, "checkOutput")["b"]
    assert not by_name(answer, "checkOutput")["a"]
    assert files(repo.project) == START | {"a.txt": "", "c.txt": ""}
    assert unapplied(repo) == ["b"]
    repo.refused("release", "w")


@pytest.mark.slow
def test_lanes_are_tried_in_the_order_given_and_the_report_names_resume(repo):
    work(repo, flags=checked(NOT_BOTH), a="touch a.txt", b="touch b.txt")

    output = said(repo.run("apply", "w", "b", "a", code=1))

    assert files(repo.project) == START | {"b.txt": ""}
    assert "clash 42" in output
    assert "pmd resume w" in output
    assert len(output) < 12_000


@pytest.mark.slow
def test_a_lane_that_the_users_later_edit_turns_red_does_not_land(repo):
    work(repo, flags=checked(NOT_BOTH), a="touch a.txt")
    write(repo.project / "b.txt", "")

    assert applied(repo, "w", code=1) == {"a": False}
    assert files(repo.project) == START | {"b.txt": ""}

    (repo.project / "b.txt").unlink()
    assert applied(repo, "w") == {"a": True}


@pytest.mark.slow
def test_a_lane_may_not_turn_the_check_of_another_lane_red(repo):
    entries = [
        {"name": "a", "brief": shared_script(repo, "touch a.txt").brief, "check": "test ! -e b.txt"},
        {"name": "b", "brief": shared_script(repo, "touch b.txt").brief, "check": "true"},
    ]
    spec = json.dumps({"wave": "w", "lanes": entries})
    repo.run("dispatch", "--spec", "-", "--worktree", "--tools", "bash", "--wait", stdin=spec)

    assert applied(repo, "w", code=1) == {"a": True, "b": False}


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--no-check", "--allow-conflicts"])
def test_a_flag_skips_the_check(repo, flag):
    runs = Tally(repo)
    work(repo, flags=checked(f"{runs.command}; {NOT_BOTH}"), a="touch a.txt", b="touch b.txt")
    runs.take()

    assert applied(repo, "w", flag) == {"a": True, "b": True}

    assert runs.take() == []


# Where it runs


@pytest.mark.slow
def test_the_check_runs_away_from_the_checkout_in_the_lanes_subfolder_with_its_dependencies(repo):
    ignore(repo, "deps/")
    before = files(repo.project)
    places = Tally(repo, note="$PWD")
    check = f"{places.command}; touch litter; test -e deps/lib"
    flags = [*checked(check), "--cwd", "sub", "--prepare", "mkdir -p deps; touch deps/lib"]
    work(repo, flags=flags, a="touch a.txt", b="touch b.txt")
    places.take()

    repo.run("apply", "w")

    [place] = places.take()
    assert place.endswith("/sub")
    assert not place.startswith(f"{repo.project}/")
    assert files(repo.project) == before | {"sub/a.txt": "", "sub/b.txt": ""}
    repo.run("release", "w")
    assert_nothing_is_left(repo)


def test_the_check_gets_the_lanes_answer_on_stdin_as_it_did_in_the_lane(repo):
    work(repo, flags=checked("grep -qx ok"), a="touch a.txt")
    edit_the_checkout(repo)

    assert applied(repo, "w") == {"a": True}


@pytest.mark.slow
def test_a_red_merge_leaves_each_lanes_folder_as_it_was(repo):
    work(repo, flags=checked(NOT_BOTH), a="touch a.txt", b="touch b.txt")
    before = {name: files(worktree(repo, name=name)) for name in "ab"}

    repo.run("apply", "w", code=1)

    assert {name: files(worktree(repo, name=name)) for name in "ab"} == before


def test_a_file_that_the_user_saves_during_the_check_keeps_that_edit(repo):
    gate = Gate(repo)
    work(repo, flags=checked(gate.command), a="echo lane > one.txt")
    edit_the_checkout(repo)
    gate.shut()
    applying = repo.start("apply", "w")
    until(lambda: gate.arrivals.exists() or applying.poll() is not None)
    assert files(repo.project)["one.txt"] == "one\n"

    write(repo.project / "one.txt", "user\n")
    gate.open()

    assert applying.wait(PATIENCE) != 0
    assert files(repo.project)["one.txt"] == "user\n"


# How often it runs


@pytest.mark.slow
def test_green_lanes_cost_one_run_on_all_their_files_and_a_second_apply_none(repo):
    runs = Tally(repo, note="$(echo *.new)")
    work(repo, flags=checked(runs.command), a="touch a.new", b="touch b.new", c="touch c.new")
    runs.take()

    repo.run("apply", "w")
    assert runs.take() == ["a.new b.new c.new"]

    repo.run("apply", "w")
    assert runs.take() == []


@pytest.mark.slow
def test_a_check_that_has_passed_on_exactly_these_files_is_not_run_again(repo):
    runs = Tally(repo)
    write(repo.project / "draft.txt", "untracked\n")
    work(repo, flags=checked(runs.command), a="touch new")
    commit(repo, {})

    repo.run("apply", "w")

    assert runs.take() == ["ran"]


@pytest.mark.slow
def test_each_distinct_command_runs_once(repo):
    runs = Tally(repo, note="$kind")
    entries = [
        {"name": name, "brief": shared_script(repo, f"touch {name}").brief, "check": f"kind={kind}; {runs.command}"}
        for name, kind in {"a": "lint", "b": "test", "c": "lint"}.items()
    ]
    spec = json.dumps({"wave": "w", "lanes": entries})
    repo.run("dispatch", "--spec", "-", "--worktree", "--tools", "bash", "--wait", stdin=spec)
    runs.take()

    repo.run("apply", "w")

    assert sorted(runs.take()) == ["lint", "test"]


@pytest.mark.parametrize(("note", "expected"), [("$PMD_ITEM", ["x", "y", "z"]), ("all", ["all"])])
def test_a_check_runs_for_each_item_only_if_it_names_the_item(repo, note, expected):
    runs = Tally(repo, note=note)
    run_each(repo, 'touch "$PMD_ITEM"', ["x", "y", "z"], "--check", runs.command)
    runs.take()

    repo.run("apply", "w")

    assert sorted(runs.take()) == expected


# Cut off


def start_a_check_that_waits(repo, gate):
    """Start `apply`, and return once its check is under way."""
    gate.shut()
    with (repo.root / "progress.txt").open("w") as progress:
        applying = repo.start("apply", "w", stdout=progress, stderr=progress)
    until(lambda: gate.arrivals.exists() or applying.poll() is not None)
    assert applying.poll() is None
    return applying


def scratch_files(repo):
    """What lies in the places where a check could be run, apart from the insides of repositories."""
    paths = [*worktrees_folder(repo).rglob("*"), *(repo.root / "tmp").glob("*"), *repo.project.glob("*")]
    return {path for path in paths if ".git" not in path.parts}


@pytest.mark.slow
def test_a_check_that_is_under_way_shows_progress(repo):
    gate = Gate(repo)
    work(repo, flags=checked(gate.command), a="touch a.txt", b="touch b.txt")

    applying = start_a_check_that_waits(repo, gate)

    until((repo.root / "progress.txt").read_text)
    gate.open()
    assert applying.wait(PATIENCE) == 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_lands_nothing_and_leaves_nothing(repo, how):
    gate = Gate(repo)
    work(repo, flags=checked(f"sleep 600 > /dev/null 2>&1 & {gate.command}"), a="touch a.txt", b="touch b.txt")
    before = scratch_files(repo)
    applying = start_a_check_that_waits(repo, gate)

    applying.send_signal(how)

    assert applying.wait(PATIENCE) != 0
    until(lambda: not repo.processes())
    assert files(repo.project) == START
    assert scratch_files(repo) == before


@pytest.mark.slow
def test_after_apply_is_killed_in_its_check_that_ends_and_the_next_apply_finishes_the_job(repo):
    gate = Gate(repo)
    work(repo, flags=checked(gate.command), a="touch a.txt", b="touch b.txt")
    applying = start_a_check_that_waits(repo, gate)

    applying.kill()

    until(lambda: not repo.processes())
    assert files(repo.project) == START
    gate.open()
    assert applied(repo, "w") == {"a": True, "b": True}
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_check_that_hangs_on_the_merge_ends_at_the_lanes_deadline(repo):
    work(repo, flags=[*checked("[ ! -e later.txt ] || sleep 600"), "--deadline", 10], a="touch new")
    edit_the_checkout(repo)

    assert applied(repo, "w", code=1) == {"a": False}

    assert not (repo.project / "new").exists()
    until(lambda: not repo.processes())


@pytest.mark.slow
def test_the_sweep_after_a_check_spares_a_running_lane_whatever_its_name(repo):
    gate = Gate(repo).shut()
    commands = {"a": "touch new", "a-apply": gate.command}
    repo.run("dispatch", "w", *lanes(repo, **commands), *checked("sleep 600 &"))
    gate.reached()
    repo.run("wait", "w", "a")
    write(repo.project / "one.txt", "edited, so that the check must run again\n")

    repo.run("apply", "w", "a")

    gate.open()
    repo.run("wait", "w")
