"""A scratch home, agent folder and project, in which pmd drives pi against the scripted model."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from . import toolchain
from .model import PRICES, Model, say
from .subject import FROM_BYTECODE, PMD, PYTHON

QUICK_PI = Path(__file__).with_name("quick_pi.py")
PATIENCE = 90  # seconds; only a failing test waits this long
node = lru_cache(toolchain.node)
pi = lru_cache(toolchain.pi)

# A plain module takes any new attribute, so a patch of a global that was renamed would change nothing.
LOAD_PMD = f"""
import sys
sys.path.insert(0, {str(PMD.parent)!r})
import pmd

class Patchable(type(pmd)):
    def __setattr__(self, name, value):
        if name not in vars(self):
            raise AttributeError("pmd has no global " + name + " to patch")
        super().__setattr__(name, value)

pmd.__class__ = Patchable
"""


def until(condition, patience=PATIENCE):
    """Wait for a condition, and give its value."""
    end = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.03)
    return value


def ps_field(pid, field):
    """One column of ps for a process, or "" if there is no such process."""
    return toolchain.output_of("ps", "-o", f"{field}=", "-p", str(pid))


def is_alive(pid):
    return ps_field(pid, "stat")[:1] not in ("", "Z")


def kill_and_wait(*pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_alive, pids)))


def write(path, content):
    """Write bytes, text, or any other value as JSON. Makes the folder, and gives the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, (str, bytes)):
        content = json.dumps(content)
    if isinstance(content, str):
        content = content.encode()
    path.write_bytes(content)
    return path


