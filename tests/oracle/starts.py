"""The commands that start and end lanes, each with what must hold after it."""

import shlex
import tarfile
from pathlib import Path

from support.sandbox import PATIENCE, until

from . import contract, edits
from . import lane as lanes
from .contract import CHECK, Delivery
from .files import EXECUTABLE, LINK, PLAIN, File, assert_same, only, read_files, with_lf, words_in
from .lane import Lane, project_files, signal_file
from .project import EMAIL

ITEMS = ["src/A b.txt", "lib/a b.txt", "$(touch pwned)", "Ünï"]


def dispatch(story):
    wave = f"w{story.next_number()}"
    size = story.dice.choice([1, 2, 2, 3])
    check = story.dice.choice([None, CHECK])
    flags = ["--worktree", "--tools", "bash"]
    if check:
        flags += ["--check", check]
    if story.dice.random() < 0.3:
        briefs = ["--each", "Work", *story.dice.sample(ITEMS, size)]
    else:
        briefs = [f"{name}=Work" for name in "abc"[:size]]

    snapshot = story.project.snapshot()
    with story.project.untouched():
        names = [lane["name"] for lane in story.pmd("dispatch", wave, *briefs, *flags).json["lanes"]]
        folders = [folder_once_working(story, wave, name) for name in names]
    assert len(set(names)) == size

    for name, folder in zip(names, folders, strict=True):
        lane = Lane(wave, name, folder, story.project.branch(), check, snapshot, snapshot, snapshot)
        story.lanes.append(lane)
        assert_same(project_files(folder, snapshot), snapshot, f"{lane} does not start from the checkout")
        assert_has_submodule(story, lane)
        lanes.act(story, lane)
        if check and story.dice.random() < 0.5:
            lanes.claim(story, lane)


def folder_once_working(story, wave, name):
    announcement = signal_file(story.box, wave, name, "folder")
    try:
        until(announcement.exists, patience=PATIENCE / 3)
    except AssertionError:
        raise AssertionError(f"{wave}/{name} never began: {story.pmd('status', wave, name).json}") from None
    return Path(announcement.read_text().strip())


def assert_has_submodule(story, lane):
    if "submodule" in story.project.settings:
        assert (lane.folder / "lib/code.c").exists(), f"{lane} lacks the submodule"


def continue_from(story, source):
    wave = f"w{story.next_number()}"
    with story.project.untouched():
        story.pmd("dispatch", wave, "a=More", "--from", source)
        folder = folder_once_working(story, wave, "a")
    adopt(story, source, wave, "a", folder)


def resume(story, lane):
    """By the name of a lane that may have been carried on already."""
    resume_wave(story, [lane.newest()], lane.wave, lane.name)


def resume_wave(story, required, wave, *names):
    with story.project.untouched():
        answer = story.pmd("resume", wave, *names).json
        taken = [lane["name"] for lane in answer["lanes"]]
        folders = [folder_once_working(story, answer["wave"], name) for name in taken]
    assert {lane.name for lane in required} <= set(taken), "resume left out a lane"

    sources = {lane.name: lane.newest() for lane in story.lanes_of(wave)}
    for name, folder in zip(taken, folders, strict=True):
        sources[name].successor = adopt(story, sources[name], answer["wave"], name, folder)


def adopt(story, source, wave, name, folder):
    """Take a continuation into the story, and let it mend what it finds."""
    branch = story.project.branch()
    if contract.sees_the_checkout(source, branch):
        start = story.project.snapshot()
    else:
        branch = source.branch
        start = source.start
    lane = Lane(wave, name, folder, branch, source.check, start, start, start, source)
    lane.removed = set(source.removed)
    lane.tidy = all(relative.tidy for relative in source.family())
    lane.exact = source.exact

    lane.carried = lane.result = project_files(folder, start)
    assert_carries_source(story, lane)
    assert_has_submodule(story, lane)
    source.heirs.append(lane)
    story.lanes.append(lane)
    story.assert_nothing_set_aside_is_lost()

    if any("<<<<<<<" in file.text for file in lane.result.values()):
        lanes.work(story, lane, edits.RESOLVE)
    for name in [name for name in lane.result if "~" in name and name not in lane.start]:
        beside = shlex.quote(name)
        lanes.work(story, lane, f"cat {beside} >> {shlex.quote(name.rpartition('~')[0])}; rm {beside}")
    if not contract.is_green(lane.result):
        lanes.work(story, lane, "rm *.claim")
    lanes.act(story, lane)
    return lane


