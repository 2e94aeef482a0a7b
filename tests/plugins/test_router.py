"""The router's decisions, in a real chain with no network."""

import asyncio
import threading

import pytest

from reach_plugins.router import Router, toolsets
from reach_plugins.router.settings import Argument, Group, Routing, Rule
from reach_sidecar.api import Answer, DropTools, Message, OfferTool, Proposal, Route, Tool, ToolSpec
from reach_sidecar.testing import a_rig, a_turn
from reach_sidecar.testing.builders import MODEL
from reach_sidecar.turns import Constraints
from tests.benchmarks import routing

CITY = Argument(values={"Paris": ("巴黎",), "Rome": ()})
DAYS = Argument(patterns=(r"(\d+) days", r"(\d+)天"), default=1)
WEATHER = Rule(("weather", "天气", "下雨"), {"city": CITY, "days": DAYS}, ("in", "for", "会不会"))
SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {}, "days": {"type": "integer"}}}
TOPICS = ["invoice", "parcel", "ticket", "calendar", "playlist", "recipe", "mortgage", "vaccine", "bicycle", "garden"]
MANY = {
    f"{verb}_{topic}": ToolSpec(f"{verb}_{topic}", f"{verb} one {topic}. " + "Returns JSON. " * 12, SCHEMA)
    for topic in TOPICS
    for verb in ("create", "delete", "export", "rename")
}
ASK = "Export the invoice"


async def edits(*messages, tools=MANY, own=None, settings=None, route=MODEL, **fields):
    """`own` has the settings of the tools that have their own. All tools are reads."""
    settings = settings or Routing()
    async with a_rig({"router": Router()}, {"router": settings}, route=route) as rig:
        turn = rig.turn(*messages, route=route, **fields)
        turn.tools = tools
        turn.lookup = lambda name: (Tool(name, effect="read"), {Routing: (own or {}).get(name, settings)})
        return [edit for _, edit in await rig.chain.edit_request(turn)]


async def routed(*messages, rules=None, **fields):
    own = {name: Routing(rules=(rule,)) for name, rule in (rules or {"weather": WEATHER}).items()}
    found = await edits(*messages, tools={name: ToolSpec(name, "", SCHEMA) for name in own}, own=own, **fields)
    return next((edit.call for edit in found if isinstance(edit, Answer)), None)


async def hidden(*messages, **options):
    return {name for edit in await edits(*messages, **options) if isinstance(edit, DropTools) for name in edit.names}


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("What’s the WEATHER in paris?", 1),
        ("Paris weather for 3 days", 3),
        ("巴黎３天的天气", 3),
        ("巴黎会不会下雨？", 1),
    ],
)
async def test_a_plain_request_becomes_a_call_with_typed_arguments(text, days):
    assert await routed(text) == ("weather", {"city": "Paris", "days": days})


@pytest.mark.parametrize(
    "text",
    ["weather", "weather in Paris, Texas", "weather in Paris Rome", "weather in Parish", "Paris weather -3 days", ""],
)
async def test_a_missing_value_a_second_one_or_a_word_left_over_goes_to_the_model(text):
    assert await routed(text) is None


@pytest.mark.parametrize(
    "text", ["weather in not Rome", "weather in Rome and Paris", "weather in 罗马和巴黎", "weather in 别查"]
)
async def test_a_pattern_cannot_swallow_a_negation_or_a_second_request(text):
    rules = {"weather": Rule(("weather",), {"city": Argument(patterns=("in (.+)",))})}
    assert await routed("weather in Oslo", rules=rules) == ("weather", {"city": "Oslo"})
    assert await routed(text, rules=rules) is None


async def test_a_remark_in_the_words_of_a_question_goes_to_the_model():
    rules = {"weather": Rule(("raining",), {"city": CITY}, ("in",))}
    assert await routed("Is it raining in Rome", rules=rules)
    assert await routed("It is raining in Rome", rules=rules) is None


async def test_a_negative_that_ends_a_chinese_question_denies_nothing():
    rules = {"weather": Rule(("下雨",), {"city": CITY}, ("不",))}
    assert await routed("巴黎下雨不？", rules=rules)
    assert await routed("巴黎不下雨", rules=rules) is None


async def test_a_request_that_two_tools_match_goes_to_the_model():
    assert await routed("weather in Paris", rules={"one": WEATHER, "other": WEATHER}) is None


