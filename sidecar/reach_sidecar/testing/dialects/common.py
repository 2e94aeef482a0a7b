"""What the scripted model's dialects share."""

import json
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from reach_sidecar.testing.script import Message, Part

Json = dict[str, Any]
THOUGHT = "Let me think about this."


class Rejected(Exception):
    """A request to which a provider answers 400."""


@dataclass
class Prompt:
    """`entries` is what a prompt cache compares, in its order. `signatures` is keyed by position in `entries`."""

    tools: list[str]
    entries: list[Any]
    messages: list[Message] = field(default_factory=list)
    signatures: dict[int, str] = field(default_factory=dict)

    def add(self, message: Message) -> None:
        """Responses and Anthropic spread one assistant turn over several items or blocks."""
        if message.role == "assistant" and self.messages and (last := self.messages[-1]).role == "assistant":
            self.messages[-1] = replace(last, text=last.text + message.text, calls=last.calls + message.calls)
        else:
            self.messages.append(message)


@dataclass(frozen=True)
class Answer:
    parts: list[Part]
    signature: str | None
    input_tokens: int
    output_tokens: int


class Dialect(Protocol):
    name: str

    def read(self, body: Json) -> Prompt: ...
    def write(self, body: Json, answer: Answer) -> Json: ...
    def stream(self, reply: Json, answer: Answer) -> Iterator[str]: ...
    def error(self, reason: str) -> Json: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def fragments_of(text: str) -> list[str]:
    size = max(7, len(text) // 50)
    return [text[start : start + size] for start in range(0, len(text), size)]


def data_line(value: Json) -> str:
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n" + data_line({"type": kind, **fields})


def text_in(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or [])


def blocks_in(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def bare_copy(value: Mapping[str, Any], *ignored: str) -> Json:
    """Without what never reaches the model, and so may differ from one request to the next."""
    kept = {key: item for key, item in value.items() if item is not None and key not in ("cache_control", *ignored)}
    if isinstance(kept.get("content"), str | list):
        kept["content"] = [
            bare_copy(block, "annotations", "logprobs", "parsed") for block in blocks_in(kept["content"])
        ]
    return kept


def object_or_text(text: str) -> Json | str:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, dict) else text


def openai_error(reason: str) -> Json:
    return {"error": {"message": reason, "type": "invalid_request_error", "param": None, "code": None}}