def assert_carries_source(story, lane):
    source = lane.source
    if story.project.branch() != lane.branch:
        if source.exact:
            assert_same(lane.carried, source.result, f"on another branch, {lane} does not start from its source")
        return

    # The user's edit of a file follows it, even into an ignored folder.
    lost = words_in(lane.start) - source.removed - words_in(read_files(lane.folder))
    assert not lost, f"{lane} starts without the checkout's {lost}"

    delivery = contract.delivery(story.judge, source, lane.start)
    if delivery is Delivery.DELIVERED:
        assert_same(lane.carried, lane.start, f"{lane} does not start from the checkout, which has its source's work")
    elif delivery is Delivery.MISSING:
        merge = contract.merge_of(story.judge, source, lane.start)
        if merge.conflicts:
            lost = words_in(only(merge.files, edits.movable(merge.files))) - words_in(lane.carried)
            assert not lost, f"{lane} is not shown both sides of the conflict: it lacks {lost}"
        else:
            assert_same(lane.carried, merge.files, f"{lane} does not start from git's merge with its source")


def finish(story, wave):
    """Let the wave's lanes do a little more, and answer."""
    running = [lane for lane in story.lanes_of(wave) if not lane.outcome]
    for lane in running:
        for _ in range(story.dice.randrange(3)):
            lanes.act(story, lane)

    flaky = story.dice.random() < 0.15
    flag = story.box.root / "flaky"
    if flaky:
        print("the check is flaky")
        flag.touch()
    with story.project.untouched():
        for lane in running:
            signal_file(story.box, wave, lane.name, "done").touch()
        answer = story.pmd("collect", wave, *(lane.name for lane in running), "--wait", PATIENCE, codes=(0, 1))
    flag.unlink(missing_ok=True)

    for lane in running:
        lane.outcome = "check_failed" if lane.check and flaky else outcome_of_check(lane)
    assert_collected(story, running, answer)


def outcome_of_check(lane):
    files = project_files(lane.folder, lane.start)
    if lane.check and not contract.is_green(files):
        return "check_failed"

    # Where a lane has moved to another commit, its work may conflict with its start.
    new_files = {name: file for name, file in files.items() if file != lane.start.get(name)}
    if lane.moved and any("~" in name or "<<<<<<<" in file.text for name, file in new_files.items()):
        return "incomplete"
    return "completed"


def kill(story, lane):
    with story.project.untouched():
        story.pmd("kill", lane.wave, lane.name, codes=(0, 1))
        answer = story.pmd("collect", lane.wave, lane.name, codes=(1,))
    lane.outcome = "aborted"
    assert_collected(story, [lane], answer)


def check_again(story, lane):
    """Perhaps after an edit by hand, which `apply` must not pass over."""
    if story.dice.random() < 0.6:
        print("by hand:")
        before = lane.result
        lanes.work(story, lane, edits.add_file(story.dice, lane.result, story.next_number()))
        assert lane.result != before
        with story.project.untouched():
            story.pmd("apply", lane.wave, lane.name, codes=(1,))

    with story.project.untouched():
        answer = story.pmd("check", lane.wave, lane.name, codes=(0, 1))
    lane.outcome = outcome_of_check(lane)
    lane.rejected_on = None
    assert_collected(story, [lane], answer)


def assert_collected(story, ended, answer):
    reports = {report["name"]: report for report in answer.json["lanes"]}
    for lane in ended:
        assert reports[lane.name]["outcome"] == lane.outcome, reports[lane.name]
        assert_result(story, lane, reports[lane.name].get("commit"))
    assert (answer.code == 0) == all(lane.outcome == "completed" for lane in ended)


def assert_result(story, lane, commit):
    """The result is an ordinary commit in the user's repository, by the user, with the lane's work and no more."""
    if not lane.exact or (commit is None and lane.result in (lane.start, lane.carried)):
        return
    assert commit, f"{lane} has no commit"
    assert_same(files_of_commit(story, commit), lane.result, f"the commit of {lane} is not its work")
    assert story.project.git("log", "-1", "--format=%ae", commit).strip() == EMAIL


def files_of_commit(story, commit):
    """Through `git archive`, which gives the contents of LFS files."""
    archive = story.box.root / "archive.tar"
    story.project.git("archive", "-o", archive, commit)
    files = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.issym():
                files[member.name] = File(LINK, member.linkname)
            elif member.isfile():
                mode = EXECUTABLE if member.mode & 0o100 else PLAIN
                files[member.name] = File(mode, tar.extractfile(member).read().decode())
    return with_lf(files)
