"""Ignored files that a lane wrote on purpose, where one was already."""

import pytest

from support.changes import by_name, is_kept, said
from support.checkouts import files, ignore
from support.model import call, say
from support.sandbox import PATIENCE, write


def run_writer(repo, path, *flags):
    script = repo.model.script(call("write", {"path": path, "content": "precious\n"}), say("ok"))
    return repo.run("dispatch", "w", f"a={script.brief}", "--tools", "write", "--worktree", *flags, "--wait", PATIENCE)


@pytest.mark.slow
def test_an_ignored_file_in_the_way_blocks_the_lane_and_no_resume_is_offered(repo):
    ignore(repo, ".env")
    secret = write(repo.project / ".env", "mine\n")
    run_writer(repo, ".env")

    report = repo.run("apply", "w", code=1)

    assert ".env" in said(report)
    assert "resume" not in said(report)
    assert by_name(repo.json("apply", "w", code=1), "blocked") == {"a": [".env"]}
    repo.refused("resume", "w")
    assert secret.read_text() == "mine\n"

    secret.unlink()
    repo.run("apply", "w")
    assert files(repo.project)[".env"] == "precious\n"


def test_release_keeps_an_edit_in_the_dependencies_that_collect_has_named(repo):
    ignore(repo, "node_modules")
    install = "mkdir -p node_modules; echo installed > node_modules/index.js"

    report = run_writer(repo, "node_modules/index.js", "--prepare", install)

    assert "will not be merged" in report.stdout
    assert "node_modules" in repo.refused("release", "w")
    assert is_kept(repo, "precious")
