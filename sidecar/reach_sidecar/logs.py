"""The log's way out. Standard error may be full, or a pipe that nobody reads, and traffic must not wait for it."""

import logging
import threading
from queue import Full, Queue

from reach_sidecar.sink import Sink

BACKLOG_LINES = 1000
PATIENCE_SECONDS = 0.05
CLOSE_SECONDS = 1.0


class LogHandler(logging.Handler):
    """A thread writes the lines. Those that it cannot write are dropped, and the next one that it can says how many."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._sink = Sink(fd)
        self._queue: Queue[tuple[bytes, threading.Event]] = Queue(BACKLOG_LINES)
        self._latest = threading.Event()
        self._latest.set()
        # One count for each thread, so that neither needs a lock.
        self._overflowed = self._failed = 0
        threading.Thread(target=self._work, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        flowing, done = self._latest.is_set(), threading.Event()
        try:
            self._queue.put_nowait((f"{self.format(record)}\n".encode(errors="backslashreplace"), done))
        except Full:
            self._overflowed += 1
        except Exception:
            self.handleError(record)
        else:
            self._latest = done
            if flowing:  # So that a line is out before whatever follows it, even a crash.
                done.wait(PATIENCE_SECONDS)

    def _work(self) -> None:
        told = 0
        while True:
            line, done = self._queue.get()
            lost = self._overflowed + self._failed
            try:
                self._sink.write(b"%d log lines were lost\n" % (lost - told) * (lost > told) + line)
                told = lost
            except OSError:
                self._failed += 1
            done.set()

    def flush(self) -> None:
        self._latest.wait(CLOSE_SECONDS)
