"""Raw connections: to a server, perhaps through an egress proxy, and spliced to the agent's."""

import asyncio
import base64
import socket
import ssl
import time
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from reach_sidecar import limits

CONNECT_SECONDS = 30.0
QUIET_SECONDS = 1.0
Pipe = tuple[asyncio.StreamReader, asyncio.StreamWriter]
CONNECT_ERRORS = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)


async def connect(host: str, port: int, proxy: str | None, tls: ssl.SSLContext | None = None) -> Pipe:
    """Raises one of CONNECT_ERRORS."""
    async with asyncio.timeout(CONNECT_SECONDS):
        if proxy is None:
            return await asyncio.open_connection(host, port, ssl=tls, limit=limits.HEADER_BYTES)
        via = urlsplit(proxy)
        secure = via.scheme == "https"
        reader, writer = await asyncio.open_connection(via.hostname, via.port or (443 if secure else 80), ssl=secure)
        try:
            authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            head = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n"
            if via.username:
                login = base64.b64encode(unquote(f"{via.username}:{via.password or ''}").encode()).decode()
                head += f"Proxy-Authorization: Basic {login}\r\n"
            writer.write(head.encode() + b"\r\n")
            if (await reader.readuntil(b"\r\n\r\n"))[9:12] != b"200":
                raise ConnectionRefusedError("the egress proxy refused the tunnel")
            if tls:
                await writer.start_tls(tls, server_hostname=host)
        except BaseException:
            writer.close()
            raise
        return reader, writer


class Tunnel:
    """Carries bytes both ways, untouched. Each side may stop sending while it still listens."""

    def __init__(self) -> None:
        self._last = 0.0
        self._awaiting_answer = False

    @property
    def busy(self) -> bool:
        """We cannot see requests in it, but a connection that is only being kept alive is quiet and owes nothing."""
        return self._awaiting_answer or time.monotonic() - self._last < QUIET_SECONDS

    async def splice(self, agent_socket: socket.socket, server: Pipe) -> None:
        agent = await asyncio.open_connection(sock=agent_socket)
        try:
            await asyncio.gather(self._copy(agent, server, True), self._copy(server, agent, False))
        finally:
            agent[1].close()
            server[1].close()

    async def _copy(self, source: Pipe, sink: Pipe, from_agent: bool) -> None:
        try:
            while data := await source[0].read(1 << 16):
                self._last, self._awaiting_answer = time.monotonic(), from_agent
                sink[1].write(data)
                await sink[1].drain()
            if sink[1].can_write_eof():
                sink[1].write_eof()
            else:
                sink[1].close()
        except (OSError, RuntimeError):  # uvloop raises the second on a transport that is closed.
            for _, writer in (source, sink):
                with suppress(OSError, RuntimeError):
                    writer.transport.abort()
