"""A pi whose event loop is blocked, so that it heeds neither SIGTERM nor the death of its supervisor."""

from .sandbox import until

FREEZE = """setInterval(() => {
    if (!fs.existsSync("freeze")) return;
    fs.writeFileSync("frozen", "");
    while (fs.existsSync("freeze")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50);
}, 50).unref();"""


def freeze(box):
    """Block the pi that has FREEZE as its extension."""
    (box.project / "freeze").touch()
    until((box.project / "frozen").exists)


def thaw(box):
    (box.project / "freeze").unlink()
