"""A toy shop API. Like many an internal service, it trusts what it is sent."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from reach_sidecar.testing.server import Received, Server

ORDER_ID = "20260042"
TICKET_SECONDS = 3
_ORDER_ID_SCHEMA = {"type": "string", "pattern": "^[0-9]{8}$"}

Answer = tuple[int, dict[str, Any]]
Endpoint = Callable[..., Awaitable[Answer]]


@dataclass(frozen=True)
class Tool:
    """An endpoint of the shop, from which come both the agent's tool and its entry in the policy."""

    method: str
    path: str
    parameters: dict[str, Any]
    endpoint: Endpoint


TOOLS: dict[str, Tool] = {}


def tool(method: str, path: str, **properties: dict[str, Any]) -> Callable[[Endpoint], Endpoint]:
    def register(endpoint: Endpoint) -> Endpoint:
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        TOOLS[endpoint.__name__] = Tool(method, path, parameters, endpoint)
        return endpoint

    return register


@tool("GET", "/orders/{order_id}", order_id=_ORDER_ID_SCHEMA)
async def get_order(order_id: str) -> Answer:
    """Look up an order."""
    return (200, {"state": "out for delivery"}) if order_id == ORDER_ID else (404, {"error": "no such order"})


@tool(
    "POST",
    "/orders",
    item={"type": "string"},
    quantity={"type": "integer", "minimum": 1},
    shipping={"type": "string", "enum": ["standard", "express"]},
)
async def place_order(item: str, quantity: int, shipping: str) -> Answer:
    """Place an order."""
    return 201, {"item": item, "total": 12 * quantity + {"standard": 0, "express": 5}[shipping]}


@tool("POST", "/refunds", order_id=_ORDER_ID_SCHEMA, amount={"type": "number", "exclusiveMinimum": 0})
async def refund(order_id: str, amount: float) -> Answer:
    """Pay money back to the customer."""
    return 201, {"order_id": order_id, "refunded": amount}


@tool("POST", "/tickets", subject={"type": "string"})
async def open_ticket(subject: str) -> Answer:
    """Open a support ticket."""
    # The service is having an incident. It still finishes what it began, whether or not anyone is waiting.
    await asyncio.sleep(TICKET_SECONDS)
    return 201, {"opened": subject}


@dataclass
class Visit:
    """A request that reached the shop. `status` is None until it is answered."""

    request: str
    body: dict[str, Any]
    status: int | None = None


class Shop(Server):
    def __init__(self) -> None:
        super().__init__(self._serve)
        self.visits: list[Visit] = []

    async def _serve(self, request: Received) -> web.StreamResponse:
        visit = Visit(f"{request.method} {request.target}", request.json() if request.body else {})
        self.visits.append(visit)
        visit.status, answer = await _dispatch(request.method, request.raw.path, visit.body)
        return web.json_response(answer, status=visit.status)


async def _dispatch(method: str, path: str, body: dict[str, Any]) -> Answer:
    for known in TOOLS.values():
        pattern = re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", known.path)
        if known.method == method and (found := re.fullmatch(pattern, path)):
            try:
                return await known.endpoint(**found.groupdict(), **body)
            except (TypeError, KeyError):
                return 500, {"error": "internal server error"}
    return 404, {"error": "no such endpoint"}