class Sandbox:
    """It starts with a plain copy of pmd.py and the real pi, both in `bin`, which leads its PATH."""

    def __init__(self, root, pi_version=toolchain.NEWEST_PI):
        self.root = Path(root).resolve()
        self.agent = self.root / "agent"
        self.project = self.root / "project"
        self.bin = self.root / "bin"
        for folder in (self.agent, self.project, self.bin, self.root / "tmp"):
            folder.mkdir(parents=True)
        self.use_lone_file()
        for name, target in {"pi": pi(pi_version), "node": node(), "python3": PYTHON}.items():
            (self.bin / name).symlink_to(target)
        self.command = [str(self.bin / "pmd")]
        self.env = {
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.root),
            "TMPDIR": str(self.root / "tmp"),
            "NODE_COMPILE_CACHE": str(toolchain.TOOLS / "node-cache"),
            "PI_CODING_AGENT_DIR": str(self.agent),
            "PI_OFFLINE": "1",
            "SANDBOX": os.urandom(8).hex(),
        }
        self.model = Model()
        self.children = []
        self.declare_models()
        self.settings()

    def use_lone_file(self):
        shutil.copy(PMD, self.bin / "pmd")

    def use_bytecode(self):
        """Spare each call the compiling of pmd.py."""
        write(self.bin / "pmd", FROM_BYTECODE)

    def use_quick_pi(self):
        self.program("pi", f'exec {shlex.join([sys.executable, "-IS", str(QUICK_PI)])} "$@"')

    def declare_models(self):
        api = {"baseUrl": self.model.url, "api": "openai-completions"}
        models = [{"id": name, "cost": PRICES, "reasoning": True} for name in ("one", "two")]
        providers = {
            "scripted": {**api, "apiKey": "unused", "models": models},
            "keyless": {**api, "models": [{"id": "three"}]},
        }
        write(self.agent / "models.json", {"providers": providers})

    def settings(self, **more):
        """Write pi's global settings."""
        usual = {"defaultProvider": "scripted", "defaultModel": "one", "retry": {"baseDelayMs": 10}}
        write(self.agent / "settings.json", usual | more)

    def configure(self, **settings):
        """Write pmd's config for the project."""
        return write(self.project / ".pi/pi-minimal-dispatch.json", settings)

    def extension(self, body):
        """Give every pi an extension; the body sees `pi` and `fs`."""
        source = f'import fs from "node:fs";\nexport default function (pi) {{ {body} }}'
        write(self.agent / "extensions/test.js", source)

    def program(self, name, script):
        """Put a shell script on the PATH."""
        path = self.bin / name
        path.unlink(missing_ok=True)
        write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
        return path

    def patch_pmd(self, statement):
        """Run pmd with one of its globals changed, for what this machine cannot be made to show."""
        self.call([PYTHON, "-Bc", LOAD_PMD + statement])  # fail here, since `start` reads no stderr
        self.command = [PYTHON, "-Bc", f"{LOAD_PMD}{statement}\npmd.main()"]

    @property
    def work(self):
        return self.project / ".pi/work"

    def files(self):
        """The names of the waves' files in the work directory."""
        return sorted(path.name for path in self.work.glob("*") if path.name not in (".gitignore", ".ignore"))

    def spawn(self, argv, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.project, "encoding": "utf-8", **pipes, **options}
        child = subprocess.Popen([*map(str, argv)], env=self.env | (env or {}), **options)
        self.children.append(child)
        return child

    def start(self, *args, **options):
        """Start pmd, and do not wait for it."""
        return self.spawn([*self.command, *args], **options)

    def call(self, argv, code=0, stdin=None, **options):
        """Run a program to its end, and check its exit code unless that is None."""
        if stdin is not None:
            options["stdin"] = subprocess.PIPE
        child = self.spawn(argv, **options)
        out, err = child.communicate(stdin, timeout=PATIENCE * 2)
        assert "Traceback" not in err, err
        assert not re.search(r"pmd(\.py)?:\d+: \w*Warning", err), err
        assert code in (None, child.returncode), f"exit {child.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(argv, child.returncode, out, err)

    def run(self, *args, **options):
        """Run pmd to its end."""
        return self.call([*self.command, *args], **options)

    def shell(self, line, **options):
        return self.call(["bash", "-c", line], **options)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def refused(self, *args, **options):
        """Run pmd, expect exit code 2, and give its stderr."""
        return self.run(*args, code=2, **options).stderr

    def dispatch(self, *steps, flags=(), wave="w", checkpoint=None, **options):
        """Start a wave whose one lane, `a`, follows these steps."""
        script = self.model.script(*steps or [say("the answer")], checkpoint=checkpoint)
        self.run("dispatch", wave, f"a={script.brief}", *flags, **options)
        return script

    def lane(self, wave="w", **options):
        """The status of a wave's first lane."""
        return self.json("status", wave, **options)["lanes"][0]

    def ended(self, wave="w", **options):
        """Wait for a wave, and give the status of its first lane."""
        lane = self.json("wait", wave, "--wait-sec", PATIENCE, code=None, **options)["lanes"][0]
        assert lane["outcome"], lane
        return lane

    def artifact(self, wave="w"):
        """Wait for a wave, collect it, and give the text of its first lane's artifact."""
        self.ended(wave)
        return Path(self.json("collect", wave, code=None)["lanes"][0]["artifact"]).read_text("utf-8")

    def record(self, stem="w-a"):
        """A lane's record, with the last value of each key."""
        lines = (self.work / f"{stem}.record.jsonl").read_text().splitlines()
        return {key: value for line in lines for key, value in json.loads(line).items()}

    def pids(self, stem="w-a"):
        """The pids of a running lane's supervisor and pi."""
        pid = until(lambda: self.record(stem).get("lstart") and self.record(stem)["pid"])
        return int(ps_field(pid, "ppid")), pid

    def pid_in(self, name):
        """Wait for a file in the project to hold a pid, and give that."""
        path = self.project / name
        return int(until(lambda: path.exists() and path.read_text().strip()))

    def edit_manifest(self, change, wave="w"):
        path = self.work / f"{wave}-manifest.json"
        manifest = json.loads(path.read_text())
        change(manifest)
        write(path, manifest)

    def git(self, *args, **options):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return self.call(["git", *identity, *args], **options).stdout

    def processes(self):
        """All living processes that descend from this sandbox, by the mark in their environment."""
        with_environment = "-E" if sys.platform == "darwin" else "e"
        argv = ["ps", with_environment, "-A", "-ww", "-o", "pid=", "-o", "stat=", "-o", "command="]
        rows = subprocess.run(argv, capture_output=True, check=True).stdout.splitlines()
        mark = self.env["SANDBOX"].encode()
        fields = (row.split(None, 2) for row in rows if mark in row)
        return [int(pid) for pid, state, _ in fields if not state.startswith(b"Z")]

    def close(self):
        """End what is still running on purpose, and give the pids of all else that was left."""
        for child in self.children:
            with child:
                child.kill()
        for lock in self.root.glob("**/*.lock"):
            if lock.with_suffix(".record.jsonl").exists():
                lock.with_suffix(".kill").touch()
        with suppress(AssertionError):
            until(lambda: not self.processes(), patience=20)
        left = self.processes()
        kill_and_wait(*left)
        self.model.close()
        return left
