import re
from collections.abc import AsyncIterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile

from reach_plugins.outcomes import reporting
from reach_plugins.outcomes.tasks import TYPE_PATTERN, Outcome, Tasks
from reach_sidecar import api
from reach_sidecar.api import Caller, Event, Services, Tool, Turn, hookimpl

MAX_SEARCHED = 2000
_SUCCESSES = {("result", "ok"), ("result", "cached"), ("late", "ok")}


class Rule(api.Section, frozen=True):
    """With neither `started_by` nor `first_message`, a call of a completing tool starts the task."""

    completed_by: tuple[str, ...]
    started_by: tuple[str, ...] = ()
    first_message: str | None = None

    def __post_init__(self) -> None:
        if not self.completed_by:
            raise ValueError("completed_by needs a tool")
        try:
            re.compile(self.first_message or "")
        except re.error as error:
            raise ValueError(f"{self.first_message!r} is not a regular expression: {error.msg}") from None

    def read(self, event: Event) -> list[Outcome]:
        starters = self.started_by or (() if self.first_message else self.completed_by)
        found: list[Outcome] = ["started"] if event.tool in starters else []
        if event.tool in self.completed_by and (event.event, event.status) in _SUCCESSES:
            found.append("completed")
        return found


class Outcomes:
    """Records whether tasks were completed: as an application reports it, or as a policy's rules infer it."""

    kind = "optimiser"
    rank = 90

    class Settings(api.Settings, frozen=True):
        tasks: dict[str, Rule] = {}

        def __post_init__(self) -> None:
            for name in self.tasks:
                if not re.match(TYPE_PATTERN, name):
                    raise ValueError(f"name the task type {name!r} with up to 64 letters, digits, spaces or _.:/-")

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._tasks = Tasks(services)
        services.store.expendable.add("task:")
        services.admin["POST", "/api/outcomes"] = partial(reporting.admin, self._tasks)
        services.doors["POST", "outcomes"] = partial(reporting.door, self._tasks)
        yield

    @hookimpl
    def check(self, tools: Mapping[str, Tool], settings: Settings, named: bool) -> str | None:
        for name in (name for rule in settings.tasks.values() for name in rule.completed_by if named):
            if not any(tool.route and fnmatchcase(name, pattern) for pattern, tool in tools.items()):
                return (
                    f"completed_by must name declared tools that have a route, or no result is seen; {name} is not one"
                )
        return None

    @hookimpl
    def applies(self, settings: Settings, hook: str) -> bool:
        return any(hook == "observe" or rule.first_message for rule in settings.tasks.values())

    @hookimpl
    def edit_request(self, turn: Turn, settings: Settings | None, services: Services) -> None:
        if turn.continues or not settings:
            return
        opening = takewhile(lambda message: message.role != "assistant", turn.messages)
        texts = [message.text[:MAX_SEARCHED] for message in opening if message.role == "user"]
        for kind, rule in settings.tasks.items():
            if rule.first_message and any(re.search(rule.first_message, text, re.IGNORECASE) for text in texts):
                services.spawn(self._infer(turn.caller, kind, ["started"], turn.route.name, services), finish=True)

    @hookimpl
    def observe(self, event: Event, settings: Settings, services: Services) -> None:
        if event.event in ("call", "result", "late"):
            for kind, rule in settings.tasks.items():
                if outcomes := rule.read(event):
                    services.spawn(self._infer(event.caller, kind, outcomes, event.route, services), finish=True)

    async def _infer(
        self, caller: Caller, kind: str, outcomes: list[Outcome], route: str | None, services: Services
    ) -> None:
        try:
            if caller.session:
                await self._tasks.note(caller, kind, "inferred", outcomes, route)
        except api.StoreError:
            reason = "the store is unavailable, so a task's outcome was not recorded"
            services.engine.report(Event("plugin", "failed", None, route, caller, plugin="outcomes", reason=reason))
