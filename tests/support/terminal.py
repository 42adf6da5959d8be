"""Runs pmd on a pseudo-terminal."""

import fcntl
import os
import select
import struct
import termios
from contextlib import suppress

from .sandbox import until


class Terminal:
    def __init__(self, box, *args, columns=120, env=None):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self.process = box.start(*args, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        self.received = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self.master)

    @property
    def text(self):
        with suppress(OSError):  # the other end has closed
            while select.select([self.master], [], [], 0)[0] and (more := os.read(self.master, 1 << 16)):
                self.received += more
        return self.received.decode(errors="replace").replace("\r\n", "\n")

    def expect(self, text, times=1):
        until(lambda: self.text.count(text) >= times)

    def finish(self):
        """Wait for the end, reading so that pmd is never blocked, and give all that was shown."""
        until(lambda: self.text is not None and self.process.poll() is not None)
        return self.text
