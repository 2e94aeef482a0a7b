"""The last line of defence in a replay: Python itself refuses a plugin that reaches out by its own means."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
_RUNNING = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_ours = ContextVar("ours", default=False)


@contextmanager
def gate() -> Iterator[None]:
    """In it, this task may connect. Only the replay's own client does, to its sidecar and to the live model."""
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


@contextmanager
def fence(folder: Path) -> Iterator[None]:
    """In it, the process opens no connection, runs no program and writes no file outside `folder`."""
    standing = True

    def audit(event: str, values: tuple[Any, ...]) -> None:
        if not standing:
            return
        if event == "sqlite3.connect" or (event == "open" and values[2] & (os.O_WRONLY | os.O_RDWR)):
            path = None if isinstance(values[0], int) else Path(os.fsdecode(values[0]))
            refused = path is not None and not path.is_relative_to(folder) and "__pycache__" not in path.parts
        else:
            refused = event in _RUNNING or (event in _SENDING and values[1] is not None and not _ours.get())
        if refused:
            raise PermissionError(f"a replay does not allow {event}")

    sys.addaudithook(audit)
    try:
        yield
    finally:
        standing = False
