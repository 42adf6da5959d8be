"""`apply` merges each result into the checkout, whole or not at all, and never loses a byte of the user's."""

import os
import shutil
import signal
from itertools import count

import pytest

from support.checkouts import (
    LINES,
    Gate,
    assert_nothing_is_left,
    carry_on,
    commit,
    files,
    heed_permissions,
    ignore,
    lanes,
    patch,
    put,
    run_printed_apply,
    slow_filter,
    substitute,
    work,
)
from support.sandbox import PATIENCE, until, write

START = {"one.txt": "one\n", "sub/two.txt": "two\n", "lines.txt": LINES}

# Python announces each rename just before it makes it, in pmd's forks too.
DIE_AT_A_RENAME = """
import itertools, os
renames = itertools.count(1)
def die(event, _):
    if event == "os.rename" and next(renames) == int(os.environ.get("FATAL_RENAME", 0)):
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
"""


@pytest.fixture
def repo(repo):
    commit(repo, START)
    return repo


def lines(**replaced):
    """LINES, with each of these words in the place of its number."""
    words = {str(number): word for word, number in replaced.items()}
    return "".join(words.get(line, line) + "\n" for line in LINES.split())


def apply(box, *words, code=0):
    """Whether each lane was applied, and its conflicts."""
    answer = box.json("apply", *words, code=code)
    assert answer["wave"] == words[0]
    return {lane["name"]: (lane["applied"], lane.get("conflicts", [])) for lane in answer["lanes"]}


def gits_state(box):
    return (box.project / ".git/index").read_bytes(), box.git("rev-parse", "HEAD"), box.git("stash", "list")


# Merging


@pytest.mark.slow
def test_lanes_merge_beside_the_users_edits_and_the_index_and_head_stay_as_they_are(repo):
    output = work(repo, a=substitute(1, "a"), b=substitute(3, "b") + "; touch new", idle="true").stdout
    repo.shell(f"{substitute(5, 'committed')}")
    repo.git("commit", "-qam", "Meanwhile")
    repo.shell(f"{substitute(7, 'staged')}; git add -u; {substitute(9, 'unstaged')}")
    before = gits_state(repo)
    run_printed_apply(repo, output)
    merged = START | {"lines.txt": lines(a=1, b=3, committed=5, staged=7, unstaged=9), "new": ""}
    assert files(repo.project) == merged and gits_state(repo) == before

    assert apply(repo, "w") == dict.fromkeys(["a", "b", "idle"], (True, []))
    assert files(repo.project) == merged and "Apply: " not in repo.run("collect", "w").stdout


@pytest.mark.slow
def test_later_edits_are_never_undone_and_only_work_that_is_missing_is_held_against_release(repo):
    work(repo, a=substitute(1, "a") + "; touch new")
    repo.run("apply", "w")
    reworded = START | {"lines.txt": lines(reworded=1)}
    write(repo.project / "lines.txt", reworded["lines.txt"])
    repo.run("apply", "w")
    assert files(repo.project) == reworded | {"new": ""}

    (repo.project / "new").unlink()
    assert "undone" in repo.run("apply", "w", code=1).stdout
    assert files(repo.project) == reworded
    assert "unapplied" in repo.refused("release", "w")

    (repo.project / "new").touch()
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_lane_that_conflicts_changes_nothing_until_markers_are_allowed(repo):
    work(repo, a=substitute(1, "a"), b=substitute(1, "b") + "; touch new; rm one.txt", c=substitute(9, "c"))
    assert apply(repo, "w", code=1) == {"a": (True, []), "b": (False, ["lines.txt"]), "c": (True, [])}
    output = repo.run("apply", "w", code=1).stdout
    assert "lines.txt" in output and "apply w b --allow-conflicts" in output
    assert files(repo.project) == START | {"lines.txt": lines(a=1, c=9)}
    assert "lane b" in repo.refused("release", "w")

    before = gits_state(repo)
    assert apply(repo, "w", "--allow-conflicts", code=None)["b"] == (True, ["lines.txt"])
    marked = files(repo.project)
    assert [line[:7] for line in marked["lines.txt"].split("\n")[:5]] == ["<" * 7, "a", "=" * 7, "b", ">" * 7]
    assert sorted(marked) == ["lines.txt", "new", "sub/two.txt"] and gits_state(repo) == before
    repo.run("apply", "w", "--allow-conflicts")
    assert files(repo.project) == marked
    write(repo.project / "lines.txt", lines(resolved=1, c=9))
    repo.run("release", "w")


