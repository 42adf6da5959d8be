"""When a wave's own files are damaged, its work is delivered or kept."""

import pytest

from support.changes import is_kept
from support.checkouts import assert_nothing_is_left, work


def assert_delivered_or_kept(repo):
    applying = repo.run("apply", "w", "a", code=None)
    has_landed = (repo.project / "new.txt").exists()
    assert has_landed or applying.returncode != 0

    repo.run("collect", "w", code=None)
    releasing = repo.run("release", "w", code=None)
    assert has_landed or releasing.returncode != 0
    assert is_kept(repo, "precious")


@pytest.mark.slow
@pytest.mark.parametrize("lines", [0, 1, 3])
def test_the_work_of_a_lane_whose_record_was_cut_short_is_delivered_or_kept(repo, lines):
    work(repo, a="echo precious > new.txt")
    record = repo.work / "w-a.record.jsonl"

    record.write_text("".join(record.read_text().splitlines(keepends=True)[:lines]))

    assert_delivered_or_kept(repo)


def test_the_work_of_a_wave_whose_manifest_was_emptied_is_delivered_or_kept(repo):
    work(repo, a="echo precious > new.txt")

    (repo.work / "w-manifest.json").write_text("")

    assert_delivered_or_kept(repo)


def test_a_forced_release_of_a_wave_without_a_manifest_leaves_no_ref_or_worktree_unnamed(repo):
    work(repo, a="echo precious > new.txt")
    (repo.work / "w-manifest.json").write_text("")

    releasing = repo.run("release", "w", "--force", code=None)

    if releasing.returncode == 0:
        assert_nothing_is_left(repo)
    else:
        assert is_kept(repo, "precious")
