"""The launcher runs pmd.py from cached bytecode: never stale code, and whatever has become of the cache."""

import os
import shutil

import pytest

from support import stand_in
from support.sandbox import write
from support.subject import PMD, PYTHON

WATCH_COMPILER = """
import runpy, sys

def watch(event, arguments):
    if event == "compile" and str(arguments[1]).endswith("pmd.py"):
        print("compiled pmd.py", file=sys.stderr)

sys.addaudithook(watch)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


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


def compilations(box, **options):
    """Run the launcher, and give the number of times that it compiled pmd.py."""
    done = box.call([PYTHON, "-ISc", WATCH_COMPILER, *box.command, "--version"], **options)
    assert done.stdout.startswith("pmd ")
    return done.stderr.count("compiled pmd.py")


def cache(box, folder=".cache"):
    [file] = [path for path in (box.root / folder / "pmd").rglob("*") if path.is_file()]
    return file


@pytest.mark.slow
def test_the_source_is_compiled_once_and_nothing_is_left_beside_it(box):
    source = install(box)
    assert [compilations(box) for _ in range(3)] == [1, 0, 0]
    stand_in.install(box)
    assert "| the answer" in box.run("dispatch", "w", "a=Go", "--wait").stdout
    assert os.listdir(source.parent) == ["pmd.py"]
    assert os.listdir(box.agent / "bin") == ["pmd"]


@pytest.mark.slow
def test_the_cache_lies_where_xdg_cache_home_says(box):
    install(box)
    moved = {"XDG_CACHE_HOME": str(box.root / "elsewhere")}
    assert [compilations(box, env=moved) for _ in range(2)] == [1, 0]
    assert not (box.root / ".cache/pmd").exists()
    cache(box, "elsewhere").unlink()
    assert compilations(box, env=moved) == 1


@pytest.mark.slow
def test_an_edit_that_keeps_the_size_and_the_time_is_seen_and_cached_in_its_turn(box):
    source = install(box)
    number = version(box).split()[1]
    nines = "9" * len(number)
    before = source.stat()
    source.write_bytes(source.read_bytes().replace(f'"{number}"'.encode(), f'"{nines}"'.encode()))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size
    assert version(box) == f"pmd {nines}\n"
    assert compilations(box) == 0
    assert cache(box), "the new bytecode takes the place of the old"


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1000],
    "junk": lambda data: b"junk" * 100,
    "another value": lambda data: b"N",
    "zeroed second half": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_cache_is_replaced(box, damage):
    install(box)
    right = version(box)
    cache(box).write_bytes(DAMAGE[damage](cache(box).read_bytes()))
    assert [compilations(box) for _ in range(2)] == [1, 0]
    assert version(box) == right


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_is_done_without_and_leaves_no_litter(box):
    install(box)
    right = version(box, env={"XDG_CACHE_HOME": str(write(box.root / "a file", ""))})
    for _ in range(2):
        assert box.shell(f"ulimit -f 8; {box.command[0]} --version").stdout == right
    assert [compilations(box) for _ in range(2)] == [1, 0]
    assert cache(box)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ['it\'s "odd" ${x}`\\ \n日本語', "/".join(["日本語" * 20] * 3), "__PYTHON__"])
def test_the_source_may_lie_at_an_odd_path(box, folder):
    install(box, folder)
    assert version(box) == version(box, env={"LC_ALL": "C"})
    assert compilations(box) == 0


def test_a_python_at_a_path_with_a_space_still_gives_a_launcher(box):
    (box.root / "my python").symlink_to(os.path.dirname(python := os.path.realpath(PYTHON)))
    box.call([box.root / "my python" / os.path.basename(python), box.bin / "pmd", "setup"])
    box.call([box.agent / "bin/pmd", "status"])


@pytest.mark.slow
def test_modules_in_the_callers_folder_or_on_its_pythonpath_are_not_imported(box):
    install(box)
    write(box.project / "json.py", "raise SystemExit(9)")
    box.run("status", env={"PYTHONPATH": str(box.project)})


@pytest.mark.slow
def test_a_source_that_has_gone_is_named_and_its_cache_is_not_run(box):
    source = install(box)
    version(box)
    shutil.rmtree(source.parent)
    done = box.run("--version", code=2)
    assert str(source) in done.stderr and "setup" in done.stderr and not done.stdout


def test_a_plain_job_loads_none_of_the_modules_that_are_slow_to_import(box):
    install(box)
    stand_in.install(box)
    version(box)
    box.command = [PYTHON, "-IS", "-X", "importtime", *box.command]

    job = [["dispatch", "w", "a=Go"], ["wait", "w"], ["collect", "w"], ["release", "w"]]
    lines = [line for words in job for line in box.run(*words).stderr.splitlines()]

    imported = {line.split()[-1] for line in lines}
    assert "argparse" in imported
    assert not imported & {"annotationlib", "calendar", "inspect", "tempfile"}
