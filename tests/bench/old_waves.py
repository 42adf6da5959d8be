"""The commands in a work directory that is full of waves which nobody released."""

from support.model import bash, fail, say

from .boxes import commit_files, discard_waves, installed, lane_words, wait_for
from .timing import ANSWERS, print_row, print_table, time_pmd


def seed_files(box):
    """The files of a real wave, by name."""
    box.run("dispatch", "seed", "a=hello", "b=hello", "--wait", "60")
    files = {path.name: path.read_bytes() for path in box.work.glob("seed[-.]*")}
    box.run("release", "seed")
    return files


def copy_seed(box, seed, count):
    for number in range(count):
        wave = f"w{number}"
        for name, content in seed.items():
            renamed = content.replace(b'"seed"', f'"{wave}"'.encode())
            (box.work / name.replace("seed", wave)).write_bytes(renamed)


def print_one_more_wave(box):
    scripts = [box.model.script(bash("echo text > new.txt"), say("ok")), box.model.script(fail(401))]
    lanes = lane_words(script.brief for script in scripts)
    print_row("dispatch --worktree", time_pmd(box, "dispatch", "new", *lanes, "--worktree", "--tools", "bash"))
    wait_for(box, "new")

    for command in ("collect new", "apply new", "resume new --json"):
        print_row(command, time_pmd(box, *command.split(), codes=ANSWERS))
    discard_waves(box, "new*")


def old_waves(rounds=1, sizes=(50, 500, 5000)):
    """The commands among N old waves."""
    with installed() as box:
        seed = seed_files(box)
        commit_files(box, 10)

        for size in sorted(sizes):
            copy_seed(box, seed, size)
            print_table(box, f"{size} old waves of 2 lanes", ["status", "status --line", "status w0"], rounds)
            if size == max(sizes):
                print_one_more_wave(box)
            print_row("release --all", time_pmd(box, "release", "--all"))
            assert not box.files()
