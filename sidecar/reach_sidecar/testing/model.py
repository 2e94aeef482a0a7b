"""A model that says what a script tells it to, and is as particular about its requests as a real provider.

with ScriptedModel([Use("get_order", {"order_id": "42"}), Say("It has shipped.")]) as model:
    client = OpenAI(base_url=f"{model.url}/v1", api_key="unused")
"""

import asyncio
import hashlib
import json
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from aiohttp import web

from reach_sidecar.testing.dialects import Answer, Anthropic, Chat, Dialect, Prompt, Rejected, Responses
from reach_sidecar.testing.script import Message, Reply, Say, Script, Seen, Use
from reach_sidecar.testing.server import Received, Server

__all__ = ["Message", "Reply", "Say", "Script", "ScriptedModel", "Seen", "Use"]


class ScriptedModel(Server):
    """Speaks Chat Completions, Responses or Anthropic Messages, by how the path ends. Use as a context manager.

    `script` is a list of replies given in order, or a function from `Seen` to a reply.
    With `thinking`, a reply opens with reasoning, which is accepted back only behind the prompt that led to it.
    With `strict`, which suits one conversation, each prompt must begin with the whole of the one before.
    `latency` is the seconds before each reply.

    `seen` and `usage` (input and output tokens) have an entry for each reply, and `rejected` the reason for each 400.
    """

    def __init__(
        self,
        script: Script,
        *,
        tls: ssl.SSLContext | None = None,
        thinking: bool = False,
        strict: bool = False,
        latency: float = 0,
    ) -> None:
        super().__init__(self._respond, tls=tls)
        self.thinking, self.strict, self.latency = thinking, strict, latency
        self.play(script)

    def play(self, script: Script) -> None:
        """Start afresh with another script at the same address, so that tests can share a sidecar."""
        self._script = script
        self._dialects: dict[str, Dialect] = {
            "/chat/completions": Chat(),
            "/responses": Responses(),
            "/messages": Anthropic(),
        }
        self._previous: list[Any] = []
        self.requests = []
        self.seen: list[Seen] = []
        self.usage: list[tuple[int, int]] = []
        self.rejected: list[str] = []

    async def _respond(self, request: Received) -> web.StreamResponse:
        dialect = next((dialect for end, dialect in self._dialects.items() if request.raw.path.endswith(end)), None)
        if dialect is None or request.method != "POST":
            return web.json_response({"error": {"message": f"no {request.method} {request.raw.path}"}}, status=404)
        try:
            body, prompt = _read(dialect, request)
            self._check(dialect, prompt)
            answer = self._answer(Seen(dialect.name, prompt.tools, prompt.messages, body), prompt)
        except Rejected as reason:
            self.rejected.append(str(reason))
            return web.json_response(dialect.error(str(reason)), status=400)
        reply = dialect.write(body, answer)
        await asyncio.sleep(self.latency)
        return await _stream(request, dialect.stream(reply, answer)) if body.get("stream") else web.json_response(reply)

    def _check(self, dialect: Dialect, prompt: Prompt) -> None:
        _check_pairs(prompt.messages, adjacent=dialect.name != "responses")
        for position, signature in prompt.signatures.items():
            if signature != _sign(prompt.entries[:position]):
                raise Rejected("invalid signature: the system prompt, tools or messages before this reasoning changed")
        if self.strict:
            for position, before in enumerate(self._previous):
                now = prompt.entries[position] if position < len(prompt.entries) else None
                if now != before:
                    raise Rejected(f"the prompt does not extend the last one: {before!r} became {now!r}")

    def _answer(self, seen: Seen, prompt: Prompt) -> Answer:
        if callable(self._script):
            reply = self._script(seen)
        elif len(self.seen) < len(self._script):
            reply = self._script[len(self.seen)]
        else:
            raise Rejected(f"the script has no reply left for {seen.last!r}")
        parts = [reply] if isinstance(reply, Say | Use) else list(reply)
        usage = _tokens(json.dumps(prompt.entries)), sum(_tokens(part.text) for part in parts)
        self._previous = prompt.entries
        self.seen.append(seen)
        self.usage.append(usage)
        return Answer(parts, _sign(prompt.entries) if self.thinking else None, *usage)


def _read(dialect: Dialect, request: Received) -> tuple[dict[str, Any], Prompt]:
    try:
        body = request.json()
        prompt = dialect.read(body)
    except (ValueError, KeyError, TypeError, AttributeError) as fault:
        raise Rejected(f"malformed request: {fault!r}") from fault
    if not prompt.messages:
        raise Rejected("there are no messages")
    return body, prompt


def _check_pairs(messages: list[Message], *, adjacent: bool) -> None:
    """Each call has one result. With `adjacent`, nothing but other results may come between the two."""
    waiting: list[str | None] = []
    for message in messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                raise Rejected(f"the result for {message.call_id} answers no call")
            waiting.remove(message.call_id)
        elif waiting and adjacent:
            break
        waiting += [call.id for call in message.calls]
    if waiting:
        raise Rejected(f"the call {waiting[0]} has no result")


def _sign(entries: list[Any]) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:32]


def _tokens(text: str) -> int:
    return len(text) // 4 + 1


async def _stream(request: Received, events: Iterable[str]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):  # A client may hang up as soon as it has heard enough.
        await response.prepare(request.raw)
        for event in events:
            await response.write(event.encode("utf-8", "backslashreplace"))
            await asyncio.sleep(0)
        await response.write_eof()
    return response
