"""A lane that the story steers: its pi only waits, while the story runs commands in its folder and environment."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from support import stand_in

from . import edits
from .files import differing, only, read_files, with_changes, with_lf, words_in

WAIT_FOR_THE_STORY = """
stem="$HOME/lanes/$(basename "$2" .session.jsonl)"
export -p > "$stem.env"
pwd > "$stem.new"
mv "$stem.new" "$stem.folder"
until [ -e "$stem.done" ]; do sleep 0.1; done
"""
COMMIT_ALL = "git add -A; git commit -q --allow-empty -m Mine"
# None of these changes the lane's work.
GIT_COMMANDS = [
    COMMIT_ALL,
    COMMIT_ALL,
    f"{COMMIT_ALL}; git reset -q HEAD~1",
    f"{COMMIT_ALL}; echo oops > oops; {COMMIT_ALL}; git reset -q --hard HEAD~1",
    "echo oops > oops; git stash -qu; git stash pop -q; rm oops",
    "git checkout -qb work{number}",
    "git gc -q --prune=now",
]
DEPARTURES = ["git checkout -qf -b fix origin/main", "git reset -q --hard origin/main"]
REBASE = f"{COMMIT_ALL}; git rebase -q origin/main"
SET_ASIDE = [
    "echo edit{number} > aside; git stash push -qu -- aside",
    "git checkout -qb side{number}; echo edit{number} > aside; git add aside; git commit -qm Side aside;"
    " git checkout -q -",
]
SHOW_WHAT_IS_ASIDE = """
git for-each-ref --format='%(objectname):aside' | git cat-file --batch
git stash list --format='%H^3:aside' | git cat-file --batch
"""


class Effect(NamedTuple):
    """The checkout on both sides of a lane's landing."""

    before: dict
    after: dict


@dataclass(eq=False)
class Lane:
    wave: str
    name: str
    folder: Path
    branch: str  # of the checkout, when `start` was taken
    check: str | None
    start: dict  # the snapshot
    carried: dict  # the snapshot, with its source's work
    result: dict
    source: Lane | None = None
    heirs: list = field(default_factory=list)  # its continuations
    successor: Lane | None = None  # the one among them that `resume` made
    outcome: str | None = None
    removed: set = field(default_factory=set)  # the words that it, or its source, deleted

    exact: bool = True  # the contract leaves one possible result
    tidy: bool = True  # its folder holds nothing else that pmd may want to keep
    partial: bool = False
    moved: bool = False  # to another commit
    has_committed: bool = False

    landed: bool = False  # by apply, with no --undo since
    effect: Effect | None = None  # of that, if it is known
    ever_landed: bool = False
    in_applied_wave: bool = False  # `apply WAVE` has run, whatever became of this lane
    rejected_on: str | None = None  # the branch on which apply left it out, for a conflict or a red check
    released: bool = False

    def __str__(self):
        return f"{self.wave}/{self.name}"

    def newest(self):
        return self.successor.newest() if self.successor else self

    def parts(self):
        """What `apply` takes under its name: each lane in its row of successors that has landed, and the newest."""
        if not self.successor:
            return [self]
        if self.landed:
            return [self, *self.successor.parts()]
        return self.successor.parts()

    def descendants(self):
        return [lane for heir in self.heirs for lane in (heir, *heir.descendants())]

    def family(self):
        return self.source.family() if self.source else [self, *self.descendants()]


def install_pi(box):
    (box.root / "lanes").mkdir()
    stand_in.install(box, work=WAIT_FOR_THE_STORY)


def signal_file(box, wave, name, kind):
    return box.root / f"lanes/{wave}-{name}.{kind}"


def free_name(box, lane):
    """`resume` may give the name of a released wave to a new one."""
    for kind in ("folder", "done"):
        signal_file(box, lane.wave, lane.name, kind).unlink(missing_ok=True)
    lane.wave += " (released)"


def project_files(folder, start):
    """A lane's files, without the submodule, the build output and a mere copy of the secret."""
    files = with_lf(read_files(folder))
    extras = {name for name in files if name.startswith(("lib/", "build/")) or name == ".env"}
    return only(files, files.keys() - (extras - start.keys()))


def run(story, lane, line):
    print(f"{lane}$ {line}")
    environment = signal_file(story.box, lane.wave, lane.name, "env")
    with story.project.untouched():
        story.box.call(["sh", "-ec", f". {environment}; {line}"], cwd=lane.folder)


def work(story, lane, line):
    """Run a command whose every change belongs in the result."""
    before = project_files(lane.folder, lane.start)
    run(story, lane, line)
    after = project_files(lane.folder, lane.start)

    # On another commit, a file may lack edits of the user's. They must survive, but the contract does not say how.
    if any(before.get(name) != lane.result.get(name) for name in differing(before, after)):
        lane.exact = False
    lane.result = with_changes(lane.result, before, after)
    lane.removed |= words_in(before) - words_in(after)


def edit(story, lane):
    files = project_files(lane.folder, lane.start)
    work(story, lane, edits.random_edit(story.dice, files, story.next_number()))


def claim(story, lane):
    """Passes the check alone, and fails it beside another lane's claim."""
    number = story.next_number()
    work(story, lane, f"echo edit{number} > {number}.claim")


def use_git(story, lane):
    line = story.dice.choice(GIT_COMMANDS).format(number=story.next_number())
    run(story, lane, line)
    lane.has_committed |= COMMIT_ALL in line
    if ".env" not in lane.start and ".env" not in lane.result[".gitignore"].text:
        lane.tidy = False  # git may have written the copy of the secret anew, which looks like an edit


def move_to_another_commit(story, lane):
    if lane.source or lane.moved:
        return
    lane.moved = True
    untouched = lane.result == lane.start and lane.tidy
    run(story, lane, story.dice.choice(DEPARTURES) if untouched else REBASE)
    if untouched and lane.has_committed:  # even an empty commit on the branch that it left may count as work
        lane.tidy = False


def set_aside(story, lane):
    number = story.next_number()
    run(story, lane, story.dice.choice(SET_ASIDE).format(number=number))
    lane.tidy = False
    story.set_aside[f"edit{number}"] = lane


def build(story, lane):
    run(story, lane, "mkdir -p build; echo output > build/out.o")
    lane.tidy = False


def move_into_ignored_folder(story, lane):
    files = project_files(lane.folder, lane.start)
    if not edits.movable(files):
        return
    name = story.dice.choice(edits.movable(files))
    work(story, lane, f"mkdir -p build; mv {name} build/kept{story.next_number()}")
    lane.exact = False
    lane.tidy = False
    story.set_aside |= dict.fromkeys(words_in(only(files, [name])), lane)


def edit_submodule(story, lane):
    if "submodule" not in story.project.settings:
        return
    number = story.next_number()
    run(story, lane, f"echo edit{number} >> lib/code.c")
    lane.tidy = False
    lane.partial = True
    story.set_aside[f"edit{number}"] = lane


WEIGHTS = {
    edit: 30,
    use_git: 10,
    move_to_another_commit: 4,
    set_aside: 2,
    build: 1,
    move_into_ignored_folder: 1,
    edit_submodule: 1,
}


def act(story, lane):
    # With submodule.recurse, the lane's own `git reset --hard` would discard its edit of the submodule.
    if any(relative.partial for relative in lane.family()):
        edit(story, lane)
    else:
        edits.weighted_choice(story.dice, WEIGHTS)(story, lane)
