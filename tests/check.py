"""`make lint`, `make test` and `make test-all`: install the tools, then run them."""

import os
import runpy
import subprocess
import sys

from support import toolchain

NONE_SELECTED = 5  # pytest's exit code
WORKERS = min(2 * os.cpu_count(), 12)  # tests spend about half of their time waiting
QUICK = ["-m", "not slow and not crowd", "-n", WORKERS]
ALL_BUT_CROWDS = ["-m", "not crowd", "-n", WORKERS]
CROWDS = ["-m", "crowd"]


def run(*argv, tolerated=0):
    """Run a tool, and exit if it fails. Gives its exit code."""
    code = subprocess.run([*map(str, argv)], cwd=toolchain.ROOT, check=False).returncode
    if code not in (0, tolerated):
        sys.exit(1)
    return code


def lint():
    *_, newest_python = toolchain.pythons().values()
    tools = toolchain.venv("lint", newest_python, toolchain.LINT_PACKAGES)
    run(tools / "ruff", "check", ".")
    run(tools / "ruff", "format", "--check", ".")
    run(tools / "mypy", "--strict", "--python-version=3.9", "--cache-dir=.tools/mypy", "pmd.py")
    lint_javascript()


def lint_javascript():
    """Lint the scripts that pmd.py holds as text, and their tests."""
    eslint = toolchain.eslint()
    texts = runpy.run_path(str(toolchain.ROOT / "pmd.py"))
    files = {toolchain.TOOLS / f"eslint/{name}.mjs": texts[name] for name in ("GUARD", "SETUP_PROBE", "HOST_EXTENSION")}
    for path, source in files.items():
        path.write_text(source, "utf-8")
    run(toolchain.node(), eslint, "--config", ".eslint.config.mjs", "--max-warnings=0", *files, "tests")


def install_pi():
    """Install the newest pi before the workers could race to, and tell them its exact version."""
    version = toolchain.pi_version(toolchain.NEWEST_PI)
    os.environ["PMD_TEST_PI"] = version
    toolchain.pi(version)


def pytest(python_version, python, arguments):
    """Run pytest, and give whether it selected any test."""
    tools = toolchain.venv(f"python-{python_version}", python, toolchain.TEST_PACKAGES)
    print(f"Testing pi {os.environ['PMD_TEST_PI']} on Python {python_version}: {arguments[1]}", flush=True)
    return run(tools / "pytest", "-c", ".pytest.ini", *arguments, tolerated=NONE_SELECTED) == 0


def test(*arguments):
    """The quick tests, on the oldest Python."""
    install_pi()
    oldest, *_ = toolchain.pythons().items()
    if not pytest(*oldest, [*QUICK, *arguments]):
        sys.exit("No test was selected. Slow ones run only in `make test-all`.")


def test_all(*arguments):
    """Every test on the oldest Python, and the quick ones on the newest."""
    install_pi()
    toolchain.pi(toolchain.OLDEST_PI)
    oldest, *others = toolchain.pythons().items()
    selected = [pytest(*oldest, [*part, *arguments]) for part in (ALL_BUT_CROWDS, CROWDS)]
    if not any(selected):
        sys.exit("No test was selected.")
    for python in others:
        pytest(*python, [*QUICK, *arguments])


if __name__ == "__main__":
    {"lint": lint, "test": test, "test-all": test_all}[sys.argv[1]](*sys.argv[2:])
