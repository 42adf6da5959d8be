"""Installs what the tests need into .tools, which git ignores. Each step runs only once."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
PI = "@earendil-works/pi-coding-agent"
NEWEST_PI = os.environ.get("PMD_TEST_PI") or "1.12.0"  # a version, or a tag of npm's such as latest
OLDEST_PI = "1.4.0"
PEER = "pi-subagents@0.88.1"
OLDEST_PYTHON = "3.9"  # must run pmd.py, and nothing else here
NODE = (ROOT / ".node-version").read_text().strip()
TEST_PACKAGES = ["pytest==9.2.0", "pytest-xdist==3.9.0", "hatchling==1.33.0"]
LINT_PACKAGES = ["ruff==0.17.8", "mypy==2.5.0"]
ESLINT_PACKAGES = ["eslint@10.17.0", "@eslint/js@10.0.1"]


def output_of(*argv):
    """A command's stdout, or "" if it fails."""
    try:
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        return ""


def version_of(text):
    return tuple(int(part) for part in text.lstrip("v").split(".") if part.isdigit())


def once(folder, wanted, *commands):
    """Fill a folder by running commands, unless it already holds what is wanted. Other workers wait meanwhile."""
    stamp = folder / ".installed"
    folder.parent.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {wanted}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            for argv in commands:
                subprocess.run([*map(str, argv)], check=True, stdout=sys.stderr)
            stamp.write_text(wanted)
    return folder


def from_conda_forge(name, package, need):
    """The path of a program that this machine lacks. `need` tells a user without micromamba what to install."""
    folder = TOOLS / name
    if not (folder / ".installed").exists() and not shutil.which("micromamba"):
        sys.exit(f"{need}. Install micromamba, which can fetch it.")
    create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package]
    return once(folder, package, create) / "bin" / name


def node():
    """The path of a Node that is new enough: this machine's, or else conda-forge's."""
    if version_of(output_of("node", "--version")) >= version_of(NODE):
        return Path(output_of("node", "-p", "process.execPath"))
    return from_conda_forge("node", f"nodejs={NODE}", need=f"The tests need Node {NODE}")


def npm(*words):
    """The command line of an npm that runs on that Node."""
    return ["env", f"PATH={node().parent}{os.pathsep}{os.environ['PATH']}", "npm", *words]


def npm_package(name, *packages):
    folder = TOOLS / name
    flags = ["--no-audit", "--no-fund", "--ignore-scripts", "--legacy-peer-deps"]
    return once(folder, " ".join(packages), npm("install", "--prefix", folder, *flags, *packages))


def pi_version(tag):
    """The version that a tag stands for today, so that an older install of it is not reused."""
    if tag[0].isdigit():
        return tag
    return output_of(*npm("view", f"{PI}@{tag}", "version")) or sys.exit(f"npm knows no {PI}@{tag}.")


def pi(version=NEWEST_PI):
    folder = npm_package(f"pi-{version}", f"{PI}@{version}")
    return folder / "node_modules/.bin/pi"


def peer():
    return npm_package("peer", PEER) / "node_modules/pi-subagents"


def eslint():
    return npm_package("eslint", *ESLINT_PACKAGES) / "node_modules/eslint/bin/eslint.js"


def oldest_python():
    """The path of the oldest Python that pmd supports: this machine's, or else conda-forge's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for candidate in [f"python{OLDEST_PYTHON}", *pyenv.glob(f"versions/{OLDEST_PYTHON}.*/bin/python")]:
        if path := output_of(candidate, "-c", "import sys; print(sys.executable)"):
            return Path(path)
    return from_conda_forge("python3", f"python={OLDEST_PYTHON}", need=f"`make test-all` needs Python {OLDEST_PYTHON}")


def venv(name, packages):
    """The bin folder of a virtual environment with these packages."""
    folder = TOOLS / name
    install = [folder / "bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    wanted = f"{' '.join(packages)} on Python {platform.python_version()}"
    once(folder, wanted, [sys.executable, "-m", "venv", folder], install + packages)
    return folder / "bin"


def program(name):
    """The path of a program: this machine's, or else conda-forge's."""
    found = shutil.which(name)
    if found:
        return Path(found)
    return from_conda_forge(name, name, need=f"This test needs {name}")


def git_with_reftable():
    """The path of a git that can keep refs in a reftable: this machine's, or else conda-forge's."""
    version = output_of("git", "--version").split()[2]
    if version_of(version) >= (2, 45):
        return Path(shutil.which("git"))
    return from_conda_forge("git", "git>=2.45", need="This test needs git 2.45 or newer")
