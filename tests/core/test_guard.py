"""The guard's phases, on a fake pi and a fake clock. The cases are in test_guard.mjs."""

import os
import re
import subprocess
from pathlib import Path

import pmd
from support.sandbox import PATIENCE, node, write


def test_the_guard_goes_through_its_phases(tmp_path):
    argv = [node(), "--test-reporter=tap", Path(__file__).with_suffix(".mjs"), write(tmp_path / "guard.mjs", pmd.GUARD)]
    result = subprocess.run(argv, cwd=tmp_path, env={"PATH": os.defpath}, capture_output=True, timeout=PATIENCE)
    report = (result.stdout + result.stderr).decode()
    assert result.returncode == 0, report
    assert re.search(r"^# pass [1-9]", report, re.MULTILINE), report
