"""The upstream of the streamed workloads: `python -m tests.benchmarks.streamer PORT`."""

import asyncio
import re
import sys
from contextlib import closing, suppress

from .payloads import EVENTS, PACED_MODEL

GAP_SECONDS = 0.004
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
FRAMES = [b"%x\r\n%s\r\n" % (len(event), event) for event in EVENTS]
FRAMES[-1] += b"0\r\n\r\n"


async def answer(reader, writer):
    """One send() per chunk: the standard event loop writes at once, where uvloop would merge them."""
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
            paced = PACED_MODEL.encode() in await reader.readexactly(int(length[1]) if length else 0)
            writer.write(HEAD)
            for frame in FRAMES:
                if paced:
                    await asyncio.sleep(GAP_SECONDS)
                if writer.is_closing():
                    return
                writer.write(frame)


async def main(port):
    server = await asyncio.start_server(answer, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(int(sys.argv[1])))
