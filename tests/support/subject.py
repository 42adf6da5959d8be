"""The pmd.py under test and the Python that runs it. PMD_TEST_FILE and PMD_TEST_PYTHON name others."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from . import toolchain

PYTHON = os.environ.get("PMD_TEST_PYTHON") or sys.executable
LOADER = """#!/usr/bin/env python3
from importlib.machinery import SourceFileLoader

path = {path!r}
exec(SourceFileLoader("pmd", path).get_code("pmd"), {{"__name__": "__main__", "__file__": path}})
"""


def snapshot(original):
    """A copy with its bytecode beside it, which an edit in the middle of a run does not reach."""
    source = original.read_bytes()
    copy = toolchain.TOOLS / "snapshots" / hashlib.sha256(source).hexdigest()[:16] / "pmd.py"
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        draft = copy.with_name(f"draft-{os.getpid()}")  # several workers may get here at once
        draft.write_bytes(source)
        draft.chmod(0o755)
        draft.replace(copy)
    subprocess.run([PYTHON, "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", copy], check=True)
    return copy


PMD = snapshot(Path(os.environ.get("PMD_TEST_FILE") or toolchain.ROOT / "pmd.py"))
FROM_BYTECODE = LOADER.format(path=str(PMD))
