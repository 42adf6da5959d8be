"""Which files are in a lane's result, given what the lane, --prepare and --check each did."""

import shlex
import shutil

import pytest

from support.changes import GIT, START, add_origin, checked, outcomes, text_under_refs
from support.checkouts import LINES, commit, files, ignore, patched, put, substitute, work
from support.sandbox import write

ADD_FIX = f"echo fixed > fix.txt; git add fix.txt; {GIT} commit -qm Fix"
FIX = {"fix.txt": "fixed\n"}


def prepared(command):
    return ["--worktree", "--prepare", command]


def add_side_branch(repo):
    repo.git("checkout", "-qb", "side")
    commit(repo, {"side.txt": "side\n"})
    repo.git("checkout", "-q", "-")


# --prepare and --check


def test_a_file_that_both_prepare_and_the_lane_changed_is_in_the_result_whole(repo):
    commit(repo, {"lines.txt": LINES})
    work(repo, flags=prepared(substitute(1, "prepared")), a=substitute(9, "lane"))

    repo.run("apply", "w")

    assert files(repo.project)["lines.txt"] == LINES.replace("1", "prepared").replace("9", "lane")


def test_a_tracked_file_that_only_prepare_changed_is_named_and_not_in_the_result(repo):
    report = work(repo, flags=prepared("echo relocked >> one.txt"), a="touch new")

    assert patched(repo) == ["new"]
    assert "one.txt" in report.stdout
    repo.run("apply", "w")
    assert files(repo.project) == START | {"new": ""}


def test_the_result_is_what_a_check_that_fixes_files_passed_on(repo):
    linter = "perl -pi -e s/teh/the/ new.txt one.txt old.txt; touch report.txt"
    commit(repo, {"old.txt": "teh old\n"})
    work(repo, flags=checked(linter), a="echo teh new > new.txt; echo teh edit > one.txt")

    assert patched(repo) == ["new.txt", "old.txt", "one.txt"]
    repo.run("apply", "w")
    assert files(repo.project) == START | {"new.txt": "the new\n", "one.txt": "the edit\n", "old.txt": "the old\n"}
    repo.run("release", "w")


def test_what_a_failing_check_changed_is_not_in_the_result(repo):
    flags = checked("echo mangled | tee new.txt one.txt; false")
    work(repo, flags=flags, options={"code": 1}, a="echo mine > new.txt")

    repo.run("apply", "w", "a", "--no-check")

    assert files(repo.project) == START | {"new.txt": "mine\n"}


def test_what_prepare_and_check_made_stays_out_whatever_happens_to_the_ignore_rules(repo):
    ignore(repo, "deps/", "*.report")
    flags = [*prepared("mkdir deps; echo installed > deps/lib"), "--check", "echo measured > check.report"]

    work(repo, flags=flags, a=f"rm .gitignore; git add -A; {GIT} commit -qm Everything")

    assert patched(repo) == [".gitignore"]
    assert "+installed" not in text_under_refs(repo)
    assert "+measured" not in text_under_refs(repo)


# Ignore rules and folder names


def test_an_edit_to_a_file_of_the_start_is_in_the_result_although_the_lane_now_ignores_it(repo):
    write(repo.project / "draft.txt", "draft\n")
    work(repo, a="echo '*.txt' > .gitignore; echo more >> draft.txt; echo more >> one.txt")

    repo.run("apply", "w")

    assert files(repo.project) == START | {
        ".gitignore": "*.txt\n",
        "draft.txt": "draft\nmore\n",
        "one.txt": "one\nmore\n",
    }


def test_a_folders_name_alone_does_not_keep_a_file_out_of_the_result(repo):
    folders = ["__pycache__", "build", "node_modules", "vendor", "venv"]

    work(repo, a=f"for each in {' '.join(folders)}; do mkdir $each; echo mine > $each/file; done")

    assert patched(repo) == [f"{folder}/file" for folder in folders]


def test_a_link_to_a_tracked_folder_is_work_whatever_that_is_called(repo):
    commit(repo, {"vendor/lib.c": "lib\n"})
    work(repo, a="ln -s vendor third_party")

    repo.run("apply", "w")

    assert files(repo.project)["third_party"] == "-> vendor"


