"""Reports say what each wave was for, and hide nothing that is unfinished."""

import pytest

from support.changes import rounds, run_scripts, said, wave_names
from support.checkouts import assert_nothing_is_left, commit, work
from support.model import call, fail, say
from support.wires import messages_of, text_of


@pytest.mark.slow
def test_status_shows_the_start_of_each_brief(repo):
    repo.run("dispatch", "first", "a=Mend the parser\nIt fails on tabs.", "--worktree", "--wait")
    repo.run("dispatch", "second", "a=Speed up login", "b=Rename the cache", "--wait")

    overview = repo.run("status").stdout.splitlines()
    one_wave = repo.run("status", "second").stdout

    assert any("first" in line and "Mend the parser" in line for line in overview)
    assert any("second" in line and "Speed up login" in line for line in overview)
    assert "Speed up login" in one_wave
    assert "Rename the cache" in one_wave


def test_a_waves_branch_is_shown_by_status_and_apply_only_on_another_branch(repo):
    repo.git("checkout", "-qb", "topic/parser")
    work(repo, a="touch new")
    assert "topic/parser" not in repo.run("status").stdout

    repo.git("checkout", "-qb", "hotfix")

    assert "topic/parser" in repo.run("status").stdout
    assert "topic/parser" in repo.run("status", "w").stdout
    assert "topic/parser" in said(repo.run("apply", "w", code=None))


@pytest.mark.slow
def test_a_lane_that_stopped_at_its_turn_limit_is_listed_and_kept_until_its_wave_is_named(real_repo):
    box = real_repo
    box.dispatch(call("ls", {}), wave="halted", flags=["--worktree", "--max-turns", 1], checkpoint=say("Half."))
    box.run("collect", "halted", "--wait", code=1)

    overview = box.run("status").stdout
    assert "resume" in overview or "halted" in overview.splitlines()[-1]
    assert "halted" in box.run("release", "--all").stdout
    assert wave_names(box) == ["halted"]

    box.run("release", "halted")
    assert_nothing_is_left(box)


def test_the_command_that_release_all_offers_for_giving_up_works_on_a_lane_with_changes(repo):
    run_scripts(repo, "--check", "false", a=rounds(repo, "touch new"), code=1)

    report = repo.run("release", "--all").stdout

    assert "unapplied work" in report
    repo.shell(report.partition("give up with ")[2].partition("\n")[0])
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_release_sends_work_for_another_branch_to_that_branch_while_it_exists(repo):
    repo.git("switch", "-qc", "feature")
    run_scripts(repo, a=rounds(repo, "touch new"))
    repo.run("apply", "w")
    repo.git("add", "new")
    repo.git("commit", "-qm", "New")
    repo.git("switch", "-q", "-")

    refusal = repo.refused("release", "w")
    assert "git switch feature" in refusal and "pmd apply" not in refusal

    repo.git("branch", "-qD", "feature")
    assert "pmd apply w a" in repo.refused("release", "w")


@pytest.mark.slow
def test_release_offers_one_remedy_for_work_that_was_resumed(repo):
    run_scripts(repo, "--check", "false", a=rounds(repo, "touch new", "true"), code=1)
    repo.run("resume", "w", "--wait", code=1)

    report = repo.run("release", "--all").stdout

    assert "finish the wave w-2 first" in report and "pmd resume w-2" in report
    assert "pmd apply" not in report


@pytest.mark.slow
def test_the_checkpoint_of_a_lane_that_was_resumed_names_its_successor_and_no_command(repo):
    repo.dispatch(fail(400), say("Done."))
    assert "pmd resume" in repo.artifact()

    repo.run("resume", "w", "--wait")

    assert "resumed as the wave w-2" in repo.artifact() and "pmd resume" not in repo.artifact()


@pytest.mark.slow
def test_lanes_that_may_be_alternatives_get_no_plain_advice_to_apply_them_all(repo):
    report = run_scripts(repo, a=rounds(repo, "echo a > one.txt"), b=rounds(repo, "echo b > one.txt")).stdout

    assert "take only one: pmd apply w LANE" in report and "If they belong together: pmd apply w\n" in report
    assert "Apply:" not in report


@pytest.mark.slow
def test_work_that_apply_has_skipped_is_still_listed_as_unapplied(repo):
    run_scripts(repo, "--check", "test ! -e bad", a=rounds(repo, "touch good"), b=rounds(repo, "touch bad"), code=1)

    repo.run("apply", "w")

    assert repo.json("status")["waves"][0]["unapplied"] == ["b"]


@pytest.mark.slow
def test_only_a_release_that_names_the_wave_drops_work_that_apply_has_skipped(repo):
    run_scripts(repo, "--check", "false", a=rounds(repo, "touch new"), code=1)
    repo.run("apply", "w", code=1)
    repo.run("dispatch", "ask", "a=Why?", "--from", "w/a", "--no-worktree", "--check", "none", "--wait")

    repo.run("release", "--all")

    assert wave_names(repo) == ["w"]
    assert "dropped the work of w/a" in repo.run("release", "w").stdout


@pytest.mark.slow
def test_the_total_of_apply_counts_the_lanes_that_changed_nothing(repo):
    run_scripts(repo, a=rounds(repo, "touch new"), b=rounds(repo, "true"))

    assert repo.run("apply", "w").stdout.splitlines()[-1] == "w: 2 of 2 lanes applied, but 1 of those changed nothing"


@pytest.mark.slow
def test_a_check_that_fails_in_silence_leaves_room_for_the_lanes_answer(repo):
    repo.dispatch(say("I found a key."), flags=["--check", "false"])

    assert "| I found a key." in repo.run("collect", "w", "--wait", code=1).stdout


def test_release_all_takes_a_suspect_lane_once_it_has_been_carried_on_to_its_end(repo):
    repo.dispatch(fail(400), say("Done."))
    repo.run("collect", "w", "--wait", code=1)
    repo.run("release", "--all")
    assert wave_names(repo) == ["w"]

    repo.run("resume", "w", "--wait")
    repo.run("release", "--all")

    assert wave_names(repo) == []


@pytest.mark.slow
def test_a_failed_check_prints_the_end_of_its_output_and_not_the_lanes_tool_calls(repo):
    script = rounds(repo, "touch new # a remark in a tool call")

    report = run_scripts(repo, "--check", "seq 100000; echo broken $((40 + 2)); false", a=script, code=1)

    assert "broken 42" in report.stdout
    assert "a remark in a tool call" not in report.stdout


def test_a_wide_report_shows_the_failed_edit_of_a_lane_that_changed_nothing(repo):
    commit(repo, {"legacy.js": "old\n"})
    edit = call("edit", {"path": "legacy.js", "edits": [{"oldText": "absent", "newText": "new"}]})
    failing = repo.model.script(edit, say("Migrated."))
    quiet = repo.model.script(say("Migrated."))
    briefs = [f"l{number}={quiet.brief}" for number in range(8)]

    report = repo.run("dispatch", "w", *briefs, f"last={failing.brief}", "--tools", "edit", "--worktree", "--wait")

    error = text_of(messages_of(failing.requests[-1])[-1])
    assert error[:20] in report.stdout
    assert "legacy.js" in report.stdout
