"""Whole lines into a file or a pipe. Writing blocks, so it is for a thread of its own."""

import os
import select
import threading
from functools import cache


@cache
def _lock_for(device: int, inode: int) -> "threading.Lock":
    """The audit and the log may share a pipe, and a full pipe lets one writer in halfway through another's line."""
    return threading.Lock()


class Sink:
    def __init__(self, fd: int) -> None:
        file = os.fstat(fd)
        self._fd, self._lock = fd, _lock_for(file.st_dev, file.st_ino)
        self._torn = False

    def write(self, lines: bytes) -> None:
        """Raises OSError. If that leaves half a line, the next write begins a new one."""
        data = memoryview(b"\n" * self._torn + lines)
        with self._lock:
            while data:
                try:
                    written = os.write(self._fd, data)
                except BlockingIOError:  # Whoever shares the pipe can make it non-blocking, as Node does.
                    select.select([], [self._fd], [])
                else:
                    self._torn, data = data[written - 1] != ord("\n"), data[written:]
