"""`apply`, `apply --undo` and `release`, each with what must hold after it."""

from . import contract, edits, starts, user
from .contract import Delivery, Ruling
from .files import LINK, assert_same, differing, only, with_changes, words_in

REFUSED = (Ruling.CONFLICTS, Ruling.RED, Ruling.HELD_BACK)


class Landing:
    """One call that may change the checkout, and plain git's idea of where it should end."""

    def __init__(self, story, lanes, *args):
        self.story = story
        self.before = story.project.on_disk()
        self.tracked = story.project.tracked()
        self.ours = story.project.snapshot(also=contract.paths_of(lanes))
        self.expected = self.ours  # None once the contract no longer fixes it

        with story.project.git_untouched():
            self.answer = story.pmd("apply", *args, codes=(0, 1))
        self.after = story.project.on_disk()
        self.reports = {report["name"]: report for report in self.answer.json["lanes"]}

    def applied(self, lane):
        return self.reports.get(lane.name, {}).get("applied", False)

    def judge_lane(self, lane, named, checked):
        """Hold pmd's report on the next lane against git's merge, and give the ruling."""
        if self.expected is None:
            return Ruling.EITHER
        merge = contract.merge_of(self.story.judge, lane, self.expected)
        if merge is None:
            if self.applied(lane):
                self.expected = None
            return Ruling.EITHER

        ruling = contract.ruling_on_merge(merge, self.expected, {*self.tracked, *lane.start}, checked)
        if not named:
            ruling = contract.ruling_if_not_named(lane, ruling)
        if merge.conflicts and (lane.landed or contract.has_landed_relative(lane)):
            ruling = Ruling.EITHER  # work that was reworded may be reported as applied
        self.assert_obeys(lane, ruling)

        if self.applied(lane) and not merge.conflicts:
            self.expected = merge.files
        return ruling

    def assert_obeys(self, lane, ruling):
        complaint = f"{lane}: {ruling.value}, but pmd says {self.reports.get(lane.name)}"
        if ruling is Ruling.LANDS:
            assert self.applied(lane), complaint
        if ruling in REFUSED:
            assert not self.applied(lane), complaint
            assert self.answer.code == 1, complaint
        if ruling is Ruling.RED:
            assert "checkOutput" in self.reports[lane.name], complaint

    def assert_files(self, may_remove):
        lost = words_in(self.before) - words_in(self.after)
        assert lost <= may_remove, f"the checkout lost {lost - may_remove}"
        self.story.dropped |= lost
        assert self.after.get("build/mine.o") == self.before.get("build/mine.o")
        if self.expected is None:
            return

        changed = differing(self.ours, self.expected)
        landed = with_changes(self.before, self.ours, self.as_checked_out(changed))
        assert_same(self.after, landed, "the checkout is not what git's merge gives")

    def as_checked_out(self, changed):
        """The expected files, with the line endings that git would give those that changed."""
        files = dict(self.expected)
        if "autocrlf" in self.story.project.settings:
            for name, file in only(files, changed).items():
                if file.mode != LINK and not name.endswith(".bin"):
                    files[name] = file._replace(text=file.text.replace("\n", "\r\n"))
        return files


def note_landed(landing, lanes):
    for lane in filter(landing.applied, lanes):
        lane.landed = True
        lane.ever_landed = True


def removed_by(lanes):
    return {word for lane in lanes for word in lane.removed}


def apply_lane(story, named):
    lane = named.newest()
    flags = story.dice.choice([[], [], [], ["--no-check"]])
    landing = Landing(story, [lane], named.wave, named.name, *flags)

    ruling = landing.judge_lane(lane, named=True, checked=bool(lane.check) and not flags)
    landing.assert_files(may_remove=lane.removed)
    if ruling is Ruling.LANDS and lane.tidy:
        assert landing.answer.code == 0
    note_landed(landing, [lane])

    if ruling is Ruling.CONFLICTS and story.dice.random() < 0.4:
        apply_with_markers(story, lane)


