"""`make demo`: a checked change from dispatch to release, on the real pi, with a scripted model and no API key."""

import shlex
import tempfile

from support.model import call, say
from support.sandbox import Sandbox, write

CODE = "def add(a, b):\n    return a + b\n\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n"
TESTS = "from calc import add\n\nif add(2, 2) != 4:\n    raise SystemExit(f'add(2, 2) gave {add(2, 2)}')\n"
# For each lane: its brief, the text that it replaces and with what, and its answer.
LANES = {
    "empty": ("Let mean take []", "/ len(xs)", "/ len(xs) if xs else 0", "mean([]) is now 0."),
    "fast": ("Speed up add", "a + b", "a | b", "add is faster now."),
}
STEPS = (
    "pmd dispatch fix "
    + " ".join(f"{name}={shlex.quote(brief)}" for name, (brief, *_) in LANES.items())
    + " \\\n    --tools read,edit --worktree --check 'python3 test.py'",
    "pmd wait fix",
    "pmd collect fix",
    "pmd apply fix",
    "git diff --stat",
    "pmd release fix",
)


def prepare(box):
    write(box.project / "calc.py", CODE)
    write(box.project / "test.py", TESTS)
    write(box.project / ".gitignore", "__pycache__/\n")
    box.git("init", "-q")
    box.git("add", ".")
    box.git("commit", "-qm", "Start")
    for brief, old, new, answer in LANES.values():
        edit = call("edit", {"path": "calc.py", "edits": [{"oldText": old, "newText": new}]})
        box.model.script(edit, say(answer), brief=brief)


def main():
    print("pmd, pi and git are real. The model is scripted, and its lane `fast` breaks the code.")
    with tempfile.TemporaryDirectory(prefix="pmd-demo-") as folder:
        box = Sandbox(folder)
        try:
            prepare(box)
            for line in STEPS:
                result = box.shell(f"{line} 2>&1", code=None)
                print(f"\n$ {line}\n{result.stdout.replace(str(box.root), '~')}", end="", flush=True)
                assert result.returncode in (0, 1)
        finally:
            box.close()


if __name__ == "__main__":
    main()
