"""`status` without a wave says what is left to do, and `release` clears away many waves at once."""

import pytest

from support import stand_in


@pytest.fixture
def waves(repo):
    """One wave in each condition, oldest first. Their names sort the other way."""
    stand_in.install(repo, work=f"echo $PMD_LANE >>${{EDIT:-/dev/null}}; [ -z $STAY ] || {stand_in.UNTIL_GO}")
    repo.run("dispatch", "z-read", "a=Go", "b=Go", "--wait")
    repo.run("dispatch", "y-applied", "a=Go", "--worktree", "--wait", env={"EDIT": "applied.txt"})
    repo.run("apply", "y-applied")
    repo.run("dispatch", "x-patch", "a=Go", "--worktree", "--wait", env={"EDIT": "one.txt"})
    repo.run("dispatch", "w-unread", "a=Go", "b=Go")
    repo.run("collect", "w-unread", "a", "--wait")
    repo.run("wait", "w-unread")
    repo.run("dispatch", "v-live", "a=Go", env={"STAY": "yes"})
    return repo


def names(box):
    return [wave["wave"] for wave in box.json("status")["waves"]]


@pytest.mark.slow
def test_the_overview_has_a_line_for_each_wave_newest_last_with_what_is_left_to_do_and_a_total(waves):
    *rows, total = waves.run("status").stdout.splitlines()
    marks = {row.split()[0]: [word for word in ("unapplied", "uncollected", "running") if word in row] for row in rows}
    assert list(marks) == names(waves) == ["z-read", "y-applied", "x-patch", "w-unread", "v-live"]
    assert list(marks.values()) == [[], [], ["unapplied"], ["uncollected"], ["running"]]
    assert "5 waves" in total and f"${6 * stand_in.COST:.2f}" in total and "pmd release --all" in total
    left = [(wave["unapplied"], wave["uncollected"]) for wave in waves.json("status")["waves"]]
    assert left[2:4] == [(["a"], []), ([], ["b"])]


def test_release_all_takes_what_needs_no_force_and_says_why_the_rest_stays(waves):
    damaged = waves.work / "broken-manifest.json"
    damaged.write_text("{")
    assert "--all" in waves.refused("release", "--all", "--force") and "--all" in waves.refused("release")
    assert "--all" in waves.refused("release", "z-read", "--all") and len(names(waves)) == 5
    report = waves.run("release", "--all").stdout
    assert names(waves) == ["x-patch", "w-unread", "v-live"] and damaged.exists()
    assert all(text in report for text in ("apply x-patch", "collect w-unread", "wait v-live", "broken", "2 of 6"))
    assert report.endswith("released: y-applied, z-read\n")
    assert "--force" not in report and waves.lane("v-live")["outcome"] is None
    assert not any(wave["released"] for wave in waves.json("release", "--all")["waves"])


@pytest.mark.slow
def test_release_of_several_waves_goes_on_past_a_refusal(waves):
    refusal = waves.refused("release", "x-patch", "z-read", "y-applied", "z-read")
    assert "x-patch" in refusal and names(waves) == ["x-patch", "w-unread", "v-live"]
    waves.run("kill", "v-live")
    released = waves.json("release", "x-patch", "w-unread", "v-live", "--force")["waves"]
    assert [wave["released"] for wave in released] == [True] * 3
    assert waves.files() == [] and "refs/pmd" not in waves.git("for-each-ref")


@pytest.mark.slow
def test_release_given_a_lane_never_takes_its_whole_wave(box):
    stand_in.install(box)
    box.run("dispatch", "w", "a=Go", "b=Go", "--wait")
    for words in (["w/a"], ["w", "a"], ["w", "a", "--force"]):
        box.refused("release", *words)
        assert names(box) == ["w"]


@pytest.mark.slow
def test_forty_seven_old_waves_take_a_short_line_each_and_one_call_to_clear(box):
    stand_in.install(box)
    box.run("setup")  # the launcher is quicker
    box.shell(f"for n in $(seq 47); do {box.agent}/bin/pmd dispatch old-$n a=Go b=Go --wait || exit; done")
    overview = box.run("status").stdout
    assert len(overview.splitlines()) == 48 and len(overview) < 3000
    assert len(box.run("release", "--all").stdout) < 100 and box.files() == []


def test_with_no_waves_both_say_so_and_create_nothing(box):
    assert "No waves" in box.run("status").stdout and box.json("release", "--all") == {"waves": []}
    assert not list(box.project.iterdir())
