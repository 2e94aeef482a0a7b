"""Who a call belongs to, and the events that tell its story."""

from random import getrandbits
from typing import Any

import msgspec


def new_id(bits: int = 64) -> str:
    """An id for finding things by. It is no secret."""
    return getrandbits(bits).to_bytes(bits // 8).hex()


class Caller(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """None means not known. Nothing here is ever guessed."""

    session: str | None = None
    actor: str | None = None
    trace: str | None = None
    roles: tuple[str, ...] = ()

    def traced(self, trace: str) -> "Caller":
        return Caller(self.session, self.actor, trace, self.roles)


NOBODY = Caller()


class Event(msgspec.Struct, gc=False):
    """Something that happened. Only `arguments` and `before_after` may hold a user's or a model's values."""

    event: str
    status: str
    id: str | None = None
    route: str | None = None
    caller: Caller = NOBODY
    tool: str | None = None
    # False when only the model vouches for the tool's name, so it must not become a label.
    known_tool: bool = False
    arguments: Any = None
    attempt: int | None = None
    duration: float | None = None
    code: str | None = None
    reason: str | None = None
    plugin: str | None = None
    policy_line: int | None = None
    shadow: bool = False
    before_after: Any = None
    details: dict[str, Any] | None = None
