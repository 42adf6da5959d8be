"""A continuation starts from a new snapshot, merged with the work of its source that the checkout lacks."""

import pytest

from support.changes import START, Tally, rounds
from support.checkouts import (
    LINES,
    assert_nothing_is_left,
    carry_on,
    commit,
    files,
    ignore,
    patched,
    substitute,
    work,
    worktree,
)
from support.sandbox import write


@pytest.mark.slow
def test_a_continuation_has_the_users_later_changes_and_is_told_of_them(repo):
    commit(repo, {"lines.txt": LINES})
    work(repo, a=substitute(1, "first"))
    commit(repo, {"committed.txt": "committed\n"})
    repo.shell(f"{substitute(9, 'user')}; echo draft > untracked.txt; rm one.txt")
    expected = files(repo.project) | {"lines.txt": LINES.replace("1", "first").replace("9", "user"), "second": ""}
    script = rounds(repo, "touch second")

    repo.run("dispatch", "more", f"a={script.brief}", "--from", "w/a", "--tools", "bash", "--wait")

    assert files(worktree(repo, "more")) == expected
    for name in ("committed.txt", "untracked.txt", "one.txt"):
        assert name in script.transcript()
    assert patched(repo, "more") == ["lines.txt", "second"]
    repo.run("apply", "more")
    assert files(repo.project) == expected


@pytest.mark.slow
def test_a_continuation_finds_conflicts_as_markers_and_its_resolution_lands(repo):
    work(repo, a="echo lane > one.txt")
    write(repo.project / "one.txt", "user\n")
    seen = repo.root / "seen.txt"
    script = rounds(repo, f"cp one* {seen}; echo resolved | tee one*")

    repo.run("dispatch", "more", f"a={script.brief}", "--from", "w/a", "--tools", "bash", "--wait")

    for part in ("<<<<<<<", "lane\n", "user\n", ">>>>>>>"):
        assert part in seen.read_text()
    assert "one.txt" in script.transcript()
    repo.run("apply", "more")
    assert files(repo.project) == START | {"one.txt": "resolved\n"}
    repo.run("release", "w", "more")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_continuation_does_not_bring_back_work_that_the_user_reworded(repo):
    work(repo, a="echo lane > one.txt")
    repo.run("apply", "w")
    write(repo.project / "one.txt", "reworded\n")

    carry_on(repo, "w/a", a="touch second")

    assert files(worktree(repo, "more")) == START | {"one.txt": "reworded\n", "second": ""}
    assert patched(repo, "more") == ["second"]


@pytest.mark.slow
def test_a_continuation_has_work_that_was_applied_and_then_lost(repo):
    work(repo, a="echo lane > one.txt")
    repo.run("apply", "w")
    repo.git("checkout", ".")

    carry_on(repo, "w/a", a="touch second")
    repo.run("apply", "more")

    assert files(repo.project) == START | {"one.txt": "lane\n", "second": ""}


def test_on_another_branch_a_continuation_starts_from_its_sources_own_snapshot(repo):
    write(repo.project / "sub/two.txt", "uncommitted\n")
    work(repo, a="touch first")
    repo.git("stash", "-q")
    repo.git("checkout", "-qb", "other")
    commit(repo, {"other.txt": "other\n"})

    carry_on(repo, "w/a", a="touch second")

    assert files(worktree(repo, "more")) == START | {"sub/two.txt": "uncommitted\n", "first": "", "second": ""}
    assert patched(repo, "more") == ["first", "second"]


@pytest.mark.slow
def test_a_new_snapshot_leaves_the_folders_dependencies_in_place(repo):
    ignore(repo, "deps/")
    work(repo, a="mkdir deps; echo installed > deps/lib; touch first")
    write(repo.project / "later.txt", "later\n")
    seen = Tally(repo, note="$(cat deps/lib) $(cat later.txt)")

    carry_on(repo, "w/a", a=seen.command)

    assert seen.take() == ["installed later"]


@pytest.mark.slow
def test_the_end_of_a_chain_lands_whole_after_the_earlier_waves_are_gone(repo):
    work(repo, a="echo first >> one.txt")
    carry_on(repo, "w/a", "middle", a="echo second >> one.txt")
    carry_on(repo, "middle/a", "last", a="echo third >> one.txt")
    repo.run("release", "w", "middle", "--force")
    repo.git("gc", "-q", "--prune=now")

    repo.run("apply", "last")

    assert files(repo.project) == START | {"one.txt": "one\nfirst\nsecond\nthird\n"}
    repo.run("release", "last")
    assert_nothing_is_left(repo)
