"""Which dialect a path speaks."""

import re
from typing import NamedTuple

from reach_sidecar.protocols.anthropic import AnthropicRequest
from reach_sidecar.protocols.anthropic_stream import AnthropicStream
from reach_sidecar.protocols.chat import ChatRequest
from reach_sidecar.protocols.chat_stream import ChatStream
from reach_sidecar.protocols.dialect import ModelRequest
from reach_sidecar.protocols.responses import ResponsesRequest
from reach_sidecar.protocols.responses_stream import ResponsesStream
from reach_sidecar.protocols.splicing import Stream
from reach_sidecar.protocols.urls import Segments


class Dialect(NamedTuple):
    request: type[ModelRequest]
    stream: type[Stream]


CHAT = Dialect(ChatRequest, ChatStream)
RESPONSES = Dialect(ResponsesRequest, ResponsesStream)
ANTHROPIC = Dialect(AnthropicRequest, AnthropicStream)


# Gemini, Bedrock, Ollama and Cohere in their own words; the Assistants API; replies that are fetched later.
_OTHER_DIALECTS = re.compile(
    r"(?i)(generateContent|/converse(-stream)?|/invoke(-with-response-stream)?|/(api|v\d)/chat|/runs|/submit_tool_outputs)$"
)
_FETCHED_REPLIES = re.compile(r"(?i)/(responses/[^/]+|threads/.*/runs/[^/]+|batches/[^/]+/results)$")


def dialect_of(readings: list[Segments]) -> Dialect | None:
    """By how the path ends: providers put deployments, projects and versions in front."""
    for segments in readings:
        match [part.lower() for part in segments[-3:]]:
            case [*_, "chat", "completions"]:
                return CHAT
            case [*_, "responses"]:
                return RESPONSES
            case ["threads", _, "messages"]:
                continue
            case [*_, "messages"]:
                return ANTHROPIC
            case ["anthropic", "models", model] if model.endswith("rawpredict") and "count-tokens" not in model:
                return ANTHROPIC
    return None


def hides_calls(method: str, readings: list[Segments]) -> bool:
    """Whether the answer may hold a model's calls, in a shape or at a moment that we cannot judge."""
    pattern = _FETCHED_REPLIES if method == "GET" else _OTHER_DIALECTS
    return any(pattern.search("/" + "/".join(segments)) for segments in readings)
