"""One request from the agent, and the reply to it."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from reach_sidecar import limits
from reach_sidecar.limits import TooLarge
from reach_sidecar.messages import Broken, Headers, Result, Stream
from reach_sidecar.net.headers import head_bytes, is_utf8
from reach_sidecar.protocols.urls import Origin

# A body up to this size is read before it is sent on, so that a request that never left can be tried again.
SMALL_BODY = limits.MIB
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

    __slots__ = ("_raw", "arrived_for", "done", "headers", "keep_alive", "method", "started", "target", "write")

    def __init__(self, request: web.BaseRequest, arrived_for: Origin | None, keep_alive: bool) -> None:
        self._raw = request
        # The server that the connection was opened to, when that was not us.
        self.arrived_for = arrived_for
        self.method, self.target, self.headers = request.method, request.raw_path, request.headers
        self.keep_alive = keep_alive and request.keep_alive
        self.started = self.done = False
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
        if self.headers.get("Expect", "").lower() == "100-continue" and self._raw.transport:
            self._raw.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read(self) -> bytes:
        """The whole body, for inspection."""
        content = self._raw.content
        if content.is_eof() and content.total_bytes <= limits.BODY_BYTES:
            return content.read_nowait() if content.total_bytes else b""
        if (self._raw.content_length or 0) > limits.BODY_BYTES:
            raise TooLarge("the request's body")
        self._invite_body()
        body = Result(rest=_Upload(content))
        if not await body.read():
            raise TooLarge("the request's body")
        return body.body

    async def body(self) -> bytes | Stream:
        """A body that nobody inspects."""
        if not self._raw.body_exists:
            return b""
        if (self._raw.content_length or SMALL_BODY) < SMALL_BODY:
            return await self.read()
        self._invite_body()
        return _Upload(self._raw.content)

    def upgraded(self) -> asyncio.StreamReader:
        """What the agent sends after the handshake."""
        reader = asyncio.StreamReader()
        if self._raw.transport:
            reader.set_transport(self._raw.transport)
        feeder: Any = _Feeder(reader)
        self._raw.protocol.set_parser(feeder)
        return reader

    async def _head(self, result: Result, headers: Headers) -> None:
        if not self.keep_alive:
            headers.setdefault("Connection", "close")
        elif self._raw.version < HttpVersion11:
            headers["Connection"] = "keep-alive"
        reason = _PHRASES.get(result.status, "") if result.reason is None else result.reason
        self.started = True
        if is_utf8(first_line := f"HTTP/1.1 {result.status} {reason}", headers):
            await self._raw.writer.write_headers(first_line, headers)
        elif self._raw.transport:
            self._raw.transport.write(head_bytes(first_line, headers))

    async def start(self, result: Result, headers: Headers) -> None:
        """Send the head of a reply whose body follows by `write`."""
        writer = self._raw.writer
        if result.status == 101 or ("Content-Length" not in headers and self._raw.version < HttpVersion11):
            self.keep_alive = False
        elif "Content-Length" not in headers:
            headers["Transfer-Encoding"] = "chunked"
            writer.enable_chunking()
        await self._head(result, headers)
        writer.send_headers()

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
            await self._head(result, headers)
            return await self.finish(b"" if bodiless else result.body)
        try:
            await self.start(result, headers)
            chunk = result.body or await result.rest.read()
            while chunk:
                await self.write(chunk)
                chunk = await result.rest.read()
            return await self.finish()
        finally:
            result.close()


class _Upload:
    def __init__(self, content: Any) -> None:
        self._content = content

    async def read(self) -> bytes:
        try:
            return bytes(await self._content.readany())
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Broken from None

    def close(self) -> None:
        pass


class _Feeder:
    """Stands in for aiohttp's WebSocket parser, and parses nothing."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self.feed_eof = reader.feed_eof

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._reader.feed_data(data)
        return False, b""
