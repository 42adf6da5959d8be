"""The launcher runs pmd.py from cached bytecode: never stale code, and whatever has become of the cache."""

import os
import shutil
import sys

import pytest

from support import stand_in
from support.sandbox import write
from support.subject import PMD


def install(box, folder="download"):
    """Set pmd up from a download, call it through the launcher from now on, and give the download."""
    source = write(box.root / folder / "pmd.py", PMD.read_bytes())
    box.call(["python3", source, "setup"])
    box.command = [box.agent / "bin/pmd"]
    return source


def version(box, **options):
    done = box.run("--version", **options)
    assert not done.stderr
    return done.stdout


def cache(box):
    [file] = box.root.glob(".cache/pmd/*")
    return file


def test_the_source_is_compiled_once_and_nothing_is_left_beside_it(box):
    source = install(box)
    first, written = version(box), cache(box).stat()
    assert version(box) == first and cache(box).stat().st_ino == written.st_ino
    stand_in.install(box)
    assert "| the answer" in box.run("dispatch", "w", "a=Go", "--wait").stdout
    assert os.listdir(source.parent) == ["pmd.py"] and os.listdir(box.agent / "bin") == ["pmd"]


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(box):
    source = install(box)
    number, before = version(box).split()[1], source.stat()
    source.write_bytes(source.read_bytes().replace(f'"{number}"'.encode(), b'"%s"' % (b"9" * len(number))))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size and version(box) == f"pmd {'9' * len(number)}\n"
    assert cache(box)


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1000],
    "junk": lambda data: b"junk" * 100,
    "another value": lambda data: b"N",
    "zeroed end": lambda data: data[:-4096] + bytes(4096),
    "altered code": lambda data: b"XXXX".join(data.rsplit(b"pmd ", 1)).replace(b"\x04pmd ", b"\x04XXXX"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_cache_is_replaced(box, damage):
    install(box)
    right, damaged = version(box), DAMAGE[damage](cache(box).read_bytes())
    cache(box).write_bytes(damaged)
    assert version(box) == right and cache(box).read_bytes() != damaged


def test_a_cache_that_cannot_be_written_is_done_without_and_leaves_no_litter(box):
    install(box)
    right = version(box, env={"XDG_CACHE_HOME": str(write(box.root / "a file", ""))})
    for _ in range(2):
        assert box.shell(f"ulimit -f 8; {box.command[0]} --version").stdout == right
    assert version(box) == right and cache(box).stat().st_size > PMD.stat().st_size


@pytest.mark.parametrize("folder", ['it\'s "odd" ${x}`\\ \n日本語', "/".join(["日本語" * 20] * 3), "__PYTHON__"])
def test_the_source_may_lie_at_an_odd_path(box, folder):
    install(box, folder)
    assert version(box) == version(box, env={"LC_ALL": "C"}) and cache(box)


def test_a_python_at_a_path_with_a_space_still_gives_a_launcher(box):
    (box.root / "my python").symlink_to(os.path.dirname(python := os.path.realpath(sys.executable)))
    box.call([box.root / "my python" / os.path.basename(python), box.bin / "pmd", "setup"])
    box.call([box.agent / "bin/pmd", "status"])


def test_modules_in_the_callers_folder_or_on_its_pythonpath_are_not_imported(box):
    install(box)
    write(box.project / "json.py", "raise SystemExit(9)")
    box.run("status", env={"PYTHONPATH": str(box.project)})


def test_a_source_that_has_gone_is_named_and_its_cache_is_not_run(box):
    source = install(box)
    version(box)
    shutil.rmtree(source.parent)
    done = box.run("--version", code=2)
    assert str(source) in done.stderr and "setup" in done.stderr and not done.stdout