def test_only_completed_lanes_are_applied_unless_others_are_named_and_in_the_order_given(repo):
    gate = Gate(repo).shut()
    commands = {
        "a": substitute(1, "a"),
        "b": substitute(1, "b"),
        "bad": "touch bad",
        "slow": f"touch x; {gate.command}",
    }
    repo.run("dispatch", "w", *lanes(repo, **commands), "--worktree", "--check", "test ! -e bad")
    repo.run("collect", "w", "a", "b", "bad", "--wait", PATIENCE, code=1)
    assert list(apply(repo, "w", "b", "a", code=1).items()) == [("b", (True, [])), ("a", (False, ["lines.txt"]))]
    assert "bad" in repo.run("apply", "w", code=3).stdout
    repo.run("apply", "w", "slow", code=3)
    assert files(repo.project) == START | {"lines.txt": lines(b=1)}
    assert apply(repo, "w", "bad", code=1) == {"bad": (False, [])}
    repo.run("apply", "w", "bad", "--no-check")
    assert (repo.project / "bad").exists() and "nobody" in repo.refused("apply", "w", "nobody")


def test_a_wave_without_worktrees_has_nothing_to_apply(repo):
    work(repo, flags=[], a="true")
    assert "--worktree" in repo.refused("apply", "w")


@pytest.mark.slow
def test_patches_that_were_merged_by_other_means_count_as_applied(repo):
    work(repo, **{name: f"{substitute(line, name)}; touch {name}" for name, line in zip("abc", "246", strict=True)})
    repo.shell("git apply .pi/work/w-a.patch; git add -u; git apply -3 .pi/work/w-b.patch; touch c")
    refusal = repo.refused("release", "w")
    assert [f"lane {name} has" in refusal for name in "abc"] == [False, False, True]
    carry_on(repo, "w/a", a="echo more >> a")
    repo.git("apply", patch(repo, "more"))
    repo.run("release", "more")
    repo.run("apply", "w")
    assert files(repo.project) == START | {"lines.txt": lines(a=2, b=4, c=6), "a": "more\n", "b": "", "c": ""}


@pytest.mark.slow
def test_waves_that_are_applied_at_the_same_moment_both_land(repo):
    work(repo, a=substitute(1, "a"))
    work(repo, "v", b=substitute(9, "b"))
    calls = [repo.start("apply", wave) for wave in "wvwv"]
    assert [each.wait(PATIENCE) for each in calls] == [0] * 4
    assert files(repo.project) == START | {"lines.txt": lines(a=1, b=9)}


# Kinds of change


def test_a_renamed_file_carries_the_users_edit_and_odd_names_land(repo):
    odd = ["-n", "*", ":(top)x", "two words", "line\nbreak", 'ü"\\']
    work(repo, a="mkdir docs; mv lines.txt docs/moved.txt; touch -- " + " ".join(f"'{name}'" for name in odd))
    write(repo.project / "lines.txt", lines(user=5))
    repo.run("apply", "w")
    assert files(repo.project) == {
        "one.txt": "one\n",
        "sub/two.txt": "two\n",
        "docs/moved.txt": lines(user=5),
        **dict.fromkeys(odd, ""),
    }


def test_files_folders_and_links_take_each_others_places(repo):
    for name in ("turned", "unlinked"):
        (repo.project / name).symlink_to("one.txt")
    commit(repo, {"lib/x": "x\n"})
    steps = [
        "rm one.txt; mkdir one.txt; echo in > one.txt/inner",
        "rm -r sub; echo flat > sub",
        "rm -r lib; ln -s one.txt lib",
        "rm lines.txt; ln -s nowhere lines.txt",
        "rm turned unlinked; ln -s sub turned; echo plain > unlinked",
    ]
    work(repo, a="; ".join(steps))
    repo.run("apply", "w")
    assert files(repo.project) == {
        "one.txt/inner": "in\n",
        "sub": "flat\n",
        "unlinked": "plain\n",
        "lib": "-> one.txt",
        "lines.txt": "-> nowhere",
        "turned": "-> sub",
    }
    repo.run("release", "w")


