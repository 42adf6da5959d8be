"""`make lint` and `make test`: install the tools, then run them."""

import os
import runpy
import subprocess
import sys

from support import toolchain

NONE_SELECTED = 5  # pytest's exit code


def run(*argv, ok=0):
    code = subprocess.run([*map(str, argv)], cwd=toolchain.ROOT, check=False).returncode
    if code not in (0, ok):
        sys.exit(1)
    return code


def lint():
    tools = toolchain.venv("lint", [*toolchain.pythons().values()][-1], toolchain.LINT_PACKAGES)
    run(tools / "ruff", "check", ".")
    run(tools / "ruff", "format", "--check", ".")
    run(tools / "mypy", "--strict", "--python-version=3.9", "--cache-dir=.tools/mypy", "pmd.py")
    lint_javascript()


def lint_javascript():
    eslint, texts = toolchain.eslint(), runpy.run_path(str(toolchain.ROOT / "pmd.py"))
    files = {toolchain.TOOLS / f"eslint/{name}.mjs": texts[name] for name in ("GUARD", "HOST_EXTENSION")}
    for path, source in files.items():
        path.write_text(source, "utf-8")
    run(toolchain.node(), eslint, "--config", ".eslint.config.mjs", "--max-warnings=0", *files, "tests")


def test(*pytest_arguments):
    newest = os.environ["PMD_TEST_PI"] = toolchain.pi_version(toolchain.NEWEST_PI)
    toolchain.pi(newest)
    toolchain.pi(toolchain.OLDEST_PI)
    workers = min(2 * os.cpu_count(), 12)  # tests spend about half of their time waiting
    scope = []
    for version, python in toolchain.pythons().items():
        tools = toolchain.venv(f"python-{version}", python, toolchain.TEST_PACKAGES)
        print(f"Testing pi {newest} on Python {version}", *scope, flush=True)
        pytest = [tools / "pytest", "-c", ".pytest.ini", *scope, *pytest_arguments]
        parts = (["-m", "crowd"], ["-m", "not crowd", "-n", workers])
        if min(run(*pytest, *part, ok=NONE_SELECTED) for part in parts):
            sys.exit("No test was selected.")
        scope = ["-k", f"not {toolchain.OLDEST_PI}"]  # how the pis differ does not depend on Python


if __name__ == "__main__":
    {"lint": lint, "test": test}[sys.argv[1]](*sys.argv[2:])
