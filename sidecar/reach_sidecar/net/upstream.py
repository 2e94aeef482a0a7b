"""The client that carries requests out. It adds nothing, follows nothing, and knows what it has sent.

aiohttp's own client would respell URLs, drop header bytes that are not UTF-8, and resend a PUT or DELETE unasked.
It would also take a quarter of all the CPU that a request costs.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Literal

from reach_sidecar.messages import Broken, Headers, Request, Result, Stream
from reach_sidecar.net.connection import Connection
from reach_sidecar.net.dialling import dial, proxy_login
from reach_sidecar.net.failures import cut_off, not_connected
from reach_sidecar.net.headers import end_to_end, head_bytes
from reach_sidecar.net.trust import system_trust
from reach_sidecar.net.wire import write_soon
from reach_sidecar.protocols.urls import origin_at

# Servers close idle connections after 2 s and more. A request that crosses the close may or may not have arrived,
# so a write, for which that means an unknown outcome, takes only a connection that is far from it.
IDLE_SECONDS = {"resend": 4.0, "once": 4.0, "write": 1.0}
Care = Literal["resend", "once", "write"]
_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
_Key = tuple[str, ssl.SSLContext | None, str | None]


class _Download:
    """A body that is still arriving. Closing it gives its connection back, if that can be used again."""

    __slots__ = ("_release", "read")

    def __init__(self, connection: Connection, release: Callable[[], None]) -> None:
        self.read: Callable[[], Awaitable[bytes]] = connection.read
        self._release = release

    def close(self) -> None:
        release, self._release, self.read = self._release, lambda: None, _closed
        release()


async def _closed() -> bytes:
    raise Broken


async def _upload(connection: Connection, body: Stream, chunked: bool, then_close: bool) -> None:
    try:
        while chunk := await body.read():
            await connection.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
        if chunked:
            await connection.write(b"0\r\n\r\n")
    except Broken:
        then_close = True
    if then_close:
        connection.close()


class Upstream:
    def __init__(self) -> None:
        self._idle: dict[_Key, list[Connection]] = {}
        self._reaper = asyncio.create_task(self._reap())

    async def send(
        self,
        request: Request,
        tls: ssl.SSLContext | None,
        proxy: str | None,
        care: Care,
        upgraded: Callable[[], Stream] | None = None,
    ) -> Result:
        """Returns when the head has come. `upgraded` asks for a WebSocket, and gives the agent's side of it."""
        origin, target = origin_at(request.origin), request.target
        tls = (request.tls or tls or system_trust()) if origin.scheme == "https" else None
        headers = Headers(Host=origin.authority)
        headers.extend(request.headers)
        if isinstance(request.body, bytes):
            if request.body or request.method in ("POST", "PUT", "PATCH"):
                headers["Content-Length"] = str(len(request.body))
        elif "Content-Length" not in headers:
            headers["Transfer-Encoding"] = "chunked"
        if upgraded:
            headers.update(_UPGRADE)
        elif proxy and not tls:
            target = request.origin + target
            headers.update(proxy_login(proxy))
        head, key = head_bytes(f"{request.method} {target} HTTP/1.1", headers), (request.origin, tls, proxy)

        if not upgraded and (connection := self._reuse(key, IDLE_SECONDS[care])):
            result = await self._exchange(connection, key, head, request, None)
            if care != "resend" or connection.heard or not isinstance(request.body, bytes):
                return result
        try:
            connection = await dial(origin.host, origin.port, tls, proxy, tunnel=bool(tls or upgraded))
        except OSError as error:
            return not_connected(error)
        if connection.transport.is_closing():
            return not_connected(ConnectionResetError())
        return await self._exchange(connection, None if upgraded else key, head, request, upgraded)

    async def _exchange(
        self,
        connection: Connection,
        key: _Key | None,
        head: bytes,
        request: Request,
        upgraded: Callable[[], Stream] | None,
    ) -> Result:
        body, upload = request.body, None
        connection.expect(request.method)
        write_soon(connection.transport, head + body if isinstance(body, bytes) else head)
        if not isinstance(body, bytes):
            # A server may answer before it has read everything.
            upload = asyncio.create_task(_upload(connection, body, "Content-Length" not in request.headers, False))

        def release() -> None:
            sent_all = not (upload and upload.cancel()) and not connection.transport.get_write_buffer_size()
            if key and sent_all and connection.reusable:
                connection.take()
                connection.idle_since = monotonic()
                self._idle.setdefault(key, []).append(connection)
            elif sent_all:
                connection.close()
            else:
                connection.transport.abort()

        try:
            status = connection.status or await connection.head()
        except BaseException:
            release()
            raise
        if not status or (status == 101 and not upgraded):
            release()
            return cut_off()
        result = Result("answered", status, end_to_end(connection.headers, keep_ours=True), reason=connection.reason)
        if status == 101 and upgraded:
            result.headers.update(_UPGRADE)
            upload = asyncio.create_task(_upload(connection, upgraded(), False, True))
        if connection.ended and not connection.broken:
            result.body = connection.take()
            release()
        else:
            result.rest = _Download(connection, release)
        return result

    def _reuse(self, key: _Key, idle_seconds: float) -> Connection | None:
        idle = self._idle.get(key)
        while idle and monotonic() - idle[-1].idle_since < idle_seconds:
            if (connection := idle.pop()).reusable and not connection.transport.is_closing():
                return connection
        return None

    async def _reap(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._close_idle(monotonic() - max(IDLE_SECONDS.values()))

    def _close_idle(self, before: float) -> None:
        for key, idle in list(self._idle.items()):
            while idle and idle[0].idle_since <= before:
                idle.pop(0).close()
            if not idle:
                del self._idle[key]

    def close(self) -> None:
        self._reaper.cancel()
        self._close_idle(monotonic())
