"""One request from the agent, and the reply to it."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, cast

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from reach_sidecar import limits
from reach_sidecar.limits import TooLarge
from reach_sidecar.messages import Broken, Headers, Result, Stream
from reach_sidecar.net.headers import head_bytes
from reach_sidecar.net.wire import STALL_SECONDS, Wire, write_soon
from reach_sidecar.protocols.urls import Origin

# A body up to this size is read before it is sent on, so that a request that never left can be tried again.
SMALL_BODY = limits.MIB
# A reply up to this size is handed to the socket without waiting for the agent to read it.
SMALL_REPLY = 64 * 1024
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Written(web.StreamResponse):
    """Tells aiohttp that the reply is out. Its own responses would add Server, Date and Content-Type."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._reusable = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


class Exchange:
    """Raises ConnectionError once the agent has gone."""

    __slots__ = (
        "_begun",
        "_raw",
        "arrived_for",
        "done",
        "headers",
        "keep_alive",
        "method",
        "started",
        "target",
        "write",
    )

    def __init__(self, request: web.BaseRequest, arrived_for: Origin | None, keep_alive: bool) -> None:
        self._raw = request
        # The server that the connection was opened to, when that was not us.
        self.arrived_for = arrived_for
        self.method, self.target, self.headers = request.method, request.raw_path, request.headers
        self.keep_alive = keep_alive and request.keep_alive
        self.started = self.done = False
        # The start of a body that turned out too large to inspect.
        self._begun = b""
        self.write: Callable[[bytes], Awaitable[None]] = request.writer.write

    @property
    def wants_websocket(self) -> bool:
        return (
            "Upgrade" in self.headers
            and self.method == "GET"
            and self.headers["Upgrade"].lower() == "websocket"
            and "upgrade" in self.headers.get("Connection", "").lower()
            and not self._raw.body_exists
        )

    def _invite_body(self) -> None:
        if self.headers.get("Expect", "").lower() == "100-continue":
            self._transport().write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read(self) -> bytes:
        """The whole body, for inspection."""
        content = self._raw.content
        if content.is_eof() and content.total_bytes <= limits.BODY_BYTES:
            return content.read_nowait() if content.total_bytes else b""
        if (self._raw.content_length or 0) > limits.BODY_BYTES:
            raise TooLarge("the request's body")
        self._invite_body()
        body = Result(rest=_Upload(self._raw))
        if not await body.read():
            self._begun = body.body
            raise TooLarge("the request's body")
        return body.body

    async def body(self) -> bytes | Stream:
        """A body that nobody inspects."""
        if not self._raw.body_exists:
            return b""
        if (self._raw.content_length or SMALL_BODY) < SMALL_BODY:
            return await self.read()
        if not self._begun:
            self._invite_body()
        return _Upload(self._raw, self._begun)

    def upgraded(self) -> Stream:
        """What the agent sends after the handshake."""
        frames = _Frames()
        frames.transport = self._transport()
        self._raw.protocol.set_parser(cast(Any, frames))
        return frames

    def _transport(self) -> asyncio.Transport:
        transport = self._raw.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        return transport

    def _head(self, result: Result, headers: Headers) -> bytes:
        if not self.keep_alive:
            headers.setdefault("Connection", "close")
        elif self._raw.version < HttpVersion11:
            headers["Connection"] = "keep-alive"
        reason = _PHRASES.get(result.status, "") if result.reason is None else result.reason
        head = head_bytes(f"HTTP/1.1 {result.status} {reason}", headers)
        self.started = True
        return head

    def start(self, result: Result, headers: Headers) -> None:
        """Send the head of a reply whose body follows by `write`."""
        if result.status == 101 or ("Content-Length" not in headers and self._raw.version < HttpVersion11):
            self.keep_alive = False
        elif "Content-Length" not in headers:
            headers["Transfer-Encoding"] = "chunked"
            self._raw.writer.enable_chunking()
        self._transport().write(self._head(result, headers))

    async def finish(self, last: bytes = b"") -> None:
        await self._raw.writer.write_eof(last)
        self.done = True

    async def send(self, result: Result) -> None:
        """Send a whole reply, as it arrives if it is still arriving. Raises `Broken`."""
        headers = result.headers.copy()
        if result.rest is None:
            bodiless = self.method == "HEAD" or result.status in (204, 304)
            if not bodiless:
                headers["Content-Length"] = str(len(result.body))
            head = self._head(result, headers)
            if len(result.body) > SMALL_REPLY and not bodiless:
                return await self.finish(head + result.body)
            write_soon(self._transport(), head if bodiless else head + result.body)
            self.done = True
            return None
        try:
            self.start(result, headers)
            chunk = result.body or await result.rest.read()
            while chunk:
                await self.write(chunk)
                chunk = await result.rest.read()
            return await self.finish()
        finally:
            result.close()


class _Upload:
    def __init__(self, request: web.BaseRequest, begun: bytes = b"") -> None:
        self._request, self._begun = request, begun

    async def read(self) -> bytes:
        if begun := self._begun:
            self._begun = b""
            return begun
        stalled = asyncio.get_running_loop().call_later(STALL_SECONDS, self._hang_up)
        try:
            return await self._request.content.readany()
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Broken from None
        finally:
            stalled.cancel()

    def _hang_up(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    def close(self) -> None:
        pass


class _Frames(Wire):
    """Stands in for aiohttp's WebSocket parser, and parses nothing."""

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.push(data)
        return False, b""

    def feed_eof(self) -> None:
        self.end()
