"""Finds out where a connection was meant to go, and consumes none of it."""

import asyncio
import re
import socket
import ssl
import sys
from contextlib import suppress

from reach_sidecar import limits
from reach_sidecar.endpoints import METHODS
from reach_sidecar.protocols.urls import Origin

Address = tuple[str, int]
HEAD_SECONDS = 60.0
# How long a few letters may stay the possible start of a request line. Other protocols begin with letters too.
DOUBT_SECONDS = 1.0
TLS_HANDSHAKE = 0x16
HEAD_END = re.compile(rb"\r?\n\r?\n")
_SO_ORIGINAL_DST = 80


async def peek(sock: socket.socket, more_than: int = 0) -> bytes:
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


def original_destination(sock: socket.socket) -> Address | None:
    """Where the agent connected to, if the firewall turned it aside to us."""
    own = sock.getsockname()
    try:
        if sys.platform != "linux":
            return None
        if sock.family == socket.AF_INET6:
            raw = sock.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
            host = socket.inet_ntop(socket.AF_INET6, raw[8:24])
        else:
            raw = sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            host = socket.inet_ntoa(raw[4:8])
    except OSError:
        return None
    found = (host, int.from_bytes(raw[2:4]))
    # A connection from elsewhere may have been translated too, by a published port, and is meant for us.
    return found if found != own[:2] and own[0] in ("127.0.0.1", "::1") else None


async def intended_origin(sock: socket.socket, destination: Address) -> Origin | None:
    """By the name in the TLS hello or the Host header, or else by the address. None if it is neither TLS nor HTTP."""
    with suppress(TimeoutError, ConnectionAbortedError, ValueError):
        async with asyncio.timeout(DOUBT_SECONDS) as patience:
            data = await peek(sock)
            while _may_become_http(data) or data == b"\x16":
                if b" /" in data:  # A method and a path leave little doubt, and a slow client must not slip past.
                    patience.reschedule(asyncio.get_running_loop().time() + HEAD_SECONDS)
                data = await peek(sock, len(data))
            secure = data.startswith(b"\x16\x03")
            if not (secure or re.match(rb"[A-Z]{1,20} [^ \r\n]+ HTTP/1\.\d\r?\n", data)):
                return None
            patience.reschedule(asyncio.get_running_loop().time() + HEAD_SECONDS)
            name = await (_server_name(sock, data) if secure else _host(sock, data))
        scheme, (address, port) = "https" if secure else "http", destination
        return Origin(scheme, Origin.of(scheme, name).host if name else address, port)
    return None


def _may_become_http(data: bytes) -> bool:
    if b" " not in data:
        return any(method.encode().startswith(data) for method in METHODS)
    return re.fullmatch(rb"[A-Z]{1,20} ([/h*][!-~]*( H?T?T?P?/?1?\.?\d?\r?)?)?", data) is not None


async def _host(sock: socket.socket, data: bytes) -> str | None:
    while not (end := HEAD_END.search(data)) and len(data) < limits.HEADER_BYTES:
        data = await peek(sock, len(data))
    found = re.search(rb"(?i)\nhost:[ \t]*(\S+)", data[: end.end()] if end else data)
    return found[1].decode() if found else None


async def _server_name(sock: socket.socket, data: bytes) -> str | None:
    """OpenSSL reads the hello, into a handshake that goes no further."""
    names: list[str | None] = []

    def note(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    context, incoming, fed = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), 0
    context.sni_callback = note
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while True:
        fed += incoming.write(data[fed:])
        try:
            handshake.do_handshake()
        except ssl.SSLWantReadError:
            data = await peek(sock, fed)
        except ssl.SSLError:
            return names[0] if names else None
