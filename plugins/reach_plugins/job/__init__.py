from collections.abc import AsyncIterator, Mapping
from functools import partial

from reach_plugins.job import callbacks, news, views
from reach_plugins.job.board import Board
from reach_plugins.job.keeper import Keeper
from reach_plugins.job.plan import Plan
from reach_plugins.job.records import Records
from reach_plugins.job.waiting import Waiting
from reach_sidecar.api import Call, Notice, Result, Route, Served, Services, Template, Tool, Turn, hookimpl


class Job:
    """Carries out a tool as long work: submits it, and follows it by polls or callbacks, also after the call ends."""

    kind = "optimiser"
    rank = 50
    key = "job"
    Settings = Plan

    @hookimpl
    def declare(self, settings: Plan) -> Served:
        return Served(uses=tuple(step.tool for step in (settings.submit, settings.poll) if step))

    @hookimpl
    def check(self, tool: Tool, tools: Mapping[str, Tool], settings: Plan) -> str | None:
        if settings.poll and (poll := tools.get(settings.poll.tool)) and poll.effect != "read":
            return f"a poll is made many times, so it must be a read; give {poll.name} `effect: read` if it is one"
        steps = [step for step in (settings.submit, settings.poll) if step]
        faults = [_unfit(tools[step.tool], step.args) for step in steps if step.tool in tools]
        faults += [part.fault(tool.parameters) for part in (settings.id, *(s.args for s in steps)) if part]
        return next(filter(None, faults), None)

    @hookimpl
    def applies(self, route: Route, hook: str) -> bool:
        return hook != "edit_request" or route.kind == "llm"

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._board = board = Board(services)
        self._keeper = keeper = Keeper(board)
        services.doors["GET", "jobs"] = partial(views.door, board)
        services.admin["GET", "/api/jobs"] = partial(views.listing, board)
        services.open["POST", "/hooks/jobs/{tool}"] = partial(callbacks.receive, board, keeper)
        services.spawn(keeper.run())
        yield
        if board.plans() and services.store.up:
            board.change(Records.resign)

    @hookimpl
    async def serve(self, call: Call, settings: Plan) -> Result:
        return await Waiting(call, settings, self._board, self._keeper).result()

    @hookimpl
    async def edit_request(self, turn: Turn) -> list[Notice]:
        return await news.notices(turn, self._board)


def _unfit(used: Tool, arguments: Template | None) -> str | None:
    if used.server == "job":
        return f"{used.name} is a job itself; name a tool that answers at once, and join jobs in a workflow"
    return arguments.unfit_for(used) if arguments else None
