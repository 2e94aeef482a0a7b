"""What a script is made of: the replies it gives, and its view of a request in any dialect."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class Use:
    """A tool call. Arguments given as text go out as they are, so they need not be JSON."""

    tool: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(dict(self.arguments), ensure_ascii=False)


@dataclass(frozen=True)
class Message:
    """`role` is system, user, assistant or tool. Each result is a message of its own, with a `call_id`."""

    role: str
    text: str = ""
    calls: tuple[Use, ...] = ()
    call_id: str | None = None


@dataclass(frozen=True)
class Seen:
    """`dialect` is chat, responses or anthropic. `messages` includes the history behind `previous_response_id`."""

    dialect: str
    tools: list[str]
    messages: list[Message]
    body: dict[str, Any]

    @property
    def last(self) -> Message:
        return self.messages[-1]


Part = Say | Use
Reply = Part | Sequence[Part]
Script = Sequence[Reply] | Callable[[Seen], Reply]
