import json

import pytest

from reach_sidecar.protocols import models
from reach_sidecar.protocols.tool_list import ToolEdits, edit_tools
from reach_sidecar.protocols.urls import readings
from reach_sidecar.turns import DescribeTool, DropTools, OfferTool, ToolSpec
from tests.support import wire

EXTRA = ToolSpec("extra", "One more.", {"type": "object"})


def read(dialect, body):
    return models.dialect_of(readings(wire.PATHS[dialect])).request(body)


def edited(dialect, *edits, **fields):
    request = read(dialect, wire.encode(wire.question(dialect) | fields))
    edit_tools(request, draft := request.draft(), ToolEdits(edits))
    return draft.encode()


@wire.every_dialect
def test_tools_are_dropped_described_and_offered_at_the_end(dialect):
    body = edited(dialect, OfferTool(EXTRA), DropTools(("get", "absent")), DescribeTool("now", "The time."))
    assert list(read(dialect, body).tools.values()) == [ToolSpec("now", "The time.", wire.SCHEMAS["now"]), EXTRA]


@wire.every_dialect
def test_an_untouched_tool_keeps_its_bytes(dialect):
    assert wire.encode(wire.tools(dialect)[0]) in edited(dialect, DropTools(("now",)))


@wire.every_dialect
def test_with_the_last_tool_go_the_settings_that_need_one(dialect):
    body = json.loads(edited(dialect, DropTools(("get", "now")), tool_choice="auto", parallel_tool_calls=False))
    assert not body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}


@pytest.mark.parametrize(
    ("dialect", "choice", "none"),
    [
        ("chat", {"type": "function", "function": {"name": "get"}}, "none"),
        ("responses", {"type": "function", "name": "get"}, "none"),
        ("responses", {"type": "allowed_tools", "tools": [{"type": "function", "name": "get"}]}, "none"),
        ("anthropic", {"type": "tool", "name": "get"}, {"type": "none"}),
    ],
)
def test_a_forced_tool_that_is_dropped_does_not_force_another(dialect, choice, none):
    assert json.loads(edited(dialect, DropTools(("get",)), tool_choice=choice))["tool_choice"] == none
    assert json.loads(edited(dialect, DropTools(("now",)), tool_choice=choice))["tool_choice"] == choice


def test_a_dropped_tool_hands_its_cache_mark_to_the_one_before():
    get, now = wire.tools("anthropic")
    mark = {"cache_control": {"type": "ephemeral"}}
    assert json.loads(edited("anthropic", DropTools(("now",)), tools=[get, now | mark]))["tools"] == [get | mark]


def test_a_tool_inside_a_namespace_is_edited_by_its_full_name():
    tools = [{"type": "namespace", "name": "shop", "tools": wire.tools("responses")}]
    body = edited("responses", DropTools(("shop.get",)), DescribeTool("shop.now", "The time."), tools=tools)
    assert list(read("responses", body).tools.values()) == [
        ToolSpec("shop.now", "The time.", wire.SCHEMAS["now"], "shop", False)
    ]


def test_the_older_functions_list_is_edited_in_its_own_shape():
    body = edited("chat", DropTools(("get",)), OfferTool(EXTRA), tools=None, functions=[{"name": "get"}])
    assert [function["name"] for function in json.loads(body)["functions"]] == ["extra"]
