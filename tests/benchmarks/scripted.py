"""An upstream whose replies are files: `python -m tests.benchmarks.scripted FOLDER HOST PORT [PEM]`.

`Bench-Reply`, or else the path's last segment, names the file. `Bench-Fresh` replaces each `FRESH` in it, so ids are
ever new. A request is saved beside its reply unless one is there already. `ticks` is a paced stream with no end.
"""

import asyncio
import gc
import re
import ssl
import sys
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from .payloads import EVENTS, FRESH
from .streamer import GAP_SECONDS, HEAD

_WHOLE = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
_HEADERS = re.compile(rb"(?i)\n(content-length|bench-reply|bench-fresh): *([^\r]+)")
_read = lru_cache(64)(Path.read_bytes)


def _frame(event):
    return b"%x\r\n%s\r\n" % (len(event), event)


async def _tick(writer):
    writer.write(HEAD)
    while not writer.is_closing():
        writer.write(_frame(EVENTS[1]))
        await asyncio.sleep(GAP_SECONDS)


async def _answer(folder, reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    headers = {name.lower(): value for name, value in _HEADERS.findall(head)}
    body = await reader.readexactly(int(headers.get(b"content-length", 0)))
    name = Path((headers.get(b"bench-reply") or head.split()[1].partition(b"?")[0]).decode()).name
    if name == "ticks":
        await _tick(writer)
        return
    if not (seen := folder / f"{name}.seen").exists():
        seen.write_bytes(head + body)
    reply = _read(folder / name).replace(FRESH.encode(), headers.get(b"bench-fresh", b""))
    if reply.startswith((b"data:", b"event:")):
        for piece in [HEAD, *(_frame(event + b"\n\n") for event in reply.split(b"\n\n")[:-1]), _frame(b"")]:
            writer.write(piece)
    else:
        writer.write(_WHOLE % (len(reply), reply))


async def main(folder, host, port, pem=None):
    async def connected(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                await _answer(Path(folder), reader, writer)

    tls = pem and ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    if tls:
        tls.load_cert_chain(pem)
    gc.freeze()
    server = await asyncio.start_server(connected, host, port, ssl=tls)
    await server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
