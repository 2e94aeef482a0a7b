"""The admin port: health and metrics are open, and the API needs the token, since the agent shares localhost."""

import hmac
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Request
from reach_sidecar.services import AdminError, AdminHandler, OpenHandler, Services
from reach_sidecar.store import StoreError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=jsontext.dumps(value), status=status, content_type="application/json")


async def _call(handler: AdminHandler, request: web.Request) -> web.Response:
    try:
        body = jsontext.load_arguments(await request.read() or b"{}")
        if not isinstance(body, dict):
            raise Unreadable("it must be an object")
        return _json(await handler({**request.query, **body, **request.match_info}))
    except Unreadable as error:
        return _json({"error": f"the body cannot be used: {error}"}, 400)
    except AdminError as error:
        return _json({"error": str(error)}, error.status)
    except StoreError:
        return _json({"error": "the store is unavailable"}, 503)


async def _open(handler: OpenHandler, request: web.Request) -> web.Response:
    try:
        asked = Request(request.method, "", request.raw_path, request.headers.copy(), await request.read())
        result = await handler(asked, request.match_info)
    except AdminError as error:
        return _json({"error": str(error)}, error.status)
    except StoreError:
        return _json({"error": "the store is unavailable"}, 503)
    return web.Response(body=result.body, status=result.status, headers=result.headers)


class Admin:
    def __init__(self, services: Services, token: str) -> None:
        self._services, self._token = services, f"Bearer {token}".encode()
        self.ready = False

    async def start(self, sock: socket.socket) -> None:
        app = web.Application(middlewares=[self._authorise])
        add = app.router.add_route
        own = {"/healthz": self._healthz, "/readyz": self._readyz, "/metrics": self._metrics}
        self._open = {add(method, path, own[path]) for path in own for method in ("GET", "HEAD")}
        self._open |= {add(*place, partial(_open, handler)) for place, handler in self._services.open.items()}
        for (method, path), handler in self._services.admin.items():
            add(method, path, partial(_call, handler))
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, logger=logging.getLogger("reach.admin"))
        await self._runner.setup()
        await web.SockSite(self._runner, sock).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _authorise(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.match_info.route in self._open or hmac.compare_digest(given, self._token):
            return await handler(request)
        refusal = _json({"error": "send the admin token as Authorization: Bearer <token>"}, 401)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        return web.Response(text="ready\n") if self.ready else web.Response(status=503, text="stopping\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._services.metrics)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
