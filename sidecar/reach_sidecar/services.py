"""What the engine lends to plugins."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from prometheus_client import CollectorRegistry

from reach_sidecar.calls import Call
from reach_sidecar.clock import Clock
from reach_sidecar.declared import Route, Tool
from reach_sidecar.events import Caller, Event
from reach_sidecar.messages import Request, Result
from reach_sidecar.refusals import Wording
from reach_sidecar.settings import S
from reach_sidecar.store import Store

T = TypeVar("T")
log = logging.getLogger("reach")

# Takes the path's parameters, the query and the JSON body as one mapping, and returns what to send as JSON.
AdminHandler = Callable[[Mapping[str, Any]], Awaitable[Any]]
# Takes a request, whole, and the path's parameters.
OpenHandler = Callable[[Request, Mapping[str, str]], Awaitable[Result]]
# Takes the rest of the path, who is asking, and the JSON body.
DoorHandler = Callable[[str, Caller, Mapping[str, Any]], Awaitable[Result]]


class AdminError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Journal(Protocol):
    """Where audit lines go."""

    def write(self, line: bytes) -> None:
        """Never waits. The line is out within a second."""

    async def commit(self, line: bytes) -> bool:
        """Write the line now, and say whether it is out of this process."""

    def recent(self, after: int = 0) -> tuple[int, list[bytes]]:
        """A number to give as `after` next time, and the lines since then, of the latest few megabytes."""


class Engine(Protocol):
    """The running sidecar, under the policy now in force."""

    @property
    def wording(self) -> Wording: ...

    def tool(self, name: str) -> Tool | None: ...

    def settings(self, kind: type[S]) -> list[tuple[Route, Tool | None, S]]:
        """Each route, and each tool of a route, that the plugin with this class of settings is on for."""

    def route_settings(self, route: Route, kind: type[S]) -> S | None:
        """A plugin's settings for a route itself, before any tool overrides them."""

    def report(self, event: Event) -> None:
        """Tell the observers of something that belongs to no call in progress."""

    async def call(self, name: str, arguments: Any, caller: Caller, on_behalf_of: Call | None = None) -> Result:
        """Call a declared tool through its whole chain. The result's body is whole and decompressed."""

    def secrets(self) -> Iterable[str]:
        """Every secret of the policy, to keep it out of what a plugin writes. A reload gives another object."""

    def rebuild(self) -> None:
        """Ask every plugin's `applies` anew, for requests from now on."""

    def expecting(self, text: str, caller: Caller) -> AbstractContextManager[None]:
        """While in it, a model request whose user's message holds this text is taken to be this caller's."""

    async def fetch(self, request: Request, route: str | None = None) -> Result:
        """Send a request of the plugin's own, outside every chain, with a route's CA and proxy. Waits up to 10 s."""


@dataclass(eq=False)
class Services:
    store: Store
    journal: Journal
    # A secret of this sidecar, for keyed hashes.
    key: bytes
    clock: Clock = field(default_factory=Clock)
    metrics: CollectorRegistry = field(default_factory=CollectorRegistry)
    # By method and path, as in ("POST", "/api/things/{id}"). All are behind the admin token.
    admin: dict[tuple[str, str], AdminHandler] = field(default_factory=dict)
    # The same, but open to whoever reaches the admin port: the handler must check who is asking, or tell nothing.
    open: dict[tuple[str, str], OpenHandler] = field(default_factory=dict)
    # On the traffic port, by method and the segment after `/_reach/`.
    doors: dict[tuple[str, str], DoorHandler] = field(default_factory=dict)
    # True once the sidecar takes no new requests. Whatever keeps a caller waiting should then answer.
    stopping: bool = field(default=False, init=False)
    engine: Engine = field(init=False)
    _tasks: dict[asyncio.Task[Any], bool] = field(default_factory=dict, init=False)

    def spawn(self, work: Coroutine[Any, Any, T], *, finish: bool = False) -> asyncio.Task[T]:
        """Run in the background. A stopping sidecar waits for the task if `finish` is set, and else cancels it."""
        task = asyncio.create_task(work)
        self._tasks[task] = finish
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def wind_down(self, seconds: float) -> None:
        deadline = self.clock.monotonic() + seconds
        while (left := deadline - self.clock.monotonic()) > 0:
            if not (unfinished := [task for task, finish in self._tasks.items() if finish]):
                break
            await asyncio.wait(unfinished, timeout=left)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
