"""The two requests that aiohttp's client cannot make: a WebSocket to tunnel, and a head that is not UTF-8."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress

from reach_sidecar.messages import Broken, Headers, Request, Result
from reach_sidecar.net import tunnel
from reach_sidecar.net.failures import cut_off, not_connected
from reach_sidecar.net.headers import end_to_end, head_bytes
from reach_sidecar.protocols.urls import Origin

_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
PIECE = 1 << 16


class _Body:
    """A reply's body, by its length, its chunks or the connection's end."""

    def __init__(self, server: tunnel.Pipe, headers: Headers) -> None:
        self._reader, self._writer = server
        self._chunked = "chunked" in headers.get("Transfer-Encoding", "").lower()
        self._left = 0 if self._chunked else int(headers.get("Content-Length", -1))
        self.upward: asyncio.Task[None] | None = None

    async def read(self) -> bytes:
        try:
            if self._chunked and not self._left:
                line = (await self._reader.readline()).strip() or await self._reader.readline()
                self._left = int(line.partition(b";")[0], 16)
                self._chunked = self._left > 0
            data = await self._reader.read(min(self._left, PIECE) if self._left >= 0 else PIECE)
        except tunnel.CONNECT_ERRORS:
            raise Broken from None
        if self._left > 0 and not data:
            raise Broken
        self._left -= len(data)
        return data

    def close(self) -> None:
        if self.upward:
            self.upward.cancel()
        self._writer.close()


async def _copy(agent: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
    with suppress(OSError, RuntimeError):
        while data := await agent.read(PIECE):
            server.write(data)
            await server.drain()
    server.close()


async def send(
    request: Request, tls: ssl.SSLContext, proxy: str | None, upgraded: Callable[[], asyncio.StreamReader] | None
) -> Result:
    """`upgraded` asks for a WebSocket, and gives what the agent sends once the server has agreed."""
    origin = Origin.of(*request.origin.split("://"))
    try:
        server = await tunnel.connect(origin.host, origin.port, proxy, tls if origin.scheme == "https" else None)
    except tunnel.CONNECT_ERRORS as error:
        return not_connected(error)
    result = cut_off()
    try:
        with suppress(*tunnel.CONNECT_ERRORS, RuntimeError, Broken):
            headers = Headers({"Host": origin.authority})
            headers.extend(request.headers)
            headers.update(_UPGRADE if upgraded else {"Connection": "close"})
            await _write(server[1], request, headers)
            result = await _read(server, request, upgraded)
        return result
    finally:
        if result.rest is None:
            server[1].close()


async def _write(writer: asyncio.StreamWriter, request: Request, headers: Headers) -> None:
    body, first_line = request.body, f"{request.method} {request.target} HTTP/1.1"
    if isinstance(body, bytes):
        headers.update({"Content-Length": str(len(body))} if body else {})
        return writer.write(head_bytes(first_line, headers) + body)
    chunked = "Content-Length" not in headers
    headers.update({"Transfer-Encoding": "chunked"} if chunked else {})
    writer.write(head_bytes(first_line, headers))
    while chunk := await body.read():
        writer.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
        await writer.drain()
    return writer.write(b"0\r\n\r\n" if chunked else b"")


async def _read(server: tunnel.Pipe, request: Request, upgraded: Callable[[], asyncio.StreamReader] | None) -> Result:
    first, *lines = (await server[0].readuntil(b"\r\n\r\n")).decode(errors="surrogateescape").split("\r\n")[:-2]
    headers = Headers((name, value.strip()) for name, _, value in (line.partition(":") for line in lines))
    result = Result("answered", int(first[9:12]), end_to_end(headers, keep_ours=True), reason=first[13:])
    if result.status == 101 and upgraded:
        result.headers.update(_UPGRADE)
        result.rest = frames = _Body(server, Headers())
        frames.upward = asyncio.create_task(_copy(upgraded(), server[1]))
    elif result.status < 200:
        return await _read(server, request, upgraded)
    elif request.method != "HEAD" and result.status not in (204, 304):
        result.rest = _Body(server, headers)
    return result
