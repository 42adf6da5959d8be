"""doctor's findings and their remedies."""

import shutil

import pytest

from support.sandbox import write


def faults(box, *flags, **options):
    checks = box.json("doctor", *flags, code=1, **options)["checks"]
    return {check["name"]: f"{check['detail']} / {check['remedy']}" for check in checks if not check["ok"]}


def test_a_healthy_machine_passes_and_each_setting_has_its_source(each_pi):
    each_pi.program("rg", "")
    write(each_pi.agent / "bin/fd", "").chmod(0o755)
    each_pi.configure(pollMs=500)
    rows = [line.split() for line in each_pi.run("doctor", "--work-dir", "here").stdout.splitlines()]
    assert ["pollMs", "500", ".pi/pi-minimal-dispatch.json"] in rows
    assert ["workDir", "here", "flag"] in rows and ["deadlineSec", "900", "default"] in rows
    assert rows[-1] == ["0", "faults"]


def test_each_missing_program_has_a_remedy(box):
    found = faults(box, "--pi-bin", "nope", env={"PATH": str(box.bin)})
    assert "npm install" in found["pi"] and "procps" in found["ps"]
    assert "ripgrep" in found["rg"] and "fd-find" in found["fd"]


def test_an_old_pi_and_a_bad_config_are_findings(box):
    box.program("pi", "echo 1.3.0")
    box.configure(pollMs=1)
    found = faults(box)
    assert "older than 1.4.0" in found["pi"] and "pollMs must be" in found["config"]


@pytest.mark.slow
def test_a_git_that_is_too_old_is_a_finding_and_stops_only_worktrees(repo):
    repo.program(
        "git", f'[ "$1" = --version ] && echo "git version 2.30.1 (Apple Git-130)" || {shutil.which("git")} "$@"'
    )
    assert "2.30.1" in faults(repo)["git"] and "or newer" in faults(repo)["git"]
    assert "or newer" in repo.refused("dispatch", "w", "a=Look", "--worktree")
    repo.dispatch()
    assert repo.ended()["outcome"] == "completed"


@pytest.mark.slow
def test_a_stale_setup_is_a_finding_that_its_remedy_mends(box):
    for name in ("rg", "fd"):
        box.program(name, "")
    box.run("setup")
    box.run("doctor")
    skill, extension, launcher = (box.agent / name for name in ("skills/pmd/SKILL.md", "extensions/pmd.js", "bin/pmd"))
    damages = {
        skill: lambda: write(skill, skill.read_text() + "An older version's advice.\n"),
        extension: extension.unlink,
        launcher: lambda: write(launcher, "#!/gone/python3\n" + launcher.read_text().partition("\n")[2]),
    }
    for path, damage in damages.items():
        damage()
        finding, _, remedy = faults(box)["setup"].partition(" / run ")
        assert [each for each in damages if str(each) in finding] == [path]
        box.shell(remedy)
    box.call([launcher, "doctor"])
