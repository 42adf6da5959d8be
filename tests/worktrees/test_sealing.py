"""When a lane ends, its result becomes a commit, which nothing that happens later can change."""

import shlex
import shutil

import pytest

from support.checkouts import (
    COMMIT,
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
    patched,
    put,
    slow_filter,
    substitute,
    work,
    worktree,
)
from support.model import bash, call, fail, say, silence
from support.sandbox import PATIENCE, kill_and_wait, ps_field, until, write

START = {"one.txt": "one\n", "sub/two.txt": "two\n"}
WRITER = ["--worktree", "--tools", "bash,write"]


# What a result holds


@pytest.mark.slow
def test_patches_hold_edits_new_and_binary_files_and_commits_and_git_apply_counts(repo):
    for setting in (["diff.noprefix", "true"], ["color.ui", "always"], ["commit.gpgsign", "false"]):
        repo.git("config", *setting)
    edit = f"echo more >> one.txt; {COMMIT}; echo most >> one.txt"
    output = work(repo, a=edit, b="printf '\\0\\377' > 'ü.bin'; rm sub/two.txt", c="cat one.txt").stdout
    assert repo.git("status", "--porcelain") == "" and len(repo.git("log", "--oneline").splitlines()) == 1
    assert "one.txt | 2 ++" in output and "2 files changed" in output and "No changes." in output
    assert patch(repo) == repo.work / "w-a.patch" and "GIT binary patch" in patch(repo, name="b").read_text()

    assert "lane a has unapplied" in repo.refused("release", "w")
    repo.git("apply", patch(repo), patch(repo, name="b"))
    assert files(repo.project) == {"one.txt": "one\nmore\nmost\n", "ü.bin": "\0\xff"}
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_git_never_reads_a_large_file_whole_to_name_it_in_a_patch(repo):
    commit(repo, {"gone.bin": "gone\n" * 10**6, "changed.bin": "old\n" * 10**6})
    repo.patch_pmd("pmd.LARGEST_IN_PATCH = 10**6")
    odd_name = 'a "new"\t日本語\\.bin'
    work(repo, a=f"yes | head -c 5000000 > {shlex.quote(odd_name)}; rm gone.bin; echo more >> changed.bin")

    patch(repo).unlink()
    repo.run("collect", "w", env={"GIT_ALLOC_LIMIT": "2m"})
    repo.git("apply", patch(repo))
    assert (repo.project / odd_name).stat().st_size == 5000000
    assert (repo.project / "changed.bin").read_text().endswith("old\nmore\n")
    assert not (repo.project / "gone.bin").exists()


def test_a_patch_names_a_large_file_by_its_id_and_git_apply_still_takes_it(repo):
    commit(repo, {"shrunk.txt": "old line\n" * 200, "gone.txt": "gone line\n" * 200})
    repo.patch_pmd("pmd.LARGEST_IN_PATCH = 1000")
    large = "yes text | head -c 2000 > large.txt; head -c 2000 /dev/urandom > large.bin"
    small = "printf '\\0\\377' > small.bin; echo more >> one.txt"
    output = work(repo, a=f"{large}; {small}; echo short > shrunk.txt; rm gone.txt").stdout
    assert "names gone.txt, large.bin, large.txt, shrunk.txt by id only" in output

    text = patch(repo).read_text()
    assert repo.git("hash-object", worktree(repo) / "large.bin").strip() in text
    assert text.count("GIT binary patch") == 1
    assert "+more" in text
    assert not any(content in text for content in ("+text", "old line", "gone line"))

    repo.git("apply", patch(repo))
    assert files(repo.project) == files(worktree(repo))


@pytest.mark.slow
def test_a_link_to_dependencies_is_no_part_of_a_result(repo):
    ignore(repo, "node_modules/")
    commit(repo, {"src.js": LINES})
    write(repo.project / "node_modules/dep/index.js", "dep")
    links = f"ln -s {repo.project}/node_modules node_modules; ln -s {repo.project}/node_modules/dep sub/lib"
    work(repo, a=f"{links}; {substitute(1, 'lane', 'src.js')}; ln -s one.txt alias; git add -A; {COMMIT}")
    repo.shell(substitute(9, "user", "src.js"))
    assert patched(repo) == ["alias", "src.js"]
    repo.run("apply", "w")
    repo.run("release", "w")
    assert (repo.project / "src.js").read_text() == LINES.replace("1", "lane").replace("9", "user")
    assert (repo.project / "node_modules/dep/index.js").read_text() == "dep"


