"""A result is an ordinary commit, which git's own commands take."""

import pytest

from support.changes import GIT, START, result_commit, rounds, run_scripts, unapplied
from support.checkouts import carry_on, files, patch, put, work
from support.model import say
from support.sandbox import write


def show(repo, commit, placeholder):
    return repo.git("show", "-s", f"--format={placeholder}", commit).strip()


def changed_lines(diff):
    return [line for line in diff.splitlines() if line.startswith(("+", "-"))]


def test_collect_prints_a_commit_whose_diff_is_the_patch_and_holds_no_work_of_the_users(repo):
    put(repo.project, {"sub/two.txt": "uncommitted\n", "draft.txt": "untracked\n"})
    report = work(repo, a="echo more >> one.txt; echo new > new.txt")

    commit = result_commit(repo)

    assert commit[:7] in report.stdout
    assert repo.git("show", "--format=", "--name-only", commit).split() == ["new.txt", "one.txt"]
    assert changed_lines(repo.git("diff", f"{commit}^", commit)) == changed_lines(patch(repo).read_text())


@pytest.mark.slow
def test_a_cherry_pick_brings_the_whole_lane_under_the_users_name_and_counts_as_delivered(repo):
    write(repo.root / ".gitconfig", "[user]\nname = The User\nemail = user@localhost\n")
    work(repo, a=f"echo 1 > first; git add .; {GIT} commit -qm First; echo 2 > second")
    repo.git("gc", "-q", "--prune=now")

    repo.git("cherry-pick", result_commit(repo))

    assert files(repo.project) == START | {"first": "1\n", "second": "2\n"}
    assert show(repo, "HEAD", "%an <%ae>") == "The User <user@localhost>"
    assert unapplied(repo) == []
    repo.run("release", "w")


def test_the_message_is_the_lanes_own(repo):
    work(repo, a=f"echo more >> one.txt; {GIT} commit -qa -m 'Lengthen one' -m 'It was too short.'")

    assert show(repo, result_commit(repo), "%B") == "Lengthen one\n\nIt was too short."


def test_without_a_commit_of_the_lanes_the_message_is_the_briefs_first_line(repo):
    script = rounds(repo, "touch new")
    repo.run("dispatch", "w", f"a={script.brief}\nThe details follow.", "--tools", "bash", "--worktree", "--wait")

    assert show(repo, result_commit(repo), "%B") == script.brief


@pytest.mark.slow
def test_the_commit_is_the_same_at_each_look(repo):
    run_scripts(repo, a=rounds(repo, "touch new"))
    first = result_commit(repo)

    write(repo.project / "one.txt", "edited\n")
    repo.run("apply", "w")

    assert result_commit(repo) == first


@pytest.mark.slow
def test_a_continuations_commit_brings_its_sources_unapplied_work_too(repo):
    work(repo, a="echo 1 > first")
    carry_on(repo, "w/a", a="echo 2 > second")

    repo.git("cherry-pick", result_commit(repo, "more"))

    assert files(repo.project) == START | {"first": "1\n", "second": "2\n"}


def test_a_lane_without_a_worktree_has_no_commit(repo):
    repo.dispatch(say("ok"))

    assert not repo.json("collect", "w", "--wait")["lanes"][0].get("commit")
