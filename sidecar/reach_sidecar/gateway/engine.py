"""The running sidecar as plugins see it, through `services.engine`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from reach_sidecar.calls import Call
from reach_sidecar.conversation.linking import Links
from reach_sidecar.conversation.memory import Memory
from reach_sidecar.conversation.sessions import Sessions
from reach_sidecar.conversation.tokens import Verifier
from reach_sidecar.declared import Route, Tool
from reach_sidecar.events import Caller, Event
from reach_sidecar.gateway import own_calls
from reach_sidecar.gateway.context import Machinery
from reach_sidecar.messages import Request, Result
from reach_sidecar.net.upstream import Upstream
from reach_sidecar.policy.compiled import Policy
from reach_sidecar.refusals import Wording
from reach_sidecar.services import Services
from reach_sidecar.settings import S


class RunningEngine:
    def __init__(self, policy: Callable[[], Policy], services: Services, proxy: Callable[[str], str | None]) -> None:
        self.policy = policy
        memory, clock = Memory(services.store), services.clock
        sessions, links, verifier = Sessions(memory, clock), Links(memory, clock), Verifier(self._text_at, clock)
        self.parts = Machinery(services, Upstream(), memory, sessions, links, verifier, proxy)

    @property
    def wording(self) -> Wording:
        return self.policy().wording

    def tool(self, name: str) -> Tool | None:
        entry = self.policy().names.get(name)
        return entry.tool if entry else None

    def settings(self, kind: type[S]) -> list[tuple[Route, Tool | None, S]]:
        return [
            (route.route, place.tool, found)
            for route in self.policy().routes.values()
            for place in route.places.values()
            if (not place.tool or place.tool.route == route.route.name) and (found := place.view[1].get(kind))
        ]

    def route_settings(self, route: Route, kind: type[S]) -> S | None:
        entry = self.policy().routes.get(route.name)
        return entry.places[None].view[1].get(kind) if entry else None

    def report(self, event: Event) -> None:
        policy = self.policy()
        route = policy.routes.get(event.route or "", policy.elsewhere)
        place = route.places.get(policy.names.get(event.tool or ""), route.places[None])
        place.chain(self.parts.services).observe(event)

    async def call(self, name: str, arguments: Any, caller: Caller, on_behalf_of: Call | None = None) -> Result:
        return await own_calls.call_tool(self.parts, self.policy(), name, arguments, caller, on_behalf_of)

    def secrets(self) -> Iterable[str]:
        return self.policy().secrets

    def rebuild(self) -> None:
        policy = self.policy()
        for route in (*policy.routes.values(), policy.elsewhere):
            for place in route.places.values():
                place.forget_chain()

    def expecting(self, text: str, caller: Caller) -> AbstractContextManager[None]:
        return self.parts.expected.during(text, caller)

    async def fetch(self, request: Request, route: str | None = None) -> Result:
        policy = self.policy()
        return await own_calls.fetch(self.parts, policy.routes.get(route or "", policy.elsewhere), request)

    async def _text_at(self, url: str) -> str | None:
        result = await self.fetch(Request.to("GET", url))
        return result.body.decode(errors="replace") if result.status == 200 else None

    async def close(self) -> None:
        await self.parts.memory.settle()
        self.parts.upstream.close()