@pytest.mark.slow
def test_an_ignored_file_is_in_the_result_if_the_lane_wrote_or_added_it_and_is_named_otherwise(real_repo):
    write(real_repo.project / ".git/info/exclude", "docs/\nbuild/\n*.gen\n")
    plan = call("write", {"path": "docs/plan.md", "content": "the plan"})
    real_repo.dispatch(plan, bash("mkdir build; touch build/x a.gen; git add -f a.gen"), say("ok"), flags=WRITER)
    real_repo.ended()
    output = carry_on(real_repo, "w/a", a="echo ', revised' >> docs/plan.md").stdout  # before it is collected
    assert patched(real_repo) == patched(real_repo, "more") == ["a.gen", "docs/plan.md"]
    assert "build/" in output and "build/" in real_repo.run("collect", "w").stdout
    real_repo.run("apply", "more")
    assert files(real_repo.project) == START | {"docs/plan.md": "the plan, revised\n", "a.gen": ""}
    real_repo.run("release", "w")
    assert "build/" in real_repo.refused("release", "more")


def test_the_users_hooks_and_signing_play_no_part_in_sealing_or_applying(repo):
    for hook in ("pre-commit", "post-checkout", "reference-transaction", "post-index-change"):
        write(repo.project / ".git/hooks" / hook, f"#!/bin/sh\ntouch {repo.root}/hooked; exit 1\n").chmod(0o755)
    repo.git("config", "commit.gpgsign", "true")
    repo.git("config", "gpg.program", "false")
    work(repo, a="echo x > new")
    repo.run("apply", "w")
    repo.run("release", "w")
    assert files(repo.project) == START | {"new": "x\n"} and not (repo.root / "hooked").exists()


# However it ends


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["model_error", "turn_limit", "kill", "pi dies", "its supervisor dies"])
def test_a_lane_is_sealed_however_it_ends(real_repo, ending):
    last = {"model_error": fail(400), "turn_limit": say("So far.")}.get(ending, silence())
    limit = ["--max-turns", "1"] * (ending == "turn_limit")
    script = real_repo.dispatch(bash("echo half > new"), last, flags=[*WRITER, *limit])
    until(lambda: len(script.requests) > 1)
    if ending == "kill":
        real_repo.run("kill", "w")
    elif ending.endswith("dies"):
        kill_and_wait(real_repo.pids()[ending == "pi dies"])
    assert real_repo.ended()["outcome"] != "completed"
    shutil.rmtree(worktree(real_repo))
    assert patched(real_repo) == ["new"] and "unapplied" in real_repo.refused("release", "w")
    real_repo.run("apply", "w", "a")
    real_repo.run("release", "w")
    assert files(real_repo.project) == START | {"new": "half\n"}
    assert_nothing_is_left(real_repo)


def test_what_a_lanes_background_job_writes_as_it_is_swept_is_not_lost(repo):
    job = "trap 'echo last > flushed; exit' TERM; touch ../armed; while :; do sleep 0.1; done"
    work(repo, a=f'sh -c "{job}" > /dev/null 2>&1 & until rm ../armed; do sleep 0.1; done')
    assert (worktree(repo) / "flushed").exists()
    assert "flushed" in patched(repo) or "flushed" in repo.refused("release", "w")


