"""The pmd.py under test: the checkout's, or the one that PMD_TEST_FILE names."""

import hashlib
import os
import py_compile
from importlib.util import cache_from_source
from pathlib import Path

from . import toolchain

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
    if not os.path.exists(cache_from_source(copy)):
        py_compile.compile(str(copy), doraise=True, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    return copy


PMD = snapshot(Path(os.environ.get("PMD_TEST_FILE") or toolchain.ROOT / "pmd.py"))
FROM_BYTECODE = LOADER.format(path=str(PMD))
