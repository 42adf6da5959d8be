"""What `setup` installs, and what it costs each of pi's requests."""

import json

import pytest

from support.model import bash, say
from support.sandbox import write

FILES = ["skills/pmd/SKILL.md", "extensions/pmd.js", "bin/pmd"]


@pytest.mark.slow
def test_setup_can_be_repeated_and_undone(box):
    def contents():
        return [(box.agent / name).read_text() for name in FILES]

    box.run("setup")
    first = contents()
    box.run("setup")
    assert contents() == first and "evidence, not proof" in first[0]
    assert len(box.json("setup", "--remove")["removed"]) == 3
    assert not list(box.agent.glob("**/pmd*")) and box.json("setup", "--remove") == {"removed": []}


@pytest.mark.parametrize("name", FILES)
def test_setup_never_touches_a_file_that_is_not_its_own(box, name):
    mine = write(box.agent / name, "// mine")
    assert str(mine) in box.refused("setup") and [each for each in FILES if (box.agent / each).exists()] == [name]
    box.run("setup", "--remove")
    assert mine.read_text() == "// mine"


def test_removal_spares_the_programs_that_pi_keeps_beside_the_launcher(box):
    ripgrep = write(box.agent / "bin/rg", "pi's own")
    box.run("setup")
    box.call([box.agent / "bin/pmd", "setup", "--remove"])
    assert list(ripgrep.parent.iterdir()) == [ripgrep]


@pytest.mark.slow
def test_pi_can_call_a_download_that_is_not_on_the_path_as_pmd(each_pi):
    box = each_pi
    box.use_lone_file()
    download = (box.bin / "pmd").rename(box.root / "pmd.py")
    download.chmod(0o644)
    box.call(["python3", download, "setup"])
    parent = box.model.script(bash("pmd dispatch w a=hello"), say("Started."))
    box.call(["pi", "-p", parent.brief])
    assert "Next: pmd wait w" in parent.transcript()


@pytest.mark.slow
def test_pi_learns_of_pmd_for_under_900_characters(each_pi):
    script = each_pi.model.script(say("ok"))
    each_pi.call(["pi", "-p", script.brief])
    each_pi.run("setup")
    each_pi.call(["pi", "-p", script.brief])
    before, after = (json.dumps(request) for request in script.requests)
    assert "sub-agents" in after and len(after) - len(before) < 900
