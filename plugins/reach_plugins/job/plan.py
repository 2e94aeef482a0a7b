"""A job tool's settings, and what they make of a service's answers."""

from typing import Annotated, Any

from msgspec import Meta

from reach_plugins.job.records import Reading, State
from reach_sidecar import api
from reach_sidecar.api import Duration, Expression, ExpressionError, Secret, Template, Webhook, jsontext

MAX_ID_CHARS = 1000
MAX_PROGRESS_CHARS = 200
MAX_OUTPUT_BYTES = 8 * api.limits.MIB


class Condition(Expression):
    variables = ("data",)


class Pick(Template):
    variables = ("data",)


class Naming(Template):
    variables = ("args", "data")


class PollValues(Template):
    variables = ("job", "args", "data")


class Submit(api.Section, frozen=True):
    tool: str
    args: Template | None = None


class Poll(api.Section, frozen=True):
    tool: str
    args: PollValues


class Callback(api.Section, frozen=True):
    """An expression that is left out is the job's own."""

    secret: Secret
    header: str | None = None
    max_age: Duration = Duration(300)
    id: Pick | None = None
    done: Condition | None = None
    failed: Condition | None = None
    progress: Pick | None = None
    result: Pick | None = None


class Plan(api.Settings, frozen=True, kw_only=True):
    submit: Submit
    id: Naming
    done: Condition
    failed: Condition | None = None
    progress: Pick | None = None
    result: Pick | None = None
    poll: Poll | None = None
    callback: Callback | None = None
    every: Duration = Duration(2)
    max_every: Duration = Duration(30)
    wait: Duration = Duration(300)
    ttl: Duration = Duration(86400)
    max_open: Annotated[int, Meta(ge=1, le=1000)] = 100
    notify: Webhook | None = None

    def __post_init__(self) -> None:
        if not (self.poll or self.callback):
            raise ValueError("nothing tells when the job ends; add poll, callback or both")
        if self.callback and not self.callback.id and self.id.fields_of("args"):
            raise ValueError("a callback has no args to read the id from; give callback an id of its own")

    def pause(self, polls: int) -> float:
        """Seconds to the next poll, after so many."""
        return max(self.every, min(self.every * 2.0 ** min(polls, 64), self.max_every))

    def read(self, data: Any, callback: Callback | None = None) -> Reading:
        """An expression with no value, as for a field that is not there yet, decides nothing."""
        if jsontext.too_deep(data):
            return Reading(reason=f"the answer is nested more than {api.limits.NESTING} deep")
        own, faults = callback or self, []

        def holds(condition: Condition | None) -> bool:
            try:
                return condition is not None and condition.holds({"data": data})
            except ExpressionError as error:
                faults.append(str(error))
                return False

        def picked(pick: Pick | None, otherwise: Any) -> Any:
            try:
                return pick.value({"data": data}) if pick else otherwise
            except ExpressionError as error:
                faults.append(str(error))
                return otherwise

        if holds(own.failed or self.failed):
            return _ending("failed", data, "the service reported that it failed")
        if holds(own.done or self.done):
            # The work is done, so a result that cannot be picked out is passed on whole.
            return _ending("done", picked(own.result or self.result, data), faults[-1] if faults else None)
        progress = picked(own.progress or self.progress, None)
        text = None if progress is None else _text(progress)[:MAX_PROGRESS_CHARS]
        return Reading("running", faults[0] if faults else None, text or None)


def _ending(state: State, output: Any, reason: str | None) -> Reading:
    if len(body := jsontext.dumps(output)) > MAX_OUTPUT_BYTES:
        return Reading(state, str(api.limits.TooLarge("its result", MAX_OUTPUT_BYTES)))
    return Reading(state, reason, output=body)


def _text(value: Any) -> str:
    return jsontext.as_text(jsontext.tame(value))


def remote_id(value: Any) -> str:
    """The service's id for a job as text, so that 42 and "42" are one job. Raises `ExpressionError`."""
    if type(value) not in (str, int) or not 0 < len(text := _text(value)) <= MAX_ID_CHARS:
        raise ExpressionError(f"the id is neither a whole number nor text of 1 to {MAX_ID_CHARS} characters")
    return text
