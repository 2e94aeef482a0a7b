"""The audit sink: lines are gathered on the event loop and written by a thread."""

import asyncio
import logging
import os
import sys
from collections import deque
from functools import partial
from pathlib import Path

from reach_sidecar import limits
from reach_sidecar.sink import Sink
from reach_sidecar.worker import Worker

log = logging.getLogger("reach")
GATHER_SECONDS = 0.1
COMMIT_SECONDS = 2.0
RECENT_BYTES = 4 * limits.MIB
BACKLOG_BYTES = 16 * limits.MIB


class FileJournal:
    """A sink that is blocked or full never stalls traffic: past the backlog, lines are dropped and counted."""

    def __init__(self, path: Path | None) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._fd = os.open(path, flags, 0o600) if path else os.dup(sys.stdout.fileno())
        self._sink, self._thread = Sink(self._fd), Worker("journal")
        self._loop = asyncio.get_running_loop()
        self._lines: list[bytes] = []
        self._size = 0
        self._waiting: list[asyncio.Future[bool]] = []
        self._busy = self._timed = self._failing = False
        self.dropped = 0
        # The latest batches, each with the count of all lines up to its end.
        self._recent: deque[tuple[int, bytes]] = deque()
        self._recent_size = self._count = 0

    def write(self, line: bytes) -> None:
        if self._size > BACKLOG_BYTES:
            self.dropped += 1
            self._fail("it is blocked")
            return
        self._lines.append(line)
        self._size += len(line)
        if not self._timed:
            self._timed = True
            self._loop.call_later(GATHER_SECONDS, self._tick)

    async def commit(self, line: bytes) -> bool:
        if self._size > BACKLOG_BYTES:
            return False
        self.write(line)
        self._waiting.append(done := self._loop.create_future())
        self._flush()
        try:
            async with asyncio.timeout(COMMIT_SECONDS):
                return bool(await done)
        except TimeoutError:
            self._fail("it is blocked")
            return False

    def _tick(self) -> None:
        self._timed = False
        self._flush()

    def _flush(self) -> None:
        if not self._busy and self._lines:
            self._busy = True
            self._remember(batch := b"".join(self._lines), len(self._lines))
            written = self._thread.run(self._sink.write, batch)
            written.add_done_callback(partial(self._written, len(self._lines), self._waiting))
            self._lines, self._waiting, self._size = [], [], 0

    def _remember(self, batch: bytes, lines: int) -> None:
        self._count, self._recent_size = self._count + lines, self._recent_size + len(batch)
        self._recent.append((self._count, batch))
        while self._recent_size > RECENT_BYTES:
            self._recent_size -= len(self._recent.popleft()[1])

    def recent(self, after: int = 0) -> tuple[int, list[bytes]]:
        return self._count, [line for end, batch in self._recent if end > after for line in batch.splitlines()]

    def _fail(self, cause: object) -> None:
        if not self._failing:
            log.error("cannot write the audit (%s): declared writes are refused until this is mended", cause)
        self._failing = True

    def _written(self, count: int, waiting: list[asyncio.Future[bool]], written: asyncio.Future[None]) -> None:
        error = written.exception()
        if error:
            self.dropped += count
            self._fail(error)
        elif self._failing:
            log.info("the audit is being written again; %d lines have been lost so far", self.dropped)
        self._busy, self._failing = False, error is not None
        for done in waiting:
            if not done.done():
                done.set_result(error is None)
        if self._waiting or not self._timed:
            self._flush()

    async def close(self) -> None:
        if await self.commit(b""):
            os.close(self._fd)
        else:
            log.error("stopping with audit lines unwritten")
        self._thread.close()
