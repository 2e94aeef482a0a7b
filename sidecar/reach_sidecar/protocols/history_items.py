"""Changes to a request's history that read the same in every dialect."""

from collections.abc import Sequence

from reach_sidecar.protocols.draft import Item, opened
from reach_sidecar.protocols.values import Json, argument_text, as_object, mapping, objects, string
from reach_sidecar.turns import Proposal


def adopt_arguments(items: Sequence[Item], calls: Sequence[Proposal]) -> None:
    """Give the last call with each of these ids, wherever a dialect keeps it in these items, the same arguments."""
    holders = {
        string(part.get("call_id") or part.get("id")): mapping(part.get("function") or part)
        for item in objects(items)
        for part in (item, *objects(item.get("tool_calls")), *objects(item.get("content")))
    }
    for call in calls:
        holder = holders.get(call.id, {}) if call.id else {}
        key = "arguments" if "arguments" in holder else "input"
        same_tool = key in holder and holder.get("name") == call.name
        if same_tool and (new := as_object(call.arguments)) and new != as_object(argument_text(holder[key])):
            holder[key] = call.arguments if isinstance(holder[key], str) else new


def _answers(part: Json) -> str:
    """The id of the call that an item or a block is the result of, if it is one."""
    is_output = string(part.get("type")).endswith("_output")
    return string(part.get("tool_call_id") or part.get("tool_use_id") or (is_output and part.get("call_id")))


def order_results(history: list[Item], start: int, call_ids: list[str]) -> None:
    """Sort the results that begin at `start`: items of their own, or the blocks of one message."""
    ranks = {call_id: rank for rank, call_id in enumerate(call_ids)}

    def rank(item: Item) -> int:
        return ranks.get(_answers(opened(item)), len(ranks))

    end = start
    while end < len(history) and _answers(opened(history[end])):
        end += 1
    history[start:end] = sorted(history[start:end], key=rank)
    if start == end < len(history) and isinstance((message := opened(history[start])).get("content"), list):
        history[start] = message | {"content": sorted(message["content"], key=rank)}