async def test_a_rule_that_leaves_out_a_required_argument_never_answers():
    assert await routed("weather", rules={"weather": Rule(("weather",))}) is None


async def test_a_default_is_not_used_when_an_earlier_message_may_have_given_the_value():
    earlier = "I am away for a week", Message("assistant", "Noted.")
    assert await routed(*earlier, "weather in Paris") is None
    assert await routed(*earlier, "weather in Paris for 7 days")


@pytest.mark.parametrize(
    "fields", [{"dropped": frozenset({"weather"})}, {"constraints": lambda: Constraints(can_invent=False)}]
)
async def test_no_call_is_made_of_a_forbidden_tool_or_where_it_could_not_be_followed_up(fields):
    assert await routed("weather in Paris", **fields) is None


@pytest.mark.parametrize("pattern", ["(", "(a)(b)", "in {values}"])
def test_a_faulty_pattern_is_rejected_with_the_policy(pattern):
    with pytest.raises(ValueError, match=r"regular expression|one group|add values"):
        Argument(patterns=(pattern,))


async def test_a_clear_request_keeps_its_tools_and_hides_most_others():
    gone = await hidden(ASK)
    assert len(gone) >= 30
    assert not gone & {"export_invoice", "create_invoice"}


@pytest.mark.parametrize("text", ["Hello", "", "Export it", "Do the invoice, parcel, ticket, recipe and garden"])
async def test_an_unclear_request_keeps_every_tool(text):
    assert await edits(text) == []


@pytest.mark.parametrize("hints", [{"keywords": ("报销凭证",)}, {"examples": ("给我上个月的报销凭证",)}])
async def test_keywords_and_examples_find_a_tool_in_another_language(hints):
    gone = await hidden("导出报销凭证", own={"export_invoice": Routing(**hints)})
    assert gone == MANY.keys() - {"export_invoice"}


async def test_tools_that_are_forced_built_in_already_called_or_opted_out_stay_listed():
    tools = MANY | {"create_garden": ToolSpec("create_garden", plain=False)}
    gone = await hidden(
        Message("assistant", "", calls=[Proposal("1", "delete_garden", "{}")]),
        ASK,
        tools=tools,
        own={"create_recipe": None, "delete_recipe": Routing(mode="shadow")},
        constraints=lambda: Constraints(frozenset({"rename_garden"}), False, False),
    )
    assert gone
    assert not gone & {"create_garden", "delete_garden", "rename_garden", "create_recipe", "delete_recipe"}


async def test_the_tools_of_the_best_match_s_server_stay_together():
    tools = MANY | {name: ToolSpec(name, "", SCHEMA) for name in ("audio__beat_track", "audio__load")}
    assert await hidden("Track the beat of this audio", tools=tools, settings=Routing(keep=1)) == MANY.keys()


async def test_a_short_list_an_mcp_list_and_a_list_with_our_names_are_left_alone():
    assert await edits(ASK, tools=dict(list(MANY.items())[:10])) == []
    assert await edits(ASK, route=Route("tools", "mcp")) == []
    assert await edits(ASK, tools=MANY | {"reach_call_tool": ToolSpec("reach_call_tool")}) == []


async def test_a_group_leaves_out_what_another_plugin_dropped():
    settings = Routing(keep=None, groups={"garden": Group(("*_garden",))})
    found = await edits(ASK, settings=settings, dropped=frozenset({"delete_garden"}))
    group = next(edit.tool for edit in found if isinstance(edit, OfferTool))
    assert group.parameters["properties"]["action"]["enum"] == ["create_garden", "export_garden", "rename_garden"]
    assert "create_garden(city, days?) create one garden." in group.description
    assert "delete" not in group.description


async def test_a_tool_set_is_indexed_once_and_off_the_event_loop(monkeypatch):
    threads, index = [], toolsets.Index
    monkeypatch.setattr(toolsets, "Index", lambda documents: threads.append(threading.get_ident()) or index(documents))
    cache, turn = toolsets.Toolsets(), a_turn(tools={"get": SCHEMA})
    await asyncio.gather(cache.of(turn), cache.of(turn))
    await cache.of(turn)
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_a_sample_of_the_public_cases_keeps_its_tools_in_far_fewer_bytes():
    counts = routing.shortlists(every=6)
    for pool in ("bfcl", "acezh"):
        n = counts[pool, "all"]
        assert n["listed"] / n["cases"] >= 0.98
        assert n["after"] / n["before"] <= 0.3
