"""Settings: which source wins, and what is refused."""

import pytest

from support.sandbox import write

pytestmark = pytest.mark.usefixtures("quick")

NAME = "pi-minimal-dispatch.json"


@pytest.mark.slow
def test_later_sources_win(box):
    def deadline(wave, *flags, **lane):
        spec = write(box.root / "spec", {"wave": wave, "lanes": [{"name": "a", "brief": "hi", **lane}]})
        return box.json("dispatch", "--spec", spec, *flags)["lanes"][0]["deadlineSec"]

    box.program("pi", "exit 0")
    assert deadline("a") == 900
    write(box.agent / NAME, {"deadlineSec": 100, "workDir": "waves", "timeoutBin": "gtimeout"})
    assert deadline("b") == 100
    box.configure(deadlineSec=200)
    assert deadline("c") == 200
    assert deadline("d", "--deadline", "300") == 300
    assert deadline("e", "--deadline", "300", deadlineSec=400) == 400
    assert [wave["wave"] for wave in box.json("status")["waves"]] == list("bcde")


@pytest.mark.parametrize("content", ["", " \n", "\ufeff", '\ufeff{\r\n\t"pollMs": 100\r\n}\r\n'])
def test_blank_files_boms_and_crlf_are_fine(box, content):
    write(box.agent / NAME, content)
    assert box.json("status") == {"waves": []}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"pollMs": 100,}', "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"workdir": "x"}', "use one of workDir, deadlineSec, killGraceMs, pollMs, piBin, timeoutBin"),
        ('{"pollMs": 99}', "pollMs must be an integer from 100"),
        ('{"deadlineSec": true}', "deadlineSec must be an integer"),
        ('{"workDir": ""}', "a non-empty string"),
        ('{"piBin": "./evil"}', "bare program name"),
        ('{"pollMs": 100}'.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_config_is_refused_by_name(box, content, message):
    write(box.project / ".pi" / NAME, content)
    error = box.refused("status")
    assert f".pi/{NAME}" in error and message in error


def test_a_whole_number_may_have_a_decimal_point(box):
    write(box.agent / NAME, '{"deadlineSec": 1200.0}')
    assert '"deadlineSec": 1200,' in box.run("dispatch", "w", "a=hello", "--json").stdout


@pytest.mark.slow
def test_the_users_own_config_may_give_a_path_to_pi(box):
    (box.bin / "pi").rename(box.root / "my-pi")
    write(box.agent / NAME, {"piBin": "~/my-pi"})
    box.dispatch()
    assert box.artifact() == "the answer"


def test_only_a_default_or_new_work_directory_ignores_itself(box):
    (box.project / "docs").mkdir()
    for folder in ("docs", "fresh"):
        box.run("dispatch", "w", "a=hello", "--work-dir", folder)
    for name in (".gitignore", ".ignore"):
        assert [path.parent.name for path in box.project.glob(f"*/{name}")] == ["fresh"]
