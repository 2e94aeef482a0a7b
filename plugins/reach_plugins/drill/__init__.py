import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import msgspec

from reach_plugins.drill.account import Account
from reach_plugins.drill.faults import LONGEST_SECONDS, Plan
from reach_sidecar import api
from reach_sidecar.api import AdminError, Call, Event, Message, Result, Route, Send, Services, Turn, hookimpl


class Allowed(api.Settings, frozen=True):
    pass


@dataclass
class Run:
    plan: Plan
    id: str = field(default_factory=api.new_id)
    state: Literal["striking", "watching", "ended"] = "striking"
    account: Account = field(default_factory=Account)
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    settled: int = 0

    def describe(self) -> dict[str, Any]:
        return {"id": self.id, "state": self.state, "plan": self.plan, "settled": self.settled} | self.account.summary()


class Drill:
    """Makes a route slow, failing or dead for a while, when an operator asks, and watches what the agent does."""

    kind = "optimiser"
    rank = 75
    default = True
    Settings = Allowed

    def __init__(self) -> None:
        self._run: Run | None = None

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        services.admin["POST", "/api/drills"] = partial(self._start, services)
        services.admin["GET", "/api/drills/{id}"] = self._look
        services.admin["POST", "/api/drills/{id}/stop"] = self._stop
        yield

    @hookimpl
    def applies(self, route: Route, hook: str) -> bool:
        """Between drills it is in no chain."""
        run = self._run
        return run is not None and run.state != "ended" and (hook == "replied" or route.name == run.plan.route)

    @hookimpl
    async def wrap(self, call: Call, send: Send, services: Services) -> Result:
        run, real = self._run, call.request
        if not (run and real and run.plan.route == call.route.name) or (call.tool and call.tool.uses):
            return await send(call)
        struck = run.state == "striking" and run.plan.strikes(call.name)
        run.account.attempt(call, struck=struck, leaves=not struck or run.plan.fault == "slow")
        if struck:
            call.report(
                "attempt", "struck", plugin="drill", attempt=call.attempts + 1, reason=f"a drill: {run.plan.fault}"
            )
            call.request = replace(real, via=partial(run.plan.inflict, clock=services.clock))
        try:
            return await send(call)
        finally:
            call.request = real

    @hookimpl
    def observe(self, event: Event) -> None:
        if self._run and event.event in ("result", "turn") and event.route == self._run.plan.route:
            self._run.account.ended(event)

    @hookimpl
    def replied(self, turn: Turn, reply: Message) -> None:
        if self._run:
            self._run.account.replied(turn, reply)

    async def _start(self, services: Services, asked: Mapping[str, Any]) -> Any:
        if isinstance(seconds := asked.get("seconds"), int | float) and seconds > LONGEST_SECONDS:
            raise AdminError(400, "a drill lasts for at most 1h")
        try:
            plan = msgspec.convert(asked, Plan)
        except msgspec.ValidationError as error:
            raise AdminError(400, f"this is not a drill: {error}") from None
        places = [(route, tool) for route, tool, _ in services.engine.settings(Allowed) if route.kind != "local"]
        routes = dict.fromkeys(route.name for route, _ in places)
        tools = [tool.name for route, tool in places if tool and route.name == plan.route]
        if plan.route not in routes:
            raise AdminError(400, f"no route that allows drills has that name; use one of: {', '.join(routes)}")
        if plan.tool and plan.tool not in tools:
            raise AdminError(400, f"that route has no such tool; use one of: {', '.join(tools)}")
        if self._run and self._run.state != "ended":
            raise AdminError(409, f"a drill of {self._run.plan.route} is under way")
        self._run = run = Run(plan)
        services.engine.rebuild()
        services.spawn(self._conduct(run, services))
        return run.describe()

    def _named(self, asked: Mapping[str, Any]) -> Run:
        if not self._run or self._run.id != asked["id"]:
            raise AdminError(404, "there is no such drill; the sidecar may have restarted, which ends one")
        return self._run

    async def _look(self, asked: Mapping[str, Any]) -> Any:
        return self._named(asked).describe()

    async def _stop(self, asked: Mapping[str, Any]) -> Any:
        (run := self._named(asked)).stop.set()
        return run.describe()

    async def _conduct(self, run: Run, services: Services) -> None:
        """It ends by itself, whatever becomes of whoever began it."""
        plan = run.plan

        def report(status: str) -> None:
            details = {"fault": plan.fault, "by": plan.by}
            services.engine.report(Event("drill", status, run.id, plan.route, tool=plan.tool, details=details))

        async def pause(seconds: float) -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(run.stop.wait(), seconds)

        report("started")
        try:
            await pause(plan.seconds)
            run.state = "watching"
            report("ended")
            await pause(plan.watch)
            await _settle(run, services)
        finally:
            run.state = "ended"
            services.engine.rebuild()


async def _settle(run: Run, services: Services) -> None:
    """A write that met a made-up 503 is on record as unknown, but we know that it never left."""
    if settle := services.admin.get(("POST", "/api/writes/{id}/settle")):
        for write in [write for write, left in run.account.writes.items() if not left]:
            with suppress(AdminError, api.StoreError):
                if not run.account.writes[write]:
                    await settle({"id": write, "outcome": "not_done", "by": f"drill {run.id}"})
                    run.settled += 1
