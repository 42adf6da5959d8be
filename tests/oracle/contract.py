"""What pmd must do with a lane's work, given plain git's merges. Where the contract allows either, so does this."""

from enum import Enum

from .files import differing, only

# Red with two claims, and while the story makes it flaky.
CHECK = 'test ! -e "$HOME/flaky" && test "$(ls | grep -c claim$)" -le 1'


class Delivery(Enum):
    DELIVERED = "delivered"
    MISSING = "missing"
    UNCLEAR = "unclear"


class Ruling(Enum):
    LANDS = "it must land"
    CONFLICTS = "it conflicts"
    RED = "it turns the check red"
    HELD_BACK = "it lands only if it is named"
    EITHER = "it may land or not"


def is_green(files):
    return sum(name.endswith(".claim") for name in files) <= 1


def paths_of(lanes):
    """These files count as the checkout's even if git ignores them."""
    names = {name for lane in lanes for name in (*lane.start, *lane.result)}
    return names | {name for lane in lanes if lane.effect for name in differing(*lane.effect)}


def has_landed_relative(lane):
    return any(relative.ever_landed for relative in lane.family() if relative is not lane)


def merge_of(judge, lane, ours):
    """The lane's work merged into these files, or None if the contract does not fix the merge."""
    if not lane.exact:
        return None
    if lane.carried == lane.start or not has_landed_relative(lane):
        return judge.merge(lane.start, ours, lane.result)

    inherited = judge.merge(lane.start, ours, lane.carried)
    if inherited.conflicts or inherited.clean_changes:
        return None
    return judge.merge(lane.carried, ours, lane.result)


def reversal(judge, effect, ours):
    """The merge that takes out of these files what an apply changed."""
    return judge.merge(effect.after, ours, effect.before)


def joint_effect(judge, earlier, later):
    """Of landing a lane twice, or None if the contract does not fix it."""
    if not earlier or not later:
        return None
    without = reversal(judge, earlier, later.before)
    return None if without.conflicts else later._replace(before=without.files)


def sees_the_checkout(source, branch):
    """Whether a continuation starts from the checkout, rather than from its source's own snapshot."""
    return branch in (source.branch, source.rejected_on)


def own_delivery(judge, lane, ours):
    merge = merge_of(judge, lane, ours)
    if merge is None:
        return Delivery.UNCLEAR
    if not merge.conflicts:
        return Delivery.MISSING if merge.clean_changes else Delivery.DELIVERED
    if not lane.landed or any(name in merge.files for name in merge.clean_changes):
        return Delivery.MISSING
    if not lane.effect:
        return Delivery.UNCLEAR
    if only(ours, merge.conflicts) == only(lane.effect.before, merge.conflicts):  # the markers were thrown away
        return Delivery.MISSING
    # The old name of a rename that conflicts looks like a clean deletion.
    return Delivery.UNCLEAR if merge.clean_changes else Delivery.DELIVERED


def delivery(judge, lane, ours):
    """Whether the checkout has the lane's work, perhaps through a continuation."""
    own = own_delivery(judge, lane, ours)
    if own is not Delivery.MISSING:
        return own
    for heir in lane.descendants():
        if heir.ever_landed or heir.released or own_delivery(judge, heir, ours) is not Delivery.MISSING:
            return Delivery.UNCLEAR
    return Delivery.MISSING


def overwrites_protected(merge, ours, may_change):
    """pmd may refuse to write a file with mixed line ends, or an untracked one into which git follows a rename."""
    return any(name in ours and name not in may_change for name in merge.clean_changes)


def ruling_on_merge(merge, ours, may_change, checked):
    if merge.conflicts:
        return Ruling.CONFLICTS
    if not merge.clean_changes or overwrites_protected(merge, ours, may_change):
        return Ruling.EITHER
    if checked and not is_green(merge.files):
        return Ruling.RED if is_green(ours) else Ruling.EITHER
    return Ruling.LANDS


def ruling_if_not_named(lane, ruling):
    """`apply WAVE` is more careful than `apply WAVE LANE`."""
    if ruling is Ruling.EITHER:
        return ruling
    if lane.landed:
        return Ruling.HELD_BACK if ruling is Ruling.LANDS and not lane.heirs else Ruling.EITHER
    if lane.partial and not lane.heirs:
        return Ruling.HELD_BACK
    if lane.ever_landed or has_landed_relative(lane) or not lane.tidy:
        return Ruling.EITHER
    return ruling
