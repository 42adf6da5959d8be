"""What the user does between pmd's commands."""

from .edits import random_edit, weighted_choice
from .files import differing, words_in, write_file
from .starts import kill

COMMIT_ALL = "git add -A; git commit -q --allow-empty -m Work"
GC = "git reflog expire --expire=now --all; git gc -q --prune=now"
GIT_COMMANDS = {
    "git add -A": 2,
    COMMIT_ALL: 3,
    "git commit -qa --allow-empty -m Work": 1,
    "git stash -q": 1,
    "git stash -qu": 1,
    "git stash pop -q || git reset -q --hard": 2,
    "git restore .": 2,
    "git reset -q --hard; git clean -qfd": 2,
    "git checkout -qB other": 2,
    f"{COMMIT_ALL}; git checkout -q main": 2,
    GC: 2,
}


def run(story, line):
    print(f"user$ {line}")
    before = words_in(story.project.on_disk())
    story.project.shell(line)
    story.dropped |= before - words_in(story.project.on_disk())


def put_back(story, earlier):
    """Make the checkout's files what they were."""
    now = story.project.on_disk()
    names = differing(now, earlier)
    print("user puts back", *names)
    for name in names:
        path = story.box.project / name
        path.unlink(missing_ok=True)
        if name in earlier:
            write_file(path, earlier[name])
    story.dropped |= words_in(now) - words_in(earlier)


def edit(story):
    run(story, random_edit(story.dice, story.project.snapshot(), story.next_number()))


def use_git(story):
    run(story, weighted_choice(story.dice, GIT_COMMANDS))


def can_move_project(story):
    """Git itself cannot move a linked worktree that has a submodule."""
    return not {"linked", "submodule"} <= set(story.project.settings)


def move_project(story):
    box = story.box
    place = box.root / f"project{story.next_number()}"
    print(f"user$ mv {box.project.name} {place.name}")
    box.project = box.project.rename(place)
    if "linked" in story.project.settings:
        story.project.git("worktree", "repair")

    for lane in story.running_lanes():
        kill(story, lane)
