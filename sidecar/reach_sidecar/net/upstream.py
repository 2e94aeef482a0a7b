"""The client that carries requests out. It adds nothing, follows nothing, and sends each request once."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from reach_sidecar import limits
from reach_sidecar.messages import Broken, Request, Result, Stream
from reach_sidecar.net import by_hand
from reach_sidecar.net.failures import cut_off, not_connected
from reach_sidecar.net.headers import end_to_end, is_utf8
from reach_sidecar.net.tunnel import CONNECT_SECONDS

# Shorter than the 5 s of many servers, so that we do not write into a connection that is being closed.
KEEP_ALIVE_SECONDS = 4.0
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError, Broken)


async def _no_second_send(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    # After these two errors aiohttp itself resends GET, PUT and DELETE. It leaves an error of another class alone.
    try:
        return await send(request)
    except _NEVER_SENT:
        raise
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
        raise Broken from None


class _Download:
    __slots__ = ("_read", "close")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._read = response.content.readany
        # A connection whose body was read to its end has already gone back to the pool.
        self.close: Callable[[], None] = response.close

    async def read(self) -> bytes:
        try:
            return await self._read()
        except _FAILURES:
            raise Broken from None


async def _chunks(body: Stream) -> AsyncIterator[bytes]:
    while chunk := await body.read():
        yield chunk


class Upstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            auto_decompress=False,
            max_line_size=limits.HEADER_BYTES,
            max_field_size=limits.HEADER_BYTES,
            max_headers=limits.HEADER_COUNT,
        )

    @cached_property
    def _default_tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def send(
        self,
        request: Request,
        tls: ssl.SSLContext | None,
        proxy: str | None,
        *,
        once: bool = True,
        upgraded: Callable[[], asyncio.StreamReader] | None = None,
    ) -> Result:
        """Returns when the head has come. Only if `once` is off may a GET be resent on a connection gone stale."""
        if upgraded or not is_utf8(request.target, request.headers):
            return await by_hand.send(request, request.tls or tls or self._default_tls, proxy, upgraded)
        body: Any = (request.body or None) if isinstance(request.body, bytes) else _chunks(request.body)
        may_resend = request.method in ("POST", "PATCH") or (
            not once and request.method in ("GET", "HEAD") and not body
        )
        try:
            response = await self._session.request(
                request.method,
                URL(request.origin + request.target, encoded=True),
                headers=request.headers,
                data=body,
                allow_redirects=False,
                ssl=request.tls or tls or True,
                proxy=proxy,
                middlewares=() if may_resend else (_no_second_send,),
            )
        except _NEVER_SENT as error:
            return not_connected(error)
        except _FAILURES:
            return cut_off()
        headers = end_to_end(response.headers, keep_ours=True)
        result = Result("answered", response.status, headers, reason=response.reason or "")
        content = response.content
        if not content.is_eof() or content.exception():
            result.rest = _Download(response)
        elif content.total_bytes:
            result.body = content.read_nowait()
        return result

    async def close(self) -> None:
        await self._session.close()
        await asyncio.sleep(0)
