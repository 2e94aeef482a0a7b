"""Finds a request's route, whether it came by base URL or through the proxy."""

import ipaddress
import re
from functools import lru_cache

from reach_sidecar.gateway.context import Visit
from reach_sidecar.net.exchange import Exchange
from reach_sidecar.policy.compiled import Ambiguous, RouteEntry
from reach_sidecar.policy.typed import suggest
from reach_sidecar.protocols.urls import Origin, origin_of, readings
from reach_sidecar.refusals import Refusal

DOORS = "/_reach/"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_split_url = re.compile(r"://([^/?#]*)").split
_split_name = re.compile(r"([/?]|$)").split


class Unroutable(Exception):
    def __init__(self, code: str, reason: str, detail: str = "") -> None:
        self.refusal = Refusal(code, f"The request was not sent: {reason}{detail}.", reason)


@lru_cache(64)
def _is_local(host: str) -> bool:
    """Whether a name is one that no outsider's DNS can point at us."""
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal", ".svc"))


class Router:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port

    def is_us(self, origin: Origin) -> bool:
        """An agent with both a base URL and a proxy variable asks us for our own address."""
        return origin.port == self._port and origin.host in (self._host, *_LOOPBACK)

    def route(self, visit: Visit) -> None:
        """Fill in where the request goes, and its route if it has one. Raises `Unroutable`."""
        exchange, request = visit.exchange, visit.request
        origin, target, named = exchange.arrived_for, exchange.target, None
        if not target.startswith("/"):
            try:
                scheme, authority, target = _split_url(target, 1)
                origin = origin or origin_of(scheme, authority)
            except ValueError:
                raise Unroutable("unmatched", "its target is not an http or https URL") from None
            target = target if target.startswith("/") else "/" + target
        if origin is None or self.is_us(origin):
            if target.startswith(DOORS):
                self._refuse_browsers(exchange, "localhost")
                request.target, visit.at_door = target.removeprefix(DOORS), True
                return
            named, target = self._by_name(visit, target)
            origin = named.spec.upstream.origin
        request.origin = named.spec.upstream.base if named else str(origin)
        request.target = target.partition("#")[0]
        path = request.target.partition("?")[0]
        spellings = readings(path)
        try:
            route, visit.readings = visit.policy.route_for(origin, spellings, named)
        except Ambiguous as error:
            raise Unroutable("forbidden", str(error)) from None
        if route:
            visit.route, visit.inside = route, len(visit.readings) == len(spellings)
            request.within_route = visit.inside and (path + "/").startswith(route.spec.upstream.prefix + "/")

    def _by_name(self, visit: Visit, target: str) -> tuple[RouteEntry, str]:
        name, slash, rest = _split_name(target[1:], 1)
        if not (route := visit.policy.upstreams.get(name)):
            hint = suggest(name[:100], visit.policy.upstreams)
            raise Unroutable("unmatched", "its path does not begin with a route's name", f"; {hint}")
        self._refuse_browsers(visit.exchange, route.spec.upstream.origin.host)
        upstream = route.spec.upstream
        return route, (upstream.prefix if slash == "/" else upstream.path) + slash + rest

    def _refuse_browsers(self, exchange: Exchange, own: str) -> None:
        """We send the upstream's own Host, so its check against DNS rebinding falls to us."""
        headers = exchange.headers
        try:
            host = origin_of("http", headers.get("Host", "localhost")).host
            page = origin_of("http", headers["Origin"].partition("://")[2]).host if "Origin" in headers else own
        except ValueError:
            raise Unroutable("forbidden", "its Host or Origin is not valid") from None
        if self._host in _LOOPBACK and host != own and not _is_local(host):
            raise Unroutable("forbidden", "its Host is not a name of this sidecar")
        if (page != own and page not in _LOOPBACK) or headers.get("Sec-Fetch-Site") == "cross-site":
            raise Unroutable("forbidden", "it comes from a web page on another site")
