"""Who a call belongs to, and the events that tell its story."""

import re
from collections.abc import Mapping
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
    # Numbers that go along when work is handed to another agent, such as how deep it is and what it may spend.
    carried: tuple[tuple[str, float], ...] = ()
    # The span of `trace` that this work is a child of, and whether the agent records that trace.
    span: str | None = None
    sampled: bool = True

    def traced(self, trace: str) -> "Caller":
        return Caller(self.session, self.actor, trace, self.roles, self.carried)

    def filled_from(self, other: "Caller") -> "Caller":
        """What this one does not say is as the other has it."""
        session, actor, roles = self.session or other.session, self.actor or other.actor, self.roles or other.roles
        traced = self if self.trace else other
        return Caller(session, actor, traced.trace, roles, self.carried or other.carried, traced.span, traced.sampled)

    def carrying(self, **numbers: float) -> "Caller":
        return msgspec.structs.replace(self, carried=tuple((dict(self.carried) | numbers).items()))

    def headers(self) -> dict[str, str]:
        """What tells another sidecar, or an agent that traces, whose work this is."""
        found = {
            "traceparent": self.trace and f"00-{self.trace}-{self.span or new_id()}-{self.sampled:02d}",
            "Reach-Session": self.session,
            "Reach-Actor": self.actor,
            "Reach-Carry": write_numbers(dict(self.carried)),
        }
        return {name: value for name, value in found.items() if value}


def write_numbers(numbers: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:.9f}".rstrip("0").rstrip(".") for name, value in numbers.items())


def read_numbers(header: str) -> dict[str, float]:
    """From `calls=3, cost=0.25`. Anything else in it is passed over."""
    pairs = (
        re.fullmatch(r" *([a-z_]{1,32})=([0-9]{1,15}(?:\.[0-9]{1,15})?) *", part) for part in header.split(",")[:16]
    )
    return {pair[1]: float(pair[2]) for pair in pairs if pair}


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
