"""The background work: holds the lease on this process's jobs, polls each to its end, and announces that."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from reach_plugins.job import views
from reach_plugins.job.board import Board
from reach_plugins.job.plan import Plan
from reach_plugins.job.records import Job, Reading, Records
from reach_sidecar.api import Result, StoreError, Webhook, jsontext

T = TypeVar("T")
log = logging.getLogger("reach")
BEAT_SECONDS = 1.0
POLL_SECONDS = 60.0
# How long a waiting call has to deliver an outcome, before it is taken to be gone.
DELIVERY_SECONDS = 3.0
# A service may not know a job straight after its submit, so one refusal is not the last word.
REFUSALS = 3
_FOR_GOOD = ("forbidden", "denied", "pending_confirm", "invalid_arguments", "too_large")


class Keeper:
    def __init__(self, board: Board) -> None:
        self._board, self._services = board, board.services
        # The jobs whose submit a call here is waiting for, and the tools of those being followed.
        self.submitting: set[str] = set()
        self._following: dict[str, str] = {}

    async def run(self) -> None:
        store = self._services.store
        while True:
            plans = self._board.plans()
            for job_id, tool in self._following.items():
                if tool not in plans:
                    self._board.wake(job_id)
            with suppress(StoreError):
                for tool, plan in plans.items() if store.up else ():
                    for job_id in await self._board.change(partial(Records.adopt, tool=tool, shared=store.shared)):
                        self.follow(tool, job_id, plan)
            await self._services.clock.sleep(BEAT_SECONDS)

    def follow(self, tool: str, job_id: str, plan: Plan) -> None:
        if job_id not in self._following and job_id not in self.submitting:
            self._following[job_id] = tool
            task = self._services.spawn(Follower(self._board, tool, job_id, plan).run())
            task.add_done_callback(lambda _: self._following.pop(job_id))


class Follower:
    def __init__(self, board: Board, tool: str, job_id: str, plan: Plan) -> None:
        self._board, self._tool, self._id, self._plan = board, tool, job_id, plan
        self._services, self._clock = board.services, board.services.clock
        self._refusals, self._not_before = 0, 0.0

    async def run(self) -> None:
        if not (job := await self._until_ended()):
            return
        if self._plan.notify:
            await self._announce(job, self._plan.notify)
        await self._change(lambda records: records.release(self._tool, self._id))

    async def _change(self, change: Callable[[Records], T], durable: bool = False) -> T:
        """Wait out an outage of the store, so that no answer is lost and nothing is announced twice."""
        while True:
            with suppress(StoreError):
                return await self._board.change(change, durable=durable)
            await self._clock.sleep(BEAT_SECONDS)

    async def _until_ended(self) -> Job | None:
        """None if the job is no longer ours."""
        polls, last = 0, self._clock.now()
        while True:
            changed = self._board.next_change(self._id)
            job = await self._change(lambda records: records.owned(self._tool, self._id))
            if job is None or not job.is_open:
                return job
            if plan := self._board.plans().get(self._tool):
                self._plan = plan
                due = min(max(last + plan.pause(polls), self._not_before), job.expires)
                if (left := due - self._clock.now()) > 0:
                    await self._board.pause(left, changed)
                    continue
                reading = await self._poll(job, *job.poll) if job.poll else Reading(reason=job.reason)
                polls, last = polls + 1, self._clock.now()
                if reading.state == "running" and last >= job.expires:
                    reading = Reading("expired", f"it did not end within {job.expires - job.at:.6g} s")
            else:
                reading = Reading("lost", views.REMOVED)
            await self._change(partial(Records.advance, job_id=self._id, reading=reading), reading.state != "running")

    async def _poll(self, job: Job, name: str, arguments: bytes) -> Reading:
        engine = self._services.engine
        if not ((tool := engine.tool(name)) and tool.effect == "read"):
            return Reading("lost", f"the policy no longer has the read tool {name}")
        try:
            async with asyncio.timeout(POLL_SECONDS):
                result = await engine.call(name, jsontext.loads(arguments), job.caller)
        except TimeoutError:
            return Reading(reason=f"the poll failed: no answer came within {POLL_SECONDS:g} s")
        self._refusals = self._refusals + 1 if _is_refused(result) else 0
        if asked := re.fullmatch("[0-9]{1,4}", result.headers.get("Retry-After", "")):
            self._not_before = self._clock.now() + int(asked[0])
        if not (result.failed or result.refused):
            return self._plan.read(result.value())
        if self._refusals >= REFUSALS:
            return Reading("lost", f"its polls are refused: {_cause(result)}")
        return Reading(reason=f"the poll failed: {_cause(result)}")

    async def _announce(self, job: Job, webhook: Webhook) -> None:
        """Unless the call that began the job has itself delivered the outcome."""
        if not job.outlived:
            await self._clock.sleep(DELIVERY_SECONDS)
            latest = await self._change(lambda records: records.load(self._id))
            if latest and latest.heard and not latest.outlived:
                return
        output = await self._change(lambda records: records.output(self._id))
        body = jsontext.dumps({"type": f"job.{job.state}", "data": views.for_caller(job, output) | views.whose(job)})
        if cause := await webhook.send(job.id, body, self._services):
            log.error("the end of a job of %s was not announced: %s", job.tool, cause)
        self._board.report(job, "unannounced" if cause else "announced", cause)


def _is_refused(result: Result) -> bool:
    """Whether asking again is no use. A 401 passes when a token is renewed, and a 425 means not yet."""
    if result.refusal:
        return result.refusal.code in _FOR_GOOD
    return result.refused and not result.retryable and result.status not in (401, 425)


def _cause(result: Result) -> str:
    if result.refusal:
        return result.refusal.reason or result.refusal.code
    return f"HTTP {result.status}" if result.status >= 300 else "the service reported an error"
