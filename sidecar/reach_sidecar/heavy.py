"""Work on a large input goes to a thread, so that other requests and streams go on meanwhile."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
# Reading this much takes a few milliseconds at most, which is less than a thread would cost everyone.
LARGE = 256 * 1024


async def aside(size: int, work: Callable[[], T], large: int = LARGE) -> T:
    """`work` must not touch the event loop, the store, or anything that other requests change."""
    return work() if size < large else await asyncio.to_thread(work)
