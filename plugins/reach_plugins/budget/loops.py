"""Finds a model that keeps making the same call for the same result."""

from contextlib import suppress
from typing import Any

from reach_sidecar.api import Call, Turn, Unreadable, jsontext

REMEMBERED = 32
_ASKED, _SEEN = "budget.asked", "budget.seen"


def _name_for(tool: str | None, arguments: Any) -> str:
    return jsontext.digest(tool, arguments)[:12]


def remember(call: Call) -> None:
    """For history that the provider holds: the next request will have the result, but not the call."""
    if call.turn and call.link:
        asked = [
            *call.turn.kept.get(_ASKED, ()),
            (jsontext.digest(call.link.call_id), _name_for(call.name, call.arguments)),
        ]
        call.turn.kept[_ASKED] = asked[-REMEMBERED:]


def is_looping(turn: Turn, times: int) -> bool:
    """Whether a result that the model is about to read makes it so many alike."""
    asked, seen, looping = dict(turn.kept.pop(_ASKED, ())), list(turn.kept.get(_SEEN, ())), False
    for message in turn.messages[max(0, turn.fresh - 1) :]:
        for call in message.calls:
            arguments: Any = call.arguments or {}
            with suppress(Unreadable):
                arguments = jsontext.loads(call.arguments)
            asked[jsontext.digest(call.id)] = _name_for(call.name, arguments)
        if message.role == "user":
            seen, looping = [], False  # A user may well ask the same thing again.
        elif message.role == "tool" and (name := asked.get(jsontext.digest(message.call_id))):
            seen = [*seen[-REMEMBERED:], pair := _name_for(name, message.text)]
            looping |= seen.count(pair) >= times
    turn.kept[_SEEN] = seen
    return looping