@pytest.mark.slow
def test_a_change_of_mode_is_work_and_the_users_own_permissions_stay(repo):
    work(repo, a="chmod +x one.txt", b=f"{substitute(1, 'b')}; echo more >> sub/two.txt; touch run; chmod +x run")
    assert "lane a has unapplied" in repo.refused("release", "w")
    (repo.project / "lines.txt").chmod(0o600)
    (repo.project / "sub/two.txt").chmod(0o750)
    repo.run("apply", "w")
    modes = {name: (repo.project / name).stat().st_mode & 0o777 for name in files(repo.project)}
    assert modes["one.txt"] & modes["run"] & 0o100 and (modes["lines.txt"], modes["sub/two.txt"]) == (0o600, 0o750)
    repo.run("release", "w")


@pytest.mark.slow
def test_conflicts_that_markers_cannot_show_keep_both_sides(repo):
    commit(repo, {"logo.bin": "\0old"})
    theirs = {"binary": "printf '\\0lane' > logo.bin", "deleted": "rm lines.txt", "edited": "echo lane > sub/two.txt"}
    work(repo, **theirs, folder="rm one.txt; mkdir one.txt; echo inner > one.txt/x")
    put(repo.project, {"logo.bin": "\0user", "lines.txt": lines(user=1), "one.txt": "the user's\n"})
    shutil.rmtree(repo.project / "sub")
    mine = files(repo.project)
    outcomes = apply(repo, "w", code=1)
    assert [outcomes[name] for name in theirs] == [(False, [n]) for n in ("logo.bin", "lines.txt", "sub/two.txt")]
    assert not outcomes["folder"][0] and files(repo.project) == mine

    output = repo.run("apply", "w", "--allow-conflicts", code=None).stdout
    now = files(repo.project)
    assert {*mine.values(), "\0lane", "lane\n", "inner\n"} == set(now.values()) and now["logo.bin"] == "\0user"
    assert all(name in output for name in now if "~" in name), "a file that apply makes up is named"


@pytest.mark.parametrize("setting", ["autocrlf", "attributes", "none"])
def test_the_users_line_ends_stay(repo, setting):
    def crlf(text):
        return text.replace("\n", "\r\n")

    if setting == "autocrlf":
        repo.git("config", "core.autocrlf", "true")
    commit(repo, {"dos.txt": crlf(LINES), ".gitattributes": "* text=auto\n" * (setting == "attributes")})
    work(repo, a=substitute(1, "a", "dos.txt lines.txt"))
    repo.shell(substitute(9, "user", "dos.txt lines.txt"))
    repo.run("apply", "w")
    got = files(repo.project)
    assert (got["dos.txt"], got["lines.txt"]) == (crlf(lines(a=1, user=9)), lines(a=1, user=9))
    repo.run("release", "w")


@pytest.mark.slow
def test_a_filtered_file_is_merged_and_lands_in_its_working_form(repo):
    for direction in ("clean", "smudge"):
        repo.git("config", f"filter.rot.{direction}", "tr a-z n-za-m")
    commit(repo, {".gitattributes": "*.rot filter=rot\n", "notes.rot": lines(plain=5)})
    work(repo, a=f"{substitute('plain', 'lane', 'notes.rot')}; echo fresh > new.rot")
    repo.shell(substitute(9, "user", "notes.rot"))
    repo.run("apply", "w")
    assert {"notes.rot": lines(lane=5, user=9), "new.rot": "fresh\n"}.items() <= files(repo.project).items()


# What is in the way


def test_what_a_lossy_filter_hides_from_git_is_not_lost(repo):
    repo.git("config", "filter.strip.clean", "sed /output/d")
    commit(repo, {".gitattributes": "*.nb filter=strip\n", "a.nb": LINES, "b.nb": LINES})
    put(repo.project, dict.fromkeys(["a.nb", "b.nb"], LINES + "output of a long run\n"))
    work(repo, a=f"touch new; {substitute(1, 'a', 'a.nb')}", b="rm b.nb")
    mine = files(repo.project)
    for flags in ([], ["--allow-conflicts"]):
        assert apply(repo, "w", *flags, code=1) == {"a": (False, ["a.nb"]), "b": (False, ["b.nb"])}
        assert files(repo.project) == mine


