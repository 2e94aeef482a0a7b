"""An HTTP server on a free loopback port, in a thread of its own, that keeps what it was sent."""

import asyncio
import json
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web


@dataclass(frozen=True)
class Received:
    """A request exactly as it arrived. `raw` is aiohttp's, for handlers that stream or break the connection."""

    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes
    raw: web.BaseRequest

    def json(self) -> Any:
        return json.loads(self.body)


Handler = Callable[[Received], Awaitable[web.StreamResponse]]


class Server:
    """Use as a context manager. A handler runs to its end even if its client leaves, as most real servers do."""

    def __init__(self, handler: Handler, *, tls: ssl.SSLContext | None = None) -> None:
        self.handler = handler
        self.requests: list[Received] = []
        self._tls = tls

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        received = Received(request.method, request.raw_path, request.headers, await request.content.read(), request)
        self.requests.append(received)
        return await self.handler(received)

    async def _start(self) -> None:
        server = web.Server(self._handle, auto_decompress=False, access_log=None, max_field_size=1 << 17)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls, backlog=1024).start()
        self.port: int = self._runner.addresses[0][1]
        self.url = f"https://localhost:{self.port}" if self._tls else f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        started = threading.Event()

        async def serve() -> None:
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            try:
                await self._start()
            finally:
                started.set()
            await self._stop.wait()
            await self._runner.cleanup()

        self._thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
