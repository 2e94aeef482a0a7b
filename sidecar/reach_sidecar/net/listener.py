"""The traffic port. We keep the raw socket until we know what it carries, so that a tunnel stays untouched."""

import asyncio
import logging
import re
import socket
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol

from aiohttp import web

from reach_sidecar import limits
from reach_sidecar.messages import Result
from reach_sidecar.net import tunnel
from reach_sidecar.net.ca import Authority
from reach_sidecar.net.exchange import Exchange, Written
from reach_sidecar.net.headers import head_bytes
from reach_sidecar.net.wire import Wire
from reach_sidecar.protocols.urls import Origin

log = logging.getLogger("reach")
HEAD_SECONDS = 60.0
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


def bind(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=2048)


async def _peek(sock: socket.socket, more_than: int = 0) -> bytes:
    """What has arrived, once that is more than so many bytes. It stays in the socket."""
    with suppress(BlockingIOError):
        if len(data := sock.recv(limits.HEADER_BYTES, socket.MSG_PEEK)) > more_than:
            return data
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, more_than + 1)
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    if len(data := sock.recv(limits.HEADER_BYTES, socket.MSG_PEEK)) <= more_than:
        raise ConnectionAbortedError
    return data


class Listener:
    def __init__(self, sock: socket.socket, handler: Handler, authority: Authority) -> None:
        self._socket, self._handler, self._authority = sock, handler, authority
        self._loop = asyncio.get_running_loop()
        # aiohttp's own log lines quote requests, and requests hold keys.
        silent = logging.Logger("reach.http", logging.CRITICAL + 1)
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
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
        sock.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request, _arrived_for.get(), self._open)
        self._requests += 1
        try:
            await self._handler.handle(exchange)
        finally:
            self._requests -= 1
        # Closing without the last chunk is how a broken reply reaches the agent as broken.
        return self._written[exchange.keep_alive and exchange.done]

    async def _accept(self) -> None:
        while True:
            try:
                sock, _ = await self._loop.sock_accept(self._socket)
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
        if (wanted := await self._read_connect(sock)) is None:
            await self._loop.connect_accepted_socket(self._server, sock)
            return True
        server = await self._handler.tunnel(wanted.host, wanted.port)
        if server is None:
            await self._loop.sock_sendall(sock, _ESTABLISHED)
            return await self._open_up(sock, wanted)
        self._tunnels.add(carrier := tunnel.Tunnel())
        try:
            await self._loop.sock_sendall(sock, _ESTABLISHED)
            await carrier.splice(sock, server)
        finally:
            self._tunnels.discard(carrier)
            server.close()
        return True

    async def _read_connect(self, sock: socket.socket) -> Origin | None:
        """Where a CONNECT wants to go, its head consumed. None, with nothing consumed, for any other request."""
        data = await _peek(sock)
        async with asyncio.timeout(HEAD_SECONDS):
            while b"CONNECT ".startswith(data[:8]):
                if end := re.search(rb"\r?\n\r?\n", data):
                    with suppress(ValueError):
                        return Origin.of("https", sock.recv(end.end()).split()[1].decode())
                if end or len(data) >= limits.HEADER_BYTES:
                    raise TunnelRefused(Result(status=400, reason="CONNECT needs host:port"))
                data = await _peek(sock, len(data))
        return None

    async def _open_up(self, sock: socket.socket, origin: Origin) -> bool:
        # Node tunnels plain HTTP too.
        secure = (await _peek(sock))[0] == 0x16
        _arrived_for.set(origin if secure else origin._replace(scheme="http"))
        try:
            context = self._authority.context_for(origin.host) if secure else None
            await self._loop.connect_accepted_socket(self._server, sock, ssl=context)
        except OSError:
            log.warning(
                "a client gave up on our certificate for %s; have it trust %s", origin.host, self._authority.file
            )
        return True

    async def drain(self, seconds: float) -> None:
        """Take no more connections, and wait for what is in progress."""
        self._open = False
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._requests or any(carrier.busy for carrier in self._tunnels):
                    await asyncio.sleep(0.02)
        for task in self._connections:
            task.cancel()
        self._server.pre_shutdown()
        await self._server.shutdown(0.1)