def test_untracked_and_ignored_files_are_never_overwritten(repo):
    theirs = {
        "untracked": "echo lane > notes",
        "ignored": "echo lane > local.cfg",
        "folder": "echo lane > build",
        "file": "mkdir docs; echo lane > docs/x",
        "swap": "rm -r sub; echo lane > sub",
        "link": "mkdir out; echo lane > out/x",
    }
    work(repo, **{name: f"{command}; echo lane >> lines.txt; rm one.txt" for name, command in theirs.items()})
    write(repo.project / ".git/info/exclude", "*.cfg\nbuild/\n")
    put(repo.project, dict.fromkeys(["notes", "local.cfg", "build/x", "docs", "sub/local.cfg"], "mine\n"))
    (repo.root / "elsewhere").mkdir()
    (repo.project / "out").symlink_to(repo.root / "elsewhere")
    mine = files(repo.project)
    for flags in ([], ["--allow-conflicts"]):
        outcomes = apply(repo, "w", *flags, code=1)
        assert list(outcomes) == list(theirs) and all(not done and names for done, names in outcomes.values())
        assert files(repo.project) == mine and files(repo.root / "elsewhere") == {}
    (repo.project / "notes").unlink()
    repo.run("apply", "w", "untracked")


@pytest.mark.slow
def test_a_file_that_the_user_has_since_untracked_and_ignored_is_deleted_only_if_it_is_unchanged(repo):
    work(repo, a="rm one.txt")
    repo.git("rm", "-q", "--cached", "one.txt")
    ignore(repo, "one.txt")
    edited = write(repo.project / "one.txt", "mine\n")
    assert apply(repo, "w", code=1) == {"a": (False, ["one.txt"])}
    assert edited.read_text() == "mine\n"

    write(edited, "one\n")
    repo.run("apply", "w")
    assert not edited.exists()


def test_a_folder_that_cannot_be_written_leaves_every_file_as_it_was(repo):
    heed_permissions(repo)
    work(repo, a="for each in *.txt sub/two.txt; do echo lane >> $each; done; mkdir new; touch new/x")
    (repo.project / "sub").chmod(0o555)
    assert apply(repo, "w", code=1) == {"a": (False, ["sub/two.txt"])}
    assert files(repo.project) == START and not (repo.project / "new").exists()
    (repo.project / "sub").chmod(0o755)
    repo.run("apply", "w")


@pytest.mark.slow
def test_a_file_that_the_user_saves_while_the_merge_is_worked_out_keeps_that_edit(repo):
    gate = slow_filter(repo, "smudge")
    work(repo, a=f"{substitute(1, 'a')}; echo x > new.slow")
    gate.shut()
    applying = repo.start("apply", "w")
    gate.reached()
    write(repo.project / "lines.txt", lines(user=9))
    gate.open()
    applying.wait(PATIENCE)
    assert "user" in (repo.project / "lines.txt").read_text()
    repo.run("apply", "w")
    assert files(repo.project) == START | {"lines.txt": lines(a=1, user=9), "new.slow": "x\n"}


# Cut off halfway


@pytest.mark.slow
def test_a_lane_lands_whole_although_the_caller_and_its_group_are_killed(repo):
    gate = slow_filter(repo, "smudge")
    work(repo, a=f"{substitute(1, 'a')}; rm one.txt; echo x > new.slow")
    write(repo.project / "lines.txt", lines(user=9))
    gate.shut()
    applying = repo.start("apply", "w", start_new_session=True)
    gate.reached()
    os.killpg(applying.pid, signal.SIGKILL)
    applying.wait()
    gate.open()
    until(lambda: not repo.processes())
    assert files(repo.project) == {"sub/two.txt": "two\n", "lines.txt": lines(a=1, user=9), "new.slow": "x\n"}
    repo.run("release", "w")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (f"{substitute(1, 'a')}; rm one.txt; touch new; rm -r sub; echo flat > sub", []),
        ("mv lines.txt moved.txt; touch new", []),
        (f"{substitute(9, 'a')}; touch new", ["--allow-conflicts"]),
        ("rm lines.txt; mkdir lines.txt; touch lines.txt/inner", ["--allow-conflicts"]),
    ],
    ids=["edits", "a rename", "markers", "a folder for the edited file"],
)
def test_a_merge_that_is_killed_at_any_rename_loses_nothing_and_the_next_one_finishes_it(repo, change, flags):
    def texts():  # a conflict's labels name commits, which differ from call to call
        return sorted(text.partition("-0-g")[0] + str(text.count("<<<<<<<")) for text in files(repo.project).values())

    work(repo, a=change)
    write(repo.project / "lines.txt", lines(user=9))
    before = shutil.copytree(repo.project, repo.root / "before")
    repo.run("apply", "w", *flags, code=None)
    whole = texts()
    repo.patch_pmd(DIE_AT_A_RENAME)
    for fatal in count(1):
        shutil.rmtree(repo.project)
        shutil.copytree(before, repo.project)
        answer = repo.json("apply", "w", *flags, env={"FATAL_RENAME": str(fatal)}, code=None)
        if answer["lanes"][0]["applied"]:
            break
        assert any("user" in text for text in files(repo.project).values()), f"at rename {fatal}"
        repo.run("apply", "w", *flags, code=None)
        assert texts() == whole, f"at rename {fatal}"
    assert fatal > 2 and texts() == whole


