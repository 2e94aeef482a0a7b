"""The tools through which a model reaches those that are not in its list."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from reach_plugins.router.toolsets import Toolset
from reach_plugins.router.words import terms
from reach_sidecar.api import Call, Mend, Refusal, Refuse, ToolSpec, Unreadable, jsontext

BEST_MATCHES = 3
MAX_DESCRIBED = 20
REASKS = 2


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


LIST = ToolSpec(
    "reach_list_tools",
    "You have more tools than are listed. Before saying that you cannot do something, call this: it names them all, "
    "and defines those that best match the query.",
    _object(query={"type": "string"}),
)
DESCRIBE = ToolSpec(
    "reach_describe_tools",
    "Get the definitions of unlisted tools or of actions.",
    _object("names", names={"type": "array", "items": {"type": "string"}}),
)
CALL = ToolSpec(
    "reach_call_tool",
    "Call an unlisted tool.",
    _object("name", name={"type": "string"}, arguments={"type": "object", "additionalProperties": True}),
)
TOOLS = [LIST, DESCRIBE, CALL]


def _signature(tool: ToolSpec, description: str) -> str:
    properties, required = tool.parameters.get("properties"), tool.parameters.get("required") or ()
    names = [name + "?" * (name not in required) for name in properties] if isinstance(properties, dict) else []
    summary = re.split(r"(?<=\.)\s|(?<=。)|\n", description.strip(), maxsplit=1)[0][:200]
    return f"{tool.name}({', '.join(names)}) {summary}".rstrip()


def group_tool(name: str, description: str, actions: Sequence[tuple[ToolSpec, str]]) -> ToolSpec:
    lines = [f"{description} Actions, which {DESCRIBE.name} defines in full:".lstrip()]
    lines += [_signature(*action) for action in actions]
    action = {"type": "string", "enum": [tool.name for tool, _ in actions]}
    schema = _object("action", action=action, arguments=CALL.parameters["properties"]["arguments"])
    return ToolSpec(name, "\n".join(lines), schema)


def _definition(toolset: Toolset, name: str) -> dict[str, Any]:
    return {"name": name, "description": toolset.descriptions[name], "parameters": toolset.tools[name].parameters}


def listing(toolset: Toolset, hidden: Sequence[str], query: Any) -> dict[str, Any]:
    ranked, among = toolset.index.ranked(terms(query[:1000])) if isinstance(query, str) else [], set(hidden)
    best = [name for name, _ in ranked if name in among][:BEST_MATCHES]
    return {"names": hidden, "best_matches": [_definition(toolset, name) for name in best], "call_with": CALL.name}


def definitions(toolset: Toolset, reachable: Sequence[str], names: Any) -> list[dict[str, Any]]:
    names = names if isinstance(names, list) else [names]
    found = [
        _definition(toolset, name) if name in reachable else {"error": _unknown(name, reachable)}
        for name in names[:MAX_DESCRIBED]
    ]
    return found + [{"error": f"Ask for at most {MAX_DESCRIBED} at a time."}] * (len(names) > MAX_DESCRIBED)


def _unknown(name: Any, reachable: Sequence[str]) -> str:
    given = jsontext.as_text(name)[:100]
    close = reachable if len(reachable) <= MAX_DESCRIBED else difflib.get_close_matches(given, reachable)
    hint = f"Use one of: {', '.join(close)}." if close else f"{LIST.name} has the names."
    return f'There is no tool or action called "{given}". {hint}'


def redirect(call: Call, reachable: Sequence[str]) -> Mend | Refuse:
    """Make a call of a stand-in into the call that it stands for."""
    key = "name" if call.name == CALL.name else "action"
    if call.flaw or not isinstance(call.arguments, dict):
        return _refuse(f'Give one JSON object with "{key}" and "arguments".', call.flaw or "not an object")
    beside = dict(call.arguments)
    name = beside.pop(key, None)
    if name not in reachable:
        return _refuse(_unknown(name, reachable), "no such tool")
    arguments = beside.pop("arguments", None)
    if arguments is None:
        arguments = beside  # Models often put them beside the name.
    elif beside:
        return _refuse(f'Put all of the arguments of {name} inside "arguments".', "arguments in two places")
    if isinstance(arguments, str):
        try:
            arguments = jsontext.load_arguments(arguments)
        except Unreadable as error:
            return _refuse(f'"arguments" cannot be read: {error}. Give a JSON object.', "unreadable arguments")
    if not isinstance(arguments, dict):
        return _refuse('"arguments" must be a JSON object.', "not an object")
    return Mend(arguments, f"called through {call.name}", name=name)


def _refuse(message: str, reason: str) -> Refuse:
    return Refuse(Refusal("invalid_arguments", message, reason), REASKS)
