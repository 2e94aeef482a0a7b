"""What trimming saves one conversation, and what it costs."""

from typing import NamedTuple

from reach_plugins.trim.reading import SPEC
from reach_sidecar.api import Message, Turn, jsontext

TOOL_BYTES = len(jsontext.dumps(SPEC))


class Account(NamedTuple):
    """Kept with a conversation once the model has been offered the tool. All are bytes in each further prompt."""

    # Taken out of results, and added by the pages that the model has read.
    cut: int = 0
    read: int = 0
    # The untrimmed history, which a request does not show when the provider holds it.
    history: int = 0

    @classmethod
    def of(cls, turn: Turn) -> "Account | None":
        return cls(*kept) if (kept := turn.kept.get("trim")) else None

    def keep(self, turn: Turn) -> None:
        turn.kept["trim"] = list(self)

    @property
    def saving(self) -> int:
        return self.cut - self.read - TOOL_BYTES

    def prompt(self, turn: Turn) -> int:
        """The size of one more round."""
        history = max(self.history, sum(map(size, turn.messages)))
        return history + len(jsontext.dumps(list(turn.tools.values()))) - self.saving


def size(message: Message) -> int:
    return len(message.content) + sum(len(call.arguments) for call in message.calls)
