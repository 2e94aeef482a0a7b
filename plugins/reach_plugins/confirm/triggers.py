"""Which calls need a person's word, and how they are put to that person."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta

from reach_sidecar import api
from reach_sidecar.api import Call, Duration, Expression, ExpressionError, Webhook, jsontext

# Arguments up to the first size are shown whole. Longer ones are cut to about the second.
WHOLE_CHARS, SUMMARY_CHARS = 4000, 1000
Approver = Literal["operator", "chat"]


class When(Expression):
    variables = ("args", "tool", "actor", "roles", "session")


class Rules(api.Settings, frozen=True):
    when: When | None = None
    max_items: Annotated[int, Meta(ge=0)] | None = 10
    approvers: tuple[Approver, ...] = ("operator",)
    ttl: Duration = Duration(3600)
    question: str | None = None
    webhook: Webhook | None = None

    def __post_init__(self) -> None:
        if not self.approvers:
            raise ValueError("approvers needs operator, chat or both")
        if self.question and "{summary}" not in self.question:
            raise ValueError("question must hold {summary}, so that the user sees what they confirm")


def why_hold(call: Call, rules: Rules) -> str | None:
    """In words that hold none of the call's values."""
    if call.tool and call.tool.risk:
        return "risk: " + ", ".join(call.tool.risk)
    counts_items = rules.max_items is not None and not call.is_read
    if call.flaw and (rules.when or counts_items):
        return f"it cannot be checked: {call.flaw}"
    if counts_items and _most_items(call.arguments) > (rules.max_items or 0):
        return f"more than {rules.max_items} items"
    try:
        return f"when: {rules.when.text}" if rules.when and _holds(rules.when, call) else None
    except ExpressionError as error:
        return f"it cannot be checked: {error}"


def can_hold(tool: api.Tool, rules: Rules) -> bool:
    may_take_lists = tool.parameters is None or b'"array"' in jsontext.dumps(tool.parameters)
    return bool(tool.risk or rules.when or (rules.max_items is not None and may_take_lists))


def _most_items(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max([len(value) if isinstance(value, list) else 0, *map(_most_items, children)])


def _holds(when: When, call: Call) -> bool:
    caller, arguments = call.caller, call.arguments
    values = {"tool": call.name, "actor": caller.actor or "", "roles": caller.roles, "session": caller.session or ""}
    if not call.textual:
        return when.holds(values | {"args": arguments})
    # A URL or a form has only text, which the server may read as numbers and booleans. Either reading can hold it.
    typed = arguments | {
        name: jsontext.map_leaves(arguments[name], _typed, keys=False) for name in call.textual & arguments.keys()
    }
    verdicts = []
    for reading in (arguments, typed):
        with suppress(ExpressionError):
            verdicts.append(when.holds(values | {"args": reading}))
    return any(verdicts) if verdicts else when.holds(values | {"args": typed})


def _typed(text: Any) -> Any:
    if isinstance(text, str) and re.fullmatch(r"-?\d{1,18}(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text) if isinstance(text, str) else text


def as_it_came(call: Call) -> Any:
    """All that a call says, for when its arguments are in doubt. No two HTTP requests give the same."""
    if call.route.kind == "http" and call.request and isinstance(body := call.request.body, bytes):
        return [call.request.target, body.decode(errors="surrogateescape")]
    return call.whole or call.text


def is_shown_whole(call: Call) -> bool:
    return not call.flaw and len(jsontext.dumps(call.arguments).decode()) <= WHOLE_CHARS


def summary(call: Call) -> str:
    """The call on one line. A model wrote its values, so nothing in them may hide, reorder or fake the rest."""
    if is_shown_whole(call) and isinstance(call.arguments, dict):
        pairs = [
            f"{_name(key, WHOLE_CHARS)}: {jsontext.dumps(value).decode()}" for key, value in call.arguments.items()
        ]
        return f"{_name(call.name or '')} ({_plain(', '.join(pairs), 8 * WHOLE_CHARS)})"
    if call.flaw:
        shown = f"{_plain(jsontext.dumps(as_it_came(call)).decode())}; {call.flaw}"
    elif isinstance(call.arguments, dict):
        # Short values first and long ones cut, so that one long text cannot push an amount out of view.
        room = max(60, SUMMARY_CHARS // max(1, len(call.arguments)))
        pairs = [
            f"{_name(key)}: {_plain(jsontext.dumps(value).decode(), room)}" for key, value in call.arguments.items()
        ]
        shown = ", ".join(pairs if sum(map(len, pairs)) <= SUMMARY_CHARS else sorted(pairs, key=len))
    else:
        shown = _plain(jsontext.dumps(call.arguments).decode(), WHOLE_CHARS)
    return f"{_name(call.name or '')} ({_plain(shown, 8 * WHOLE_CHARS if is_shown_whole(call) else 2 * SUMMARY_CHARS)})"


def _name(text: str, most: int = 100) -> str:
    return text if re.fullmatch(r"[\w.-]{1,100}", text) else _plain(jsontext.dumps(text).decode(), most)


def _plain(text: str, most: int = SUMMARY_CHARS) -> str:
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:most])
    return shown if len(text) <= most else f"{shown}... and {len(text) - most} more characters"
