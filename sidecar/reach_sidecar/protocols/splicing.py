"""One stream for the agent, out of one or more from the model."""

from abc import ABC, abstractmethod
from typing import Any

from reach_sidecar import limits
from reach_sidecar.limits import TooLarge
from reach_sidecar.protocols import sse
from reach_sidecar.protocols.dialect import Reply
from reach_sidecar.protocols.values import (
    Json,
    summed,
)

# Each token comes in an event of a few hundred bytes, so this is room for some 250,000 of them.
STREAM_BYTES = 64 * limits.MIB


class Stream(ABC):
    """Makes one stream for the agent out of one or more from the model.

    Events pass as they come until the first piece of a call. From there all are held, to keep their order.
    """

    def __init__(self) -> None:
        self.round = 0
        # All the text that the agent has been sent, and the usage of the rounds that it will not see.
        self.shown: list[str] = []
        self.earlier_usage: Any = None
        # The reply id that the agent was given.
        self.id = ""
        self._reset()

    def _reset(self) -> None:
        self.held: list[tuple[bytes, Json | None]] = []
        self._size = 0
        # `finished`: the model has said that it is done. `ended`: no event can follow. `failed`: with an error.
        self.finished = self.ended = self.failed = False

    def take(self, event: bytes) -> bytes:
        """Absorb an event, and return what the agent gets now."""
        data = sse.data_of(event)
        value = None if data is None else sse.json_of(data)
        if data is not None or self.held:
            self._size += len(event)
            if self._size > STREAM_BYTES:
                raise TooLarge("the streamed reply", STREAM_BYTES)
        if value is None:
            self.ended |= data is not None and data.startswith(b"[DONE]")
        if (value is not None and self._absorb(value)) or self.held:
            self.held.append((event, value))
            return b""
        return self._forward(event, value)

    def release(self, reply: Reply) -> bytes:
        """The held events: as they came if nothing changed, else written anew from `reply`."""
        held, self.held = self.held, []
        if reply.changed:
            return self._rewrite(held, reply)
        return b"".join([self._forward(event, value) for event, value in held])

    def errors(self) -> bytes:
        """The held events that report an error."""
        return b"".join(
            event for event, value in self.held if value and (value.get("error") or value.get("type") == "error")
        )

    def next_round(self, rejected: Reply) -> bytes:
        """Drop what is held, and return what closes the parts that the agent has begun to receive."""
        closing = self._close_round()
        self.earlier_usage = summed(self.earlier_usage, rejected.document.get("usage"))
        self.round += 1
        self._reset()
        return closing

    @abstractmethod
    def _absorb(self, value: Json) -> bool:
        """Add an event to the reply, and say whether it must be held."""

    @abstractmethod
    def _forward(self, event: bytes, value: Json | None) -> bytes:
        """An event as the agent gets it: the same bytes in the first round, renumbered in later ones."""

    @abstractmethod
    def _rewrite(self, held: list[tuple[bytes, Json | None]], reply: Reply) -> bytes: ...

    @abstractmethod
    def _close_round(self) -> bytes: ...

    @abstractmethod
    def reply(self) -> Reply:
        """This round's reply, as far as it has come."""

    @abstractmethod
    def play(self, reply: Reply) -> bytes:
        """The events of a reply that the sidecar wrote, as this round."""
