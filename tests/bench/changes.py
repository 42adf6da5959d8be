"""Changes for lanes to make, no two of which touch the same file."""

from .boxes import file_name

EDITED = 5  # files in one change, which also adds one


def change(number):
    first = number * EDITED
    edited = " ".join(file_name(each) for each in range(first, first + EDITED))
    return f"echo more | tee -a {edited} > new{number}.txt"


def changes(count):
    return [change(number) for number in range(count)]


def assert_landed(box, count):
    changed = box.git("status", "--porcelain").splitlines()
    assert len(changed) == count * (EDITED + 1), changed
