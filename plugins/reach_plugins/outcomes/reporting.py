"""The endpoints at which an application says how a task ended."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from reach_plugins.outcomes.tasks import TYPE_PATTERN, Tasks
from reach_sidecar.api import AdminError, Caller, Refusal, Result, StoreError

_SHAPE = 'Send {"session": "...", "task_type": "refund", "completed": true}.'
_STORE_DOWN = Refusal(
    "unavailable", "Not recorded: the store is unavailable.", "the store is unavailable", retry_after=1
)


class Report(msgspec.Struct, forbid_unknown_fields=True):
    session: Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
    task_type: Annotated[str, msgspec.Meta(pattern=TYPE_PATTERN)]
    completed: bool


async def admin(tasks: Tasks, asked: Mapping[str, Any], caller: Caller | None = None) -> dict[str, Any]:
    try:
        report = msgspec.convert(asked, Report)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AdminError(400, f"Not recorded: {str(error)[:200]}. {_SHAPE}") from None
    caller = msgspec.structs.replace(caller or Caller(), session=report.session)
    await tasks.note(caller, report.task_type, "reported", ["completed" if report.completed else "failed"])
    return msgspec.structs.asdict(report)


async def door(tasks: Tasks, rest: str, caller: Caller, body: Mapping[str, Any]) -> Result:
    if rest:
        return Result.refusing(Refusal("unmatched", "Not recorded: use POST /_reach/outcomes.", "no such door"))
    try:
        return Result.of(await admin(tasks, {"session": caller.session, **body} if caller.session else body, caller))
    except AdminError as error:
        return Result.refusing(Refusal("invalid_arguments", str(error), "the outcome cannot be read"))
    except StoreError:
        return Result.refusing(_STORE_DOWN)
