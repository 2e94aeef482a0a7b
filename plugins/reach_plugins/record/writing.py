"""The thread that redacts and writes, so that traffic waits for neither."""

import logging
import os
import queue
import stat
import threading
from collections.abc import Callable, Iterable
from itertools import chain
from typing import BinaryIO, NamedTuple

from reach_plugins.record.lines import Line, Lines
from reach_plugins.record.redaction import Redactor
from reach_plugins.record.settings import Recording
from reach_sidecar.api import Lru, Route, jsontext, limits

log = logging.getLogger("reach")
FORMAT = 1
QUEUE_BYTES = 64 * limits.MIB
# What an entry is taken to weigh besides its text.
ENTRY_BYTES = 16 * 1024
STOP_SECONDS = 10


class Entry(NamedTuple):
    settings: Recording
    route: Route
    held: Iterable[str]
    redactor: Redactor
    time: float
    size: int
    make: Callable[[Lines, Redactor], Iterable[Line]]


class File:
    def __init__(self, path: str) -> None:
        self.path, self.lines = path, Lines()
        self.lost = 0
        self._fault: str | None = None
        # The file and its size as we left them.
        self._left: tuple[int, int] | None = None

    def add(self, entry: Entry) -> None:
        try:
            with open(self.path, "a+b", buffering=0, opener=_private) as file:
                self._append(file, entry)
            self._fault = None
        except Exception as error:
            # Only the kind of any other error, whose words may quote what was to be redacted.
            fault = error.strerror if isinstance(error, OSError) else type(error).__name__
            if fault != self._fault:
                log.error("cannot record to %s: %s", self.path, fault)
            self._fault, self._left = fault, None
            self.lost += 1

    def _append(self, file: BinaryIO, entry: Entry) -> None:
        found, cap = os.fstat(file.fileno()), entry.settings.max_mb * limits.MIB
        if not stat.S_ISREG(found.st_mode):
            raise OSError(0, "it is not a plain file")
        if found.st_size >= cap:
            raise OSError(0, "it has reached max_mb; move it away to go on")
        data = b""
        if self._left != (found.st_ino, found.st_size):
            # It is new to us, or was moved, emptied or written to, so nothing in it can be referred to.
            self.lines = Lines()
            os.fchmod(file.fileno(), 0o600)
            data = b"\n" if found.st_size and os.pread(file.fileno(), 1, found.st_size - 1) != b"\n" else b""
        redactor, lost = entry.redactor, self.lost
        redactor.hold(entry.held)
        gap = [{"type": "gap", "lost": lost}] if lost else []
        for line in chain(self.lines.route(entry.route, redactor), gap, entry.make(self.lines, redactor)):
            whole = {"format": FORMAT} | line | {"time": round(entry.time, 3)}
            data += jsontext.dumps({key: value for key, value in whole.items() if value is not None}) + b"\n"
        if file.write(data) != len(data):
            raise OSError(0, "the disk is full")
        self._left = (found.st_ino, found.st_size + len(data))
        self.lost -= lost


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Writer:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Entry, int] | None] = queue.SimpleQueue()
        self._files: Lru[str, File] = Lru(64)
        # Each is counted by one thread only, so neither needs a lock.
        self._bytes_in = self._bytes_out = 0
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="record", daemon=True)
        self._thread.start()

    def put(self, entry: Entry) -> None:
        if self._bytes_in - self._bytes_out > QUEUE_BYTES:
            self._dropped += 1
            return
        self._bytes_in += entry.size + ENTRY_BYTES
        self._queue.put((entry, self._dropped))
        self._dropped = 0

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        for entry, dropped in iter(self._queue.get, None):
            path = entry.settings.file
            file = self._files.get(path) or self._files.put(path, File(path))
            if dropped:
                log.warning("the recording %s fell behind, and lacks %d entries", path, dropped)
                file.lost += dropped
            file.add(entry)
            self._bytes_out += entry.size + ENTRY_BYTES
