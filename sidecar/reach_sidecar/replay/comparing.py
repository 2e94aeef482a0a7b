"""What counts as a difference."""

from collections.abc import Container, Mapping, Sequence
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.fields import MISSING, FieldPath
from reach_sidecar.replay.cases import Call, Request

# These tell how busy or how well a service was, which a replay does not have again.
_OF_THE_MOMENT = {"rate_limited", "unavailable", "timeout", "outcome_unknown", "upstream_failed", "possible_duplicate"}
Keys = Mapping[str, Sequence[str]]


class Difference(msgspec.Struct):
    turn: int
    kind: Literal["order", "arguments", "calls", "hidden", "stopped", "request", "error"]
    summary: str
    # Each begins with `-` for what was expected, `+` for what came, or a space for both.
    lines: list[str] = []
    # What the sidecar's plugins did in this turn.
    causes: list[str] = []


def outcome(code: str | None) -> str:
    return "sent" if code is None or code in _OF_THE_MOMENT or code in ("cached", "tool_failed") else code


def _text(value: Any) -> str:
    """The same for equal values, such as 5 and 5.0, and not for true and 1."""

    def leaf(item: Any) -> Any:
        number = float(item) if isinstance(item, Decimal) else item
        return int(number) if isinstance(number, float) and number.is_integer() else number

    return jsontext.dumps(jsontext.tame(jsontext.map_leaves(value, leaf)), sort=True).decode()


def _compared(call: Call, keys: Keys) -> Any:
    if call.text is not None or call.tool not in keys:
        return call.arguments if call.text is None else call.text
    found = {name: FieldPath.parse(name).get(call.arguments) for name in keys[call.tool]}
    return {name: value for name, value in found.items() if value is not MISSING}


def shown(call: Call, keys: Keys) -> str:
    return f"{call.tool} {_text(_compared(call, keys))}" + (" (served)" if call.served else "")


def of_calls(turn: int, expected: list[Call], got: list[Call], keys: Keys, any_order: bool) -> Difference | None:
    if any_order:
        expected, got = (sorted(calls, key=lambda call: shown(call, keys)) for calls in (expected, got))
    old, new = ([shown(call, keys) for call in calls] for calls in (expected, got))
    if old == new:
        return None
    lines = []
    for how, i, j, m, n in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        lines += [f"{' ' if how == 'equal' else '-'} {line}" for line in old[i:j]]
        lines += [f"+ {line}" for line in new[m:n] if how != "equal"]
    if sorted(old) == sorted(new):
        return Difference(turn, "order", "the same calls came in another order", lines)
    if [(call.tool, call.served) for call in expected] != [(call.tool, call.served) for call in got]:
        return Difference(turn, "calls", f"expected {_names(expected)}, got {_names(got)}", lines)
    changed = [name for pair in zip(expected, got, strict=True) for name in _changed(*pair, keys)]
    return Difference(turn, "arguments", f"other arguments: {', '.join(dict.fromkeys(changed))}", lines)


def _names(calls: list[Call]) -> str:
    return ", ".join(call.tool for call in calls) or "no call"


def _changed(expected: Call, got: Call, keys: Keys) -> list[str]:
    old, new = _compared(expected, keys), _compared(got, keys)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if _text(old) == _text(new) else [got.tool]
    return [f"{got.tool}.{k}" for k in old | new if (k in old, _text(old.get(k))) != (k in new, _text(new.get(k)))]


def of_stop(turn: int, expected: str | None, got: str | None) -> Difference | None:
    old, new = (f"stopped with {code}" if code else "the model is asked" for code in (expected, got))
    return None if old == new else Difference(turn, "stopped", "the turn fares otherwise", [f"- {old}", f"+ {new}"])


class Fate(NamedTuple):
    """What became of a request. `guards` are the plugins that are enforced for its tool."""

    code: str | None
    tool: str | None
    mended: dict[str, Any]
    guards: Container[str]


def of_request(turn: int, request: Request, fate: Fate) -> Difference | None:
    what, got, mended = (
        f"{request.route}: {request.http or request.mcp or request.tool}",
        outcome(fate.code),
        fate.mended,
    )
    if request.tool and fate.tool != request.tool:
        lines = [f"- {request.tool}: {request.expect}", f"+ {fate.tool or 'no tool'}: {got}"]
        return Difference(turn, "request", f"the request {what} no longer matches {request.tool}", lines)
    if request.guard and request.guard not in fate.guards:
        lines = [f"- stopped as a repeat by {request.guard}", f"+ {got}"]
        return Difference(turn, "request", f"the request {what} is no longer guarded", lines)
    agrees = got == request.expect or (request.guard and {got, request.expect} == {"sent", "replayed"})
    if agrees and _text(mended) == _text(request.mended):
        return None
    old, new = (
        how + (f", mended to {_text(mends)}" if mends else "")
        for how, mends in ((request.expect, request.mended), (got, mended))
    )
    return Difference(turn, "request", f"the request {what} fares otherwise", [f"- {old}", f"+ {new}"])
