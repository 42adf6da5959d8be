"""`dispatch --each` makes a lane for each item, with one brief."""

import re
import shlex

import pytest

from support.changes import START, run_each, shared_script, wave_names
from support.checkouts import assert_nothing_is_left, commit, files
from support.model import say
from support.sandbox import write
from support.wires import messages_of, text_of


def items_of(answer):
    return [lane["item"] for lane in answer["lanes"]]


@pytest.mark.slow
def test_files_with_spaces_capitals_and_equal_names_are_migrated_by_one_line_of_sh(repo):
    names = ["lib/Index.js", "lib/My File.js", "src/index.js", "src/my file.js"]
    commit(repo, dict.fromkeys(names, "old\n"))
    brief = shlex.quote(shared_script(repo, 'echo new > "$PMD_ITEM"').brief)

    repo.call(["sh", "-c", f"pmd dispatch w --each {brief} */*.js --tools bash --worktree --jobs 2 --wait"])
    repo.run("apply", "w")

    assert files(repo.project) == START | dict.fromkeys(names, "new\n")
    repo.run("release", "w")
    assert_nothing_is_left(repo)


@pytest.mark.slow
def test_each_lane_gets_the_brief_as_it_is_followed_by_its_own_item(repo):
    script = repo.model.script(say("ok"))
    brief = f"{script.brief} Keep {{}}, {{item}}, %s and $PMD_ITEM as they are."
    path = write(repo.root / "brief.md", brief)

    repo.run("dispatch", "w", "--each", f"@{path}", "apples", "pears", "--wait")

    prompts = ["\n".join(map(text_of, messages_of(request))) for request in script.requests]
    after_the_brief = [prompt.partition(brief)[2] for prompt in prompts]
    assert sorted(("apples" in text, "pears" in text) for text in after_the_brief) == [(False, True), (True, False)]


def test_names_are_valid_and_unique_whatever_the_items_are(repo):
    long = "x" * 200
    items = ["a b", "A_B", "a-b-2", "a-b", "日本語", "../..", "--force", f"{long}1{long}", f"{long}2{long}", "manifest"]
    brief = repo.model.script(say("ok")).brief

    answer = repo.json("dispatch", "w", "--each", brief, "--wait", stdin="\n".join(items))

    names = [lane["name"] for lane in answer["lanes"]]
    assert items_of(answer) == items
    assert len(set(names)) == len(items)
    for name in names:
        assert re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", name)
        assert len(name) <= 64


@pytest.mark.slow
def test_blank_lines_and_crlf_on_stdin_are_harmless(repo):
    brief = repo.model.script(say("ok")).brief

    answer = repo.json("dispatch", "w", "--each", brief, "--wait", stdin="\r\nfirst item\r\n\r\n\nsecond\r\n")

    assert items_of(answer) == ["first item", "second"]


@pytest.mark.parametrize("stdin", ["", "\n\r\n"])
def test_no_items_is_a_refusal(repo, stdin):
    repo.refused("dispatch", "w", "--each", "Migrate", stdin=stdin)

    assert wave_names(repo) == []
    repo.run("dispatch", "w", "--each", "Migrate", "--wait", stdin="item\n")


@pytest.mark.slow
def test_an_item_never_passes_through_a_shell(repo):
    item = f"""it's "$(touch {repo.root}/ran)" `touch {repo.root}/ran`; * \\n"""
    record = f'printf "%s\\n" "$PMD_ITEM" >> {repo.root}/seen'

    run_each(repo, record, [item], "--prepare", record, "--check", record)

    assert (repo.root / "seen").read_text().splitlines() == [item] * 3
    assert not (repo.root / "ran").exists()


@pytest.mark.slow
def test_reports_and_json_show_the_item(repo):
    item = "src/My File.js"

    report = run_each(repo, "touch new", [item])

    assert item in report.stdout
    for command in ("status", "collect"):
        assert item in repo.run(command, "w").stdout
        assert items_of(repo.json(command, "w")) == [item]


@pytest.mark.slow
def test_a_resumed_lane_keeps_its_item(repo):
    check = f'test -e {repo.root}/mended && test "$PMD_ITEM" = "My Item"'
    run_each(repo, "true", ["My Item"], "--check", check, code=1)
    (repo.root / "mended").touch()

    assert items_of(repo.json("resume", "w", "--wait")) == ["My Item"]


@pytest.mark.slow
def test_old_line_ends_and_trailing_spaces_on_stdin_are_harmless(repo):
    brief = repo.model.script(say("ok")).brief

    answer = repo.json("dispatch", "w", "--each", brief, "--wait", stdin="first item \rsecond\t\n")

    assert items_of(answer) == ["first item", "second"]
