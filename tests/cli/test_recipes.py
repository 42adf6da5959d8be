"""The README's recipes, run as typed on the real pi."""

import json
import re

import pytest

from support import toolchain
from support.checkouts import assert_nothing_is_left, commit, files
from support.model import bash, call, say
from support.sandbox import node, write
from support.wires import messages_of, text_of

README = (toolchain.ROOT / "README.md").read_text("utf-8")
RECIPES = README.partition("\n## Recipes\n")[2].partition("\n## ")[0]
PACKAGE = {"name": "app", "scripts": {"test": "node test.js", "bench": "cat src/parser.js"}}
TEST = "if (require('fs').existsSync('login') && require('fs').existsSync('dates')) throw Error('they clash');\n"


@pytest.fixture
def app(real_repo):
    box = real_repo
    box.env["PATH"] += f":{node().parent}:{toolchain.program('jq').parent}"
    box.env |= {"npm_config_offline": "true", "npm_config_audit": "false", "npm_config_update_notifier": "false"}
    box.git("config", "user.name", "user")
    box.git("config", "user.email", "user@localhost")
    contents = {"package.json": PACKAGE, "package-lock.json": {"lockfileVersion": 3}, "test.js": TEST}
    commit(box, contents | {".gitignore": "node_modules/\n", "src/parser.js": "// slow\n", "src/my db.js": "\n"})
    return box


def follow(box, title):
    """Run a recipe in one shell. Gives its output, and the pmd commands that did not exit with 0."""
    section = RECIPES.partition(f"\n### {title}\n")[2].partition("\n### ")[0]
    blocks = re.findall(r"(?s)```sh\n(.*?)```", section)
    assert blocks, f"the README has no recipe {title}"

    failures = write(box.root / "failures", "")
    trap = f"""trap 'echo "$? $BASH_COMMAND" >> {failures}' ERR\n"""
    output = box.shell(trap + "".join(blocks), code=None).stdout
    return output, [" ".join(line.split()[:4]) for line in failures.read_text().splitlines()]


def last_user_text(request):
    return [text_of(message) for message in messages_of(request) if message["role"] == "user"][-1]


def one_step(box, brief, step_for):
    """For any number of lanes: one tool call, which depends on what the lane was last told, and then an answer."""

    def step(request):
        if messages_of(request)[-1]["role"] == "tool":
            return say("Done.")
        return step_for(last_user_text(request))

    return box.model.script(step, brief=brief)


def writes(path, content):
    return call("write", {"path": path, "content": content})


def test_every_recipe_has_a_test():
    with_commands = [part.partition("\n")[0] for part in RECIPES.split("\n### ")[1:] if "```sh" in part]
    tested = {name.removeprefix("test_") for name in globals()}
    assert {title.lower().replace(" ", "_") for title in with_commands} <= tested


def test_survey(app):
    app.model.script(say("Two routes."), brief="Map the HTTP API")
    app.model.script(say("One table."), brief="Explain the database schema")

    output, failures = follow(app, "Survey")

    assert "| Two routes." in output and "| One table." in output and failures == []
    assert_nothing_is_left(app)


def test_checked_changes(app):
    app.model.script(bash("touch login"), say("Done."), brief="Fix the login redirect")
    dates = app.model.script(bash("touch dates"), say("Done."), bash("mv dates utc"), say("Ok."), brief="Parse dates")

    _, failures = follow(app, "Checked changes")

    assert failures == ["1 pmd apply fix"]
    assert "they clash" in dates.transcript()
    assert files(app.project).keys() & {"login", "dates", "utc"} == {"login", "utc"}
    assert_nothing_is_left(app)


def test_best_of_three(app):
    def attempt(told):
        item = re.search(r"attempt:\s+(\w)", told)[1]
        return writes("src/parser.js", f"// attempt {item}\n")

    one_step(app, "Make the parser faster", attempt)

    output, failures = follow(app, "Best of three")

    assert re.findall(r"// attempt (\w)", output) == ["a", "b"] and failures == []
    assert files(app.project)["src/parser.js"] == "// attempt b\n"
    assert_nothing_is_left(app)


@pytest.mark.slow
def test_review(app):
    app.model.script(writes("src/cache.js", "// unbounded\n"), say("Done."), brief="Add a cache")
    reviewer = app.model.script(bash("git diff HEAD; touch scratch"), say("Bound it."), brief="Run and review")
    app.model.script(bash("echo '// bounded' >> src/cache.js"), say("Done."), brief="Bound it.")

    _, failures = follow(app, "Review")

    assert "+// unbounded" in reviewer.transcript() and failures == []
    assert files(app.project)["src/cache.js"] == "// unbounded\n// bounded\n"
    assert "scratch" not in files(app.project)
    assert_nothing_is_left(app)


@pytest.mark.slow
def test_many_files(app):
    models = json.loads((app.agent / "models.json").read_text())
    models["providers"]["scripted"]["models"][0]["contextWindow"] = 10**7
    write(app.agent / "models.json", models)
    costly = [600_000]  # tokens, for one reply that spends the budget

    def step(request):
        transcript = "\n".join(map(text_of, messages_of(request)))
        if any(message["role"] == "tool" for message in messages_of(request)):
            return say("Done.")
        edits = [{"oldText": "\n", "newText": "\n// converted\n"}]
        path = re.search(r"module:\s+(src/.*\.js)", transcript)[1]
        return call("edit", {"path": path, "edits": edits}, prompt_tokens=costly.pop() if costly else 1000)

    app.model.script(step, brief="Convert this file")

    output, failures = follow(app, "Many files")

    assert "cost_limit" in output and failures == ["1 pmd dispatch esm"]
    assert all("// converted" in files(app.project)[name] for name in ("src/parser.js", "src/my db.js"))
    assert_nothing_is_left(app)


@pytest.mark.slow
def test_one_commit_for_each_lane(app):
    app.model.script(writes("docs.md", "docs\n"), say("Done."), brief="Update the docs")
    app.model.script(writes("one.txt", "linted\n"), say("Done."), brief="Fix the lint errors")

    _, failures = follow(app, "One commit for each lane")

    assert app.git("log", "-2", "--format=%an: %s").splitlines() == [
        "user: Fix the lint errors",
        "user: Update the docs",
    ]
    assert app.git("status", "--porcelain") == "" and failures == []
    assert_nothing_is_left(app)


@pytest.mark.slow
def test_a_lane_that_changed_nothing_gives_no_commit_to_pick(app):
    app.model.script(writes("docs.md", "docs\n"), say("Done."), brief="Update the docs")
    app.model.script(say("There are none."), brief="Fix the lint errors")

    _, failures = follow(app, "One commit for each lane")

    assert app.git("log", "-2", "--format=%s").splitlines() == ["Update the docs", "More"] and failures == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "outcome"), [("[]", "completed"), ('["a key"]', "check_failed"), ("{}", "check_failed")]
)
def test_ci(app, answer, outcome):
    app.model.script(say(answer), brief="List any secrets")

    _, failures = follow(app, "CI")

    assert json.loads((app.project / "audit.json").read_text())["lanes"][0]["outcome"] == outcome
    assert failures == ([] if outcome == "completed" else ["1 pmd dispatch audit"])
    assert_nothing_is_left(app)
