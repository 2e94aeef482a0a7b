import re
from dataclasses import replace
from itertools import count
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from msgspec import Meta

from reach_plugins.handoff import chat, door
from reach_plugins.handoff.door import Ticket, Tickets
from reach_plugins.handoff.message import PARTS, Message, schema
from reach_sidecar import api
from reach_sidecar.api import (
    KEY_HEADER,
    Call,
    Caller,
    Endpoint,
    Headers,
    Refusal,
    Result,
    Served,
    Services,
    StoreError,
    Tool,
    hookimpl,
    jsontext,
)

Count = Annotated[int, Meta(ge=1)]
DESCRIPTION = (
    "Hands a task to another agent, and waits for its answer. That agent starts afresh and sees only these "
    "arguments. It answers with its own input_summary, result and open_questions."
)


class Delegate(api.Settings, frozen=True):
    model: str | None = None
    instructions: str = ""
    tool: Annotated[str, Meta(pattern=r"^\w[\w.-]*$")] | None = None
    path: str | None = None
    max_chars: Count = 16_000
    max_depth: Count = 3
    max_open: Count = 32

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.tool):
            raise ValueError("give either model, for a Chat Completions endpoint, or tool, for another sidecar's door")
        if self.tool and self.instructions:
            raise ValueError("a door takes no instructions; set them on the tool at the other sidecar")
        if self.path and not re.fullmatch(r"/[\w./:@%~-]*", self.path, re.ASCII):
            raise ValueError("path must begin with / and have no query or parameter, as in /agents/writer/chat")


class Handoff:
    """Carries out a tool by handing the work to another agent, which gets a three-part message and nothing else."""

    kind = "guard"
    rank = 50
    key = "handoff"
    Settings = Delegate

    def __init__(self) -> None:
        # The tool of each hand-off that is under way, by the text of its message.
        self._open: dict[str, str | None] = {}

    @hookimpl
    def declare(self, settings: Delegate) -> Served:
        return Served("write", description=DESCRIPTION, parameters=schema(settings.max_chars), over=("http", "llm"))

    @hookimpl
    def check(self, tool: Tool) -> str | None:
        if added := sorted(tool.argument_names.difference(PARTS)):
            return f"only {', '.join(PARTS)} are handed over; take {added[0]} out of parameters"
        return None

    @hookimpl
    async def serve(self, call: Call, settings: Delegate, services: Services) -> Result:
        try:
            message = msgspec.convert(call.arguments, Message)
        except msgspec.ValidationError:
            reason = "it takes input_summary and, optionally, result and a list of open_questions, all as text"
            return _not_sent("invalid_arguments", reason, "Give these, and nothing else.")
        if excess := message.excess(settings.max_chars):
            return _not_sent("too_large", excess, "Shorten it.")
        depth = dict(call.caller.carried).get("depth", 0) + 1
        if depth > settings.max_depth:
            reason = f"the limit of {settings.max_depth} hand-offs, one inside another, is reached"
            return _not_sent("budget_exceeded", reason, "Do the work yourself.")
        if list(self._open.values()).count(call.name) >= settings.max_open:
            reason = f"{settings.max_open} hand-offs of this tool are under way, which is the limit"
            return _not_sent("rate_limited", reason, "Do the work yourself.")

        caller, text = call.delegate.carrying(depth=depth), self._text_of(message)
        self._open[text] = call.name
        try:
            if settings.tool:
                return await _to_door(call, settings, caller, message, services)
            with services.engine.expecting(text, caller):
                return await _to_model(call, settings, caller, message, text)
        finally:
            del self._open[text]

    def _text_of(self, message: Message) -> str:
        """A delegate is known again by this text, so identical messages are kept apart by spaces before the brace."""
        start = jsontext.dumps(message.given).decode().removesuffix("}")
        return next(text for spaces in count() if (text := start + " " * spaces + "}") not in self._open)


def _not_sent(code: str, reason: str, advice: str) -> Result:
    return Result.refusing(Refusal(code, f"Not handed over: {reason}. {advice}", reason), "handoff")


async def _to_model(call: Call, settings: Delegate, caller: Caller, message: Message, text: str) -> Result:
    assert settings.model
    body, key = chat.request(settings.model, settings.instructions, text), _key(call)
    path = settings.path or chat.path_below(call.route.upstream)
    reply = await _post(call, path, caller, key if call.route.honours_idempotency_key else None, body)
    return _error(reply) if reply.failed or reply.status >= 300 else chat.read(reply, message, settings.max_chars)


async def _to_door(call: Call, settings: Delegate, caller: Caller, message: Message, services: Services) -> Result:
    tickets, ticket = Tickets(call, services.store), Ticket(caller.session, _key(call))
    try:
        ticket = await tickets.earlier() or ticket
    except StoreError:
        if call.is_write:
            return _not_sent("unavailable", "the sidecar's store is unavailable", "Try again later.")
    path = settings.path or f"/_reach/tools/{quote(str(settings.tool))}"
    reply = await _post(call, path, msgspec.structs.replace(caller, session=ticket.session), ticket.key, message.given)
    result = door.read(reply, message, settings.max_chars) or _error(reply)
    await tickets.note(ticket, result)
    return result


def _key(call: Call) -> str:
    assert call.request
    return "reach-" + jsontext.digest(call.name, call.request.headers.get(KEY_HEADER) or call.run)


async def _post(call: Call, path: str, caller: Caller, key: str | None, body: Any) -> Result:
    assert call.errand
    assert call.request
    # The route's credentials are among these, and so is the caller's own key, which stays here.
    headers = call.request.headers.copy()
    headers.popall(KEY_HEADER, None)
    keyless = msgspec.structs.replace(call, request=replace(call.request, headers=headers))
    places = {"headers": caller.headers() | {KEY_HEADER: key}, "body": body}
    return await call.errand.forward(keyless, Endpoint("POST", path), places)


def _error(reply: Result) -> Result:
    """An HTTP error keeps its meaning and its message. The rest may well be a dump of the agent's state."""
    match reply.value():
        case {"error": {"message": str(said)} | str(said)}:
            body = jsontext.dumps({"message": said[: door.ERROR_CHARS]})
        case _:
            body = b""
    wait = reply.headers.get("Retry-After")
    return replace(reply, headers=Headers({"Retry-After": wait} if wait else {}), body=body, reason=None)
