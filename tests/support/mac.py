"""A Mac's conditions, as far as Linux can stage them."""

import shlex
import sys
from pathlib import Path

from . import toolchain
from .sandbox import LOAD_PMD, write

FEW_DESCRIPTORS = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
"""
NOT_LINUX = """
import os
pmd.LINUX = False

def in_proc(path):
    return isinstance(path, (str, bytes)) and os.fsdecode(path).split("/")[:2] == ["", "proc"]

def hide_linux(event, args):
    if event in ("open", "os.listdir", "os.scandir") and in_proc(args[0]):
        raise FileNotFoundError(2, "No such file or directory", args[0])
    if event == "ctypes.dlsym" and args[1] == "prctl":
        raise AttributeError("dlsym(RTLD_DEFAULT, prctl): symbol not found")

def blind(call):
    return lambda path, **options: call("/no/proc" if in_proc(path) else path, **options)

sys.addaudithook(hide_linux)
# These raise no audit event.
os.readlink = blind(os.readlink)
os.path.islink = blind(os.path.islink)
os.path.exists = blind(os.path.exists)
"""


def hides_apples_environments():
    """System Integrity Protection does that, and GitHub's runners have it off. The staged ps acts as if it were on."""
    return sys.platform != "darwin" or "status: enabled" in toolchain.output_of("csrutil", "status")


def stage_mac(box):
    """Give pmd 256 descriptors, no /proc, no subreaper and Apple's ps. A real Mac needs only the first."""
    conditions = FEW_DESCRIPTORS
    if sys.platform != "darwin":
        conditions += NOT_LINUX
        ps = [sys.executable, "-IS", str(Path(__file__).with_name("apple_ps.py"))]
        box.program("ps", f'exec {shlex.join(ps)} "$@"')
    patch_pmd = box.patch_pmd
    box.patch_pmd = lambda statement: patch_pmd(conditions + statement)
    box.patch_pmd("")
    # Run as the pmd on PATH, it prints commands that can be pasted, and those are staged too.
    script = f"#!/usr/bin/env python3\nimport sys\nsys.dont_write_bytecode = True{LOAD_PMD}{conditions}pmd.main()\n"
    box.command = [str(write(box.bin / "pmd", script))]
    return box
