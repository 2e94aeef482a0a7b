"""Edits to the tools of a model request. Order, cache marks and untouched entries stay as they are."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from reach_sidecar import jsontext
from reach_sidecar.protocols.dialect import ModelRequest
from reach_sidecar.protocols.draft import Draft, Item, opened
from reach_sidecar.protocols.values import Json, mapping, objects, string
from reach_sidecar.turns import Constraints, DescribeTool, DropTools, OfferTool, ToolEdit


def _named(entry: Json) -> Json:
    """The part of a tool, or of a choice of one, that holds its name: Chat Completions nests it."""
    return mapping(entry.get("function") or entry.get("custom") or entry)


def _name(entry: Json) -> str:
    return string(_named(entry).get("name"))


def parameter_docs(schema: Any) -> dict[str, str]:
    return {
        name: string(mapping(part).get("description"))
        for name, part in mapping(mapping(schema).get("properties")).items()
    }


def describe(tool: Json, edit: DescribeTool) -> None:
    if edit.description is not None:
        tool["description"] = edit.description
    schema = mapping(tool.get("parameters") or tool.get("input_schema") or tool.get("inputSchema"))
    for name, text in edit.parameters.items():
        mapping(mapping(schema.get("properties")).get(name))["description"] = text


def _choice(draft: Draft) -> Any:
    return draft.value("tool_choice") or draft.value("function_call")


def forced_tools(draft: Draft) -> frozenset[str]:
    choice = mapping(_choice(draft))
    allowed = objects(mapping(choice.get("allowed_tools") or choice).get("tools"))
    return frozenset(map(_name, [choice, *allowed])) - {""}


def constraints(request: ModelRequest) -> Constraints:
    draft = request.draft()
    choice = mapping(_choice(draft)).get("type") or _choice(draft)
    free = choice in (None, "auto", "required", "any")
    # These providers refuse a call in the history that lacks the model's own reasoning or signature.
    thinks = mapping(draft.value("thinking")).get("type") not in (None, "disabled")
    signs = re.search(r"(?i)gemini|deepseek|kimi.*think", request.model) is not None
    alone = draft.value("n") in (None, 1)
    return Constraints(
        forced_tools(draft), free and alone, free and alone and not (thinks or signs or request.appends_upstream)
    )


class ToolEdits:
    """A conversation's edits to its tools, which many conversations and all their turns have in common."""

    def __init__(self, edits: Sequence[ToolEdit]) -> None:
        self.edits = edits
        self.offered = {edit.tool.name: edit for edit in edits if isinstance(edit, OfferTool)}
        self.dropped = frozenset(name for edit in edits if isinstance(edit, DropTools) for name in edit.names)
        self.only_describe = not (self.offered or self.dropped)


def edit_tools(request: ModelRequest, draft: Draft, edits: ToolEdits) -> None:
    # Unless the request chooses among its tools, their list is all that changes, and always in the same way.
    chooses = isinstance(_choice(draft), dict) or "functions" in draft.fields
    if not chooses and (last := request.tools.last_edited) and last[0] is edits:
        draft.fields["tools"] = last[1]
        return
    _edit(request, draft, edits.edits)
    if not chooses and "tools" in draft.fields:
        draft.fields["tools"] = listed = Raw(jsontext.dumps(draft.fields["tools"]))
        request.tools.last_edited = edits, listed


def _edit(request: ModelRequest, draft: Draft, edits: Sequence[ToolEdit]) -> None:
    drops = [edit for edit in edits if isinstance(edit, DropTools)]
    forced = forced_tools(draft) if drops else ()
    dropped = {name for edit in drops for name in edit.names if not (edit.unless_forced and name in forced)}
    described = {edit.name: edit for edit in edits if isinstance(edit, DescribeTool)}
    key, choice_key = ("functions", "function_call") if draft.members("functions") else ("tools", "tool_choice")
    tools: list[Item] = []
    for raw in draft.members(key):
        entry = opened(raw)
        if (name := _name(entry)) in dropped:
            if "cache_control" in entry and tools:
                tools[-1] = opened(tools[-1]) | {"cache_control": entry["cache_control"]}
        elif name in described:
            describe(_named(entry), described[name])
            tools.append(entry)
        elif entry.get("type") == "namespace":
            members = {f"{name}.{_name(tool)}": tool for tool in objects(entry.get("tools"))}
            for member in members.keys() & described:
                describe(members[member], described[member])
            if kept := [tool for member, tool in members.items() if member not in dropped]:
                tools.append(entry | {"tools": kept})
        else:
            tools.append(raw)
    offered = [request.tool_entry(e.tool) for e in edits if isinstance(e, OfferTool) and e.tool.name not in dropped]
    tools += [_named(entry) for entry in offered] if key == "functions" else offered
    draft.fields[key] = tools
    if not tools:
        # Providers refuse an empty list, and settings about tools without one.
        for name in (key, choice_key, "parallel_tool_calls"):
            draft.fields.pop(name, None)
    elif dropped and isinstance(choice := draft.value(choice_key), dict):
        draft.fields[choice_key] = _choice_without(choice, dropped, request.dialect == "anthropic")


def _choice_without(choice: Json, dropped: set[str], as_object: bool) -> Any:
    """A forced tool that is gone leaves the model free to answer in words, not forced into some other tool."""
    allowed = mapping(choice.get("allowed_tools") or choice)
    if "tools" in allowed:
        allowed["tools"] = [tool for tool in objects(allowed["tools"]) if _name(tool) not in dropped]
    if _name(choice) in dropped or allowed.get("tools") == []:
        return {"type": "none"} if as_object else "none"
    return choice
