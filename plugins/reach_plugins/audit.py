import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from reach_sidecar import api
from reach_sidecar.api import (
    MISSING,
    Call,
    Event,
    FieldPath,
    Refusal,
    Result,
    Send,
    Services,
    Tool,
    hookimpl,
    jsontext,
)

log = logging.getLogger("reach")
FORMAT = 1
GATHER_SECONDS = 0.02
MAX_NAME = 200
SNAPSHOT_SECONDS = 5.0


class Snapshot(api.Section, frozen=True):
    """A read tool that shows what a write changes. It gets those of the write's arguments that it names."""

    tool: str
    # For an argument that the write calls something else: the read's name for it, and where the write has it.
    args: dict[str, FieldPath] = {}
    fields: tuple[FieldPath, ...] = ()


class Audit:
    """Writes a JSON line for each event. A declared write is sent only once its line is out."""

    kind = "guard"
    rank = 70
    default = True
    lint_rules = ("write-audit",)

    class Settings(api.Settings, frozen=True):
        fields: tuple[FieldPath, ...] = ()
        before_after: str | Snapshot | None = None

        @property
        def snapshot(self) -> Snapshot | None:
            return Snapshot(self.before_after) if isinstance(self.before_after, str) else self.before_after

    @hookimpl
    def check(self, tools: Mapping[str, Tool], settings: Settings, named: bool) -> str | None:
        if not (named and settings.snapshot):
            return None
        read = tools.get(settings.snapshot.tool)
        return (
            None
            if read and read.route and read.effect == "read"
            else "before_after must name a declared read tool that has a route"
        )

    @hookimpl
    def lint(self, subject: api.Subject, settings: Settings | None) -> Iterator[api.Finding]:
        if subject.tool and subject.tool.effect == "write" and settings is None:
            yield api.Finding(
                "write-audit",
                "this write leaves no trace; turn audit on for it",
                "这个写操作不会留下任何记录；请为它启用 audit",
            )

    @hookimpl
    def applies(self, tool: Tool | None, hook: str) -> bool:
        return hook != "wrap" or (tool is not None and tool.effect == "write")

    def __init__(self) -> None:
        self._unwritten: list[tuple[Event, Audit.Settings, float]] = []

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        yield
        self._write(services)

    @hookimpl
    def observe(self, event: Event, settings: Settings, services: Services) -> None:
        # Many lines in a row cost half as much each as one line between two requests.
        if not self._unwritten:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._write, services)
        self._unwritten.append((event, settings, services.clock.now()))

    def _write(self, services: Services) -> None:
        unwritten, self._unwritten = self._unwritten, []
        for event, settings, at in unwritten:
            try:
                services.journal.write(_line(event, settings, at, services))
            except (TypeError, ValueError):
                log.exception("an event of plugin %s cannot be written as JSON", event.plugin)

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Settings, services: Services) -> Result:
        snapshot = settings.snapshot if settings.mode == "enforce" else None
        before = snapshot and await _look(snapshot, call, services)
        self._write(services)
        event = call.event("attempt", "sending", attempt=call.attempts + 1)
        if (
            not await services.journal.commit(_line(event, settings, services.clock.now(), services))
            and settings.mode == "enforce"
        ):
            reason = "the audit cannot be written"
            return Result.refusing(Refusal("unavailable", f"Not sent: {reason}.", reason, retry_after=1), "audit")
        result = await send(call)
        if snapshot and not result.did_nothing:
            # After a timeout the write may still be running, and the caller has waited long enough.
            after = None if result.later else await _look(snapshot, call, services)
            change = _change(before, after, snapshot.fields or settings.fields, services)
            call.report("change", "seen" if None not in (before, after) else "partial", before_after=change)
        return result


async def _look(snapshot: Snapshot, write: Call, services: Services) -> Any:
    """None if the read fails. That never stops the write."""
    read = services.engine.tool(snapshot.tool)
    given = write.arguments if isinstance(write.arguments, dict) else {}
    arguments = {name: value for name, value in given.items() if read and name in read.argument_names}
    with suppress(TimeoutError, api.Unreadable):
        async with asyncio.timeout(SNAPSHOT_SECONDS):
            result = await services.engine.call(
                snapshot.tool, arguments | _renamed(snapshot, given), write.caller, write
            )
        return None if result.failed else result.data()
    return None


def _renamed(snapshot: Snapshot, given: Any) -> dict[str, Any]:
    return {name: found for name, field in snapshot.args.items() if (found := field.get(given)) is not MISSING}


def _change(before: Any, after: Any, fields: tuple[FieldPath, ...], services: Services) -> dict[str, Any]:
    """The listed fields or, with none listed, hashes. The names of the fields that changed are shown either way."""

    def shown(value: Any) -> Any:
        return None if value is None else _listed(fields, value) if fields else _keyed_hash(value, services)

    comparable = isinstance(before, dict) and isinstance(after, dict)
    changed = [key for key in before | after if before.get(key) != after.get(key)][:MAX_NAME] if comparable else None
    return {"before": shown(before), "after": shown(after), "changed": changed}


def _keyed_hash(value: Any, services: Services) -> str:
    """Keyed, because the plain hash of an order number or a phone number is easily reversed."""
    return hashlib.blake2s(jsontext.dumps(value, sort=True), key=services.key, digest_size=16).hexdigest()


def _listed(fields: tuple[FieldPath, ...], value: Any) -> dict[str, Any]:
    return {field.text: found for field in fields if (found := field.get(value)) is not MISSING}


def _line(event: Event, settings: Audit.Settings, at: float, services: Services) -> bytes:
    caller, arguments = event.caller, event.arguments
    line = {
        "time": datetime.fromtimestamp(at, UTC),
        "event": event.event,
        "status": event.status,
        "id": event.id,
        "trace_id": caller.trace,
        "session_id": caller.session,
        "actor": caller.actor,
        "route": event.route or None,
        "tool_name": event.tool and event.tool[:MAX_NAME],
        "params_hash": None if arguments is None else _keyed_hash(arguments, services),
        "params": _listed(settings.fields, arguments) or None if settings.fields else None,
        "attempt": event.attempt,
        "duration_ms": event.duration and int(event.duration * 1e6) / 1000,
        "code": event.code,
        "reason": event.reason,
        "plugin": event.plugin,
        "policy_line": event.policy_line,
        "shadow": event.shadow,
        "before_after": event.before_after,
        "details": event.details,
        "format": FORMAT,
    }
    try:
        return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)
    except orjson.JSONEncodeError:
        # A model's text with a lone surrogate, or a huge integer in a listed field.
        return jsontext.dumps(line) + b"\n"
