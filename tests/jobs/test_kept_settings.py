"""`--from` keeps a lane's settings, and none carries over from a wave that this user did not dispatch."""

import json

import pytest

from support.changes import START, Tally, checked, outcomes, rounds, run_scripts, wave_names
from support.checkouts import files, work
from support.model import say
from support.sandbox import write


def settings(repo, wave):
    return json.loads((repo.work / f"{wave}-manifest.json").read_text())["lanes"][0]


def another_machine(repo):
    return {"XDG_STATE_HOME": str(repo.root / "elsewhere")}


@pytest.mark.slow
def test_a_follow_up_can_write_and_is_checked_as_its_source_was(repo):
    run_scripts(repo, "--check", "test ! -e broken", a=rounds(repo, "touch first"))

    repo.run("dispatch", "more", f"a={rounds(repo, 'touch broken').brief}", "--from", "w/a", "--wait", code=1)

    assert outcomes(repo, "more") == {"a": "check_failed"}


@pytest.mark.slow
def test_from_keeps_each_setting_flags_override_it_and_none_lifts_it(repo):
    kept = {"model": "scripted/two", "thinking": "low", "tools": "read,bash", "deadlineSec": 500}
    liftable = {"maxTurns": 7, "maxCost": 2, "prepare": "true", "check": "true"}
    brief = repo.model.script(say("ok")).brief
    spec = {"wave": "w", "lanes": [{"name": "a", "brief": brief, **kept, **liftable}]}
    repo.run("dispatch", "--spec", "-", "--wait", stdin=json.dumps(spec))

    repo.run("dispatch", "same", f"b={brief}", "--from", "w/a", "--wait")
    assert settings(repo, "same").items() >= (kept | liftable).items()

    flags = ["--tools", "ls", "--deadline", "1m", "--check", "none", "--max-turns", "none"]
    repo.run("dispatch", "changed", f"b={brief}", "--from", "w/a", *flags, "--wait")
    changes = {"tools": "ls", "deadlineSec": 60, "check": None, "maxTurns": None}
    changed = settings(repo, "changed")
    assert {key: changed.get(key) for key in kept | liftable} == kept | liftable | changes


@pytest.mark.slow
def test_a_plain_resume_of_an_edited_manifest_from_another_machine_is_refused(repo):
    script = rounds(repo, "true", "touch ran")
    repo.run("dispatch", "w", f"a={script.brief}", "--wait", env=another_machine(repo))
    private = write(repo.root / "private/notes.txt", "").parent
    repo.edit_manifest(lambda manifest: manifest["lanes"][0].update(tools="bash", cwd=str(private)))

    repo.refused("resume", "w", "a", "--wait")

    assert wave_names(repo) == ["w"]
    assert not (private / "ran").exists()


def test_from_takes_neither_tools_nor_commands_from_an_edited_manifest(repo):
    runs = Tally(repo)
    repo.dispatch(say("ok"))
    repo.ended()
    planted = {"tools": "bash", "prepare": runs.command, "check": runs.command}
    repo.edit_manifest(lambda manifest: manifest["lanes"][0].update(planted))
    script = rounds(repo, runs.command)

    call = repo.run("dispatch", "more", f"a={script.brief}", "--from", "w/a", "--wait", code=None)

    assert call.returncode in (0, 2)
    assert runs.take() == []


@pytest.fixture(params=["another machine", "an edited manifest"])
def foreign_check(request, repo):
    """The runs of the check of a wave that this user did not dispatch as it stands."""
    runs = Tally(repo)
    if request.param == "another machine":
        work(repo, flags=checked(runs.command), options={"env": another_machine(repo)}, a="touch new")
    else:
        work(repo, flags=checked("true"), a="touch new")
        repo.edit_manifest(lambda manifest: manifest["lanes"][0].update(check=runs.command))
    write(repo.project / "later.txt", "later\n")
    runs.take()
    return runs


@pytest.mark.slow
def test_apply_refuses_to_run_a_foreign_check_and_names_a_flag_that_works(repo, foreign_check):
    assert "--no-check" in repo.refused("apply", "w")
    assert not (repo.project / "new").exists()

    repo.run("apply", "w", "--no-check")

    assert files(repo.project) == START | {"later.txt": "later\n", "new": ""}
    assert foreign_check.take() == []


def test_check_refuses_to_run_a_foreign_check(repo, foreign_check):
    assert "--check" in repo.refused("check", "w")

    assert foreign_check.take() == []
