"""Random stories, in which what lands must be what plain git gives, and nothing that anyone wrote may be lost.

PMD_TEST_SEEDS=200 runs that many, from PMD_TEST_FIRST_SEED. A failure prints its steps, and its seed replays them.
"""

import os

import pytest

from oracle.story import Story

FIRST_SEED = int(os.environ.get("PMD_TEST_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PMD_TEST_SEEDS", "3")))
STEPS = 24


@pytest.mark.parametrize("seed", SEEDS)
def test_what_lands_is_what_git_would_merge_and_no_edit_is_lost(box, seed):
    print(f"To replay: PMD_TEST_FIRST_SEED={seed} PMD_TEST_SEEDS=1")
    story = Story(box, seed)

    for _ in range(STEPS):
        story.step()
    story.end()

    assert box.files() == []
    assert box.git("for-each-ref", "refs/pmd") == ""
    assert [lane.folder for lane in story.lanes if lane.folder.exists()] == []
    box.git("fsck")