def apply_with_markers(story, lane):
    landing = Landing(story, [lane], lane.wave, lane.name, "--allow-conflicts")
    merge = contract.merge_of(story.judge, lane, landing.ours)
    if landing.applied(lane):
        landing.expected = None
        missing = words_in(only(merge.files, edits.movable(merge.files))) - words_in(landing.after)
        assert not missing, f"the markers do not show {missing}"

    landing.assert_files(may_remove=lane.removed)
    assert landing.answer.code == 1
    note_landed(landing, [lane])
    user.run(story, edits.RESOLVE)


def apply_wave(story, wave):
    newest = [lane.newest() for lane in story.lanes_of(wave)]
    completed = [lane for lane in newest if lane.outcome == "completed"]
    landing = Landing(story, completed, wave)
    story.waves_applied.add(wave)

    rulings = {lane: landing.judge_lane(lane, named=False, checked=bool(lane.check)) for lane in completed}
    landing.assert_files(may_remove=removed_by(completed))
    assert not any(landing.applied(lane) for lane in newest if lane not in completed), "a suspect lane landed"
    if all(rulings.get(lane) is Ruling.LANDS for lane in newest):
        assert landing.answer.code == 0
    note_landed(landing, completed)

    sent_back = [lane for lane in completed if rulings[lane] in (Ruling.CONFLICTS, Ruling.RED)]
    if sent_back and newest == story.lanes_of(wave) and story.dice.random() < 0.7:
        starts.resume_wave(story, sent_back, wave)


def undo(story, lane):
    clear = lane.exact and not contract.has_landed_relative(lane)
    landing = Landing(story, [lane], lane.wave, lane.name, "--undo")
    succeeded = landing.answer.code == 0

    if clear:
        merge = story.judge.merge(lane.result, landing.ours, lane.start)
        may_change = {*landing.tracked, *contract.paths_of([lane])}
        ruling = contract.ruling_on_merge(merge, landing.ours, may_change, checked=False)
        assert ruling is Ruling.EITHER or succeeded == (ruling is Ruling.LANDS), f"undoing {lane}: {ruling.value}"
        if succeeded:
            landing.expected = merge.files
    elif succeeded:
        landing.expected = None

    landing.assert_files(may_remove=words_in(lane.result) - words_in(lane.start))
    if succeeded:
        lane.landed = False


def release(story, wave):
    lanes = story.lanes_of(wave)
    relatives = [relative for lane in lanes for relative in lane.family()]
    ours = story.project.snapshot(also=contract.paths_of(relatives))
    deliveries = {lane: contract.delivery(story.judge, lane, ours) for lane in lanes}
    with story.project.untouched():
        answer = story.pmd("release", wave, codes=(0, 1, 2))

    if answer.code == 0:
        # The work of a lane that failed its check may go, once `apply` has said so.
        missing = [str(lane) for lane in lanes if deliveries[lane] is Delivery.MISSING and not was_warned(story, lane)]
        assert not missing, f"released, although the checkout lacks the work of {missing}"
        forget(story, lanes)
        return

    story.assert_nothing_set_aside_is_lost()
    if all(relative.tidy and relative.outcome for relative in relatives):
        assert set(deliveries.values()) != {Delivery.DELIVERED}, "kept, although all its work is delivered"


def was_warned(story, lane):
    chain = [lane, *lane.descendants()]
    failed = any(each.outcome == "check_failed" for each in chain)
    return failed and any(relative.wave in story.waves_applied for relative in lane.family())


def discard(story, wave):
    lanes = story.lanes_of(wave)
    with story.project.untouched():
        story.pmd("release", wave, "--force")
    doomed = {lane.folder for lane in lanes}
    story.set_aside = {word: lane for word, lane in story.set_aside.items() if lane.folder not in doomed}
    forget(story, lanes)


def forget(story, lanes):
    for lane in lanes:
        lane.released = True
    story.assert_nothing_set_aside_is_lost()
