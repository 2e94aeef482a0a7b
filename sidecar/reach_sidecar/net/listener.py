"""The traffic port. We keep the raw socket until we know what it carries, so that a tunnel stays untouched."""

import asyncio
import logging
import socket
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from reach_sidecar import limits
from reach_sidecar.lru import Lru
from reach_sidecar.messages import Result
from reach_sidecar.net import tunnel
from reach_sidecar.net.ca import Authority
from reach_sidecar.net.dialling import dial
from reach_sidecar.net.exchange import Exchange, Written
from reach_sidecar.net.headers import head_bytes
from reach_sidecar.net.sniffing import (
    DOUBT_SECONDS,
    HEAD_END,
    HEAD_SECONDS,
    TLS_HANDSHAKE,
    Address,
    intended_origin,
    original_destination,
    peek,
)
from reach_sidecar.net.wire import STALL_SECONDS, Wire, drop_when_unread, reset_on_close
from reach_sidecar.protocols.urls import Origin

log = logging.getLogger("reach")
# A captured client that is silent this long may be waiting for its server to speak first.
SILENCE_SECONDS = 0.002
WARN_SECONDS = 60.0
_REJECTED = (
    "a client gave up on our certificate for %s: it must trust %s. Point SSL_CERT_FILE, REQUESTS_CA_BUNDLE or "
    "NODE_EXTRA_CA_CERTS at ca-bundle.crt or, for a library with its own bundle, use agent-reach.io/ca-mounts"
)
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_arrived_for: ContextVar[Origin | None] = ContextVar("arrived_for", default=None)


class TunnelRefused(Exception):
    def __init__(self, reply: Result) -> None:
        reply.headers.update({"Content-Length": str(len(reply.body)), "Connection": "close"})
        self.reply = head_bytes(f"HTTP/1.1 {reply.status} {reply.reason}", reply.headers) + reply.body


class Handler(Protocol):
    async def handle(self, exchange: Exchange) -> None: ...

    async def tunnel(self, host: str, port: int) -> Wire | None:
        """A connection to splice, or None if the traffic is ours to open. Raises `TunnelRefused`."""

    def routes_on(self, port: int) -> set[Origin]: ...

    def lets_pass(self, server: str | None) -> bool:
        """Whether a connection that matches no route may go on. Given the server's name, a refusal is audited."""


def bind(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=2048)


async def _first_words(sock: socket.socket) -> bytes:
    async with asyncio.timeout(STALL_SECONDS):
        return await peek(sock)


async def _client_speaks_first(spoken: asyncio.Task[bytes], early: asyncio.Task[Wire] | None, patience: float) -> bool:
    if early is None:
        await asyncio.wait([spoken], timeout=patience)
        return spoken.done()
    await asyncio.wait([spoken, early], return_when=asyncio.FIRST_COMPLETED)
    if not spoken.done() and early.exception():
        # The address may not matter: a route is reached by its own name.
        await asyncio.wait([spoken], timeout=DOUBT_SECONDS)
    elif not spoken.done() and not early.result().has_news:
        either: list[asyncio.Future[Any]] = [spoken, early.result().news()]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    return spoken.done()


