"""A folder's files as plain data: a dict from each name to a File."""

import os
import re
from pathlib import Path
from typing import NamedTuple

PLAIN = "100644"
EXECUTABLE = "100755"
LINK = "120000"


class File(NamedTuple):
    mode: str
    text: str


def read_file(path):
    if path.is_symlink():
        return File(LINK, os.readlink(path))
    mode = EXECUTABLE if path.stat().st_mode & 0o100 else PLAIN
    return File(mode, path.read_bytes().decode("latin-1"))


def write_file(path, file):
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.mode == LINK:
        path.symlink_to(file.text)
        return
    path.write_bytes(file.text.encode("latin-1"))
    if file.mode == EXECUTABLE:
        path.chmod(0o755)


def read_files(folder):
    """Every file, byte for byte, outside git's and pi's own folders."""
    files = {}
    for entry in os.scandir(folder):
        if entry.name in (".git", ".pi"):
            continue
        if entry.is_dir(follow_symlinks=False):
            files |= {f"{entry.name}/{name}": file for name, file in read_files(entry).items()}
        else:
            files[entry.name] = read_file(Path(entry))
    return files


def with_lf(files):
    """The files as git stores them, whatever line endings the checkout has."""
    return {name: File(file.mode, file.text.replace("\r\n", "\n")) for name, file in files.items()}


def with_mixed_line_ends(files):
    """The names of the files that git could not write again as they are."""
    return {name for name, file in files.items() if 0 < file.text.count("\r\n") < file.text.count("\n")}


def only(files, names):
    return {name: file for name, file in files.items() if name in names}


def differing(before, after):
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


def with_changes(files, before, after):
    """The files, with each one that differs between `before` and `after` as it is in `after`."""
    changed = differing(before, after)
    return only(files, files.keys() - changed) | only(after, changed)


def words_in_text(text):
    """Each edit writes a word of its own, by which it can be traced."""
    return set(re.findall(r"edit\d+", text))


def words_in(files):
    return words_in_text(" ".join(file.text for file in files.values()))


def describe(file):
    if file is None:
        return "absent"
    lines = [line for line in file.text.split("\n") if not line.startswith("filler")]
    return f"{file.mode} {lines}"


def assert_same(actual, expected, complaint):
    lines = [
        f"{name}\n     is {describe(actual.get(name))}\n    not {describe(expected.get(name))}"
        for name in differing(actual, expected)
    ]
    if lines:
        raise AssertionError("\n".join([complaint, *lines]))
