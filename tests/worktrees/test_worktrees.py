"""A lane's worktree is apart from the project, ready to run and its own, and is released without a loss."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.checkouts import (
    COMMIT,
    Gate,
    assert_nothing_is_left,
    commit,
    files,
    git_lfs,
    heed_permissions,
    ignore,
    lanes,
    patch,
    patched,
    put,
    run_printed_apply,
    slow_filter,
    work,
    worktree,
)
from support.model import bash, call, say
from support.sandbox import PATIENCE, node, write

START = {"one.txt": "one\n", "sub/two.txt": "two\n"}


# Apart


def test_a_worktree_lies_outside_the_project_and_its_path_is_reported(repo):
    output = work(repo, a="echo failing > wip.test.js").stdout
    folder = worktree(repo)
    assert (folder / "wip.test.js").exists() and not list(repo.project.rglob("wip.test.js"))
    assert repo.project not in folder.parents and str(folder) in output
    assert repo.json("collect", "w")["lanes"][0]["worktree"] == str(folder)
    assert repo.git("status", "--porcelain") == ""


def test_only_the_users_own_config_moves_the_worktrees(repo):
    config = repo.configure(worktreeDir=str(repo.root / "theirs"))
    assert "worktreeDir" in repo.refused("dispatch", "w", "a=hello", "--worktree")
    config.unlink()
    write(repo.agent / config.name, {"worktreeDir": str(repo.project / "trees")})
    assert "worktreeDir" in repo.refused("dispatch", "w", "a=hello", "--worktree")

    write(repo.agent / config.name, {"worktreeDir": "~/my trees"})
    mine = write(repo.root / "my trees/mine", "mine")
    work(repo, a="echo x > new")
    assert mine.parent in worktree(repo).parents
    (repo.agent / config.name).unlink()  # a wave remembers where its worktrees are
    repo.run("apply", "w")
    repo.run("release", "w")
    assert list(mine.parent.iterdir()) == [mine] and not (repo.root / "theirs").exists()


# Ready


@pytest.mark.slow
def test_a_lane_starts_from_uncommitted_edits_in_the_callers_subfolder(repo):
    here = {"cwd": repo.project / "sub"}
    ignore(repo, "node_modules/", "*.db")
    put(repo.project, {"one.txt": "edited\n", "staged.txt": "staged\n", "loose.txt": "untracked\n"})
    put(repo.project, {"node_modules/dep/index.js": "", "local.db": ""})
    repo.git("add", "staged.txt")
    before = repo.git("status", "--porcelain")
    result = work(repo, options=here, a="cat ../*.txt > seen; echo lane >> ../one.txt")
    assert all(name in result.stderr for name in ("node_modules", "local.db"))
    assert "loose.txt" not in result.stderr
    assert repo.git("status", "--porcelain") == before
    run_printed_apply(repo, result.stdout, **here)
    assert (repo.project / "sub/seen").read_text() == "untracked\nedited\nstaged\n"
    assert (repo.project / "one.txt").read_text() == "edited\nlane\n"
    repo.run("release", "w", **here)
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_lane_that_waits_for_its_turn_still_starts_from_the_files_as_they_stood_at_dispatch(repo):
    gate = Gate(repo).shut()
    write(repo.project / "one.txt", "at dispatch\n")
    repo.run("dispatch", "w", *lanes(repo, a=gate.command, b="cp one.txt seen"), "--worktree", "--jobs", "1")
    write(repo.project / "one.txt", "later\n")
    repo.git("gc", "-q", "--prune=now")
    gate.open()
    repo.run("collect", "w", "--wait", PATIENCE)
    repo.run("apply", "w")
    assert files(repo.project) == START | {"one.txt": "later\n", "seen": "at dispatch\n"}


def test_a_repository_without_a_commit_is_refused_at_dispatch(box):
    box.git("init", "-q")
    assert "with a commit" in box.refused("dispatch", "w", "a=hello", "--worktree")
    assert not box.work.exists()


def test_a_git_that_is_too_old_is_refused_at_dispatch_and_found_by_doctor(repo):
    repo.program("git", f'[ "$1" = --version ] && echo git version 2.30.2 || exec {shutil.which("git")} "$@"')
    assert "2.38" in repo.refused("dispatch", "w", "a=hello", "--worktree")
    assert "2.38" in repo.run("doctor", code=None).stdout


@pytest.mark.slow
def test_ignored_files_that_worktreeinclude_matches_are_copied_and_are_no_work(repo):
    ignore(repo, ".env*", "data/", "*.key")
    commit(repo, {".worktreeinclude": "# for lanes\n.env*\n!.env.prod\n/data/\nloose.txt\n"})
    wanted = {".env": "A=1\n", "sub/.env": "B=2\n", "data/deep/é x.csv": "1,2\n"}
    unwanted = {".env.prod": "live\n", "id.key": "secret\n"}
    put(repo.project, wanted | unwanted | {"loose.txt": "not ignored, so in the snapshot\n"})
    (repo.project / ".env").chmod(0o600)
    result = work(repo, a="echo x > new; echo more >> loose.txt", b="echo C=3 >> .env")
    got = files(worktree(repo))
    assert wanted.items() <= got.items() and not unwanted.keys() & got.keys()
    assert (worktree(repo) / ".env").stat().st_mode & 0o777 == 0o600
    assert all(name in result.stderr for name in unwanted) and "data/" not in result.stderr
    assert patched(repo) == ["loose.txt", "new"] and patched(repo, name="b") == []

    repo.run("apply", "w")
    assert (repo.project / ".env").read_text() == "A=1\n"
    refusal = repo.refused("release", "w")
    assert "lane b" in refusal and ".env" in refusal and "lane a" not in refusal


@pytest.mark.slow
def test_a_lane_gets_the_instructions_that_it_would_get_in_the_checkout_and_is_told_where_it_is(each_pi):
    box = each_pi
    box.project = box.project / "inner"
    box.project.mkdir()
    box.git("init", "-q")
    commit(box, {"AGENTS.md": "RULE-tracked", "sub/two.txt": "two\n", "other/AGENTS.md": "RULE-elsewhere"})
    rules = {"agent/AGENTS.md": "global", "AGENTS.md": "home", "project/CLAUDE.md": "above"}
    rules |= {"project/inner/sub/AGENTS.md": "untracked", ".local/state/AGENTS.md": "around"}
    put(box.root, {name: f"RULE-{rule}" for name, rule in rules.items()})

    def rules_given(wave, *flags):
        script = box.dispatch(wave=wave, flags=[*flags, "--cwd", "sub", "--wait", PATIENCE])
        return [word.partition("<")[0] for word in script.transcript().split() if word.startswith("RULE-")], script

    expected = [f"RULE-{rule}" for rule in ("global", "home", "above", "tracked", "untracked")]
    assert rules_given("plain")[0] == expected
    given, script = rules_given("w", "--worktree")
    assert given == expected and patched(box) == []
    assert str(worktree(box)) in script.transcript() and "install" in script.transcript()


def test_the_projects_pi_setup_applies_tracked_or_not_and_pis_installs_are_no_work(real_repo):
    def extension(name):
        witness = real_repo.root / name
        return f'import fs from "node:fs"; export default () => fs.writeFileSync("{witness}", process.cwd());'

    commit(real_repo, {".pi/extensions/tracked.js": extension("tracked")})
    write(real_repo.project / ".git/info/exclude", "ignored.js\n")
    put(real_repo.project / ".pi/extensions", {f"{name}.js": extension(name) for name in ("ignored", "untracked")})
    install = "mkdir -p .pi/npm/dep; printf '*\\n!.gitignore\\n' > .pi/npm/.gitignore"
    result = work(real_repo, flags=["--worktree", "--approve"], a=install)
    assert {(real_repo.root / name).read_text() for name in ("tracked", "ignored", "untracked")} == {
        str(worktree(real_repo))
    }
    assert patched(real_repo) == [] and ".pi" not in result.stderr and not (worktree(real_repo) / ".pi/work").exists()
    real_repo.run("release", "w")


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
def test_edits_that_git_was_told_to_overlook_reach_the_lane(repo, flag):
    repo.git("update-index", flag, "one.txt")
    write(repo.project / "one.txt", "local\n")
    run_printed_apply(repo, work(repo, a="echo lane >> one.txt").stdout)
    assert (repo.project / "one.txt").read_text() == "local\nlane\n"


def test_a_sparse_checkout_gives_a_sparse_worktree_and_a_result_of_just_the_lanes_work(repo):
    repo.git("sparse-checkout", "set", "--sparse-index", "other")
    work(repo, a="git status --porcelain > ../s; mv ../s status; echo x >> one.txt; mkdir new; echo x > new/x")
    assert patched(repo) == ["new/x", "one.txt", "status"] and not (worktree(repo) / "sub").exists()
    repo.run("apply", "w")
    assert files(repo.project) == {"one.txt": "one\nx\n", "new/x": "x\n", "status": ""}
    repo.run("release", "w")


def shallow_clone(box, path):
    box.git("clone", "-q", "--depth=1", box.project.as_uri(), path)


def partial_clone(box, path):
    box.git("config", "uploadpack.allowFilter", "true")
    box.git("clone", "-q", "--filter=blob:none", box.project.as_uri(), path)


def linked_worktree(box, path):
    box.git("worktree", "add", "-q", path)


def worktree_of_a_bare_repository(box, path):
    box.git("clone", "-q", "--bare", box.project, box.root / "bare.git")
    box.git("worktree", "add", "-q", path, cwd=box.root / "bare.git")


def submodule(box, path):
    box.git("init", "-q", path.parent)
    box.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", box.project, path.name, cwd=path.parent)


def sha256_repository(box, path):
    shutil.copytree(box.project, path, ignore=shutil.ignore_patterns(".git"))
    for words in (["init", "-q", "--object-format=sha256"], ["add", "."], ["commit", "-qm", "More"]):
        box.git(*words, cwd=path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [shallow_clone, partial_clone, linked_worktree, worktree_of_a_bare_repository, submodule, sha256_repository],
)
def test_a_lane_uses_git_and_is_applied_and_released_in_any_kind_of_checkout(repo, make):
    commit(repo, {"one.txt": "newer\n"})
    make(repo, repo.root / "ü's folder/checkout")
    repo.project = repo.root / "ü's folder/checkout"
    write(repo.project / "sub/two.txt", "uncommitted\n")
    before = [repo.git(*words) for words in (["for-each-ref"], ["ls-files", "--stage"], ["rev-parse", "HEAD"])]
    work(repo, a=f"git log -p > /dev/null && git diff --quiet HEAD && echo lane >> one.txt && {COMMIT} && touch done")
    assert files(repo.project) == {"one.txt": "newer\n", "sub/two.txt": "uncommitted\n"}
    repo.run("apply", "w")
    assert files(repo.project) == {"one.txt": "newer\nlane\n", "sub/two.txt": "uncommitted\n", "done": ""}
    repo.run("release", "w")
    assert [repo.git(*words) for words in (["for-each-ref"], ["ls-files", "--stage"], ["rev-parse", "HEAD"])] == before


@pytest.mark.slow
def test_lfs_files_reach_the_lane_and_come_back_as_their_content(repo):
    (repo.bin / "git-lfs").symlink_to(git_lfs())
    repo.git("lfs", "install", "--local")
    repo.git("lfs", "track", "*.big")
    commit(repo, {"model.big": "weights\n", "edited.big": "old\n"})
    write(repo.project / "edited.big", "uncommitted\n")
    work(repo, a=f"cat model.big edited.big > new.big; echo tuned >> model.big; git add .; {COMMIT} && touch done")
    assert "oid sha256:" in patch(repo).read_text()
    shutil.rmtree(worktree(repo))
    repo.run("apply", "w")
    expected = {"model.big": "weights\ntuned\n", "new.big": "weights\nuncommitted\n", "done": ""}
    assert expected.items() <= files(repo.project).items()
    repo.run("release", "w")


@pytest.mark.slow
def test_dispatch_returns_and_status_answers_while_the_worktrees_are_made_side_by_side(repo):
    gate = slow_filter(repo, "smudge").shut()
    commit(repo, {"big.slow": "big\n"})
    repo.run("dispatch", "w", *lanes(repo, a="true", b="true"), "--worktree")
    gate.reached(times=2)
    for lane in repo.json("status", "w")["lanes"]:
        assert (lane["state"], lane["pid"]) == ("starting", None) and "worktree" in lane["activity"]
    assert repo.run("status", "--line").stdout.strip()
    repo.run("wait", "w", "--wait-sec", "1", code=3)
    gate.open()
    repo.run("collect", "w", "--wait", PATIENCE)


def test_a_worktree_that_cannot_be_made_fails_its_lane_with_the_reason_and_no_model_call(repo):
    commit(repo, {".gitattributes": "one.txt filter=broken\n"})
    for key, value in {"clean": "cat", "smudge": "echo no key for it >&2; false", "required": "true"}.items():
        repo.git("config", f"filter.broken.{key}", value)
    script = repo.dispatch(flags=["--worktree"])
    lane = repo.ended()
    assert (lane["state"], lane["cause"], lane["pid"]) == ("failed", "spawn", None) and "no key" in lane["error"]
    repo.run("collect", "w", code=1)
    repo.run("release", "w")
    assert script.requests == []
    assert_nothing_is_left(repo)


@pytest.mark.crowd
def test_many_dispatches_at_once_all_get_their_worktrees(repo):
    write(repo.project / "one.txt", "uncommitted\n")
    waves = [f"w{number}" for number in range(12)]
    flags = ["--worktree", "--prepare", "cat one.txt; exit 1", "--wait", PATIENCE]  # which spares them pi's boot
    calls = [repo.start("dispatch", wave, "a=hello", *flags) for wave in waves]
    for each in calls:
        output, errors = each.communicate(timeout=PATIENCE)
        assert each.returncode == 1 and "uncommitted" in output, errors
    calls = [repo.start("release", wave) for wave in waves]
    assert [each.communicate(timeout=PATIENCE)[1] for each in calls] == [""] * len(waves)
    assert_nothing_is_left(repo)


# Its own


def test_nothing_in_a_lanes_environment_points_into_the_checkout(real_repo):
    project, alias = real_repo.project, real_repo.root / "alias"
    alias.symlink_to(project)
    write(project / ".venv/pyvenv.cfg", "")
    write(project / ".venv/bin/tool", "#!/bin/sh\n").chmod(0o755)
    env = {
        "VIRTUAL_ENV": f"{project}/.venv",
        "PATH": f"{project}/.venv/bin:{real_repo.env['PATH']}",
        "PYTHONPATH": f"/opt/lib:{project}:{alias}/sub",
        "CFLAGS": f"-I{project}/include -O2",
        "PYTEST_ADDOPTS": f"--rootdir={project}",
        "OLDPWD": str(project),
        "NEIGHBOUR": f"{project}-2/lib",
    }

    def dump(name):
        return f"env > {real_repo.root}/{name}.env; ! command -v tool > {real_repo.root}/{name}.found"

    flags = ["--worktree", "--prepare", dump("prepare"), "--check", dump("check")]
    work(real_repo, flags=flags, options={"env": env}, a=dump("pi"))
    for step in ("prepare", "pi", "check"):
        seen = dict(line.partition("=")[::2] for line in (real_repo.root / f"{step}.env").read_text().splitlines())
        assert seen.pop("NEIGHBOUR") == env["NEIGHBOUR"] and seen["PYTHONPATH"].startswith("/opt/lib")
        seen.pop("PI_SESSION_FILE", None)  # pi's own, for its transcript in the work directory
        assert {name: value for name, value in seen.items() if str(project) in value or str(alias) in value} == {}
        assert (real_repo.root / f"{step}.found").read_text() == ""


def test_a_pi_and_a_node_that_live_in_the_checkout_are_still_found(real_repo):
    ignore(real_repo, "tools/")
    tools = real_repo.project / "tools"
    write(tools / "other", "#!/bin/sh\n").chmod(0o755)
    for name in ("pi", "node"):
        (real_repo.bin / name).rename(tools / name)
    env = {"PATH": f"{tools}:{real_repo.env['PATH']}"}
    work(real_repo, options={"env": env}, a="node -p process.execPath > node; command -v other > other")
    got = files(worktree(real_repo))
    assert Path(got["node"].strip()).samefile(node()) and got["other"] == ""


@pytest.mark.slow
@pytest.mark.parametrize(("place", "by_pip"), [("project/.venv", True), ("venvs/calc", True), ("venvs/calc", False)])
def test_a_lane_never_imports_the_users_code_through_an_editable_install(repo, place, by_pip):
    ignore(repo, ".venv/", "__pycache__/")
    commit(repo, {"src/calc.py": "def add(a, b): return a + b\n"})
    venv = repo.root / place
    repo.call([sys.executable, "-m", "venv", "--without-pip", venv])
    packages = next(venv.glob("lib/*/site-packages"))
    write(packages / "calc.pth", f"{repo.project}/src\n")
    if by_pip:  # `setup.py develop` leaves no such file
        write(packages / "calc-1.dist-info/direct_url.json", {"url": repo.project.as_uri()})
    active = {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin{os.pathsep}{repo.env['PATH']}"}
    test = "python3 -c 'import calc; assert calc.add(1, 2) == 3'"
    breaks = "echo 'def add(a, b): return 0' > src/calc.py"
    work(repo, flags=["--worktree", "--check", test], options={"env": active, "code": 1}, a=breaks)
    assert repo.lane()["outcome"] == "check_failed"
    repo.shell(test, env=active)


@pytest.mark.slow
def test_a_lane_never_imports_the_users_code_through_an_npm_workspace(repo):
    ignore(repo, "node_modules/")
    commit(repo, {"packages/calc/index.js": "exports.add = (a, b) => a + b;\n"})
    (repo.project / "node_modules").mkdir()
    (repo.project / "node_modules/calc").symlink_to("../packages/calc")
    test = """node -e 'assert.equal(require("calc").add(1, 2), 3)'"""
    breaks = "echo 'exports.add = () => 0' > packages/calc/index.js"
    work(repo, flags=["--worktree", "--check", test], options={"code": 1}, a=breaks)
    assert repo.lane()["outcome"] == "check_failed"
    repo.shell(test)


@pytest.mark.slow
def test_write_and_edit_cannot_reach_the_checkout_and_the_lane_is_given_its_own_path(each_pi):
    box, project = each_pi, each_pi.project
    box.git("init", "-q")
    commit(box, START)
    write(project / "one.txt", "uncommitted\n")
    (box.root / "alias").symlink_to(project)
    spellings = [f"{project}/one.txt", f"@{project}/one.txt", "~/project/one.txt", "~/alias/one.txt", "link/one.txt"]
    spellings += [f"{project}/new/deep.txt", "dangling"]
    steps = [
        bash(f"ln -s {project} link; ln -s {project}/absent.txt dangling"),
        *(call("write", {"path": path, "content": "lane"}) for path in spellings),
        call("edit", {"path": f"{project}/sub/two.txt", "edits": [{"oldText": "two", "newText": "lane"}]}),
        call("write", {"path": f"{project}-notes.txt", "content": "beside it"}),
        say("ok"),
    ]
    script = box.dispatch(*steps, flags=["--worktree", "--tools", "bash,write,edit", "--wait", PATIENCE])
    assert files(project) == START | {"one.txt": "uncommitted\n"}
    assert all(f"{worktree(box)}/{name}" in script.transcript() for name in (*START, "new/deep.txt"))
    assert (box.root / "project-notes.txt").read_text() == "beside it"


@pytest.mark.slow
def test_a_lanes_stash_never_meets_the_users_or_another_lanes(repo):
    write(repo.project / "one.txt", "the user's\n")
    repo.git("stash")
    stashes, first, second = repo.git("stash", "list"), Gate(repo, "first").shut(), Gate(repo, "second").shut()
    after_first = f"until [ -e {first.arrivals} ]; do sleep 0.1; done"
    commands = {
        "a": f"echo a > one.txt; git stash; {first.command}; git stash pop",
        "b": f"{after_first}; echo b > one.txt; git stash; {second.command}; git stash pop",
        "clean": "git stash; git stash pop",
    }
    repo.run("dispatch", "w", *lanes(repo, **commands), "--worktree")
    second.reached()
    first.open()
    repo.run("collect", "w", "a", "clean", "--wait", PATIENCE)
    second.open()
    repo.run("collect", "w", "--wait", PATIENCE)
    assert all(patch(repo, name=name).read_text().endswith(f"-one\n+{name}\n") for name in "ab")
    assert patched(repo, name="clean") == [] and repo.git("stash", "list") == stashes


@pytest.mark.slow
def test_a_lanes_branches_tags_and_git_settings_stay_its_own(repo):
    before = repo.git("config", "--local", "--list")
    work(repo, a=f"git switch -c fix && git config user.name lane && touch x && git add x && {COMMIT} && git tag v1")
    assert repo.git("config", "--local", "--list") == before and "v1" in repo.git("tag", cwd=worktree(repo))
    repo.run("apply", "w")
    repo.run("release", "w")
    assert_nothing_is_left(repo)


def test_git_variables_from_a_hook_do_not_aim_a_lane_at_the_users_checkout(repo):
    hook = {"GIT_DIR": str(repo.project / ".git"), "GIT_INDEX_FILE": str(repo.project / ".git/index")}
    work(repo, options={"env": hook}, a=f"echo x >> one.txt; {COMMIT}")
    assert repo.git("status", "--porcelain") == "" and len(repo.git("log", "--oneline").splitlines()) == 1
    assert "+x" in patch(repo).read_text()


# Released


@pytest.mark.slow
def test_a_lane_that_deletes_its_git_folder_still_has_a_result(repo):
    work(repo, a="rm -rf .git; echo x > new")
    assert "--force" in repo.refused("release", "w") and repo.git("status", "--porcelain") == ""
    repo.run("apply", "w")
    repo.run("release", "w")
    assert files(repo.project) == START | {"new": "x\n"}
    assert_nothing_is_left(repo)


def test_nested_repositories_and_files_in_a_submodules_folder_are_named_and_need_force(repo):
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},dep")
    (repo.project / "dep").mkdir()
    nested = f"git init -q fresh; echo x > fresh/x; git init -q made; cd made; touch x; git add x; {COMMIT}"
    output = work(repo, a=f"touch other; echo x > dep/fix.c; {nested}").stdout
    assert "pmd apply w a" in repo.run("apply", "w", code=1).stdout
    assert files(repo.project) == START
    repo.run("apply", "w", "a")
    assert files(repo.project) == START | {"other": ""}
    for text in (output, repo.refused("release", "w")):
        assert all(name in text for name in ("dep/", "fresh/", "made/"))
    repo.run("release", "w", "--force")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_ignored_files_that_a_lane_made_are_named_and_kept_but_caches_and_dependencies_do_not_count(repo):
    ignore(repo, "*.csv", "__pycache__/", "node_modules/", ".venv/", ".pytest_cache/")
    folders = [f"p{number}/__pycache__" for number in range(10)] + ["node_modules/x", ".venv/lib", ".pytest_cache"]
    caches = f"for each in {' '.join(folders)}; do mkdir -p $each; touch $each/cached; done"
    output = work(repo, a=f"{caches}; echo 1,2 > results.csv").stdout
    for text in (output, repo.refused("release", "w")):
        assert "results.csv" in text and not any(name in text for name in ("pycache", "node_modules", ".venv"))
    (worktree(repo) / "results.csv").rename(repo.root / "results.csv")
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_a_later_edit_in_the_folder_is_named_and_not_destroyed(repo):
    ignore(repo, "*.log")
    run_printed_apply(repo, work(repo, a="echo x > new").stdout)
    folder = worktree(repo)
    for name, before in {"later": None, "one.txt": "one\n", "new": "x\n", "notes.log": None}.items():
        path = write(folder / name, "by hand")
        assert name in repo.refused("release", "w") and path.read_text() == "by hand"
        path.unlink() if before is None else write(path, before)
    repo.run("release", "w")


@pytest.mark.parametrize("flags", [[], ["--force"]], ids=["plain", "forced"])
def test_a_worktree_with_read_only_folders_is_released(repo, flags):
    ignore(repo, ".cache/")
    heed_permissions(repo)
    outside = write(repo.root / "outside/file", "mine").parent
    outside.chmod(0o555)
    work(repo, a=f"mkdir -p .cache/mod; touch .cache/mod/go.mod; ln -s {outside} .cache/link; chmod -R a-w .cache")
    repo.run("release", "w", *flags)
    assert_nothing_is_left(repo)
    assert outside.stat().st_mode & 0o777 == 0o555 and files(outside) == {"file": "mine"}


def test_a_name_is_free_again_after_git_has_cleaned_the_work_directory(repo):
    work(repo, a="true")
    repo.git("clean", "-xffd")
    assert "1 file changed" in work(repo, a="echo x > new").stdout


def test_one_spec_mixes_lanes_with_and_without_a_worktree(repo):
    briefs = {name: repo.model.script(bash(f"touch {name}"), say("ok")).brief for name in ("apart", "plain")}
    entries = [{"name": name, "brief": brief, "worktree": name == "apart"} for name, brief in briefs.items()]
    spec = json.dumps({"wave": "w", "lanes": entries})
    apart, plain = repo.json("dispatch", "--spec", "-", "--tools", "bash", "--wait", PATIENCE, stdin=spec)["lanes"]
    assert "worktree" in apart and not plain.get("worktree") and files(repo.project) == START | {"plain": ""}
    assert repo.json("apply", "w")["lanes"] == [{"name": "apart", "applied": True}]


def test_values_that_only_resemble_the_checkouts_path_reach_the_lane_as_they_are(repo):
    values = {"URL": f"postgres://db:5432{repo.project}", "HOST": f"http:/{repo.project}", "OPT": f"/opt{repo.project}"}
    work(repo, a='echo "$URL $HOST $OPT" > seen', options={"env": values})
    assert (worktree(repo) / "seen").read_text().split() == list(values.values())


def test_an_unreadable_ignored_folder_of_the_users_does_not_keep_lanes_from_starting(repo):
    commit(repo, {".gitignore": "pgdata/\n", ".worktreeinclude": ".env\n"})
    write(repo.project / "pgdata/base", "").parent.chmod(0)
    heed_permissions(repo)
    assert "1 file changed" in work(repo, a="touch new").stdout
    (repo.project / "pgdata").chmod(0o700)