# Continuations


@pytest.mark.slow
@pytest.mark.parametrize("first_applied", ["before", "after", "never"])
def test_a_continuation_lands_whether_or_not_its_source_has(repo, first_applied):
    work(repo, a="echo first >> one.txt; echo first > new")
    if first_applied == "before":
        repo.run("apply", "w")
    output = carry_on(repo, "w/a", a="echo second >> one.txt; echo second >> new").stdout
    assert ("includes" in output) == (first_applied != "before")
    if first_applied == "after":
        repo.run("apply", "w")
    assert ("+first" in patch(repo, "more").read_text()) == (first_applied == "never")
    assert "unapplied" in repo.refused("release", "more")
    repo.run("apply", "more")
    repo.run("apply", "w")
    assert files(repo.project) == START | {"one.txt": "one\nfirst\nsecond\n", "new": "first\nsecond\n"}
    releases = [repo.start("release", wave) for wave in ("more", "w")]
    assert [release.wait(PATIENCE) for release in releases] == [0, 0]
    assert_nothing_is_left(repo)


@pytest.mark.slow
@pytest.mark.parametrize("means", ["pmd apply w", "git apply .pi/work/w-a.patch"])
def test_a_continuation_that_takes_back_an_applied_hunk_is_unapplied_until_that_lands(repo, means):
    work(repo, a=f"{substitute(1, 'right')}; {substitute(9, 'wrong')}")
    repo.shell(means)
    carry_on(repo, "w/a", a=substitute("wrong", 9))
    repo.run("release", "w")
    assert "unapplied" in repo.refused("release", "more")
    repo.run("apply", "more")
    assert (repo.project / "lines.txt").read_text() == lines(right=1)
    repo.run("release", "more")


def test_sibling_continuations_do_not_bring_back_shared_work_that_the_user_has_since_reworded(repo):
    work(repo, a=substitute(1, "shared"))
    carry_on(repo, "w/a", x=substitute(5, "x"), y=substitute(9, "y"))
    repo.run("apply", "more", "x")
    repo.shell(substitute("shared", "reworded"))
    assert "lane y" in repo.refused("release", "more")
    repo.run("release", "w")
    repo.run("apply", "more")
    assert (repo.project / "lines.txt").read_text() == lines(reworded=1, x=5, y=9)
    repo.run("release", "more")
    assert_nothing_is_left(repo)


def test_the_caller_is_told_of_overlaps_of_empty_lanes_and_of_work_that_release_will_drop(repo):
    flags = ["--worktree", "--check", "test ! -e broken"]
    commands = {"a": "echo a >> one.txt", "b": "echo b >> one.txt", "idle": "true", "bad": "touch broken"}
    report = work(repo, flags=flags, options={"code": 1}, **commands).stdout
    assert "Several lanes change one.txt" in report and "a: completed · check passed" in report
    assert "idle: it changed nothing" in repo.run("apply", "w", "idle").stdout
    warning = repo.run("apply", "w", "--json", code=1).stderr
    assert "bad: skipped" in warning and "release will drop" in warning


def test_a_conflict_that_changes_no_file_is_still_named(repo):
    work(repo, a="rm one.txt")
    put(repo.project, {"one.txt": "edited\n"})
    assert "conflicts in one.txt" in repo.run("apply", "w", "--allow-conflicts", code=1).stdout
    assert (repo.project / "one.txt").read_text() == "edited\n"
