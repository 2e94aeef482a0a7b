"""What every flow is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from reach_sidecar import jsontext, limits
from reach_sidecar.conversation import identity
from reach_sidecar.conversation.expecting import Expected
from reach_sidecar.conversation.linking import Links
from reach_sidecar.conversation.memory import Memory
from reach_sidecar.conversation.sessions import Sessions
from reach_sidecar.conversation.tokens import Verifier
from reach_sidecar.events import Caller
from reach_sidecar.heavy import aside
from reach_sidecar.limits import Unreadable
from reach_sidecar.lru import Lru
from reach_sidecar.messages import Headers, Request
from reach_sidecar.net.exchange import Exchange
from reach_sidecar.net.upstream import Upstream
from reach_sidecar.policy.compiled import Policy, RouteEntry
from reach_sidecar.protocols import encodings
from reach_sidecar.protocols.tool_list import parameter_docs
from reach_sidecar.protocols.urls import Segments
from reach_sidecar.services import Services
from reach_sidecar.turns import DescribeTool, Turn


@dataclass(frozen=True, slots=True)
class Machinery:
    """The parts that outlive every policy."""

    services: Services
    upstream: Upstream
    memory: Memory
    sessions: Sessions
    links: Links
    verifier: Verifier
    # The egress proxy for a URL whose route names none.
    default_proxy: Callable[[str], str | None]
    # Input schemas that MCP servers have listed, by upstream and tool.
    mcp_schemas: Lru[tuple[str, str], Any] = field(default_factory=lambda: Lru(4 * limits.MIB))
    expected: Expected = field(default_factory=Expected)

    def proxy_for(self, route: RouteEntry, origin: str) -> str | None:
        """Raises `SecretError`."""
        return route.proxy.reveal().text if route.proxy else self.default_proxy(origin)


@dataclass(slots=True)
class Visit:
    """One request from the agent, under the policy that it began with."""

    parts: Machinery
    policy: Policy
    route: RouteEntry
    exchange: Exchange
    request: Request
    # The ways to read its whole path that lie under the route, and whether that is all of them.
    readings: list[Segments]
    inside: bool = False
    # True if it is addressed to the sidecar itself. Its target is then what follows `/_reach/`.
    at_door: bool = False

    @property
    def is_strict(self) -> bool:
        """Whether the policy counts on guards here, so that what cannot be inspected must not pass."""
        return self.route.is_strict(self.parts.services)

    async def caller(self, body: Callable[[], Any] = lambda: None) -> Caller:
        headers: Mapping[str, str] = self.exchange.headers
        if self.route.identity is None:
            return identity.from_headers(headers)
        return await identity.identify(self.route.identity, headers, body, self.parts.verifier)


async def unpacked(headers: Headers, body: bytes) -> bytes:
    """A body without its Content-Encoding. Raises `Unreadable`."""
    # Text shrinks to a tenth or so, and a bomb to far less.
    return await aside(len(body) * 64 * ("Content-Encoding" in headers), lambda: encodings.decoded(headers, body))


async def json_in(headers: Headers, body: bytes) -> Any:
    """A request's body, read as arguments are. Raises `Unreadable`."""
    plain = await unpacked(headers, body)
    return await aside(len(plain), lambda: jsontext.load_arguments(plain))


def json_or_none(body: bytes) -> Any:
    try:
        return jsontext.loads(body)
    except Unreadable:
        return None


def descriptions(route: RouteEntry, turn: Turn) -> list[DescribeTool]:
    """The policy's own words for a turn's tools and their parameters, where they differ from those given."""
    edits = []
    for name, given in turn.tools.items() if route.describes else ():
        if (tool := turn.declared(name)) and tool in route.describes:
            theirs = parameter_docs(given.parameters)
            docs = {
                key: text
                for key, text in parameter_docs(tool.parameters).items()
                if text and theirs.get(key, text) != text
            }
            if docs or tool.description not in (None, given.description):
                edits.append(DescribeTool(name, tool.description, docs))
    return edits
