"""Which checks have a say in a later `apply`, and what becomes of the files that a check writes."""

import re
from pathlib import Path

import pytest

from support.changes import START, Tally, applied, by_name, checked, rounds, run_each, run_scripts
from support.checkouts import commit, files, work
from support.model import bash, say
from support.sandbox import PATIENCE, write


def run_with_own_checks(repo, **lanes):
    """Run lanes, each given as its script and its check."""
    entries = [{"name": name, "brief": script.brief, "check": check} for name, (script, check) in lanes.items()]
    spec = write(repo.root / "spec.json", {"wave": "w", "lanes": entries})
    repo.run("dispatch", "--spec", spec, "--tools", "bash", "--worktree", "--wait", PATIENCE)


@pytest.fixture
def half_applied(repo):
    """Lane a has landed. Lane b passes its own check, and was left out for turning that of a red."""
    copies = rounds(repo, "cp one.txt copy.txt")
    rewrites = rounds(repo, "echo other > one.txt", "true")
    run_with_own_checks(repo, a=(copies, "cmp copy.txt one.txt"), b=(rewrites, "true"))
    assert applied(repo, "w", code=1) == {"a": True, "b": False}
    return repo


def test_a_second_apply_still_runs_the_check_of_a_lane_that_has_landed(half_applied):
    assert applied(half_applied, "w", code=1) == {"a": True, "b": False}

    assert files(half_applied.project) == START | {"copy.txt": "one\n"}


@pytest.mark.slow
def test_a_resumed_lane_that_has_not_mended_another_lanes_check_stays_out(half_applied):
    half_applied.run("resume", "w", "--wait", PATIENCE)

    assert applied(half_applied, "w", code=1) == {"a": True, "b": False}

    assert files(half_applied.project) == START | {"copy.txt": "one\n"}


@pytest.mark.slow
def test_what_lands_is_what_a_check_that_fixes_files_made_of_the_merge(repo):
    commit(repo, {"index.txt": ""})
    work(repo, flags=checked("ls sub > index.txt"), a="touch sub/lane")
    write(repo.project / "sub/user", "")

    repo.run("apply", "w")

    assert files(repo.project)["index.txt"] == "lane\ntwo.txt\nuser\n"


def test_what_one_check_changes_in_the_merge_must_pass_the_others(repo):
    twins = (rounds(repo, "echo text | tee left right"), "cmp left right")
    formats_one = (rounds(repo, "touch other"), "test ! -f left || echo TEXT > left")
    run_with_own_checks(repo, a=twins, b=formats_one)

    answer = repo.json("apply", "w", code=1)

    assert by_name(answer, "applied") == {"a": False, "b": True}
    assert "a passing check had changed left" in by_name(answer, "checkOutput")["a"]
    assert files(repo.project) == START | {"other": ""}


@pytest.mark.slow
def test_two_checks_that_fix_the_same_file_both_have_their_way(repo):
    def ensures(word):
        return f"test ! -f other -o ! -f list || grep -q {word} list || echo {word} >> list"

    run_with_own_checks(
        repo, a=(rounds(repo, "touch list"), ensures("x")), b=(rounds(repo, "touch other"), ensures("y"))
    )

    repo.run("apply", "w")

    assert sorted(files(repo.project)["list"].split()) == ["x", "y"]


@pytest.mark.slow
def test_checks_that_change_files_each_time_come_to_an_end_on_files_that_all_have_passed(repo):
    seen = Tally(repo, note="$(cat left right | wc -l)")
    left = (rounds(repo, "touch left"), f"{seen.command}; echo again >> left")
    right = (rounds(repo, "touch right"), f"{seen.command}; echo again >> right")
    run_with_own_checks(repo, a=left, b=right)
    seen.take()

    repo.run("apply", "w")

    landed = (files(repo.project)["left"] + files(repo.project)["right"]).count("\n")
    assert [int(lines) for lines in seen.take()[-2:]] == [landed, landed]


