"""One call of a job tool: it submits the job or finds it again, and waits for it."""

import secrets
from dataclasses import replace
from functools import partial
from typing import Any

from reach_plugins.job import views
from reach_plugins.job.board import Board
from reach_plugins.job.keeper import Keeper
from reach_plugins.job.plan import Plan, remote_id
from reach_plugins.job.records import UNKNOWN, Job, Records
from reach_sidecar.api import KEY_HEADER, MISSING, Call, ExpressionError, Refusal, Result, StoreError, jsontext

# How often a waiting call looks for what wakes nobody here: another replica's change, or its caller leaving.
LOOK_SECONDS = 0.5
# With a timeout on the tool, the job's id must be out before it.
TIMEOUT_SHARE = 0.8
_GOES_ON = "The job is still running, and goes on in the background."
_FORGOTTEN = Refusal("upstream_failed", "The job was submitted, but the store has lost it.", "the store has lost it")
_AGAIN = "The same call made again gets its result, and starts no second job."


class Waiting:
    def __init__(self, call: Call, plan: Plan, board: Board, keeper: Keeper) -> None:
        assert call.errand and call.name
        self._call, self._errand, self._tool, self._plan = call, call.errand, call.name, plan
        self._board, self._keeper, self._clock = board, keeper, board.services.clock
        seconds = min(plan.wait, call.timeout * TIMEOUT_SHARE) if call.timeout else plan.wait
        self._deadline = self._clock.monotonic() + seconds

    async def result(self) -> Result:
        while True:
            job = await self._begin()
            if isinstance(job, Result):
                return job
            try:
                if result := await self._wait(job):
                    return result
            except BaseException:
                self._board.change(partial(Records.outlive, job_id=job.id))
                raise

    def _twin(self) -> str | None:
        call, caller = self._call, self._call.caller
        if not (caller.session or caller.actor):
            return None
        # Identical writes in one reply, or under two keys, are meant to be two.
        nth = call.link.nth if call.link and call.is_write else 0
        key = call.request.headers.get(KEY_HEADER) if call.request and call.is_write else None
        return jsontext.digest(self._tool, call.arguments, caller.session, caller.actor, caller.roles, nth, key)

    async def _begin(self) -> Job | Result:
        call, plan, now = self._call, self._plan, self._clock.now()
        job_id, expires = secrets.token_hex(16), now + plan.ttl
        new = Job(job_id, self._tool, call.route.name, call.caller, call.run, self._twin(), now, expires)
        self._keeper.submitting.add(new.id)
        try:
            job = await self._board.change(lambda records: records.claim(new, plan.max_open, call.is_write))
            if job is None:
                reason = f"{plan.max_open} jobs of this tool are open"
                message = f"Not submitted: {reason}, which is the limit. Try again later."
                return Result.refusing(Refusal("rate_limited", message, reason, retry_after=plan.max_every), "job")
            if job.id != new.id:
                return job
            begun = await self._submit(new)
        except StoreError:
            return Result.refusing(views.STORE_DOWN, "job")
        finally:
            self._keeper.submitting.discard(new.id)
            self._board.change(lambda records: records.withdraw(new.tool, new.id))
            self._board.wake(new.id)
        if isinstance(begun, Job):
            self._keeper.follow(begun.tool, begun.id, plan)
        return begun

    async def _submit(self, job: Job) -> Job | Result:
        call, plan = self._call, self._plan
        try:
            arguments = plan.submit.args.value({"args": call.arguments}) if plan.submit.args else call.arguments
        except ExpressionError as error:
            return Result.refusing(Refusal("invalid_arguments", f"Not submitted, because {error}.", str(error)))
        result = await self._errand.step(call, plan.submit.tool, _given(arguments), "submit")
        if result.refusal:
            # A late answer is the submit's own, which a repeat is given. It is not the job's result.
            return replace(result, later=None)
        values = {"args": call.arguments, "data": result.value()}
        # A callback from before this call is about other work with the same id, unless the submit was replayed.
        since = 0 if result.code == "replayed" or call.repeat_of else job.at
        try:
            job.remote = remote_id(remote := plan.id.value(values))
            if plan.poll:
                job.poll = plan.poll.tool, jsontext.dumps(_given(plan.poll.args.value(values | {"job": remote})))
            return await self._board.change(
                lambda records: records.start(job, since if plan.callback else None), durable=True
            )
        except (ExpressionError, StoreError) as error:
            cause = str(error if isinstance(error, ExpressionError) else views.STORE_DOWN.reason)
            message = f"The job was submitted, but cannot be followed: {cause}. The service's answer is in data."
            return self._unknown(Refusal("upstream_failed", message, cause, values["data"]))

    async def _wait(self, job: Job) -> Result | None:
        """None if the job was another call's, whose submit has come to nothing."""
        told: str | None = None
        while True:
            changed = self._board.next_change(job.id)
            left = self._deadline - self._clock.monotonic()
            try:
                if not (found := await self._board.job(job.id)):
                    return None if job.state == "submitting" else self._unknown(_FORGOTTEN)
                if not found.is_open:
                    return self._outcome(found, await self._board.output(found))
                job = found
            except StoreError:
                if left <= 0 and job.state != "running":
                    return Result.refusing(views.STORE_DOWN, "job")
            if job.state == "running":
                if told != (told := job.progress or f"Job {job.id} is running."):
                    self._errand.progress(told)
                if left <= 0 or self._call.receipt.delivered is False or self._board.services.stopping:
                    return self._unfinished(job)
            await self._board.pause(left if 0 < left < LOOK_SECONDS else LOOK_SECONDS, changed)

    def _unfinished(self, job: Job) -> Result:
        self._board.change(lambda records: records.outlive(job.id))
        result = Result.of(views.for_caller(job) | {"message": f"{_GOES_ON} {_AGAIN}" if job.twin else _GOES_ON})
        result.unfinished = True
        return result

    def _outcome(self, job: Job, output: bytes | None) -> Result:
        self._call.receipt.then(lambda heard: heard and self._board.change(lambda records: records.hear(job.id)))
        if job.state == "done" and output is not None:
            return replace(Result.of(None), body=output)
        view = views.for_caller(job, output)
        if job.state in UNKNOWN:
            message = f"The job was submitted, but is no longer followed: {job.reason}."
            code = "timeout" if job.state == "expired" else "upstream_failed"
            return self._unknown(Refusal(code, message, job.reason, view))
        if job.state == "done":
            refusal = Refusal("too_large", f"The job is done, but {job.reason}.", job.reason, view)
        else:
            refusal = Refusal("tool_failed", "The job failed. The service's answer is in data.error.", job.reason, view)
        return replace(Result.refusing(refusal, delivery="answered"), final=True)

    def _unknown(self, refusal: Refusal) -> Result:
        if self._call.is_write:
            message = f"{refusal.message} It may yet take effect; do not assume that it failed."
            refusal = Refusal("outcome_unknown", message, refusal.reason, refusal.data)
        return replace(Result.refusing(refusal, delivery="answered"), in_doubt=True)


def _given(arguments: Any) -> Any:
    return {} if arguments is MISSING else arguments
