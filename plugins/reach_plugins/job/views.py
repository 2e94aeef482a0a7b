"""A job as its caller and the operators see it."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec

from reach_plugins.job.board import Board
from reach_plugins.job.records import Job, State, index_key, job_key
from reach_sidecar.api import AdminError, Caller, Refusal, Result, StoreError, jsontext

REMOVED = "the policy no longer has its tool"
STORE_DOWN = Refusal(
    "unavailable", "The sidecar's store is unavailable.", "the sidecar's store is unavailable", retry_after=1
)
_UNKNOWN = Refusal("unmatched", "This caller has no job with that id. Jobs are kept for a day.", "no such job")


def for_caller(job: Job, output: bytes | None = None) -> dict[str, Any]:
    view = {"job_id": job.id, "tool": job.tool, "state": job.state}
    if job.is_open:
        return view | {"progress": job.progress}
    value = None if output is None else jsontext.loads(output)
    if job.state == "done" and output is not None:
        return view | {"result": value}
    return view | {"reason": job.reason, "error": value}


def whose(job: Job) -> dict[str, Any]:
    return {"session": job.caller.session, "actor": job.caller.actor, "trace_id": job.caller.trace}


async def door(board: Board, job_id: str, caller: Caller, body: Mapping[str, Any]) -> Result:
    try:
        job = await board.job(job_id) if re.fullmatch("[0-9a-f]{32}", job_id) else None
        if job is None or job.caller.actor != caller.actor:
            return Result.refusing(_UNKNOWN)
        if job.is_open and job.tool not in board.plans():
            # It was removed while no sidecar ran, so nobody was there to end it.
            job = msgspec.structs.replace(job, state="lost", reason=REMOVED, ended=board.services.clock.now())
        result = Result.of(for_caller(job, await board.output(job)))
    except StoreError:
        return Result.refusing(STORE_DOWN)
    result.unfinished = job.is_open
    return result


async def listing(board: Board, asked: Mapping[str, Any]) -> Any:
    if (state := asked.get("state")) not in (None, *get_args(State)):
        raise AdminError(400, f"state must be one of: {', '.join(get_args(State))}")
    store = board.services.store
    found = [*await store.scan(job_key(""), Job)]
    # A scan has a limit, and ended jobs must not crowd out the open ones.
    for tool in board.plans():
        if index := await store.get(index_key(tool), dict[str, str]):
            found += filter(None, await store.peek([job_key(job_id) for job_id in index], Job))
    jobs = sorted({job.id: job for job in found}.values(), key=lambda job: job.at)
    return [_for_operator(job) for job in jobs if state in (None, job.state)]


def _for_operator(job: Job) -> dict[str, Any]:
    times = {"time": job.at, "expires": job.expires, "ended": job.ended}
    return {
        "id": job.id,
        "tool": job.tool,
        "state": job.state,
        "progress": job.progress,
        "reason": job.reason,
        "service_id": job.remote,
        "call_id": job.call_id,
        **whose(job),
        **{name: at and datetime.fromtimestamp(at, UTC) for name, at in times.items()},
    }
