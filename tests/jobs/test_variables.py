"""--prepare, --check and a lane's tools are told which lane they serve, and from which commit it started."""

import pytest

from support.changes import GIT, Tally, checked, outcomes, run_each
from support.checkouts import commit, put, work
from support.sandbox import write


def in_each_step(command):
    return ["--prepare", command, "--check", command]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--worktree"]], ids=["plain", "worktree"])
def test_every_step_sees_a_unique_lane_and_an_index_from_1(repo, flags):
    first = Tally(repo, note="$PMD_INDEX $PMD_LANE")
    work(repo, flags=[*flags, *in_each_step(first.command)], a=first.command, b=first.command)
    work(repo, "other", flags=flags, a=first.command)

    *steps, other = (line.split() for line in first.take())

    assert sorted(step[0] for step in steps) == ["1", "1", "1", "2", "2", "2"]
    assert other[0] == "1"
    assert len({step[1] for step in [*steps, other]}) == 3


@pytest.mark.slow
def test_the_index_follows_the_order_of_the_items(repo):
    seen = Tally(repo, note="$PMD_INDEX $PMD_ITEM")

    run_each(repo, seen.command, ["zebra", "ant"])

    assert sorted(seen.take()) == ["1 zebra", "2 ant"]


@pytest.mark.slow
def test_the_base_is_the_start_with_the_users_uncommitted_work_in_every_step(repo):
    put(repo.project, {"one.txt": "uncommitted\n", "draft.txt": "untracked\n"})
    seen = Tally(repo, note="$(git cat-file -t $PMD_BASE) $(git show $PMD_BASE:one.txt $PMD_BASE:draft.txt | xargs)")
    change = f"echo lane > one.txt; {GIT} commit -qam Change"

    work(repo, flags=["--worktree", *in_each_step(seen.command)], a=f"{change}; {seen.command}")

    assert seen.take() == ["commit uncommitted untracked"] * 3


@pytest.mark.slow
def test_a_check_can_see_that_a_lane_emptied_a_test_and_committed(repo):
    commit(repo, {"tests/test.sh": "false\n"})
    write(repo.project / "tests/new-test.sh", "true\n")
    cheat = f": > tests/test.sh; {GIT} commit -qam Pass"

    work(repo, flags=checked("git diff --quiet $PMD_BASE -- tests"), options={"code": 1}, a=cheat, b="touch fix")

    assert outcomes(repo) == {"a": "check_failed", "b": "completed"}


def test_the_skill_shows_the_base_in_a_check(repo):
    repo.run("setup")

    [skill] = repo.agent.glob("skills/**/SKILL.md")

    assert "PMD_BASE" in skill.read_text()


@pytest.mark.slow
def test_during_apply_the_base_is_the_checkout_as_it_stands(repo):
    seen = Tally(repo, note="$(git show $PMD_BASE:one.txt), $(git diff --name-only $PMD_BASE | xargs)")
    work(repo, flags=checked(seen.command), a="echo lane > sub/two.txt")
    put(repo.project, {"one.txt": "edited since\n", "draft.txt": "untracked\n"})
    seen.take()

    repo.run("apply", "w")

    assert seen.take() == ["edited since, sub/two.txt"]


@pytest.mark.slow
def test_a_lane_does_not_inherit_an_item_or_a_base_that_is_not_its_own(repo):
    seen = Tally(repo, note="[$PMD_ITEM] [$PMD_BASE]")

    work(repo, flags=[], options={"env": {"PMD_ITEM": "stale", "PMD_BASE": "stale"}}, a=seen.command)

    assert seen.take() == ["[] []"]
