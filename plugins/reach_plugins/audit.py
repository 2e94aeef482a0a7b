import hashlib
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

FORMAT = 1
MAX_NAME = 200


class Audit:
    """Writes a JSON line for each event. A declared write is sent only once its line is out."""

    kind = "guard"
    rank = 70
    default = True

    class Settings(api.Settings, frozen=True):
        fields: tuple[FieldPath, ...] = ()

    @hookimpl
    def applies(self, tool: Tool | None, hook: str) -> bool:
        return hook != "wrap" or (tool is not None and tool.effect == "write")

    @hookimpl
    def observe(self, event: Event, settings: Settings, services: Services) -> None:
        services.journal.write(_line(event, settings, services))

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Settings, services: Services) -> Result:
        event = call.event("attempt", "sending", attempt=call.attempts + 1)
        if not await services.journal.commit(_line(event, settings, services)) and settings.mode == "enforce":
            reason = "the audit cannot be written"
            return Result.refusing(Refusal("unavailable", f"Not sent: {reason}.", reason, retry_after=1), "audit")
        return await send(call)


def _keyed_hash(value: Any, services: Services) -> str:
    """Keyed, because the plain hash of an order number or a phone number is easily reversed."""
    return hashlib.blake2s(jsontext.dumps(value, sort=True), key=services.key, digest_size=16).hexdigest()


def _listed(fields: tuple[FieldPath, ...], value: Any) -> dict[str, Any]:
    return {field.text: found for field in fields if (found := field.get(value)) is not MISSING}


def _line(event: Event, settings: Audit.Settings, services: Services) -> bytes:
    caller, arguments = event.caller, event.arguments
    line = {
        "time": datetime.fromtimestamp(services.clock.now(), UTC),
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
