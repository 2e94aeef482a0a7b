import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from msgspec import Meta

from reach_plugins.validate import mending, wording
from reach_plugins.validate.schemas import Schema, Schemas
from reach_sidecar import api
from reach_sidecar.api import Call, Mend, Refusal, Refuse, Tool, Unreadable, hookimpl, jsontext

_FENCE = re.compile(r"```[A-Za-z]*+(.*)```", re.DOTALL)


class Validate:
    """Checks each call against its schemas, mends what has one reading, and has the model put the rest right."""

    kind = "guard"
    rank = 30
    default = True

    class Settings(api.Settings, frozen=True):
        reasks: Annotated[int, Meta(ge=0, le=api.limits.ROUNDS - 1)] = 2
        mend: bool = True

    def __init__(self) -> None:
        self._schemas = Schemas()

    @hookimpl
    def check(self, tool: Tool | None) -> str | None:
        if (
            tool
            and tool.parameters is not None
            and (fault := (schema := Schema(tool.parameters)).fault or schema.slip())
        ):
            return f"the parameters of {tool.name} are not a usable JSON Schema: {fault}"
        return None

    @hookimpl
    def judge(self, call: Call, settings: Settings) -> Mend | Refuse | None:
        if not call.offered:
            return _refuse(call, settings, _no_such_tool(call), "no such tool")
        schemas = [self._schemas.get(s) for s in (call.schema, call.tool and call.tool.parameters) if s is not None]
        if call.freeform or (call.stage == "executing" and not schemas):
            return None
        if not call.flaw and all(schema.accepts(call.arguments) for schema in schemas):
            return None
        for schema in schemas:
            if schema.too_large:
                refusal = Refusal("too_large", f"This tool cannot be used: {schema.fault}.", schema.fault)
                return Refuse(refusal, 0, _then(call))
        return self._put_right(call, settings, schemas)

    def _put_right(self, call: Call, settings: Settings, schemas: list[Schema]) -> Mend | Refuse:
        arguments, mends = call.arguments, []
        if call.flaw:
            if (arguments := _unfenced(call.text) if settings.mend else None) is None:
                given = "" if call.text is None else f"; got {wording.shown(call.text)}. Send one whole JSON object"
                return _refuse(call, settings, f"{call.flaw[0].upper()}{call.flaw[1:]}{given}.", call.flaw)
            mends.append("a code fence")
        arguments = mending.mend(arguments, schemas, call.textual, mends, only_text=not settings.mend)
        if errors := [(schema, error) for schema in schemas for error in schema.errors(arguments)]:
            return _refuse(call, settings, wording.message(errors), wording.reason(errors))
        as_read = (
            mending.mend(call.arguments, schemas, call.textual, [], only_text=True) if mends and call.textual else None
        )
        return Mend(arguments, ", ".join(dict.fromkeys(mends)) or None, as_read)


def _then(call: Call) -> Literal["replace", "pass"]:
    # The agent may well cope with a call that its own schema forbids. Only a policy can say that it must not try.
    return "replace" if call.tool else "pass"


def _refuse(call: Call, settings: Validate.Settings, message: str, reason: str) -> Refuse:
    return Refuse(Refusal("invalid_arguments", message, reason), settings.reasks, _then(call))


def _unfenced(text: str | None) -> Any:
    fence = _FENCE.fullmatch((text or "").strip())
    try:
        return jsontext.load_arguments(fence[1]) if fence else None
    except Unreadable:
        return None


def _no_such_tool(call: Call) -> str:
    tools: Mapping[str, object] = {**call.turn.tools, **call.turn.offered} if call.turn else {}
    names = get_close_matches(
        (call.name or "")[:100], [name for name in tools if call.turn and name not in call.turn.dropped], 20, 0
    )
    return f"There is no tool called {wording.shown(call.name)}. The closest that exist: {', '.join(names)}."