def test_a_slow_seal_blocks_neither_status_nor_wait_and_a_kill_does_not_lose_it(repo):
    gate = slow_filter(repo, "clean").shut()
    repo.run("dispatch", "w", *lanes(repo, a="echo x > new.slow"), "--worktree")
    gate.reached()
    assert repo.lane()["state"] == "running" and "committing" in repo.lane()["activity"]
    repo.run("wait", "w", "--wait-sec", "1", code=3)
    repo.run("collect", "w", code=3)
    kill = repo.start("kill", "w")
    until((repo.work / "w-a.kill").exists)
    gate.open()
    assert kill.wait(PATIENCE) == 0 and patched(repo) == ["new.slow"]


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["apply", "release"])
def test_a_slow_filter_in_one_call_does_not_block_status_wait_or_kill(repo, verb):
    gate = slow_filter(repo, "clean")
    commit(repo, {"big.slow": "big\n"})
    work(repo, a="echo more >> big.slow")
    gate.shut()
    slow = repo.start(verb, "w")
    gate.reached()
    for words in (["status", "w"], ["status", "--line"], ["wait", "w", "--wait-sec", "1"], ["kill", "w"]):
        repo.run(*words)
    assert slow.poll() is None
    gate.open()
    slow.wait(PATIENCE)


@pytest.mark.parametrize("hidden", ["secret/file", "secret"])
def test_a_result_that_cannot_be_sealed_never_exits_0_and_is_sealed_once_that_is_mended(repo, hidden):
    heed_permissions(repo)
    result = work(repo, options={"code": 1}, a=f"echo x > new; mkdir secret; echo y > secret/file; chmod 0 {hidden}")
    assert "secret" in result.stdout and "collect w" in result.stdout
    assert repo.json("collect", "w", code=1)["lanes"][0]["suspect"]
    assert all(repo.run("apply", "w", *names, code=None).returncode for names in ([], ["a"]))
    assert "secret" in repo.refused("release", "w") and files(repo.project) == START

    (worktree(repo) / hidden).chmod(0o700)
    assert repo.json("collect", "w")["lanes"][0]["outcome"] == "completed"
    repo.run("apply", "w")
    assert files(repo.project) == START | {"new": "x\n", "secret/file": "y\n"}


def test_a_lane_that_deletes_its_own_worktree_never_exits_0_and_deletes_nothing_of_the_users(repo):
    work(repo, options={"code": 1}, a='rm -rf "$PWD"')
    assert repo.run("apply", "w", "a", code=None).returncode and files(repo.project) == START
    repo.run("release", "w", "--force")
    assert_nothing_is_left(repo)


def test_a_patch_that_cannot_be_delivered_is_no_success_and_the_users_text_there_stays(repo):
    work(repo, a="echo x > new")
    edited = write(repo.work / "w-a.patch", "mine")
    assert "w-a.patch holds text that pmd did not write" in repo.run("collect", "w", code=1).stdout
    repo.run("release", "w", "--force")
    assert repo.files() == [edited.name] and edited.read_text() == "mine"


# Whatever happens later


@pytest.mark.slow
def test_a_result_outlasts_edits_to_its_folder_the_folder_itself_and_a_rewritten_history(repo):
    write(repo.project / "one.txt", "uncommitted\n")
    work(repo, a="echo lane >> one.txt")
    sealed = patch(repo).read_text()
    put(worktree(repo), {"one.txt": "later\n", "later": ""})
    assert patch(repo).read_text() == sealed

    shutil.rmtree(worktree(repo))
    patch(repo).unlink()
    repo.git("commit", "-qa", "--amend", "-m", "Rewritten")
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "-q", "--prune=now")
    assert patch(repo).read_text() == sealed and "lane a has unapplied" in repo.refused("release", "w")
    carry_on(repo, "w/a", a="echo more >> one.txt")
    repo.run("apply", "more")
    assert files(repo.project) == START | {"one.txt": "uncommitted\nlane\nmore\n"}


