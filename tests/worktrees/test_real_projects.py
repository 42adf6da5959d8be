"""Three checked changes at once, in projects whose tools would quietly run the user's copy of the code."""

import json
import os
import shlex
import sys
import threading
from pathlib import Path

import pytest

from support.model import bash, say
from support.sandbox import PATIENCE, node, until, write

PYTHON_PROJECT = {
    ".gitignore": ".venv/\n__pycache__/\n",
    "src/calc/__init__.py": "# Sums.\n\n\ndef add(a, b):\n    return a + b\n\n\ndef neg(a):\n    return 0 - a\n",
    "test_calc.py": "import unittest, calc\n\n\nclass Sums(unittest.TestCase):\n"
    "    def test_add(self):\n        assert calc.add(2, 2) + calc.neg(1) == 3\n",
}
NPM_WORKSPACE = {
    ".gitignore": "node_modules/\n",
    "package.json": {"private": True, "workspaces": ["packages/*"], "scripts": {"test": "node --test"}},
    "packages/calc/package.json": {"name": "calc", "version": "1.0.0"},
    "packages/calc/index.js": "// Sums.\n\nexports.add = (a, b) => a + b;\n\nexports.neg = (a) => 0 - a;\n",
    "packages/app/package.json": {"name": "app", "version": "1.0.0", "dependencies": {"calc": "1.0.0"}},
    "packages/app/add.test.js": 'assert = require("assert"), calc = require("calc");\n'
    "assert.equal(calc.add(2, 2) + calc.neg(1), 3);\n",
}


def commit_all(box):
    box.git("init", "-q")
    box.git("add", ".")
    box.git("commit", "-qm", "Start")


@pytest.fixture
def python_package(box):
    """With its virtual environment active. The .pth file is what `pip install -e .` leaves there."""
    for name, content in PYTHON_PROJECT.items():
        write(box.project / name, content)
    editable = 'echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/calc.pth"'
    prepare = f"{shlex.quote(sys.executable)} -m venv --without-pip .venv && {editable}"
    box.shell(prepare)
    box.env |= {"VIRTUAL_ENV": str(box.project / ".venv"), "PATH": f"{box.project}/.venv/bin:{box.env['PATH']}"}
    return "src/calc/__init__.py", prepare, "python -m unittest", "test_wip.py"


@pytest.fixture
def npm_workspace(box):
    for name, content in NPM_WORKSPACE.items():
        write(box.project / name, content)
    box.env["PATH"] += f"{os.pathsep}{node().parent}"
    box.env |= {f"npm_config_{key}": "false" for key in ("audit", "fund", "update_notifier")}
    box.shell("npm install --offline")
    return "packages/calc/index.js", "npm ci --offline", "npm test", "wip.test.js"


@pytest.mark.slow
@pytest.mark.parametrize("project", ["python_package", "npm_workspace"])
def test_the_lane_that_breaks_the_code_fails_its_check_and_the_others_are_merged(box, project, request):
    source, prepare, check, failing_test = request.getfixturevalue(project)
    commit_all(box)
    refs, original, go = box.git("for-each-ref"), (box.project / source).read_text(), threading.Event()
    commands = {
        "tidy": f"perl -pi -e 's/0 - a/-a/' {source}",
        "breaks": f"perl -pi -e 's/a [+] b/a - b/' {source}; echo 'not code' > {failing_test}",
        "docs": "echo 'Adds numbers.' > README.md",
    }
    # The failing test is only there while the user runs theirs: the check must fail on the broken code alone.
    tidy_up = bash(f"rm -f {failing_test}", before=go)
    scripts = {name: box.model.script(bash(line), tidy_up, say("Done.")) for name, line in commands.items()}
    lanes = [f"{name}={script.brief}" for name, script in scripts.items()]
    flags = ["--tools", "bash", "--worktree", "--prepare", prepare, "--check", check, "--wait", PATIENCE, "--json"]
    dispatcher = box.start("dispatch", "fix", *lanes, *flags)

    until(lambda: dispatcher.poll() is not None or all(len(script.requests) == 2 for script in scripts.values()))
    write(box.project / source, original.replace("Sums.", "My sums."))
    box.shell(check)
    go.set()
    results = json.loads(dispatcher.communicate()[0])["lanes"]
    assert [lane["outcome"] for lane in results] == ["completed", "check_failed", "completed"], results
    assert dispatcher.returncode == 1

    assert box.json("apply", "fix")["lanes"] == [{"name": "tidy", "applied": True}, {"name": "docs", "applied": True}]
    assert (box.project / source).read_text() == original.replace("Sums.", "My sums.").replace("0 - a", "-a")
    assert box.git("status", "--porcelain").splitlines() == [f" M {source}", "?? README.md"]
    box.shell(check)

    box.run("release", "fix")
    assert box.files() == []
    assert box.git("for-each-ref") == refs
    assert not any(Path(lane["worktree"]).parent.exists() for lane in results)
    box.shell(check)
