"""The HTTP request for a call that the sidecar carries out, which no argument may turn into another's."""

from collections.abc import Mapping
from typing import Any

from reach_sidecar.endpoints import Endpoint
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Request
from reach_sidecar.policy.compiled import Policy, RouteEntry
from reach_sidecar.protocols import http_tools
from reach_sidecar.protocols.urls import Segments, readings


def build(policy: Policy, route: RouteEntry, endpoint: Endpoint, onto: Request, places: Mapping[str, Any]) -> Request:
    """Raises `Unreadable`."""
    request = http_tools.build(endpoint, onto, places)
    if not endpoint.names:
        return request
    # Whatever the template itself falls under is the policy's doing, and not a value's.
    blank = readings(route.spec.upstream.prefix + endpoint.template)[0]
    origin, skip = route.spec.upstream.origin, len(route.spec.upstream.segments)

    def route_of(segments: Segments) -> RouteEntry | None:
        return policy.route_for(origin, [segments], route)[0]

    for segments in readings(request.target.partition("?")[0]):
        if route_of(segments) not in (route, route_of(blank)):
            raise Unreadable("with these arguments the request would be one of another route")
        for other in route.sends.get(endpoint.method, ()):
            if other.match(segments[skip:]) is not None and other.match(blank[skip:]) is None:
                raise Unreadable("with these arguments the request would be one of another tool")
    return request
