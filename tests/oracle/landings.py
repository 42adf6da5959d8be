"""`apply`, `apply --undo` and `release`, each with what must hold after it."""

from . import contract, edits, starts, user
from .contract import Delivery, Ruling
from .files import LINK, assert_same, differing, only, with_changes, with_lf, with_mixed_line_ends, words_in
from .lane import Effect, free_name

REFUSED = (Ruling.CONFLICTS, Ruling.RED, Ruling.HELD_BACK)


class Landing:
    """One call that may change the checkout, and plain git's idea of where it should end."""

    def __init__(self, story, lanes, wave, *args):
        self.story = story
        self.lanes = lanes
        self.before = story.project.on_disk()
        self.tracked = story.project.tracked()
        self.mixed = with_mixed_line_ends(self.before)
        self.ours = story.project.snapshot(also=contract.paths_of(lanes))
        self.expected = self.ours  # None once the contract no longer fixes it
        self.effects = {}  # by lane, as far as it does

        with story.project.git_untouched():
            self.answer = story.pmd("apply", wave, *args, codes=(0, 1))
        self.after = story.project.on_disk()
        self.reports = {(each.get("wave", wave), each["name"]): each for each in self.answer.json["lanes"]}

    def report(self, lane):
        return self.reports.get((lane.wave, lane.name), {})

    def applied(self, lane):
        return self.report(lane).get("applied", False)

    def rejected(self, lane):
        """Whether it was left out for something that the lane can mend. It cannot see an ignored file, for one."""
        report = self.report(lane)
        mendable = self.story.project.snapshot().keys() - self.mixed
        blocked = self.before.keys() & report.get("blocked", [])  # any other came with a lane of the same call
        if self.applied(lane) or not mendable.issuperset(blocked):
            return False
        return "conflicts" in report or "checkOutput" in report

    def effect(self, lane):
        if list(filter(self.applied, self.lanes)) == [lane]:
            before = with_lf(self.before)
            after = with_lf(self.after)
            return Effect(with_changes(self.ours, after, before), with_changes(self.ours, before, after))
        return self.effects.get(lane)

    def judge_lane(self, lane, named, checked):
        """Hold pmd's report on the next lane against git's merge, and give the ruling."""
        if self.expected is None:
            return Ruling.EITHER
        if lane.successor and not self.report(lane):
            delivery = contract.delivery(self.story.judge, lane, self.expected)
            assert delivery is not Delivery.MISSING, f"pmd says nothing of {lane}, whose work the checkout lacks"
            return Ruling.EITHER

        merge = contract.merge_of(self.story.judge, lane, self.expected)
        if merge is None:
            if self.applied(lane):
                self.expected = None
            return Ruling.EITHER

        ruling = contract.ruling_on_merge(merge, self.expected, {*self.tracked, *lane.start} - self.mixed, checked)
        if not named:
            ruling = contract.ruling_if_not_named(lane, ruling)
        if merge.conflicts and (lane.landed or contract.has_landed_relative(lane)):
            ruling = Ruling.EITHER  # work that was reworded may be reported as applied
        self.assert_obeys(lane, ruling)

        if self.applied(lane) and not merge.conflicts:
            self.effects[lane] = Effect(self.expected, merge.files)
            self.expected = merge.files
        return ruling

    def assert_obeys(self, lane, ruling):
        complaint = f"{lane}: {ruling.value}, but pmd says {self.report(lane)}"
        if ruling is Ruling.LANDS:
            assert self.applied(lane), complaint
        if ruling in REFUSED:
            assert not self.applied(lane), complaint
            assert self.answer.code == 1, complaint
        if ruling is Ruling.RED:
            assert "checkOutput" in self.report(lane), complaint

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
        """The expected files. Those that changed keep their line endings, and new ones get git's."""
        files = dict(self.expected)
        if "autocrlf" in self.story.project.settings:
            for name, file in only(files, changed).items():
                has_lf = name in self.before and "\r\n" not in self.before[name].text
                if file.mode != LINK and not name.endswith(".bin") and not has_lf:
                    files[name] = file._replace(text=file.text.replace("\n", "\r\n"))
        return files


def note_results(landing):
    story = landing.story
    for lane in landing.lanes:
        if landing.applied(lane):
            effect = landing.effect(lane)
            lane.effect = contract.joint_effect(story.judge, lane.effect, effect) if lane.landed else effect
            lane.landed = True
            lane.ever_landed = True
            lane.rejected_on = None
        elif landing.rejected(lane) and not any(each.landed for each in (lane, *lane.descendants())):
            lane.rejected_on = story.project.branch()


def removed_by(lanes):
    return {word for lane in lanes for word in lane.removed}


