"""Chooses the steps of a story, and keeps what they share."""

import json
import random
import shlex
from functools import partial
from typing import NamedTuple

from . import landings, starts, user
from . import lane as lanes
from .files import read_files, words_in, words_in_text
from .plain_git import PlainGit
from .project import Project, choose_settings


class Answer(NamedTuple):
    code: int
    json: dict


class Story:
    def __init__(self, box, seed):
        self.box = box
        self.dice = random.Random(seed)
        self.count = 0
        self.lanes = []
        self.dropped = set()  # words that were rightly taken out of the checkout
        self.set_aside = {}  # words that are in no result, each with the lane whose folder holds it

        settings = choose_settings(self.dice)
        print(f"seed {seed}, with settings {settings}")
        self.project = Project(box, settings)
        self.judge = PlainGit(box.root / "judge")
        lanes.install_pi(box)

    def next_number(self):
        self.count += 1
        return self.count

    def pmd(self, *args, codes=(0,)):
        print("user$ pmd", shlex.join(map(str, args)))
        done = self.box.run(*args, "--json", code=None)
        print(f"  exit {done.returncode}", "".join(done.stderr.splitlines()[:3]))
        assert done.returncode in codes, done.stdout + done.stderr
        answer = Answer(done.returncode, json.loads(done.stdout))
        if args[0] == "apply":
            print(" ", answer.json["lanes"])
        return answer

    def lanes_of(self, wave):
        return [lane for lane in self.lanes if lane.wave == wave]

    def open_lanes(self):
        return [lane for lane in self.lanes if not lane.released]

    def running_lanes(self):
        return [lane for lane in self.lanes if not lane.outcome]

    def waves_where(self, condition):
        """The unreleased waves of which every lane meets the condition."""
        waves = dict.fromkeys(lane.wave for lane in self.open_lanes())
        return [wave for wave in waves if all(map(condition, self.lanes_of(wave)))]

    def assert_nothing_set_aside_is_lost(self):
        """It must be in the checkout, or in the files, the branches or the stash of the lane's folder."""
        for word, lane in self.set_aside.items():
            if word not in self.dropped | words_in(self.project.on_disk()):
                assert word in self.words_in_folder(lane.folder), f"{word}, which only {lane} had, is gone"

    def words_in_folder(self, folder):
        if not folder.exists():
            return set()
        # The project may have moved since the folder borrowed its objects.
        env = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(self.project.git_dir / "objects")}
        in_git = self.box.shell(lanes.SHOW_WHAT_IS_ASIDE, cwd=folder, env=env).stdout
        return words_in(read_files(folder)) | words_in_text(in_git)

    def choices(self):
        """Each kind of step: its weight, its function, and the lanes or waves that it could take now."""
        running = self.running_lanes()
        ready = [lane for lane in self.open_lanes() if is_ready(lane)]
        last = [lane for lane in ready if not lane.successor]
        ready_waves = self.waves_where(is_ready)
        ended_waves = self.waves_where(lambda lane: lane.outcome)
        return [
            (6, starts.finish, sorted({lane.wave for lane in running})),
            (3, lanes.act, running),
            (0.5, starts.kill, running),
            (1.2, starts.continue_from, last),
            (0.8, starts.resume, ready),
            (1.2, starts.check_again, [lane for lane in last if can_be_checked(lane)]),
            (3, landings.apply_lane, [lane for lane in ready if not lane.newest().landed]),
            (1, landings.apply_lane, [lane for lane in ready if lane.newest().landed]),
            (5, landings.apply_wave, [wave for wave in ready_waves if not self.lanes_of(wave)[0].in_applied_wave]),
            (1, landings.apply_wave, ready_waves),
            (2, landings.undo, [lane for lane in last if lane.landed]),
            (2.5, landings.release, ended_waves),
            (0.3, landings.discard, ended_waves),
        ]

    def step(self):
        steps = [partial(user.edit, self), partial(user.use_git, self), partial(starts.dispatch, self)]
        weights = [4, 4, 1 if self.open_lanes() else 8]
        if user.can_move_project(self):
            steps.append(partial(user.move_project, self))
            weights.append(0.4)
        for weight, function, subjects in self.choices():
            if subjects:
                steps.append(partial(function, self, self.dice.choice(subjects)))
                weights.append(weight)
        self.dice.choices(steps, weights)[0]()

    def end(self):
        """Every result must outlast a collection of garbage. Then release what can be, and discard the rest."""
        for wave in sorted({lane.wave for lane in self.running_lanes()}):
            starts.finish(self, wave)
        user.run(self, user.GC)

        for wave in self.waves_where(bool):
            own = [lane for lane in self.lanes_of(wave) if not lane.successor]
            if own:
                answer = self.pmd("collect", wave, *(lane.name for lane in own), codes=(0, 1))
                starts.assert_collected(self, own, answer)
            landings.release(self, wave)
        for wave in self.waves_where(bool):
            landings.discard(self, wave)


def is_ready(lane):
    """It has ended, and so has each lane that `resume` made of it."""
    if lane.released or not lane.outcome:
        return False
    return lane.successor is None or is_ready(lane.successor)


def can_be_checked(lane):
    has_its_folder = not lane.heirs and not any(relative.released for relative in lane.family())
    return has_its_folder and lane.outcome != "aborted" and not lane.ever_landed
