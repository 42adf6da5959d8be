"""`resume` sends a conflict or a red merge back to its lane, on the checkout as it now stands."""

from pathlib import Path

import pytest

from support.changes import START, applied, by_name, rounds, run_scripts
from support.checkouts import assert_nothing_is_left, commit, files, substitute
from support.sandbox import write


@pytest.mark.slow
def test_a_caller_of_a_function_that_another_lane_renamed_is_mended_by_one_resume(repo):
    commit(repo, {"lib.sh": "total() { :; }\n", "use-a.sh": "total\n"})
    check = 'set -e; . ./lib.sh; for each in use-*.sh; do . "./$each" || { echo "BROKEN $each"; exit 1; }; done'
    seen = repo.root / "seen.txt"
    renames = rounds(repo, substitute("total", "add_up", "lib.sh use-a.sh"))
    calls = rounds(repo, "echo total > use-b.sh", f"cp lib.sh {seen}; echo add_up > use-b.sh")
    run_scripts(repo, "--check", check, a=renames, b=calls)
    assert applied(repo, "w", code=1) == {"a": True, "b": False}
    repo.shell(check)

    resumed = repo.json("resume", "w", "--wait")

    assert by_name(resumed, "outcome") == {"b": "completed"}
    assert "BROKEN use-b.sh" in calls.transcript()
    assert seen.read_text() == "add_up() { :; }\n"
    repo.run("apply", "w")
    assert files(repo.project)["use-b.sh"] == "add_up\n"
    repo.shell(check)
    repo.run("release", "--all")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_of_two_lanes_that_relock_the_second_is_shown_the_conflict_and_then_lands(repo):
    commit(repo, {"deps/base": "", "deps.lock": "base\n"})
    relock = "echo $(ls deps) > $(ls -d *.lock)"
    seen = repo.root / "seen.txt"
    first = rounds(repo, f"touch deps/left; {relock}")
    second = rounds(repo, f"touch deps/right; {relock}", f"cp *.lock {seen}; {relock}")
    run_scripts(repo, a=first, b=second)
    assert applied(repo, "w", code=1) == {"a": True, "b": False}

    resumed = repo.json("resume", "w", "--wait")

    assert by_name(resumed, "outcome") == {"b": "completed"}
    assert "deps.lock" in second.transcript()
    for part in ("<<<<<<<", "base left\n", "base right\n"):
        assert part in seen.read_text()
    repo.run("apply", "w")
    assert files(repo.project)["deps.lock"] == "base left right\n"
    repo.run("release", "--all")
    assert_nothing_is_left(repo)


def test_a_lane_that_conflicted_but_has_landed_since_is_not_sent_back(repo):
    script = rounds(repo, "echo lane > one.txt")
    run_scripts(repo, a=script)
    write(repo.project / "one.txt", "user\n")
    repo.run("apply", "w", code=1)
    repo.git("checkout", ".")
    repo.run("apply", "w")

    repo.refused("resume", "w")

    assert len(script.requests) == 2


@pytest.mark.slow
def test_markers_that_a_lane_leaves_unresolved_do_not_land_as_a_success(repo):
    run_scripts(repo, a=rounds(repo, "echo lane > one.txt", "true"))
    write(repo.project / "one.txt", "user\n")
    repo.run("apply", "w", code=1)

    report = repo.run("resume", "w", "a", "--wait", code=1).stdout

    assert "incomplete" in report and "conflicts in one.txt" in report
    assert "Resume:" in report and "Apply:" not in report
    assert by_name(repo.json("apply", "w", code=1), "conflicts") == {"a": ["one.txt"]}
    assert files(repo.project) == START | {"one.txt": "user\n"}


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["resume", "check"])
def test_a_lane_that_left_markers_completes_once_they_are_resolved(repo, remedy):
    run_scripts(repo, a=rounds(repo, "echo lane > one.txt", "true", "echo both > one.txt"))
    write(repo.project / "one.txt", "user\n")
    repo.run("apply", "w", code=1)
    [lane] = repo.json("resume", "w", "--wait", code=1)["lanes"]
    if remedy == "check":
        write(Path(lane["worktree"]) / "one.txt", "both\n")

    repo.run(remedy, "w", "--wait")

    repo.run("apply", "w")
    assert files(repo.project) == START | {"one.txt": "both\n"}