def apply_lane(story, named):
    lane = named.newest()
    flags = story.dice.choice([[], [], [], ["--no-check"]])
    parts = named.parts()
    landing = Landing(story, parts, named.wave, named.name, *flags)

    rulings = [landing.judge_lane(part, named=True, checked=bool(lane.check) and not flags) for part in parts]
    landing.assert_files(may_remove=removed_by(parts))
    if set(rulings) == {Ruling.LANDS} and lane.tidy:
        assert landing.answer.code == 0
    note_results(landing)

    if rulings[-1] is Ruling.CONFLICTS and story.dice.random() < 0.4:
        apply_with_markers(story, lane)


def apply_with_markers(story, lane):
    """The user then resolves them, has pmd take them out, or throws them away."""
    landing = Landing(story, [lane], lane.wave, lane.name, "--allow-conflicts")
    merge = contract.merge_of(story.judge, lane, landing.ours)
    if landing.applied(lane):
        landing.expected = None
        missing = words_in(only(merge.files, edits.movable(merge.files))) - words_in(landing.after)
        assert not missing, f"the markers do not show {missing}"

    landing.assert_files(may_remove=lane.removed)
    assert landing.answer.code == 1
    note_results(landing)

    sequel = story.dice.choice(["resolve", "undo", "throw away"]) if landing.applied(lane) else "resolve"
    if sequel == "undo":
        undo(story, lane)
    elif sequel == "throw away":
        user.put_back(story, landing.before)
    user.run(story, edits.RESOLVE)


def apply_wave(story, wave):
    newest = [lane.newest() for lane in story.lanes_of(wave)]
    completed = [lane for lane in newest if lane.outcome == "completed"]
    parts = [part for lane in story.lanes_of(wave) for part in lane.parts() if part.successor or part in completed]
    landing = Landing(story, parts, wave)
    for lane in story.lanes_of(wave):
        lane.in_applied_wave = True

    rulings = {lane: landing.judge_lane(lane, named=False, checked=bool(lane.check)) for lane in parts}
    landing.assert_files(may_remove=removed_by(parts))
    assert not any(landing.applied(lane) for lane in newest if lane not in completed), "a suspect lane landed"
    if all(rulings.get(lane) is Ruling.LANDS for lane in (*parts, *newest)):
        assert landing.answer.code == 0
    note_results(landing)

    sent_back = [lane for lane in completed if rulings[lane] in (Ruling.CONFLICTS, Ruling.RED)]
    if sent_back and newest == story.lanes_of(wave) and story.dice.random() < 0.7:
        starts.resume_wave(story, sent_back, wave)


def undo(story, lane):
    landing = Landing(story, [lane], lane.wave, lane.name, "--undo")
    succeeded = landing.answer.code == 0

    if lane.effect:
        merge = contract.reversal(story.judge, lane.effect, landing.ours)
        may_change = {*landing.tracked, *contract.paths_of([lane])} - landing.mixed
        ruling = contract.ruling_on_merge(merge, landing.ours, may_change, checked=False)
        assert ruling is Ruling.EITHER or succeeded == (ruling is Ruling.LANDS), f"undoing {lane}: {ruling.value}"
        if succeeded:
            landing.expected = merge.files
    elif succeeded:
        landing.expected = None

    landing.assert_files(may_remove=words_in(lane.result) - words_in(lane.start))
    if succeeded:
        lane.landed = False
        lane.effect = None
        lane.rejected_on = None


def release(story, wave):
    lanes = story.lanes_of(wave)
    relatives = [relative for lane in lanes for relative in lane.family()]
    ours = story.project.snapshot(also=contract.paths_of(relatives))
    deliveries = {lane: contract.delivery(story.judge, lane, ours) for lane in lanes}
    with story.project.untouched():
        answer = story.pmd("release", wave, codes=(0, 1, 2))

    if answer.code == 0:
        # The work of a lane that failed its check may go, once `apply` has said so.
        missing = [str(lane) for lane in lanes if deliveries[lane] is Delivery.MISSING and not was_warned(lane)]
        assert not missing, f"released, although the checkout lacks the work of {missing}"
        forget(story, lanes)
        return

    story.assert_nothing_set_aside_is_lost()
    if all(relative.tidy and relative.outcome for relative in relatives):
        assert set(deliveries.values()) != {Delivery.DELIVERED}, "kept, although all its work is delivered"


def was_warned(lane):
    chain = [lane, *lane.descendants()]
    failed = any(each.outcome == "check_failed" for each in chain)
    return failed and any(relative.in_applied_wave for relative in lane.family())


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
        free_name(story.box, lane)
    story.assert_nothing_set_aside_is_lost()