class Listener:
    def __init__(
        self, sockets: list[socket.socket], handler: Handler, authority: Authority, metrics: CollectorRegistry
    ) -> None:
        self._sockets, self._handler, self._authority = sockets, handler, authority
        self._rejections = Counter(
            "reach_tls_rejections", "Clients that gave up on our certificate.", ["host"], registry=metrics
        )
        self._warned_at: Lru[str, float] = Lru(256)
        self._loop = asyncio.get_running_loop()
        # aiohttp's own log lines quote requests, and requests hold keys.
        silent = logging.Logger("reach.http", logging.CRITICAL + 1)
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
            keepalive_timeout=STALL_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=silent,
            max_line_size=limits.HEADER_BYTES,
            max_field_size=limits.HEADER_BYTES,
            max_headers=limits.HEADER_COUNT,
        )
        self._written = {True: Written(True), False: Written(False)}
        self._connections: set[asyncio.Task[None]] = set()
        self._tunnels: set[tunnel.Tunnel] = set()
        self._requests = 0
        self._open = True
        self._accepting = [asyncio.create_task(self._accept(sock)) for sock in sockets]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request, _arrived_for.get(), self._open)
        self._requests += 1
        try:
            await self._handler.handle(exchange)
        finally:
            self._requests -= 1
        # Closing without the last chunk is how a broken reply reaches the agent as broken.
        return self._written[exchange.keep_alive and exchange.done]

    async def _accept(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        while True:
            try:
                sock, _ = await self._loop.sock_accept(listening)
            except OSError as error:
                log.error("cannot accept a connection: %s", error)
                await asyncio.sleep(0.5)
                continue
            task = asyncio.create_task(self._connection(sock))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    async def _connection(self, sock: socket.socket) -> None:
        handed_over = False
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handed_over = await self._dispatch(sock)
        except TunnelRefused as refused:
            with suppress(OSError):
                await self._loop.sock_sendall(sock, refused.reply)
        except OSError:
            pass
        finally:
            if not handed_over:
                sock.close()

    async def _dispatch(self, sock: socket.socket) -> bool:
        if destination := original_destination(sock):
            return await self._captured(sock, destination)
        if (wanted := await self._read_connect(sock)) is None:
            drop_when_unread(sock)
            await self._loop.connect_accepted_socket(self._server, sock)
            return True
        server = await self._handler.tunnel(wanted.host, wanted.port)
        if server is None:
            await self._loop.sock_sendall(sock, _ESTABLISHED)
            return await self._open_up(sock, wanted)
        return await self._splice(sock, server, _ESTABLISHED)

    async def _splice(self, sock: socket.socket, server: Wire, first: bytes = b"") -> bool:
        self._tunnels.add(carrier := tunnel.Tunnel())
        try:
            await self._loop.sock_sendall(sock, first)
            await carrier.splice(sock, server)
        finally:
            self._tunnels.discard(carrier)
            server.close()
        return True

    async def _captured(self, sock: socket.socket, destination: Address) -> bool:
        """What is ours goes to the server that its route names, never to the address that the agent chose.

        So a false Host or SNI cannot draw a route's secrets to another server.
        """
        routed, origin = self._handler.routes_on(destination[1]), None
        passes = self._handler.lets_pass(None)
        early: asyncio.Task[Wire] | None = None
        try:
            if routed or not passes:
                spoken = asyncio.create_task(peek(sock))
                try:
                    await asyncio.wait([spoken], timeout=SILENCE_SECONDS)
                    if not spoken.done() and passes:
                        early = asyncio.create_task(dial(*destination, None, None))
                    if await _client_speaks_first(spoken, early, HEAD_SECONDS if routed else DOUBT_SECONDS):
                        origin = await intended_origin(sock, destination)
                finally:
                    spoken.cancel()
                    await asyncio.gather(spoken, return_exceptions=True)
            # Plain HTTP that is denied can be told so in its own words.
            if origin and (origin in routed or (origin.scheme == "http" and not passes)):
                return await self._open_up(sock, origin)
            if not self._handler.lets_pass((origin or Origin("https", *destination)).authority):
                raise ConnectionRefusedError
            server = await (early or dial(*destination, None, None))
            return await self._splice(sock, server)
        except OSError:
            # The agent's connect has already succeeded, so a reset is as near as we can come to a refusal.
            reset_on_close(sock)
            raise
        finally:
            if early and not early.cancel() and not early.cancelled() and not early.exception():
                early.result().close()

    async def _read_connect(self, sock: socket.socket) -> Origin | None:
        """Where a CONNECT wants to go, its head consumed. None, with nothing consumed, for any other request."""
        data = await _first_words(sock)
        async with asyncio.timeout(HEAD_SECONDS):
            while b"CONNECT ".startswith(data[:8]):
                if end := HEAD_END.search(data):
                    with suppress(ValueError):
                        return Origin.of("https", sock.recv(end.end()).split()[1].decode())
                if end or len(data) >= limits.HEADER_BYTES:
                    raise TunnelRefused(Result(status=400, reason="CONNECT needs host:port"))
                data = await peek(sock, len(data))
        return None

    async def _open_up(self, sock: socket.socket, origin: Origin) -> bool:
        # Node tunnels plain HTTP too.
        secure = (await _first_words(sock))[0] == TLS_HANDSHAKE
        drop_when_unread(sock)
        _arrived_for.set(origin if secure else origin._replace(scheme="http"))
        try:
            context = self._authority.context_for(origin.host) if secure else None
            await self._loop.connect_accepted_socket(self._server, sock, ssl=context)
        except OSError:
            self._rejections.labels(origin.host).inc()
            if self._loop.time() - (self._warned_at.get(origin.host) or -WARN_SECONDS) >= WARN_SECONDS:
                self._warned_at.put(origin.host, self._loop.time())
                log.warning(_REJECTED, origin.host, self._authority.file)
        return True

    async def drain(self, seconds: float) -> None:
        """Take no more connections, and wait for what is in progress."""
        self._open = False
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        for sock in self._sockets:
            sock.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._requests or any(carrier.busy for carrier in self._tunnels):
                    await asyncio.sleep(0.02)
        for task in self._connections:
            task.cancel()
        self._server.pre_shutdown()
        await self._server.shutdown(0.1)
