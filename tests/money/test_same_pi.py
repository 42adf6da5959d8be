"""A lane in a worktree loads what a lane in the checkout would, and its fence suits any tool."""

import json

import pytest

from support.model import call, say
from support.sandbox import PATIENCE, write

WAIT = ["--wait", PATIENCE]


@pytest.fixture
def project(each_pi):
    write(each_pi.project / "my notes.txt", "mine\n")
    each_pi.git("init", "-q")
    each_pi.git("add", ".")
    each_pi.git("commit", "-qm", "Start")
    return each_pi


def write_speaking_extension(path, word):
    """An extension that shows that it runs by adding a word to the system prompt."""
    handler = f"(event) => {{ event.systemPromptOptions.sections.{word} = 'Loaded {word}.'; }}"
    write(path, f'export default function (pi) {{ pi.on("before_agent_start", {handler}); }}')


@pytest.mark.parametrize("answer", ["no", pytest.param("yes", marks=pytest.mark.slow)])
def test_a_trust_extension_decides_about_the_checkout_before_the_saved_trust(project, answer):
    box = project
    write_speaking_extension(box.project / ".pi/extensions/own.js", "own")
    write(box.agent / "trust.json", {str(box.root): answer == "no"})
    is_checkout = f"cwd === {json.dumps(str(box.project))}"
    box.extension(f'pi.on("project_trust", ({{ cwd }}) => ({{ trusted: {is_checkout} ? "{answer}" : "undecided" }}));')
    script = box.dispatch(flags=["--worktree", *WAIT])
    assert ("Loaded own." in script.transcript()) == (answer == "yes")


def test_an_extension_that_the_settings_disable_in_a_local_package_stays_off(project):
    box = project
    for word in ("wanted", "unwanted"):
        write_speaking_extension(box.root / f"company/extensions/{word}.js", word)
    package = {"source": "../../company", "extensions": ["!extensions/unwanted.js"]}
    write(box.project / ".pi/settings.json", {"packages": [package]})
    script = box.dispatch(flags=["--worktree", "--approve", *WAIT])
    assert "Loaded wanted." in script.transcript()
    assert "Loaded unwanted." not in script.transcript()


@pytest.mark.slow
def test_an_extensions_edit_without_a_path_runs(project):
    project.extension("""
        const execute = async () => ({ content: [{ type: "text", text: "Patched." }], details: {} });
        pi.registerTool({ name: "edit", label: "edit", description: "edit", parameters: { type: "object" }, execute });
    """)
    script = project.dispatch(
        call("edit", {"patch": "+x"}), say("Done."), flags=["--worktree", "--tools", "edit", *WAIT]
    )
    assert "Patched." in script.transcript()


@pytest.mark.slow
def test_a_percent_encoded_url_does_not_reach_the_checkout(project):
    notes = project.project / "my notes.txt"
    url = notes.as_uri().replace("/project/", "/%70roject/")
    attempt = call("write", {"path": url, "content": "the lane's\n"})
    project.dispatch(attempt, say("Tried."), flags=["--worktree", "--tools", "write", *WAIT])
    assert notes.read_text() == "mine\n"
    assert project.lane()["toolErrors"] == 1