# The lane moves to another commit


@pytest.mark.slow
@pytest.mark.parametrize(
    "move",
    [
        "git checkout -q -b fix origin/main",
        "git checkout -q --detach origin/main",
        "git reset -q --hard origin/main",
    ],
)
def test_only_the_lanes_own_file_lands_after_it_moved_to_an_older_commit(repo, move):
    add_origin(repo)
    commit(repo, {"unpushed.txt": "unpushed\n"})
    put(repo.project, {"one.txt": "uncommitted\n", "draft.txt": "untracked\n"})
    before = files(repo.project)

    work(repo, a=f"{move} && {ADD_FIX}")

    assert patched(repo) == ["fix.txt"]
    repo.run("apply", "w")
    repo.run("release", "w")
    assert files(repo.project) == before | FIX


@pytest.mark.slow
def test_collect_says_more_of_a_lane_that_moved_than_of_one_that_stayed(repo):
    add_side_branch(repo)
    work(repo, a=f"git checkout -q side; {ADD_FIX}", b=ADD_FIX)

    moved = repo.run("collect", "w", "a").stdout
    stayed = repo.run("collect", "w", "b").stdout

    assert patched(repo) == ["fix.txt"]
    assert len(moved.split()) > len(stayed.split())


def test_a_rebase_does_not_make_another_branchs_files_the_lanes_work(repo):
    add_side_branch(repo)

    work(repo, a=f"{ADD_FIX}; {GIT} rebase -q side && test -e side.txt && touch rebased")

    assert patched(repo) == ["fix.txt", "rebased"]


def test_a_merge_that_the_lane_commits_is_its_work(repo):
    add_side_branch(repo)
    work(repo, a=f"{ADD_FIX}; {GIT} merge -q --no-edit side")

    repo.run("apply", "w")

    assert files(repo.project) == START | FIX | {"side.txt": "side\n"}


def test_a_revert_that_the_lane_commits_is_its_work(repo):
    commit(repo, {"mistake.txt": "mistake\n", "one.txt": "mistaken\n"})
    work(repo, a=f"{GIT} revert --no-edit HEAD")

    repo.run("apply", "w")

    assert files(repo.project) == START


def test_a_reset_that_only_squashes_the_lanes_commits_loses_none_of_its_work(repo):
    work(repo, a=f"{ADD_FIX}; echo more >> one.txt; {GIT} commit -qam More; git reset -q HEAD~2")

    assert patched(repo) == ["fix.txt", "one.txt"]


# Files that come and go


@pytest.mark.slow
def test_short_lived_files_of_a_server_that_the_lane_left_running_do_not_fail_it(repo):
    churn = 'while (1) { for (1..300) { open F, ">", "tmp-$_"; close F } unlink glob "tmp-*" }'
    server = f"perl -e '{churn}' > /dev/null 2>&1 &"

    work(repo, flags=checked("true"), options={"code": None}, **dict.fromkeys("abcd", f"touch new; {server} sleep 0.1"))

    assert outcomes(repo) == dict.fromkeys("abcd", "completed")
    assert "new" in patched(repo)


def test_a_file_that_is_gone_only_while_git_looks_does_not_fail_the_seal(repo):
    git = shlex.quote(shutil.which("git"))
    blinked = repo.root / "blinked"
    blink = f'touch {blinked}; rm "$GIT_WORK_TREE/tmp"; {git} "$@"; code=$?; touch "$GIT_WORK_TREE/tmp"; exit $code'
    once = f"[ -e {blinked} ] || {{ {blink}; }}"
    repo.program("git", f'case "$*" in *update-index*--add*) {once};; esac; exec {git} "$@"')

    work(repo, flags=checked("true"), options={"code": None}, a="touch new tmp")

    assert blinked.exists()
    assert outcomes(repo) == {"a": "completed"}
    assert "new" in patched(repo)


@pytest.mark.slow
def test_a_virtual_environment_in_a_tracked_folder_hides_none_of_the_lanes_files(repo):
    work(repo, a="touch sub/pyvenv.cfg sub/new.py")

    repo.run("apply", "w")

    assert "sub/new.py" in files(repo.project)
