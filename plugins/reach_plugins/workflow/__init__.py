import asyncio
from collections.abc import Mapping
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

import msgspec

from reach_plugins.workflow.plan import Plan, Values
from reach_plugins.workflow.progress import Progress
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
)

_NO_STORE = "the sidecar's store is unavailable"
STORE_DOWN = Refusal("unavailable", f"It was not run: {_NO_STORE}.", _NO_STORE, retry_after=1)


class Workflow:
    """Carries out a tool as steps, each a call of another tool. Those that do not depend on each other run together."""

    kind = "guard"
    rank = 50
    key = "steps"
    Settings = Plan

    @hookimpl
    def declare(self, settings: Plan) -> Served:
        """With no schema from the policy, an argument that a step cannot do without is required."""
        values = Values([step.args for step in settings.steps.values()])
        properties: dict[str, Any] = {name: {} for name in sorted(values.fields_of("args"))}
        schema = {"type": "object", "properties": properties, "required": sorted(values.needs)}
        return Served(uses=tuple(step.tool for step in settings.steps.values()), parameters=schema)

    @hookimpl
    def check(self, tool: Tool, tools: Mapping[str, Tool], settings: Plan) -> str | None:
        for name, step in settings.steps.items():
            if fault := step.args.fault(tool.parameters) or (
                step.tool in tools and step.args.unfit_for(tools[step.tool])
            ):
                return f"steps.{name}: {fault}"
        return None

    @hookimpl
    async def serve(self, call: Call, settings: Plan, services: Services) -> Result:
        return await Run(call, settings, services).result()


class Run:
    def __init__(self, call: Call, plan: Plan, services: Services) -> None:
        assert call.errand
        self._call, self._errand, self._plan = call, call.errand, plan
        self._progress = Progress(call.run, plan, services.store)
        tools = {name: services.engine.tool(step.tool) for name, step in plan.steps.items()}
        self._writes = {name for name, tool in tools.items() if not tool or tool.effect != "read"}
        self._data: dict[str, Any] = {}
        self._failures: dict[str, Refusal] = {}

    async def result(self) -> Result:
        """After a failure no step begins, but those under way run to their end, so that the report is true."""
        try:
            self._data = await self._progress.standing() if self._call.repeat_of else {}
        except StoreError:
            return Result.refusing(STORE_DOWN)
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
        if name in self._data:
            return
        try:
            result = await self._carry_out(name)
        except ExpressionError as error:
            result = Result.refusing(Refusal("tool_failed", f"It was not run: {error}.", str(error)))
        except StoreError:
            result = Result.refusing(STORE_DOWN)
        if result.refusal:
            self._failures[name] = result.refusal
        elif result.unfinished:
            self._failures[name] = Refusal("timeout", "It is still running.", "unfinished", result.value())
        else:
            self._errand.progress(f"{name} is done ({len(self._data)} of {len(self._plan.steps)})")

    async def _carry_out(self, name: str) -> Result:
        call, step = self._call, self._plan.steps[name]
        needed = {other: self._data[other] for other in self._plan.needs[name]}
        arguments = step.args.value({"args": call.arguments, "steps": needed})
        if writes := name in self._writes:
            await self._progress.begin(name, self._data)
        label, nth = self._progress.label(name), list(self._plan.steps).index(name)
        result = await self._errand.step(call, step.tool, {} if arguments is MISSING else arguments, label, nth)
        if done := not (result.refusal or result.unfinished):
            self._data[name] = result.value()
        # The step's own record still keeps it from being sent twice.
        with suppress(StoreError):
            if writes and done:
                await self._progress.finish(name, self._data[name])
            elif writes:
                await self._progress.withdraw(name, result)
        if writes and result.code in ("tool_failed", "replayed") and result.failed and not result.did_nothing:
            # Its failure is on record, and would be replayed for ever. Once the caller knows of it, a repeat is meant.
            call.receipt.then(lambda heard: heard and self._progress.try_again(name))
        return result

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
        if done and self._call.is_write and refusal.code not in ("denied", "forbidden"):
            message += " The same call made again goes on from here, and repeats no finished write."
        if refusal.code == "pending_confirm" and isinstance(refusal.data, dict):
            data = refusal.data | data  # It names the approval.
        reason = f"step {name}: {refusal.reason or refusal.code}"
        whole = msgspec.structs.replace(refusal, message=message, reason=reason, data=data)
        return Result.refusing(whole, delivery="unknown" if refusal.code == "outcome_unknown" else "answered")
