"""Commands on a wave follow each lane that `resume` has carried on."""

import pytest

from support.changes import START, applied, by_name, rounds, run_scripts, unapplied, wave_names
from support.checkouts import Gate, assert_nothing_is_left, files

NEEDS_DONE = ["--check", "ls done-*"]


@pytest.mark.slow
def test_status_names_the_successor(repo):
    run_scripts(repo, *NEEDS_DONE, a=rounds(repo, "true", "touch done-a"), code=1)

    repo.run("resume", "w", "--wait")

    assert "w-2" in repo.run("status", "w").stdout


@pytest.mark.slow
def test_a_second_resume_does_not_pay_again_for_a_lane_that_has_finished(repo):
    script = rounds(repo, "true", "touch done-a")
    run_scripts(repo, *NEEDS_DONE, a=script, code=1)
    repo.run("resume", "w", "--wait")

    repo.refused("resume", "w", "--wait")

    assert len(script.requests) == 4
    assert wave_names(repo) == ["w", "w-2"]


@pytest.mark.slow
def test_a_second_resume_leaves_a_successor_that_still_runs_alone(repo):
    gate = Gate(repo).shut()
    run_scripts(repo, *NEEDS_DONE, a=rounds(repo, "true", gate.command), code=1)
    repo.run("resume", "w")
    gate.reached()

    repo.refused("resume", "w")
    repo.refused("resume", "w", "a")

    assert wave_names(repo) == ["w", "w-2"]


def test_of_two_resumes_at_the_same_moment_one_carries_the_lane_on(repo):
    gate = Gate(repo).shut()
    run_scripts(repo, *NEEDS_DONE, a=rounds(repo, "true", gate.command), code=1)

    calls = [repo.start("resume", "w"), repo.start("resume", "w")]

    assert sorted(call.wait() for call in calls) == [0, 2]
    assert len(wave_names(repo)) == 2


@pytest.mark.slow
def test_resume_and_apply_of_the_first_wave_act_on_the_newest_successor(repo):
    script = rounds(repo, "touch first", "touch second", "test -e second && touch done-a")
    run_scripts(repo, *NEEDS_DONE, a=script, code=1)
    repo.run("resume", "w", "--wait", code=1)

    assert repo.json("resume", "w", "--wait")["wave"] == "w-3"
    assert applied(repo, "w") == {"a": True}

    assert files(repo.project) == START | {"first": "", "second": "", "done-a": ""}
    repo.run("release", "--all")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_one_apply_lands_the_lanes_that_finished_at_once_and_those_that_were_resumed(repo):
    at_once = rounds(repo, "touch done-a")
    later = rounds(repo, "touch half", "touch done-b")
    run_scripts(repo, *NEEDS_DONE, a=at_once, b=later, code=1)
    assert by_name(repo.json("resume", "w", "--wait"), "outcome") == {"b": "completed"}

    assert applied(repo, "w") == {"a": True, "b": True}

    assert files(repo.project) == START | {"done-a": "", "half": "", "done-b": ""}
    assert unapplied(repo, "w") == unapplied(repo, "w-2") == []


@pytest.mark.slow
def test_a_named_lane_is_followed_by_apply_and_by_undo(repo):
    run_scripts(repo, *NEEDS_DONE, a=rounds(repo, "touch half", "touch done-a"), code=1)
    repo.run("resume", "w", "--wait")

    repo.run("apply", "w", "a")
    assert files(repo.project) == START | {"half": "", "done-a": ""}

    repo.run("apply", "w", "a", "--undo")
    assert files(repo.project) == START


@pytest.mark.slow
def test_a_lane_that_was_only_continued_with_from_is_not_followed(repo):
    run_scripts(repo, a=rounds(repo, "touch feature"))
    review = rounds(repo, "touch scratch")
    repo.run("dispatch", "review", f"a={review.brief}", "--from", "w/a", "--tools", "bash", "--wait")

    repo.run("apply", "w")

    assert files(repo.project) == START | {"feature": ""}


def test_a_lane_whose_successor_was_released_can_be_resumed_again(repo):
    run_scripts(repo, *NEEDS_DONE, a=rounds(repo, "touch half", "true", "touch done-a"), code=1)
    repo.run("resume", "w", "--wait", code=1)
    repo.run("release", "w-2", "--force")

    repo.run("resume", "w", "--wait")
    repo.run("apply", "w")

    assert files(repo.project) == START | {"half": "", "done-a": ""}
