"""The writes that this process has claimed: it keeps their leases alive, and gets their endings into the store."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from reach_plugins.idempotency import records
from reach_sidecar.api import Rows, Services, StoreError

MAX_OWED = 10_000
RETRY_SECONDS = 0.25
Change = Callable[[Rows], object]


class Ledger:
    def __init__(self, services: Services) -> None:
        self._services = services
        # By write: its lease's length, and what is set when it ends.
        self._open: dict[str, tuple[float, asyncio.Event]] = {}
        self.awaited: set[str] = set()
        # Changes that the store missed while it was down, in order.
        self._owed: list[Change] = []
        self._keeper: asyncio.Task[None] | None = None

    def opened(self, write_id: str, lease: float) -> None:
        self._open[write_id] = (lease, asyncio.Event())
        self._keep()

    def closed(self, write_id: str) -> None:
        self.awaited.discard(write_id)
        if found := self._open.pop(write_id, None):
            found[1].set()

    async def wait(self, write_id: str, seconds: float) -> None:
        """Pause for so long, or until the write ends if it is one of ours."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await (
                    self._open[write_id][1].wait() if write_id in self._open else self._services.clock.sleep(seconds)
                )

    def record(
        self, write_id: str, change: Callable[..., None], *arguments: object, soon: bool = False
    ) -> asyncio.Future[object]:
        """Make one of the changes of `records`, now or once the store is back."""
        now = self._services.clock.now()

        def apply(rows: Rows) -> None:
            change(rows, write_id, *arguments, now)

        earlier, self._owed = self._owed, []
        return self._submit([*earlier, apply], [f"write:{write_id}"], soon)

    def _submit(self, changes: list[Change], keys: list[str], soon: bool = False) -> asyncio.Future[object]:
        done: asyncio.Future[object] = self._services.store.update(
            lambda rows: [change(rows) for change in changes], keys, soon=soon
        )
        done.add_done_callback(partial(self._owe_if_lost, changes))
        return done

    def _owe_if_lost(self, changes: list[Change], done: asyncio.Future[object]) -> None:
        if not done.cancelled() and isinstance(done.exception(), StoreError):
            self._owed = [*self._owed, *changes][:MAX_OWED]
            self._keep()

    def _keep(self) -> None:
        self._keeper = self._keeper or self._services.spawn(self._keep_up())

    async def _keep_up(self) -> None:
        clock = self._services.clock
        renewed = clock.now()
        while self._open or self._owed:
            beat = min((lease / 3 for lease, _ in self._open.values()), default=RETRY_SECONDS)
            await clock.sleep(min(beat, RETRY_SECONDS))
            now, owed, self._owed = clock.now(), self._owed, []
            waiting = [self._submit(owed, [])] if owed else []
            if now - renewed >= beat:
                renewed = now
                waiting += [
                    self._services.store.update(
                        partial(records.renew, write_id=key, lease=now + lease, now=now), [f"write:{key}"]
                    )
                    for key, (lease, _) in self._open.items()
                ]
            await asyncio.gather(*waiting, return_exceptions=True)
        self._keeper = None
