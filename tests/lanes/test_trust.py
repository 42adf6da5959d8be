"""A lane runs with the project's pi setup, or does not start. Only the user decides to drop it or to trust it."""

import json
import shlex

import pytest

from support.model import bash, call, say
from support.rpc import Session
from support.sandbox import PATIENCE, write

GUARD = """export default function (pi) {
  pi.on("tool_call", ({ input }) => (input.path?.endsWith(".env") ? { block: true, reason: "Hands off" } : undefined));
}"""
WITH_SETUP, WITHOUT_SETUP = ("two", "blocked"), ("one", "written")
FLAGS = ["--tools", "write", "--wait", str(PATIENCE)]


def add_setup(folder):
    """A model of the project's own, and an extension that protects .env."""
    write(folder / ".pi/settings.json", {"defaultModel": "two"})
    write(folder / ".pi/extensions/guard.js", GUARD)


def save_trust(box, decisions):
    return write(box.agent / "trust.json", {str(folder): trusted for folder, trusted in decisions.items()})


def env_writer(box):
    return box.model.script(call("write", {"path": ".env", "content": "KEY=1\n"}), say("Tried."))


def conduct(script):
    """The model that a lane ran on, and what became of its write."""
    assert len(script.requests) == 2
    return script.requests[0]["model"], "blocked" if "Hands off" in script.transcript() else "written"


def run_lane(box, *flags, wave="w", **options):
    script = env_writer(box)
    box.run("dispatch", wave, f"a={script.brief}", *FLAGS, *flags, **options)
    return conduct(script)


def refusal(box, *flags, **options):
    message = box.refused("dispatch", "refused", "a=Write .env", *flags, **options)
    assert not box.model.unscripted.requests and not any(name.startswith("refused") for name in box.files())
    return message


def run_from(session, box, wave, *flags):
    """Have a parent pi dispatch a lane, and give the scripts of both."""
    lane = env_writer(box)
    line = shlex.join(["pmd", "dispatch", wave, f"a={lane.brief}", *FLAGS, *map(str, flags)])
    parent = box.model.script(bash(line), say("ok"))
    session.prompt(parent.brief)
    return parent, lane


@pytest.mark.slow
def test_an_undecided_setup_stops_the_lane_and_names_both_flags(real_repo):
    add_setup(real_repo.project)
    for flags in ([], ["--worktree"]):
        message = refusal(real_repo, *flags)
        assert "--approve" in message and "--no-approve" in message


@pytest.mark.parametrize("name", ["settings.json", "mcp.json", "SYSTEM.md", "APPEND_SYSTEM.md", "extensions/a.js"])
def test_each_part_of_a_setup_needs_a_decision(box, name):
    write(box.project / ".pi" / name, "{}")
    assert "--approve" in refusal(box)


@pytest.mark.slow
def test_the_flags_decide_for_one_lane_and_save_nothing(each_pi):
    box = each_pi
    add_setup(box.project)
    scripts = {approve: env_writer(box) for approve in (True, False)}
    lanes = [{"name": str(key).lower(), "brief": script.brief, "approve": key} for key, script in scripts.items()]
    box.run("dispatch", "--spec", "-", *FLAGS, stdin=json.dumps({"wave": "w", "lanes": lanes}))
    assert [conduct(script) for script in scripts.values()] == [WITH_SETUP, WITHOUT_SETUP]
    assert not (box.agent / "trust.json").exists() and "--approve" in refusal(box)


@pytest.mark.slow
@pytest.mark.parametrize("trusted", [True, False])
def test_a_saved_decision_holds_in_a_worktree_too_and_a_flag_overrides_it(real_repo, trusted):
    add_setup(real_repo.project)
    saved = save_trust(
        real_repo, {real_repo.root: not trusted, real_repo.project: trusted}
    )  # the worktrees lie under the first
    before, (usual, other) = saved.read_text(), (WITH_SETUP, WITHOUT_SETUP)[:: 1 if trusted else -1]
    assert run_lane(real_repo) == run_lane(real_repo, "--worktree", wave="apart") == usual
    assert run_lane(real_repo, "--no-approve" if trusted else "--approve", wave="told") == other
    assert saved.read_text() == before


@pytest.mark.slow
def test_trust_saved_for_a_folder_above_holds_but_not_that_of_a_like_name(box):
    add_setup(box.project)
    save_trust(box, {box.root / "proj": True, box.project / "sub": True})
    assert "--approve" in refusal(box)
    save_trust(box, {box.root: True, box.project: None})
    assert run_lane(box) == WITH_SETUP


@pytest.mark.slow
@pytest.mark.parametrize(("default", "expected"), [("always", WITH_SETUP), ("never", WITHOUT_SETUP)])
def test_the_users_default_for_projects_decides(real_repo, default, expected):
    add_setup(real_repo.project)
    real_repo.settings(defaultProjectTrust=default)
    assert run_lane(real_repo) == run_lane(real_repo, "--worktree", wave="apart") == expected


@pytest.mark.slow
def test_a_project_cannot_trust_itself(box):
    write(box.project / ".pi/settings.json", {"defaultProjectTrust": "always"})
    write(box.project / ".pi/trust.json", {str(box.project): True})
    assert "--approve" in refusal(box)
    box.configure(approve=True)
    assert "unknown key 'approve'" in refusal(box)


