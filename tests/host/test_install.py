"""Each way to install gives a pmd that runs a wave outside the checkout."""

import shutil
import sys

import pytest

from support.model import say
from support.subject import PMD
from support.toolchain import ROOT


def runs_a_wave_as(box, *program):
    """Run a wave through the commands that pmd prints, and give the first of them."""
    (box.bin / "pmd").unlink(missing_ok=True)
    box.command = list(program)
    started = box.run("dispatch", "w", "a=" + box.model.script(say("it works")).brief).stdout
    next_step = started.partition("Next: ")[2].strip()
    assert "1 completed" in box.shell(next_step).stdout and box.artifact() == "it works"
    return next_step


@pytest.mark.slow
def test_a_download_that_is_not_executable(quick):
    shutil.copyfile(PMD, quick.root / "pmd.py")
    assert runs_a_wave_as(quick, "python3", "../pmd.py").endswith(f"{quick.root}/pmd.py wait w")


@pytest.mark.slow
def test_a_symlink_from_a_dotfiles_repository(quick):
    (quick.bin / "lanes").symlink_to(shutil.copy(PMD, quick.root / "dot files.py"))
    assert runs_a_wave_as(quick, "lanes") == "lanes wait w"


def make_install(box, *variables):
    """Install from a copy that is then deleted, and in which nothing may have been left."""
    source = box.root / "source"
    source.mkdir()
    copies = {shutil.copy(path, source / path.name) for path in (ROOT / "Makefile", PMD)}
    box.call(["make", "-C", source, "install", *variables])
    assert set(source.iterdir()) == copies
    shutil.rmtree(source)


@pytest.mark.slow
def test_a_staged_install_works_where_it_is_unpacked_and_runs_from_cached_bytecode(quick):
    make_install(quick, f"DESTDIR={quick.root}/stage", f"PREFIX={quick.root}/usr")
    prefix = (quick.root / f"stage{quick.root}/usr").rename(quick.root / "usr")
    (quick.bin / "lanes").symlink_to(prefix / "bin/pmd")
    assert runs_a_wave_as(quick, "lanes") == "lanes wait w"
    files = [str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()]
    assert sorted(files) == ["bin/pmd", "share/pmd/pmd.py"] and list(quick.root.glob(".cache/pmd/*"))
    quick.run("setup")
    quick.call([quick.agent / "bin/pmd", "release", "w"])


def test_make_install_replaces_a_link_and_not_the_file_behind_it(lone):
    (lone.root / ".local/bin").mkdir(parents=True)
    (lone.root / ".local/bin/pmd").symlink_to(lone.bin / "pmd")
    make_install(lone)
    assert (lone.bin / "pmd").read_text().count("\n") > 1000 and not (lone.root / ".local/bin/pmd").is_symlink()


@pytest.mark.slow
def test_make_install(box):
    make_install(box, f"PREFIX={box.root}/my prefix")
    assert runs_a_wave_as(box, box.root / "my prefix/bin/pmd") == f"'{box.root}/my prefix/bin/pmd' wait w"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_pip(box, route):
    shutil.copytree(ROOT, box.root / "source", ignore=shutil.ignore_patterns(".tools", ".git", "tests", ".pi"))
    shutil.copy(PMD, box.root / "source/pmd.py")
    pip, offline = [sys.executable, "-m", "pip"], ["--no-build-isolation", "--no-index"]
    if route == "wheel":
        box.call([*pip, "wheel", *offline, "./.packaging"], cwd=box.root / "source")
        [package] = box.root.glob("source/pmd-*.whl")
    else:
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
            box.git(*words, cwd=box.root / "source")
        package = f"git+file://{box.root}/source#subdirectory=.packaging"
    box.call([*pip, "install", *offline, "--target", box.root / "site", package])
    box.env["PYTHONPATH"] = str(box.root / "site")
    assert runs_a_wave_as(box, box.root / "site/bin/pmd") == f"{box.root}/site/bin/pmd wait w"
