import asyncio
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

import msgspec

from reach_plugins.workflow.plan import Plan
from reach_sidecar.api import (
    MISSING,
    Call,
    ExpressionError,
    Refusal,
    Result,
    Served,
    Services,
    StoreError,
    Tool,
    hookimpl,
    jsontext,
)

KEPT_SECONDS = 86400.0


class Workflow:
    """Carries out a tool as steps, each a call of another tool. Those that do not depend on each other run together."""

    kind = "guard"
    rank = 50
    key = "steps"
    Settings = Plan

    @hookimpl
    def declare(self, settings: Plan) -> Served:
        return Served(uses=tuple(step.tool for step in settings.steps.values()))

    @hookimpl
    def check(self, tool: Tool, settings: Plan) -> str | None:
        return next(
            filter(None, (step.args.unknown_argument(tool.parameters) for step in settings.steps.values())), None
        )

    @hookimpl
    async def serve(self, call: Call, settings: Plan, services: Services) -> Result:
        return await Run(call, settings, services).result()


class Run:
    def __init__(self, call: Call, plan: Plan, services: Services) -> None:
        self._call, self._plan, self._services = call, plan, services
        self._data: dict[str, Any] = {}
        self._failures: dict[str, Refusal] = {}

    async def result(self) -> Result:
        """After a failure no step begins, but those under way run to their end, so that the report is true."""
        order = TopologicalSorter(self._plan.needs)
        order.prepare()
        running: dict[asyncio.Task[None], str] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                for name in () if self._failures else order.get_ready():
                    running[group.create_task(self._step(name))] = name
                if not running:
                    break
                ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                order.done(*map(running.pop, ended))
        data = {name: self._data[name] for name in self._plan.steps if name in self._data}
        return self._failure(data) if self._failures else Result.of(data)

    async def _step(self, name: str) -> None:
        call, step, store = self._call, self._plan.steps[name], self._services.store
        assert call.errand
        tool, key = self._services.engine.tool(step.tool), "step:" + jsontext.digest(call.run, name, step.tool)
        writes = tool is None or tool.effect != "read"
        try:
            # A finished write stands, even if the reads before it would now give it other arguments.
            if writes and call.repeat_of and (earlier := await store.get(key, bytes)) is not None:
                self._data[name] = jsontext.loads(earlier)
                return
            needed = {other: self._data[other] for other in self._plan.needs[name]}
            arguments = step.args.value({"args": call.arguments, "steps": needed})
        except (ExpressionError, StoreError) as error:
            cause = str(error) if isinstance(error, ExpressionError) else "the sidecar's store is unavailable"
            code = "tool_failed" if isinstance(error, ExpressionError) else "unavailable"
            self._failures[name] = Refusal(code, f"It was not run: {cause}.", cause)
            return
        nth = list(self._plan.steps).index(name)
        result = await call.errand.step(call, step.tool, {} if arguments is MISSING else arguments, name, nth)
        if result.refusal or result.unfinished:
            self._failures[name] = result.refusal or Refusal(
                "timeout", "It is still running.", "unfinished", result.value()
            )
            return
        self._data[name] = result.value()
        call.errand.progress(f"{name} is done ({len(self._data)} of {len(self._plan.steps)})")
        if writes:
            data = jsontext.dumps(self._data[name])
            with suppress(StoreError):
                await store.update(lambda rows: rows.put(key, data, KEPT_SECONDS))

    def _failure(self, done: dict[str, Any]) -> Result:
        # A write in doubt is what the caller must hear of first, and a hold matters only if nothing else is wrong.
        urgency = {"outcome_unknown": 0, "pending_confirm": 2}
        name, refusal = min(self._failures.items(), key=lambda pair: urgency.get(pair[1].code, 1))
        not_run = [each for each in self._plan.steps if each not in done and each not in self._failures]
        failed = {
            each: {"code": why.code, "message": why.message, "data": why.data} for each, why in self._failures.items()
        }
        data = {"done": done, "failed": failed, "not_run": not_run}
        message = (
            f"Step {name} stopped: {refusal.message} Steps done: {', '.join(done) or 'none'}. "
            f"Steps not run: {', '.join(not_run) or 'none'}."
        )
        if done and self._call.is_write:
            message += " The same call made again goes on from here, and repeats no finished write."
        whole = msgspec.structs.replace(
            refusal, message=message, reason=f"step {name}: {refusal.reason or refusal.code}"
        )
        whole = msgspec.structs.replace(whole, data=data | (refusal.data if refusal.code == "pending_confirm" else {}))
        return Result.refusing(whole, delivery="answered")
