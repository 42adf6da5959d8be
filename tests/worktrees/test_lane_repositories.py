"""A lane's repository behaves like the user's, and what the lane does there cannot harm theirs."""

import re
import time

import pytest

from support.changes import GIT, START, Tally, add_origin, outcomes, text_under_refs
from support.checkouts import Gate, assert_nothing_is_left, commit, files, git_lfs, lanes, work, worktree
from support.sandbox import PATIENCE, write
from support.toolchain import git_with_reftable

COMMIT_ON_A_BRANCH = f"git checkout -qb fix; echo fixed > fix.txt; git add fix.txt; {GIT} commit -qm Fix"


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["one.txt", "untracked.txt"])
@pytest.mark.parametrize("push", ["push -u origin HEAD", "push --no-verify origin HEAD"])
def test_a_lane_cannot_push_the_users_uncommitted_work(repo, draft, push):
    origin = add_origin(repo)
    write(repo.project / draft, "private draft\n")

    work(repo, a=f"{COMMIT_ON_A_BRANCH}; git {push}")

    assert "private draft" not in text_under_refs(repo, cwd=origin)
    repo.run("apply", "w")
    assert files(repo.project) == START | {draft: "private draft\n", "fix.txt": "fixed\n"}


def test_a_lane_of_a_clean_checkout_can_push(repo):
    origin = add_origin(repo)

    work(repo, a=f"{COMMIT_ON_A_BRANCH}; git push -u origin HEAD")

    assert repo.git("show", "fix:fix.txt", cwd=origin) == "fixed\n"
    assert repo.git("rev-parse", "fix~", cwd=origin) == repo.git("rev-parse", "HEAD")


def test_a_lane_has_the_settings_that_the_user_includes_for_this_folder(repo):
    write(repo.root / "work.gitconfig", "[user]\nemail = work@localhost\n[core]\nsshCommand = ssh -i work-key\n")
    conditional = f'[includeIf "gitdir:{repo.project}/"]\npath = {repo.root}/work.gitconfig\n'
    write(repo.root / ".gitconfig", f"[user]\nemail = home@localhost\n{conditional}")
    seen = Tally(repo, note="$(git config user.email), $(git config core.sshCommand)")

    work(repo, a=seen.command)

    assert seen.take() == ["work@localhost, ssh -i work-key"]


def test_a_dangling_link_among_the_hooks_does_not_stop_a_lane(repo):
    (repo.project / ".git/hooks").mkdir(exist_ok=True)
    (repo.project / ".git/hooks/pre-commit").symlink_to("../../gone/pre-commit")

    work(repo, a="touch new")
    repo.run("apply", "w")

    assert files(repo.project) == START | {"new": ""}


def test_each_lane_and_the_checkout_have_a_compose_project_of_their_own(repo):
    names = Tally(repo, note='${COMPOSE_PROJECT_NAME:-$(basename "$PWD")}')
    repo.shell(names.command)

    work(repo, a=names.command, b=names.command)
    work(repo, "other", a=names.command)

    as_compose_reads_them = {re.sub("[^a-z0-9_-]", "", name.lower()).lstrip("_-") for name in names.take()}
    assert len(as_compose_reads_them) == 4


def test_a_compose_project_that_the_user_exported_is_not_shared_with_the_lanes(repo):
    names = Tally(repo, note='${COMPOSE_PROJECT_NAME:-$(basename "$PWD")}')

    work(repo, options={"env": {"COMPOSE_PROJECT_NAME": "mine"}}, a=names.command, b=names.command)

    assert len({"mine", *names.take()}) == 3


@pytest.mark.slow
def test_the_users_lfs_objects_are_out_of_reach_of_a_lanes_prune(repo):
    (repo.bin / "git-lfs").symlink_to(git_lfs())
    repo.git("lfs", "install", "--local")
    repo.git("lfs", "track", "*.big")
    commit(repo, {"model.big": "weights\n"})
    write(repo.project / "staged.big", "only staged\n")
    repo.git("add", "staged.big")
    (repo.project / "staged.big").unlink()
    objects = repo.project / ".git/lfs/objects"
    before = files(objects)

    work(repo, a="git lfs prune && touch pruned")

    assert (worktree(repo) / "pruned").exists()
    assert len(before) == 2
    assert before.items() <= files(objects).items()


@pytest.fixture
def reftable(quick):
    """A repository whose refs all share one lock."""
    quick.program("git", f'exec {git_with_reftable()} "$@"')
    quick.git("init", "-q", "--ref-format=reftable")
    commit(quick, START)
    return quick


@pytest.mark.slow
def test_a_lane_that_ends_while_the_reftable_is_locked_waits_for_it(reftable):
    gate = Gate(reftable).shut()
    reftable.run("dispatch", "w", *lanes(reftable, a=f"touch new; {gate.command}"), "--worktree")
    gate.reached()
    lock = write(reftable.project / ".git/reftable/tables.list.lock", "")

    gate.open()
    time.sleep(1.5)
    lock.unlink()

    assert reftable.ended()["outcome"] == "completed"


@pytest.mark.crowd
def test_many_lanes_that_end_at_once_on_reftable_all_complete_and_land(reftable):
    box = reftable
    gate = Gate(box).shut()
    commands = {f"l{number}": f"touch l{number}; {gate.command}" for number in range(32)}
    box.run("dispatch", "w", *lanes(box, **commands), "--worktree")
    gate.reached(times=32)

    gate.open()
    box.run("collect", "w", "--wait", PATIENCE)

    assert outcomes(box) == dict.fromkeys(commands, "completed")
    box.run("apply", "w")
    assert files(box.project) == START | dict.fromkeys(commands, "")
    box.run("release", "w")
    assert_nothing_is_left(box)
