"""This process's way to the jobs in the store: each change is audited, and wakes whoever waits for that job."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from reach_plugins.job.plan import Plan
from reach_plugins.job.records import Job, Records, job_key
from reach_sidecar.api import Event, Rows, Services, new_id

T = TypeVar("T")


class Board:
    def __init__(self, services: Services) -> None:
        self.services, self._owner = services, new_id()
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def plans(self) -> dict[str, Plan]:
        return {tool.name: plan for _, tool, plan in self.services.engine.settings(Plan) if tool}

    def change(self, change: Callable[[Records], T], *, durable: bool = False) -> asyncio.Future[T]:
        """It is made and audited whether or not anyone awaits it."""
        now, events = self.services.clock.now(), list[tuple[Job, str]]()

        def apply(rows: Rows) -> T:
            records = Records(rows, self._owner, now)
            value, events[:] = change(records), records.events
            return value

        def publish(done: asyncio.Future[T]) -> None:
            for job, status in () if done.exception() else events:
                self.report(job, status, job.reason)
                self.wake(job.id)

        done = self.services.store.update(apply, durable=durable)
        done.add_done_callback(publish)
        waited_for = asyncio.shield(done)
        waited_for.add_done_callback(lambda future: future.cancelled() or future.exception())
        return waited_for

    async def job(self, job_id: str) -> Job | None:
        return (await self.services.store.peek([job_key(job_id)], Job))[0]

    async def output(self, job: Job) -> bytes | None:
        return None if job.is_open else await self.change(lambda records: records.output(job.id))

    def next_change(self, job_id: str) -> asyncio.Event:
        """Take it before reading the job, so that no change is missed."""
        return self._changes.setdefault(job_id, asyncio.Event())

    def wake(self, job_id: str) -> None:
        if changed := self._changes.pop(job_id, None):
            changed.set()

    async def pause(self, seconds: float, changed: asyncio.Event) -> None:
        either: list[asyncio.Task[Any]] = [
            asyncio.create_task(self.services.clock.sleep(seconds)),
            asyncio.create_task(changed.wait()),
        ]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in either:
                task.cancel()

    def report(self, job: Job, status: str, reason: str | None, event: str = "job") -> None:
        line = Event(event, status, job.call_id, job.route, job.caller, job.tool, True, reason=reason, plugin="job")
        line.duration = job.ended and job.ended - job.at
        # The whole id would fetch the result.
        line.details = {"job": job.id[:8]}
        self.services.engine.report(line)
