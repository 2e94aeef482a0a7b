"""A connection as a stream of bytes, with flow control both ways."""

import asyncio
import socket
import struct
from contextlib import suppress
from typing import cast

from reach_sidecar.messages import Broken

HIGH_WATER = 256 * 1024
# How long an agent may leave a request unfinished, or a reply unread. It may be at a breakpoint, or behind a
# load balancer that keeps idle connections for an hour.
STALL_SECONDS = 3630.0
KEEPALIVE = {"TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_KEEPIDLE": 30}


def reset_on_close(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def drop_when_unread(sock: socket.socket) -> None:
    """Only the kernel can tell a slow reader from one that has stopped. Other systems than Linux lack the option."""
    with suppress(AttributeError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))


def write_soon(transport: asyncio.Transport, data: bytes) -> None:
    """Write once the other requests that are ready have had their turn.

    A system call between two requests empties the processor's caches, so under load they are cheaper in a row.
    """
    asyncio.get_running_loop().call_soon(_write, transport, data)


def _write(transport: asyncio.Transport, data: bytes) -> None:
    if not transport.is_closing():
        transport.write(data)


class Wire(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._reader: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        # `ended`: nothing more will come. `broken`: and something is missing.
        self.ended = self.broken = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # Our kernel answers the agent's own keepalives, so a server that has vanished is ours to notice.
        with suppress(OSError, AttributeError):
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in KEEPALIVE.items():
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        self.push(data)

    def eof_received(self) -> bool:
        """The other side may have stopped sending while it still listens."""
        self.end()
        return self.transport.can_write_eof()

    def connection_lost(self, error: Exception | None) -> None:
        self.end(broken=error is not None)
        self.resume_writing()

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None

    def push(self, data: bytes) -> None:
        self._chunks.append(data)
        self._buffered += len(data)
        if self._buffered > HIGH_WATER:
            self.transport.pause_reading()
        self.wake()

    def end(self, *, broken: bool = False) -> None:
        if not self.ended:
            self.ended, self.broken = True, broken
            self.wake()

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    @property
    def has_news(self) -> bool:
        return bool(self._chunks) or self.ended

    def news(self) -> asyncio.Future[None]:
        self._reader = self._loop.create_future()
        return self._reader

    def take(self) -> bytes:
        """What has arrived, without waiting."""
        if self._buffered > HIGH_WATER and not self.transport.is_closing():
            self.transport.resume_reading()
        data, self._chunks, self._buffered = b"".join(self._chunks), [], 0
        return data

    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises `Broken`."""
        while not self._chunks and not self.ended:
            await self.news()
        if self.broken and not self._chunks:
            raise Broken
        return self.take()

    async def write(self, data: bytes) -> None:
        if self.transport.is_closing():
            raise Broken
        self.transport.write(data)
        if self._writable:
            await self._writable

    def close(self) -> None:
        self.transport.close()

    def reset(self) -> None:
        """Close so that the other side sees a break, and does not take what it has for the whole."""
        if not self.transport.is_closing():
            reset_on_close(self.transport.get_extra_info("socket"))
            self.close()
