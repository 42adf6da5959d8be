"""What a user or a lane does to files. Each edit is given the files that are there, and gives a shell command."""

import posixpath

from .files import LINK

SLOTS = 3  # few enough for edits to meet, and far enough apart for git to merge different ones
RESOLVE = r"grep -rl '^<<<<<<<' * .gitignore | while read -r f; do perl -ni -e 'print unless /^[<=>|]{7}/' $f; done"


def text_with_slots(mark):
    """The mark makes the text unlike any other, so that git sees only real renames."""
    lines = []
    for slot in range(SLOTS):
        lines.append(f"slot{slot}")
        lines += [f"filler {mark} {slot}.{number}" for number in range(4)]
    return "\n".join(lines) + "\n"


def movable(files):
    """The others have attributes, which go by their names."""
    return sorted(name for name in files if name.endswith(".txt"))


def folders(files):
    return sorted({posixpath.dirname(name) for name in movable(files)} - {""})


def change_line(dice, files, number):
    names = sorted(name for name, file in files.items() if file.mode != LINK and "slot0" in file.text)
    slot = f"slot{dice.randrange(SLOTS)}"
    return f"perl -pi -e 's/^{slot}/{slot} edit{number}/' {dice.choice(names)}"


def add_file(dice, files, number):
    folder = dice.choice(["", "fresh", *folders(files)])
    name = posixpath.join(folder, "new.txt")
    if name in files:
        name = posixpath.join(folder, f"new{number}.txt")
    return f"mkdir -p ./{folder}; printf 'slot0 edit{number}\\nslot1\\nslot2\\nfiller %050d\\n' {number} > {name}"


def move_file(dice, files, number):
    folder = dice.choice([".", *folders(files)])
    return f"mv {dice.choice(movable(files))} {folder}/moved{number}.txt"


def move_folder(dice, files, number):
    return f"mv {dice.choice(folders(files))} folder{number}"


def delete_file(dice, files, _):
    return f"rm {dice.choice(movable(files))}"


def add_link(dice, files, number):
    return f"ln -s {dice.choice(movable(files) + folders(files))} link{number}"


def make_executable(dice, files, _):
    return f"chmod +x {dice.choice(movable(files))}"


def ignore_more(_dice, _files, number):
    return f"echo '*.tmp{number}' >> .gitignore"


def stop_ignoring_the_secret(*_):
    return "perl -ni -e 'print unless /^.env/' .gitignore"


WEIGHTS = {
    change_line: 12,
    add_file: 4,
    move_file: 2,
    move_folder: 1,
    delete_file: 1,
    add_link: 1,
    make_executable: 1,
    ignore_more: 1,
    stop_ignoring_the_secret: 1,
}


def weighted_choice(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def random_edit(dice, files, number):
    if not folders(files):
        return add_file(dice, files, number)
    return weighted_choice(dice, WEIGHTS)(dice, files, number)
