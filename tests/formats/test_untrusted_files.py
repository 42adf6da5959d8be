"""A work directory may come with a cloned repository, so nothing in it is trusted."""

import json

import pytest

import pmd
from support.sandbox import write

pytestmark = pytest.mark.usefixtures("quick")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"formatVersion": 1, "wa', "damaged or foreign"),
        ({"wave": "bad", "lanes": [{"name": "a", "pid": 1}]}, "damaged or foreign"),
        ({"formatVersion": 1, "wave": "bad", "lanes": [{"name": "a"}]}, "a field is missing"),
        ({"formatVersion": pmd.FORMAT + 1}, "needs a newer pmd"),
    ],
)
def test_a_bad_manifest_is_named_and_hides_no_other_wave(box, content, message):
    box.run("dispatch", "good", "a=hello")
    path = write(box.work / "bad-manifest.json", content)
    result = box.run("status", "--json")
    assert [wave["wave"] for wave in json.loads(result.stdout)["waves"]] == ["good"]
    for error in (result.stderr, box.refused("release", "bad", "--force")):
        assert str(path) in error and message in error


@pytest.fixture
def victim(box):
    box.dispatch()
    box.ended()
    path = write(box.root / "outside/victim.md", "precious")
    yield path
    assert [file.read_text() for file in path.parent.iterdir()] == ["precious"]


@pytest.mark.slow
def test_paths_in_a_manifest_are_never_used(box, victim):
    paths = dict.fromkeys(["briefPath", "eventsPath", "errPath", "artifact"], str(victim))
    box.edit_manifest(lambda manifest: manifest["lanes"][0].update(paths))
    assert box.artifact() == "the answer"
    box.run("release", "w")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"name": "../../../outside/victim"},
        {"tree": {"stem": "../../outside", "repo": "/", "starts": ["0" * 40]}},
        {"tree": {"path": "/outside", "repo": "/", "starts": []}},
    ],
)
def test_names_in_a_manifest_cannot_leave_the_folder(box, victim, change):
    box.edit_manifest(lambda manifest: manifest["lanes"][0].update(change))
    assert "damaged" in box.refused("release", "w", "--force")


def test_no_symlink_is_followed(box, victim):
    tree = {"stem": "w-a", "repo": str(box.project), "starts": ["0" * 40]}
    box.edit_manifest(lambda manifest: manifest["lanes"][0].update(tree=tree))
    files = {path: path.read_bytes() for path in box.work.iterdir()}
    suffixes = ".md .tmp .md.sum .kill .lock .patch .worktree .err .events.jsonl .record.jsonl .session.jsonl"
    for suffix in suffixes.split():
        for path, content in files.items():
            write(path, content)
        link = box.work / f"w-a{suffix}"
        link.unlink(missing_ok=True)
        link.symlink_to(victim.parent if suffix == ".worktree" else victim)
        for words in (["kill", "w"], ["collect", "w", "--print"], ["release", "w", "--force"]):
            assert "precious" not in box.run(*words, code=None).stdout
        link.unlink(missing_ok=True)


@pytest.mark.slow
def test_git_is_not_run_on_a_bare_repository_that_only_the_manifest_vouches_for(box, victim):
    box.program("git", f'echo "$GIT_DIR" >> {box.root}/repositories; exit 1')
    (box.project / "bare").mkdir()
    write(box.work / "w-a.patch", "a patch")
    tree = {"stem": "w-a", "repo": str(box.project / "bare"), "starts": ["0" * 40]}
    box.edit_manifest(lambda manifest: manifest["lanes"][0].update(tree=tree))
    box.run("collect", "w", code=1)
    box.refused("release", "w")
    box.run("release", "w", "--force")
    assert all(line.endswith("/.git") for line in (box.root / "repositories").read_text().splitlines())


@pytest.mark.slow
def test_a_linked_session_does_not_feed_a_continuation(box):
    box.dispatch()
    box.ended()
    session = box.work / "w-a.session.jsonl"
    session.symlink_to(session.rename(box.root / "private.jsonl"))
    assert "cannot read" in box.refused("dispatch", "more", "a=go", "--from", "w/a")


def test_a_linked_work_directory_must_be_named(box):
    (box.root / "outside").mkdir()
    (box.project / ".pi").symlink_to(box.root / "outside")
    assert "--work-dir" in box.refused("dispatch", "w", "a=hello")
    assert list((box.root / "outside").iterdir()) == []
    box.run("dispatch", "w", "a=hello", "--work-dir", ".pi/work")
