"""Random sequences of a user's actions, after each of which every edit must still be somewhere.

An edit puts a unique word on a line of a tracked file, or in a new file. PMD_TEST_SEEDS=200 runs that many
sequences, and a failure prints its steps.
"""

import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.model import bash, say, silence
from support.sandbox import until, write

SEEDS = range(int(os.environ.get("PMD_TEST_SEEDS", "3")))
STEPS = 24
# Few enough for edits to meet. A line gains words and never loses one, so two edits of it conflict.
PLACES = [(name, f"slot{line}") for name in ("one.txt", "sub/two.txt") for line in range(3)]
PLACES += [(name, None) for name in ("new.txt", "sub/deep/new.txt")]
TRACKED = "".join(f"slot{line}\n" + "".join(f"filler {line}.{n}\n" for n in range(8)) for line in range(3))


def words_in(text):
    return set(re.findall(r"edit\d+", text))


@dataclass
class Lane:
    wave: str  # each wave has the one lane, a
    own: str  # its edit
    words: set  # with those of the lanes that it continues
    running: bool


class Story:
    def __init__(self, box, seed):
        self.box, self.dice = box, random.Random(seed)
        self.edits, self.lanes = 0, []
        self.landed = set()  # what the checkout must hold from now on

    def checkout(self):
        return {str(path): path.read_text() for path in self.box.project.rglob("*.txt")}

    def words(self):
        return words_in("".join(self.checkout().values()))

    def edit(self):
        self.edits += 1
        word, (name, slot) = f"edit{self.edits}", self.dice.choice(PLACES)
        if slot:
            return word, f"perl -pi -e 's/^{slot}/{slot} {word}/' {name}"
        return word, f"mkdir -p sub/deep; echo {word} >> {name}"

    def start(self, inherited, *flags):
        (word, line), running = self.edit(), self.dice.random() < 0.3
        line += self.dice.choice(["", "", "; git add -A; git -c user.name=a -c user.email=a@b commit -qm Mine"])
        lane, flags = Lane(f"w{self.edits}", word, inherited | {word}, running), ["--tools", "bash", *flags]
        print(" ", lane, line, *flags)
        script = self.box.dispatch(bash(line), silence() if running else say("Done."), wave=lane.wave, flags=flags)
        self.lanes.append(lane)
        if running:
            until(lambda: len(script.requests) == 2)
        else:
            assert self.box.ended(lane.wave)["outcome"] == "completed"

    def dispatch(self, _):
        self.start(set(), "--worktree")

    def carry_on(self, lane):
        self.start(lane.words, "--from", f"{lane.wave}/a")

    def user_edits(self, _):
        word, line = self.edit()
        line += self.dice.choice(["", "", "; git add -A"])
        print(" ", line)
        self.box.shell(line)
        self.landed.add(word)

    def user_commits(self, _):
        self.box.git("commit", "-qam", "Work", "--allow-empty")

    def apply(self, lane):
        before, index = self.checkout(), self.box.git("ls-files", "--stage")
        flags = ["--allow-conflicts"] * (self.dice.random() < 0.4)
        (result,) = self.box.json("apply", lane.wave, "a", *flags, code=None)["lanes"]
        print(" ", result, *flags)
        assert result["applied"] or (result["conflicts"] and self.checkout() == before)
        assert self.box.git("ls-files", "--stage") == index
        if result["applied"]:
            self.landed |= lane.words
            before = self.checkout()
            self.box.run("apply", lane.wave, "a")
            assert self.checkout() == before

    def git_apply(self, lane):
        if self.box.call(["git", "apply", self.collect(lane)], code=None).returncode == 0:
            self.landed |= lane.words

    def gc(self, _):
        self.box.git("reflog", "expire", "--expire=now", "--all")
        self.box.git("gc", "-q", "--prune=now")

    def kill(self, lane):
        self.box.run("kill", lane.wave)
        lane.running = False

    def release(self, lane):
        self.collect(lane)
        result = self.box.run("release", lane.wave, code=None)
        print(" ", result.stdout, result.stderr)
        if result.returncode:
            assert not lane.words <= self.words() or lane.own not in self.landed, "it was applied"
            return
        self.lanes.remove(lane)
        assert lane.words <= self.words(), "it was released with work that is not in the checkout"

    def discard(self, lane):
        self.box.run("release", lane.wave, "--force")
        self.lanes.remove(lane)

    def collect(self, lane):
        """The lane's patch, which must hold all of its work that the checkout does not."""
        path = self.box.json("collect", lane.wave, code=None)["lanes"][0]["patch"]
        added = "".join(re.findall(r"(?m)^\+.*", Path(path).read_text()))
        assert lane.words <= words_in(added) | self.words()
        return path

    def step(self):
        ended = [lane for lane in self.lanes if not lane.running]
        choices = [(self.dispatch, [None], 6 if len(self.lanes) < 2 else 1), (self.carry_on, ended, 3)]
        choices += [(self.user_edits, [None], 3), (self.user_commits, [None], 1), (self.gc, [None], 2)]
        choices += [(self.apply, ended, 3), (self.git_apply, ended, 2), (self.release, ended, 3)]
        choices += [(self.discard, ended, 1), (self.kill, [lane for lane in self.lanes if lane.running], 4)]
        ((action, lanes, _),) = self.dice.choices(choices, [weight * bool(lanes) for _, lanes, weight in choices])
        self.do(action, self.dice.choice(lanes))

    def do(self, action, lane):
        print(action.__name__, lane.wave if lane else "")
        before = self.checkout()
        action(lane)
        assert self.landed <= self.words()
        assert action in (self.apply, self.git_apply, self.user_edits) or self.checkout() == before


@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_of_the_user_or_of_an_unreleased_lane_is_ever_lost(repo, seed):
    for name in ("one.txt", "sub/two.txt"):
        write(repo.project / name, TRACKED)
    story = Story(repo, seed)
    for _ in range(STEPS):
        story.step()

    for lane in story.dice.sample(story.lanes, len(story.lanes)):
        story.do(story.kill, lane)
        story.do(story.gc, None)
        story.collect(lane)
        repo.git("add", "-A")  # or an untracked file may be in the way
        repo.run("apply", lane.wave, "a", "--allow-conflicts", code=None)
        story.landed |= lane.words
        story.do(story.release, lane)
    assert (repo.files(), repo.git("for-each-ref", "refs/pmd")) == ([], "")
    repo.git("fsck")
