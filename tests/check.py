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
    tools = toolchain.venv("lint", toolchain.LINT_PACKAGES)
    run(tools / "ruff", "check", ".")
    run(tools / "ruff", "format", "--check", ".")
    run(tools / "mypy", "--strict", "--cache-dir=.tools/mypy", "pmd.py")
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
    """Install the newest pi, and tell the workers its exact version."""
    version = toolchain.pi_version(toolchain.NEWEST_PI)
    os.environ["PMD_TEST_PI"] = version
    toolchain.pi(version)


def pytest(arguments, python=sys.executable):
    """Run pytest, with pmd on the given Python. Gives whether it selected any test."""
    tools = toolchain.venv("test", toolchain.TEST_PACKAGES)
    os.environ["PMD_TEST_PYTHON"] = str(python)
    version = toolchain.output_of(python, "--version")
    print(f"Testing pmd on {version} with pi {os.environ['PMD_TEST_PI']}: {arguments[1]}", flush=True)
    return run(tools / "pytest", "-c", ".pytest.ini", *arguments, tolerated=NONE_SELECTED) == 0


def test(*arguments):
    """The quick tests."""
    install_pi()
    if not pytest([*QUICK, *arguments]):
        sys.exit("No test was selected. Slow ones run only in `make test-all`.")


def test_all(*arguments):
    """Every test, and then the quick ones again with pmd on the oldest Python."""
    install_pi()
    toolchain.pi(toolchain.OLDEST_PI)
    selected = [pytest([*part, *arguments]) for part in (ALL_BUT_CROWDS, CROWDS)]
    if not any(selected):
        sys.exit("No test was selected.")
    pytest([*QUICK, *arguments], toolchain.oldest_python())


if __name__ == "__main__":
    {"lint": lint, "test": test, "test-all": test_all}[sys.argv[1]](*sys.argv[2:])
