"""The names and attributes of spans. No message, argument or result is ever among them."""

from typing import Any

from reach_sidecar.api import Event

MAX_CHARS = 200
Attributes = dict[str, Any]


def _fit(attributes: Attributes) -> Attributes:
    # One lone surrogate in a model's text would make a whole batch impossible to encode.
    return {
        key: value[:MAX_CHARS].encode(errors="replace").decode() if isinstance(value, str) else value
        for key, value in attributes.items()
        if value not in (None, "")
    }


def decision(event: Event) -> Attributes:
    return _fit(
        {
            "gen_ai.tool.name": event.tool,
            "reach.id": event.id,
            "reach.status": event.status,
            "reach.attempt": event.attempt,
            "reach.code": event.code,
            "reach.reason": event.reason,
            "reach.plugin": event.plugin,
            "reach.policy_line": event.policy_line,
            "reach.shadow": event.shadow or None,
        }
    )


def _span(event: Event, operation: str, subject: str, own: Attributes) -> tuple[str, Attributes]:
    own |= {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": event.caller.session,
        "reach.route": event.route,
    }
    if event.status in ("error", "unknown", "refused", "abandoned"):
        http_status = (event.details or {}).get("http_status", 0)
        own["error.type"] = event.code or (str(http_status) if http_status >= 400 else event.status)
    attributes = decision(event) | _fit(own)
    return f"{operation} {attributes.get(subject, '')}".strip(), attributes


def chat(event: Event) -> tuple[str, Attributes]:
    details = event.details or {}
    own = {
        "gen_ai.provider.name": event.route,
        "gen_ai.request.model": details.get("model"),
        "gen_ai.usage.input_tokens": details.get("input_tokens"),
        "gen_ai.usage.output_tokens": details.get("output_tokens"),
        "gen_ai.usage.cache_read.input_tokens": details.get("cached_tokens"),
        "reach.cost": details.get("cost"),
    }
    return _span(event, "chat", "gen_ai.request.model", own)


def execute_tool(event: Event) -> tuple[str, Attributes]:
    own = {"http.response.status_code": (event.details or {}).get("http_status")}
    return _span(event, "execute_tool", "gen_ai.tool.name", own)
