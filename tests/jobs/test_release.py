"""release deletes a wave's own files, and only when nothing would be lost."""

import sys

import pytest

from support.model import silence
from support.sandbox import until, write

pytestmark = pytest.mark.usefixtures("quick")


def test_a_live_lane_is_never_released(box):
    box.dispatch(silence())
    for flags in ([], ["--force"]):
        assert "pmd kill w" in box.refused("release", "w", *flags)


@pytest.mark.slow
def test_an_uncollected_lane_needs_force_and_the_slug_is_then_free(box):
    box.dispatch()
    box.ended()
    assert "pmd collect w" in box.refused("release", "w")
    box.run("release", "w", "--force")
    assert box.files() == []
    box.dispatch()


def test_the_users_files_stay(box):
    brief = write(box.work / "w-brief.md", "hello")
    box.run("dispatch", "w", f"a=@{brief}", "b=hello", "--wait", "60")
    write(box.work / "w-a.md", "my edited copy")
    write(box.work / "w-b.patch", "my patch")
    assert "kept .pi/work/w-a.md" in box.run("release", "w").stdout
    assert box.files() == ["w-a.md", "w-b.patch", "w-brief.md"]


def test_a_wave_of_another_living_pi_session_needs_force(each_system):
    box = each_system
    session = f"import subprocess as s, sys; s.run({['env', 'PI_SESSION_ID=one', 'sh', '-c']} + sys.argv[1:]); input()"
    script = '"$@" dispatch w a=hi --wait 60; "$@" dispatch v a=hi --wait 60; touch done'
    owner = box.spawn([sys.executable, "-c", session, script, "sh", *box.command], stdin=-1)
    until((box.project / "done").exists)
    assert f"still alive as pid {owner.pid}" in box.refused("release", "w", env={"PI_SESSION_ID": "two"})
    box.run("release", "v", env={"PI_SESSION_ID": "one"})
    owner.communicate("\n")
    box.run("release", "w", env={"PI_SESSION_ID": "two"})


def test_an_owners_reused_pid_does_not_hold_a_wave(box):
    box.dispatch(env={"PI_SESSION_ID": "one"})
    box.artifact()
    box.edit_manifest(lambda manifest: manifest["owner"].update(startedAt=1000))
    box.run("release", "w")


@pytest.mark.slow
def test_a_wave_from_another_host_needs_force(box):
    box.dispatch()
    box.artifact()
    box.edit_manifest(lambda manifest: manifest["owner"].update(host="elsewhere", machine="another"))
    assert "elsewhere" in box.refused("release", "w")
    box.run("release", "w", "--force")


@pytest.mark.slow
def test_a_release_that_is_cut_off_at_any_file_can_be_run_again(box):
    box.dispatch()
    box.artifact()
    files = {path: path.read_bytes() for path in box.work.glob("w-*")}
    plain = box.command
    for survivors in range(len(files)):
        for path, content in files.items():
            write(path, content)
        box.patch_pmd(
            "import os; unlink = os.unlink\n"
            f"os.unlink = lambda p: os._exit(9) if len(os.listdir('.pi/work')) <= {survivors + 3} else unlink(p)"
        )
        box.run("release", "w", code=9)
        box.command = plain
        box.run("release", "w")
        assert box.files() == []
