"""One pass over the audit. A call or a task counts once, in the period of its first line."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import msgspec

from reach_sidecar.reports.bounded import Recent, bucket
from reach_sidecar.reports.lines import Head
from reach_sidecar.reports.period import NO_TOOL, OTHER, Counts, Period

# How many calls, or tasks, may come between two lines of one.
WINDOW = 40_000
MAX_LABELS = 200
MAX_TWINS = 16
# Other plugins mend calls that were valid, as when a group's action becomes the real tool.
VALIDATOR = "validate"
_RELEASED = ("passed", "mended", "passed_invalid")


class Details(msgspec.Struct, gc=False):
    link: str | None = None
    link_id: str | None = None
    parent_id: str | None = None
    own: bool = False
    http_status: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    task_type: str | None = None
    source: str | None = None


class Line(Head, gc=False, kw_only=True):
    params_hash: str | None = None
    details: Details | None = None


class Call(msgspec.Struct, gc=False):
    counts: Counts
    # The key under which its outcome is counted, once it has one.
    outcome: Any = None


class Task(msgspec.Struct, gc=False):
    counts: Counts
    state: tuple[str, str]


_NO_DETAILS = Details()


class Tally:
    def __init__(self, since: datetime | None, until: datetime | None, split: datetime | None) -> None:
        self._since, self._until, self._split = since, until, split
        self._periods = [Period("before"), Period("after")] if split else [Period("all")]
        self._calls: Recent[str, Call] = Recent(WINDOW)
        # What has been counted of a call, which its other half must not count again.
        self._marks: Recent[str, tuple[Any, ...]] = Recent(WINDOW)
        # The sidecar links only declared tools. Any other's request is known by its name and arguments.
        self._released: Recent[int, list[str]] = Recent(WINDOW // 4)
        self._tasks: Recent[int, Task] = Recent(2 * WINDOW)
        # What the latest attempt of a request was: a write `sending`, or `struck` by a drill.
        self._attempts: Recent[str, str] = Recent(WINDOW // 4)
        self._labels: dict[tuple[Any, ...], tuple[str, str]] = {}

    def add(self, lines: Iterable[Line]) -> None:
        since, until, split, before, after = self._since, self._until, self._split, self._periods[0], self._periods[-1]
        handlers = {"turn": self._turn, "call": self._proposed, "result": self._executed, "late": self._late}
        handlers |= {"verdict": self._verdict, "outcome": self._outcome, "attempt": self._attempt}
        for line in lines:
            time = line.time
            if (since and time < since) or (until and time >= until):
                continue
            period = after if split and time >= split else before
            if period.last is None or time > period.last:
                period.first, period.last = period.first or time, time
            if line.shadow and line.event != "plugin":
                self._shadow(line, period)
            elif handler := handlers.get(line.event):
                handler(line, period)

    def summary(self) -> list[dict[str, Any]]:
        found = [period.summary() for period in self._periods]
        for what, recent in (("call", self._calls), ("task", self._tasks)):
            if recent.forgot:
                note = f"A {what} counts twice if over {recent.size:,} others came between its lines."
                found[-1]["approximate"].append(note)
        return found

    def _label(self, group: str, *words: Any) -> tuple[str, str]:
        if label := self._labels.get(key := (group, words)):
            return label
        if len(self._labels) >= MAX_LABELS:
            return group, OTHER
        return self._labels.setdefault(key, (group, " ".join(str(word)[:100] for word in words if word)))

    def _mark(self, call_id: str | None, counts: Counts, mark: Any) -> None:
        marks = (call_id and self._marks.get(call_id)) or ()
        if mark not in marks:
            counts[mark] += 1
            if call_id:
                self._marks.put(call_id, (*marks, mark))

    def _call(self, call_id: str, tool: str, period: Period) -> Call:
        if not (call := self._calls.get(call_id)):
            self._calls.put(call_id, call := Call(period.tool(tool)))
            call.counts["calls"] += 1
        return call

    def _turn(self, line: Line, period: Period) -> None:
        if line.session_id and (details := line.details):
            period.sessions.add(line.session_id, details.input_tokens + details.output_tokens, details.cost)

    def _proposed(self, line: Line, period: Period) -> None:
        if not (call_id := line.id):
            return
        counts, status = self._call(call_id, line.tool_name or NO_TOOL, period).counts, line.status
        if status != "passed" and _is_invalid(line):
            self._mark(call_id, counts, "invalid")
        if status in _RELEASED:
            if twins := self._released.get(key := hash((line.tool_name, line.params_hash))):
                twins.append(call_id)
                del twins[:-MAX_TWINS]
            else:
                self._released.put(key, [call_id])
        elif status == "held":
            counts["held"] += 1
        elif status in ("refused", "reasked"):
            counts[self._label("refused", line.code)] += 1

    def _attempt(self, line: Line, period: Period) -> None:
        if line.id and line.status != "retrying" and self._attempts.get(line.id) != "struck":
            self._attempts.put(line.id, line.status)

    def _whose(self, line: Line, own_id: str) -> str:
        """The id of the model's call that a request carries out, or else its own."""
        details = line.details or _NO_DETAILS
        if details.link or details.parent_id:
            return details.link_id or own_id
        twins = self._released.get(hash((line.tool_name, line.params_hash)))
        return twins.pop() if twins else own_id

    def _executed(self, line: Line, period: Period) -> None:
        if line.details and line.details.own:
            return
        if not (line.tool_name and line.id):
            if line.status == "refused":
                period.tool(NO_TOOL)[self._label("refused", line.code)] += 1
            return
        call_id, status = self._whose(line, line.id), line.status
        call = self._call(call_id, line.tool_name, period)
        counts = call.counts
        if call_id != line.id:
            for mark in self._marks.get(line.id) or ():
                counts[mark] -= counts[mark] > 0
                self._mark(call_id, counts, mark)
        if (attempt := self._attempts.get(line.id)) == "struck":
            counts["drilled"] += 1
        elif status in ("held", "replayed", "cached", "abandoned"):
            counts[status] += 1
        elif status == "refused" or (line.plugin and not line.attempt and status != "ok"):
            counts[self._label("refused", line.code)] += 1
            if line.code == "invalid_arguments":
                self._mark(call_id, counts, "invalid")
        else:
            if line.duration_ms is not None:
                counts[bucket(line.duration_ms)] += 1
            if status == "ok" and call.outcome is None and (line.attempt or 1) == 1:
                counts["first"] += 1
            if attempt == "sending" and status == call.outcome == "ok":
                counts["duplicates_sent"] += 1
            self._settle(call, line)

    def _late(self, line: Line, period: Period) -> None:
        if self._attempts.get(line.id or "") == "struck":
            return
        if call := self._calls.get((line.details or _NO_DETAILS).link_id or line.id or ""):
            self._settle(call, line)

    def _settle(self, call: Call, line: Line) -> None:
        """A later request of the same call, or a late answer, takes the place of a failure."""
        if call.outcome == "ok":
            return
        if call.outcome:
            call.counts[call.outcome] -= 1
        call.outcome = "ok" if line.status == "ok" else self._label("failure", *_failure(line))
        call.counts[call.outcome] += 1

    def _verdict(self, line: Line, period: Period) -> None:
        if line.status == "repeat":
            period.tool(line.tool_name or NO_TOOL)["duplicates_prevented"] += 1
        elif line.tool_name and _is_invalid(line):
            self._mark(line.id, period.tool(line.tool_name), "invalid")

    def _shadow(self, line: Line, period: Period) -> None:
        counts = period.tool(line.tool_name or NO_TOOL)
        code = None if line.code == line.status else line.code
        self._mark(line.id, counts, self._label("shadow", f"{line.plugin or 'policy'}:", line.status, code))
        if line.event == "verdict" and _is_invalid(line):
            self._mark(line.id, counts, "invalid")

    def _outcome(self, line: Line, period: Period) -> None:
        details = line.details or _NO_DETAILS
        if not details.task_type or line.status not in ("started", "completed", "failed"):
            return
        state = ("reported" if details.source == "reported" else "inferred", line.status)
        if not (task := self._tasks.get(key := hash((line.session_id, details.task_type)))):
            self._tasks.put(key, task := Task(period.task(details.task_type), state))
        elif state[0] == "reported" or task.state == ("inferred", "started"):
            task.counts[task.state] -= 1
            task.state = state
        else:
            return
        task.counts[state] += 1


def _is_invalid(line: Line) -> bool:
    return line.code == "invalid_arguments" or (line.plugin == VALIDATOR and line.code is None)


def _failure(line: Line) -> tuple[Any, ...]:
    status = (line.details or _NO_DETAILS).http_status or 0
    if line.code:
        return (line.code,)
    return ("HTTP" if status >= 300 else "error inside HTTP", status, line.status == "unknown" and "(outcome unknown)")
