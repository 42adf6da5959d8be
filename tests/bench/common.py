"""What the benchmarks share."""

import json
import tempfile
from contextlib import ExitStack, contextmanager

from support.model import call
from support.sandbox import Sandbox, write

BARE_PI = "pi --mode json --no-session -ns --no-mcp --tools read,grep,find,ls"


@contextmanager
def sandboxes(names):
    with tempfile.TemporaryDirectory(prefix="pmd-") as folder, ExitStack() as closing:
        boxes = {name: Sandbox(f"{folder}/{number}") for number, name in enumerate(names)}
        for box in boxes.values():
            closing.callback(box.close)
        yield boxes


def install(box):
    """Run setup, and leave its launcher as the only pmd that can be found."""
    source = box.root / "pmd.py"
    if not source.exists():
        (box.bin / "pmd").rename(source)
    (box.bin / "pmd").unlink(missing_ok=True)
    box.call([source, "setup"])
    box.command = [str(box.agent / "bin/pmd")]
    box.run("--version")  # this fills its cache


def commit_files(box, number):
    """A repository of files of 1 KB, fifty to a folder."""
    for each in range(number):
        write(box.project / f"d{each // 50}/f{each % 50}.txt", f"Line of file {each:6}\n" * 50)
    box.git("init", "-q")
    box.git("add", ".")
    box.git("-c", "gc.auto=0", "commit", "-qm", "Start")
    box.git("gc", "-q")


def workflow(briefs, **options):
    """The call by which a model has pi-subagents run these briefs side by side."""
    runs = [{"key": f"l{number}", "agent": "delegate", "task": brief} for number, brief in enumerate(briefs)]
    script = f"```js workflow\nreturn (await runs.all({json.dumps(runs)})).map((run) => run.output);\n```"
    return call("subagent", {"workflow": True, "async": True, **options}, script)