@pytest.mark.slow
def test_a_continuation_and_its_release_never_change_the_result_of_its_source(repo):
    work(repo, a="echo first > new")
    sealed = patch(repo).read_text()
    carry_on(repo, "w/a", a="echo other > new")
    repo.git("gc", "-q", "--prune=now")
    assert patch(repo).read_text() == sealed and patch(repo, "more").read_text().endswith("+other\n")
    repo.run("release", "more", "--force")
    repo.git("gc", "-q", "--prune=now")
    assert patch(repo).read_text() == sealed and "unapplied" in repo.refused("release", "w")
    repo.run("apply", "w")
    repo.run("release", "w")
    assert files(repo.project) == START | {"new": "first\n"}
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_continuation_keeps_its_sources_work_and_dependencies_when_that_is_released(repo):
    ignore(repo, "node_modules/")
    work(repo, a="echo first > new; mkdir node_modules; echo dep > node_modules/dep")
    carry_on(repo, "w/a", a="cat node_modules/dep >> new")
    repo.run("release", "w", "--force")
    repo.git("gc", "-q", "--prune=now")
    assert (worktree(repo, "more") / "new").exists() and "unapplied" in repo.refused("release", "more")
    repo.run("apply", "more")
    assert (repo.project / "new").read_text() == "first\ndep\n"
    repo.run("release", "more")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_an_edit_in_the_folder_between_a_lane_and_its_continuation_is_not_lost(repo):
    ignore(repo, "*.log")
    work(repo, a="echo first > new")
    put(worktree(repo), {"by-hand": "mine\n", "notes.log": "mine\n"})
    carry_on(repo, "w/a", a="echo second >> new")
    assert patched(repo) == ["new"] and patched(repo, "more") == ["by-hand", "new"]
    repo.run("apply", "more")
    assert "notes.log" in repo.refused("release", "w", "more")


@pytest.mark.slow
def test_continuations_never_share_a_worktree_in_one_wave_or_in_calls_at_the_same_moment(repo):
    work(repo, a="echo first > new")
    gate, names = Gate(repo).shut(), {"pair": "xy", "solo": "z"}
    commands = {wave: {name: f"echo {name} >> new; {gate.command}" for name in names[wave]} for wave in names}
    calls = [repo.start("dispatch", wave, *lanes(repo, **commands[wave]), "--from", "w/a") for wave in names]
    assert [each.wait(PATIENCE) for each in calls] == [0, 0]
    gate.reached(times=3)
    assert patch(repo).read_text().endswith("+first\n")
    carry_on(repo, "w/a", "late", a="echo late >> new")  # while the others are at work
    gate.open()
    for wave, name in (("pair", "x"), ("pair", "y"), ("solo", "z")):
        repo.ended(wave)
        assert patch(repo, wave, name).read_text().endswith(f"@@\n+first\n+{name}\n")
    assert patch(repo, "late").read_text().endswith("@@\n+first\n+late\n")
    repo.run("release", "w", "pair", "solo", "late", "--force")
    assert_nothing_is_left(repo)


def test_a_tracked_file_that_became_a_link_into_the_checkout_does_not_replace_the_users(repo):
    put(repo.project, {"one.txt": "edited\n"})
    work(repo, a=f"ln -sf {repo.project}/one.txt one.txt; rm -r sub; ln -s {repo.project}/sub sub; touch new")
    repo.run("apply", "w")
    assert files(repo.project) == START | {"one.txt": "edited\n", "new": ""}


@pytest.mark.slow
def test_commits_and_stashes_that_the_folder_no_longer_shows_are_named_and_kept(repo):
    branch = repo.git("branch", "--show-current").strip()
    work(repo, a=f"echo x >> one.txt; {COMMIT}; git checkout -q {branch}", b="true", c=f"git checkout -q {branch}")
    put(worktree(repo, name="b"), {"one.txt": "by hand\n"})
    repo.git("stash", cwd=worktree(repo, name="b"))
    a, b, _ = repo.refused("release", "w").splitlines()
    assert "lane a" in a and ".git/refs/heads/" in a and "lane b" in b and ".git/refs/stash" in b


def test_what_a_check_wrote_before_its_supervisor_died_is_not_the_work_of_the_lane_that_resumes(repo):
    gate = Gate(repo).shut()
    repo.run("dispatch", "w", *lanes(repo, a="touch new"), "--worktree", "--check", f"touch report; {gate.command}")
    kill_and_wait(int(ps_field(gate.reached(), "ppid")))
    repo.ended()
    repo.run("resume", "w", "--check", "none", "--wait")
    assert patched(repo, "w-2") == ["new"]