# Each lane completes, with a result on which its check would fail in the user's checkout.
PASSED_ON_OTHER_FILES = {
    "its background job writes during the check": (
        "touch new; (until [ -e ~/checking ]; do sleep 0.05; done; echo broken > one.txt) > /dev/null 2>&1 &",
        "grep -q one one.txt || exit; touch ~/checking; until grep -q broken one.txt; do sleep 0.05; done",
    ),
    "its background job makes a file that the check needs": (
        "touch new; (until [ -e ~/checking ]; do sleep 0.05; done; touch late) > /dev/null 2>&1 &",
        "test -e ~/checking || { touch ~/checking; until [ -e late ]; do sleep 0.05; done; }; ls late",
    ),
    "the check ends with a formatter that breaks it": ("touch new", "grep -q one one.txt && echo broken > one.txt"),
    "the check moves code to a file that does not land": (
        "echo true > code.sh",
        "sh code.sh || exit; grep -q moved code.sh || { mv code.sh moved.sh; echo 'sh moved.sh' > code.sh; }",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", PASSED_ON_OTHER_FILES)
def test_files_that_changed_during_a_check_do_not_count_as_having_passed_it(repo, case):
    command, check = PASSED_ON_OTHER_FILES[case]
    work(repo, flags=checked(check), a=command)

    assert applied(repo, "w", code=1) == {"a": False}

    assert files(repo.project) == START


def test_a_check_that_passes_only_thanks_to_a_file_from_its_first_run_lands_nothing(repo):
    check = "test -f baseline || { touch baseline; false; }"
    run_scripts(repo, "--check", check, code=1, a=rounds(repo, "touch new"))
    repo.run("check", "w")

    assert applied(repo, "w", code=1) == {"a": False}

    assert files(repo.project) == START


@pytest.mark.slow
def test_what_prepare_made_is_still_there_for_the_check_of_a_merge(repo):
    once = f"test -f {repo.root}/built || touch {repo.root}/built generated"
    work(repo, flags=[*checked("ls generated && touch report"), "--prepare", once], a="touch new")
    write(repo.project / "users", "")

    assert applied(repo, "w") == {"a": True}

    repo.run("release", "w")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sh checks/outer.sh", "sh ~/inner.sh", "inner"])
def test_a_check_whose_script_reads_the_item_runs_for_each_item(repo, command):
    runs = Tally(repo, note="$PMD_ITEM")
    if "outer" in command:
        commit(repo, {"checks/outer.sh": "sh checks/inner.sh", "checks/inner.sh": runs.command})
    write(repo.root / "inner.sh", runs.command)
    repo.program("inner", runs.command)
    run_each(repo, 'touch "$PMD_ITEM"', ["x", "y"], "--check", command)
    runs.take()

    assert "mentions PMD_ITEM" in repo.run("apply", "w").stderr

    assert sorted(runs.take()) == ["x", "y"]


@pytest.mark.slow
def test_a_file_that_a_mistyped_check_emptied_lands_as_the_lane_wrote_it(repo):
    run_scripts(repo, "--check", "fromat one.txt > one.txt", code=1, a=rounds(repo, "echo precious > one.txt"))
    repo.run("check", "w", "--check", "true")

    repo.run("apply", "w")

    assert files(repo.project) == START | {"one.txt": "precious\n"}


@pytest.mark.slow
def test_check_none_lifts_a_check_that_failed(repo):
    run_scripts(repo, "--check", "false", code=1, a=rounds(repo, "touch new"))

    answer = repo.json("check", "w", "--check", "none")

    assert by_name(answer, "outcome") == {"a": "completed"}
    assert applied(repo, "w") == {"a": True}


@pytest.mark.slow
def test_a_check_that_fails_in_a_new_copy_says_that_it_had_no_dependencies(repo):
    commit(repo, {".gitignore": "node_modules/\n"})
    flags = [*checked("ls node_modules/dep"), "--keep-background"]  # a server may use the lane's own folder
    work(repo, flags=flags, a="mkdir node_modules; touch node_modules/dep new")
    write(repo.project / "users", "")

    answer = repo.json("apply", "w", code=1)

    assert "only --prepare could install dependencies" in by_name(answer, "checkOutput")["a"]


@pytest.mark.slow
@pytest.mark.parametrize(("cleanup", "name"), [("git clean -fdq", "new"), ("git checkout -q one.txt", "one.txt")])
def test_work_that_a_check_undoes_stays_out_and_is_named_with_a_commit_that_has_it(repo, cleanup, name):
    report = work(repo, flags=checked(cleanup), a="echo lane | tee one.txt sub/two.txt new").stdout

    landing = repo.run("apply", "w").stdout

    assert files(repo.project).get(name) == START.get(name)
    assert files(repo.project)["sub/two.txt"] == "lane\n"
    for output in (report, landing):
        [commit_id] = re.findall(rf"undid its work on {name}, .* commit (\w+)", output)
        assert repo.git("show", f"{commit_id}:{name}") == "lane\n"


@pytest.mark.slow
def test_undone_work_that_is_put_back_by_hand_is_no_longer_named(repo):
    work(repo, flags=checked("rm -f new"), a="touch new")
    [lane] = repo.json("collect", "w")["lanes"]
    assert "undid" in lane["reason"]
    write(Path(lane["worktree"]) / "new", "")

    assert "undid" not in repo.run("check", "w", "--check", "true").stdout


@pytest.mark.slow
def test_work_that_a_check_undoes_only_in_the_merge_is_named_and_kept(repo):
    work(repo, flags=checked("test ! -e users || rm -f new"), a="touch new other")
    write(repo.project / "users", "")

    assert "undone the lanes' work on new" in repo.run("apply", "w").stderr

    assert "unapplied" in repo.refused("release", "w")


@pytest.mark.slow
def test_an_incremental_check_whose_output_git_does_not_ignore_passes_on_a_merge_and_afterwards(repo):
    work(repo, flags=checked("[ -d out ] || { mkdir out; touch out/lib; }; ls out/lib"), a="touch new")

    assert applied(repo, "w") == {"a": True}

    assert by_name(repo.json("check", "w"), "outcome") == {"a": "completed"}
    repo.run("release", "w")


@pytest.mark.slow
def test_prose_or_a_copy_of_pmd_that_mentions_the_item_does_not_multiply_the_checks(repo):
    commit(repo, dict.fromkeys(["AGENTS.md", "tools/pmd.py", "pmd"], "$PMD_ITEM"))
    runs = Tally(repo)
    run_each(repo, 'touch "$PMD_ITEM"', ["x", "y"], "--check", runs.command)
    runs.take()

    repo.run("apply", "w")

    assert runs.take() == ["ran"]


@pytest.mark.slow
def test_a_corrected_check_runs_although_the_old_one_had_passed_on_the_same_files(repo):
    script = repo.model.script(bash("touch new"), say("Half", finish="length"))
    run_scripts(repo, "--check", "true", a=script, code=1)
    repo.run("apply", "w", "a")
    repo.run("apply", "w", "a", "--undo")

    repo.run("check", "w", "--check", "false", code=1)

    assert applied(repo, "w", "a", code=1) == {"a": False}
