"""The agent's end and the server's end, light enough for both to share one core and keep the sidecar's busy."""

import asyncio
import re
import resource
from contextlib import asynccontextmanager, closing, contextmanager, suppress

from reach_sidecar.testing.process import Sidecar

from ..processes import LOAD_CPU, PROXY_CPU, pinned

USUAL_FILE_LIMIT = 1024
SSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_FRAME = b"0\r\n\r\n"
_LENGTH = re.compile(rb"(?i)\ncontent-length: *(\d+)")


def frame(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@contextmanager
def sidecar(policy, *args):
    """On a core of its own, and started under the usual limit on open files."""
    ours = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_FILE_LIMIT, ours[1]))
    with pinned(PROXY_CPU), Sidecar(policy, args=args) as process:
        resource.setrlimit(resource.RLIMIT_NOFILE, ours)
        with pinned(LOAD_CPU):
            yield process


@asynccontextmanager
async def upstream(answer, tls=None):
    """Yields the URL of a server that awaits `answer(head, body, writer)` for each request."""

    async def converse(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                length = _LENGTH.search(head := await reader.readuntil(b"\r\n\r\n"))
                await answer(head, await reader.readexactly(int(length[1]) if length else 0), writer)

    with closing(await asyncio.start_server(converse, "127.0.0.1", 0, ssl=tls, backlog=4096)) as server:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def ask(connection, target, body=b"", headers="", host="127.0.0.1"):
    """Send a request over a connection from `dial`, and wait for the head of its reply."""
    method = "POST" if body else "GET"
    framing = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n" if body else ""
    connection.expect(method)
    connection.transport.write(f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{framing}{headers}\r\n".encode() + body)
    return await connection.head()


async def rest(connection):
    body = b""
    while piece := await connection.read():
        body += piece
    return body
