"""One thread for blocking work. A write crosses to one four times, and an executor costs twice as much a crossing."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def _settle(future: asyncio.Future[Any], value: Any, error: Exception | None) -> None:
    if not future.done():
        future.set_exception(error) if error else future.set_result(value)


class Worker:
    """A daemon, so that a disk or a pipe that never answers cannot keep the process from ending."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue.put((future, function, arguments))
        return future

    def _work(self) -> None:
        for future, function, arguments in iter(self._queue.get, None):
            value, error = None, None
            try:
                value = None if future.cancelled() else function(*arguments)
            except Exception as caught:
                error = caught
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(_settle, future, value, error)

    def close(self) -> None:
        self._queue.put(None)