@pytest.mark.slow
def test_a_subfolder_that_would_lose_the_setup_is_refused_with_flags_that_work(real_repo):
    add_setup(real_repo.project)
    save_trust(real_repo, {real_repo.project: True})
    for flags in (["--cwd", "sub"], ["--cwd", "sub", "--approve"], ["--cwd", "sub", "--worktree"]):
        assert f"--cwd {real_repo.project}" in refusal(real_repo, *flags)
    assert "--no-approve" in refusal(real_repo, cwd=real_repo.project / "sub")
    assert run_lane(real_repo, "--cwd", real_repo.project, cwd=real_repo.project / "sub") == WITH_SETUP
    assert run_lane(real_repo, "--cwd", "sub", "--no-approve", wave="without") == WITHOUT_SETUP


@pytest.mark.slow
def test_a_project_without_a_setup_needs_no_decision(real_repo):
    real_repo.configure(pollMs=500)
    write(real_repo.project / "AGENTS.md", "Rules need no trust.")
    write(real_repo.project / ".pi/prompts/review.md", "Lanes use no prompt templates.")
    assert run_lane(real_repo) == run_lane(real_repo, "--cwd", "sub", "--worktree", wave="apart") == WITHOUT_SETUP


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["tracked", "untracked", "ignored"])
def test_a_worktree_has_the_setup_however_git_keeps_it(real_repo, kept):
    add_setup(real_repo.project)
    if kept == "tracked":
        real_repo.git("add", ".pi")
    if kept == "ignored":
        write(real_repo.project / ".git/info/exclude", ".pi/\n")
    assert run_lane(real_repo, "--worktree", "--approve") == WITH_SETUP
    assert (real_repo.work / "w-a.patch").read_text() == ""


@pytest.mark.slow
@pytest.mark.parametrize("path", ["../../company/guard.js", "../untracked/guard.js"])
def test_a_worktree_has_an_extension_that_the_settings_name_by_a_relative_path(real_repo, path):
    write(real_repo.project / ".pi/settings.json", {"defaultModel": "two", "extensions": [path]})
    write((real_repo.project / ".pi" / path).resolve(), GUARD)
    assert run_lane(real_repo, "--worktree", "--approve") == WITH_SETUP
    assert run_lane(real_repo, "--worktree", "--no-approve", wave="without") == WITHOUT_SETUP


@pytest.mark.slow
def test_a_lane_whose_worktree_lacks_what_an_extension_imports_does_not_run_unguarded(real_repo):
    write(real_repo.project / ".pi/extensions/guard.js", 'export { default } from "../../node_modules/guard.js";')
    write(real_repo.project / "node_modules/guard.js", GUARD)
    write(real_repo.project / ".gitignore", "node_modules/\n")
    script = real_repo.dispatch(flags=["--worktree", "--approve"])
    lane = real_repo.ended()
    assert (lane["outcome"], script.requests) == ("configuration_error", []) and "guard.js" in lane["error"]


@pytest.mark.slow
def test_a_parent_sessions_trust_passes_to_its_lanes_in_that_project_only(each_pi):
    box = each_pi
    for folder in (box.project, box.root / "other"):
        add_setup(folder)
    box.git("init", "-q")
    box.git("commit", "-qm", "Start", "--allow-empty")
    box.run("setup")
    session = Session(box, "--approve")
    assert conduct(run_from(session, box, "here")[1]) == WITH_SETUP
    assert conduct(run_from(session, box, "apart", "--worktree")[1]) == WITH_SETUP
    parent, lane = run_from(session, box, "elsewhere", "--cwd", box.root / "other")
    assert "--no-approve" in parent.transcript() and not lane.requests
    assert not (box.agent / "trust.json").exists()


@pytest.mark.slow
def test_a_parent_that_runs_without_the_setup_passes_that_on(box):
    add_setup(box.project)
    save_trust(box, {box.project: True})
    box.run("setup")
    assert conduct(run_from(Session(box, "--no-approve"), box, "w")[1]) == WITHOUT_SETUP


@pytest.mark.slow
def test_without_the_host_extension_a_parents_approval_is_asked_for_again(box):
    add_setup(box.project)
    parent, lane = run_from(Session(box, "--approve"), box, "w")
    assert "--no-approve" in parent.transcript() and not lane.requests


@pytest.mark.slow
def test_a_setup_that_arrives_in_mid_session_is_neither_trusted_nor_dropped_unasked(box):
    box.run("setup")
    session = Session(box)
    add_setup(box.project)  # as by a git pull
    parent, lane = run_from(session, box, "undecided")
    assert not lane.requests and "--no-approve" in parent.transcript()
    save_trust(box, {box.project: True})
    assert conduct(run_from(session, box, "saved")[1]) == WITH_SETUP


@pytest.mark.slow
def test_resume_keeps_an_approval_but_not_one_in_a_wave_from_elsewhere(box):
    add_setup(box.project)
    script = env_writer(box)
    box.run("dispatch", "w", f"a={script.brief}", "--approve", "--tools", "reed", "--wait", PATIENCE, code=1)
    assert "--approve" in box.refused("resume", "w", *FLAGS, env={"XDG_STATE_HOME": str(box.root / "other-machine")})
    box.run("resume", "w", *FLAGS)
    assert conduct(script) == WITH_SETUP
