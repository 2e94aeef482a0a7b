"""A WebSocket: the handshake goes through the chain like any request, and the frames are tunnelled."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress

from reach_sidecar import limits
from reach_sidecar.messages import Broken, Headers, Request, Result
from reach_sidecar.net import tunnel
from reach_sidecar.net.headers import end_to_end
from reach_sidecar.net.upstream import cut_off, not_connected
from reach_sidecar.protocols.urls import Origin

_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


class _Frames:
    def __init__(self, agent: asyncio.StreamReader, server: tunnel.Pipe) -> None:
        self._reader, self._writer = server
        self._upward = asyncio.create_task(self._copy(agent))

    async def _copy(self, agent: asyncio.StreamReader) -> None:
        with suppress(OSError, RuntimeError):
            while data := await agent.read(1 << 16):
                self._writer.write(data)
                await self._writer.drain()
        self._writer.close()

    async def read(self) -> bytes:
        try:
            return await self._reader.read(1 << 16)
        except OSError:
            raise Broken from None

    def close(self) -> None:
        self._upward.cancel()
        self._writer.close()


async def upgrade(
    request: Request, agent: Callable[[], asyncio.StreamReader], tls: ssl.SSLContext, proxy: str | None
) -> Result:
    """aiohttp's client has no public way to hand a connection over, so this one request is made by hand."""
    origin = Origin.of(*request.origin.split("://"))
    try:
        secure = (request.tls or tls) if origin.scheme == "https" else None
        reader, writer = await tunnel.connect(origin.host, origin.port, proxy, secure)
    except tunnel.CONNECT_ERRORS as error:
        return not_connected(error)
    result = cut_off()
    try:
        fields = [("Host", origin.authority), *request.headers.items(), *_UPGRADE.items()]
        lines = [f"GET {request.target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields), "", ""]
        writer.write("\r\n".join(lines).encode(errors="surrogateescape"))
        with suppress(*tunnel.CONNECT_ERRORS):
            result = await _answer(reader)
        if result.status == 101:
            result.headers.update(_UPGRADE)
            result.rest = _Frames(agent(), (reader, writer))
        return result
    finally:
        if result.rest is None:
            writer.close()


async def _answer(reader: asyncio.StreamReader) -> Result:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode(errors="surrogateescape").split("\r\n")[:-2]
    headers = Headers((name, value.strip()) for name, _, value in (line.partition(":") for line in lines))
    result = Result("answered", int(first[9:12]), end_to_end(headers, keep_ours=True), reason=first[13:])
    if result.status == 101:
        return result
    if "chunked" not in headers.get("Transfer-Encoding", ""):
        result.body = await reader.readexactly(min(int(headers.get("Content-Length", 0)), limits.MIB))
        return result
    while 0 < (size := int((await reader.readline()).split(b";")[0], 16)) < limits.MIB - len(result.body):
        result.body += (await reader.readexactly(size + 2))[:-2]
    return result
