"""Work handed to an agent that passes on no header is known again by its text, when the agent asks its model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from reach_sidecar.events import Caller
from reach_sidecar.turns import Message


class Expected(list[tuple[str, Caller]]):
    @contextmanager
    def during(self, text: str, caller: Caller) -> Iterator[None]:
        self.append((text, caller))
        try:
            yield
        finally:
            self.remove((text, caller))

    def caller(self, messages: Sequence[Message], given: Caller) -> Caller:
        """Whose conversation this is. What the request itself says comes first."""
        possible = [(text, caller) for text, caller in self if given.actor in (None, caller.actor)]
        # An agent that remembers may have earlier work in its history too, so the latest message decides.
        said = (message.text for message in reversed(messages) if message.role == "user")
        found = next(filter(None, ([caller for text, caller in possible if text in each] for each in said)), None)
        if not found:
            return given
        # If it could be either of two, it is nobody's, but is still bound by what the latest one carries.
        own = found[0] if len(found) == 1 else Caller()
        return replace(given.filled_from(own), carried=found[-1].carried).carrying(**dict(given.carried))
