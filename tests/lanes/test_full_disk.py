"""A write that fails gives an error or a failed lane. A limit on file size stands in for a full disk."""

import resource

import pytest

from support.model import say
from support.sandbox import write

LONG = "x" * 300_000


def disk(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def test_a_dispatch_that_cannot_write_leaves_nothing(box):
    for size in (0, 2000, 20_000):
        error = box.refused("dispatch", "w", "a=hi", "b=@-", stdin=LONG, **disk(size))
        assert "cannot write" in error and "space" in error
        assert box.files() == []


def test_a_lane_whose_events_cannot_be_written_fails(box):
    box.dispatch(say(*["x" * 100] * 400), **disk(100_000))
    lane = box.ended()
    assert lane["outcome"] == "process_error" and "cannot write the lane's events" in lane["error"]
    assert "xxx" in box.artifact()


def test_a_lane_whose_pid_cannot_be_recorded_does_not_run(box):
    box.patch_pmd("pmd.note = lambda *_, **__: False")
    script = box.dispatch(code=1)
    assert "disk was full" in box.ended()["error"] and script.requests == []


@pytest.mark.slow
def test_a_collect_that_cannot_write_prints_the_answer_and_leaves_no_half_artifact(quick):
    quick.dispatch(say(LONG))
    quick.ended()
    before = quick.files()
    printed = quick.run("collect", "w", "--print", code=1, **disk(1000)).stdout
    assert "cannot write" in printed and "x" * 10_000 in printed
    assert quick.files() == before and "not collected" in quick.refused("release", "w")
    assert quick.artifact() == LONG


@pytest.mark.slow
def test_a_dispatch_that_cannot_report_is_no_refusal_since_its_lanes_run(quick):
    with open(write(quick.root / "report", "x" * 200_000), "a") as full:
        assert quick.start("dispatch", "w", "a=hello", stdout=full, **disk(100_000)).wait() == 0
    assert quick.ended()["outcome"] == "completed"


@pytest.mark.slow
def test_a_work_directory_that_cannot_be_made_is_named(box):
    assert "cannot create /dev/null/waves" in box.refused("dispatch", "w", "a=hi", "--work-dir", "/dev/null/waves")
