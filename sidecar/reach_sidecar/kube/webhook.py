"""The webhook's HTTPS server."""

import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from reach_sidecar.kube.admission import review
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.manifest import InjectionError
from reach_sidecar.net.listener import bind

log = logging.getLogger("reach")
# The API server takes objects of 3 MiB, and a review may hold two.
_REVIEW_BYTES = 8 << 20


class Certificate:
    """Each handshake gets what the files hold then, or else the last pair that loaded."""

    def __init__(self, cert: Path, key: Path) -> None:
        self._files = cert, key
        self._seen: list[bytes] | None = self._read()
        try:
            self.context = self._current = self._load()
        except OSError as error:
            raise InjectionError(self._fault(error)) from None
        # OpenSSL calls this with or without a server name.
        self.context.sni_callback = self._choose

    def _read(self) -> list[bytes] | None:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self._files, password="")
        return context

    def _fault(self, error: OSError) -> str:
        return f"{self._files[0]} and {self._files[1]} are not a PEM certificate and its key ({error.strerror})"

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, context: object) -> None:
        if (now := self._read()) != self._seen:
            self._seen = now
            try:
                self._current = self._load()
                log.info("certificate reloaded")
            except OSError as error:
                log.warning("keeping the last certificate: %s", self._fault(error))
        connection.context = self._current


@asynccontextmanager
async def serving(config: Config, address: tuple[str, int], certificate: Certificate) -> AsyncIterator[None]:
    async def mutate(request: web.Request) -> web.Response:
        try:
            asked = (await request.json())["request"]
            asked["uid"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return web.Response(status=400, text="send an AdmissionReview with request.uid\n")
        return web.json_response(review(asked, config))

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    try:
        sock = bind(address)
    except OSError as error:
        raise InjectionError(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}; see --listen") from None
    app = web.Application(client_max_size=_REVIEW_BYTES)
    app.add_routes([web.post("/mutate", mutate), web.get("/healthz", healthz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        await web.SockSite(runner, sock, ssl_context=certificate.context).start()
        log.info("ready: webhook on %s:%d", *sock.getsockname()[:2])
        yield
    finally:
        await runner.cleanup()
