"""Direct calls, shortlists and groups, through the real process and the providers' SDKs."""

import json
import os
import subprocess
import sys

import pytest

from reach_sidecar.testing import Say, Use
from tests.benchmarks import phrasings, routing
from tests.support import wire
from tests.support.callers import Conversation
from tests.support.needs import ROOT

TOPICS = ["invoice", "parcel", "ticket", "calendar", "playlist", "recipe", "mortgage", "vaccine", "bicycle", "garden"]
NAMES = [f"{verb}_{topic}" for topic in TOPICS for verb in ("export", "rename", "delete")]
SERVED = ["reach_list_tools", "reach_describe_tools", "reach_call_tool"]
RULE = {"keywords": ["parcel"], "arguments": {"id": {"patterns": [r"\d+"]}}}
FORBIDDEN = "delete_mortgage"
SEVEN = {"id": 7}


def tools(dialect):
    key = "input_schema" if dialect == "anthropic" else "parameters"
    about = " Returns JSON." * 15
    listed = [{"name": name, "description": name + about, key: wire.SCHEMAS["get"]} for name in NAMES]
    if dialect == "anthropic":
        return listed
    return [{"type": "function", **({"function": each} if dialect == "chat" else each)} for each in listed]


def policy(model, router=None, **plugins):
    def route(name, **plugins):
        return wire.route(name, "llm", model.url, plugins=plugins)

    declared = {
        "export_parcel": {
            "effect": "read",
            "parameters": {"type": "object", "properties": {"id": {"type": "integer", "minimum": 1}}},
            "plugins": {"router": {"rules": [RULE]}},
        },
        FORBIDDEN: {"effect": "write", "plugins": {"scopes": True}},
    }
    return wire.policy(
        route("model", router={"keep": 4} if router is None else router, **plugins),
        route("grouped", router={"keep": None, "groups": {"loans": {"tools": ["*_mortgage"]}}}),
        route("shadow", router={"mode": "shadow"}),
        route("rules-only"),
        route("trimmed", router=True, trim={"max_chars": 300}),
        route("capped", router=True, budget={"max_turns": 1}),
        tools=declared,
    )


@pytest.fixture(scope="module")
def sidecar(model):
    with wire.shared_sidecar(policy(model)) as sidecar:
        yield sidecar


def agent_of(sidecar, dialect="chat", route="model", stream=False, **options):
    options = {"tools": tools(dialect), "headers": {"Reach-Session": os.urandom(6).hex()}} | options
    return Conversation(dialect, f"{sidecar.url}/{route}", stream, **options)


def through(name, arguments=SEVEN):
    return Use("reach_call_tool", {"name": name, "arguments": arguments})


@wire.every_dialect
@wire.streamed_or_not
def test_a_plain_request_is_answered_with_a_call_that_the_model_then_goes_on_from(sidecar, model, dialect, stream):
    model.play([Say("On its way.")])
    agent = agent_of(sidecar, dialect, stream=stream)
    assert agent.ask("Show me parcel 7, please") == [("export_parcel", SEVEN)]
    assert not model.requests
    agent.answer()
    assert agent.text == "On its way."
    assert [message.role for message in model.seen[0].messages] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(
    ("dialect", "text", "fields"),
    [
        ("chat", "parcel 0", {}),
        ("chat", "parcel 7", {"tool_choice": "none"}),
        ("anthropic", "parcel 7", {"thinking": {"type": "adaptive"}}),
    ],
    ids=["invalid arguments", "tools are off", "signed reasoning"],
)
def test_the_model_is_asked_where_our_call_would_not_do(sidecar, model, dialect, text, fields):
    model.play([Say("Which one?")])
    assert agent_of(sidecar, dialect, **fields).ask(text) == []
    assert len(model.seen) == 1


@pytest.mark.parametrize(("dialect", "chained"), [*((each, False) for each in wire.PATHS), ("responses", True)])
@wire.streamed_or_not
def test_a_hidden_tool_is_found_described_and_called(sidecar, model, dialect, chained, stream):
    looking = [Use(SERVED[0], {"query": "rename a garden"}), Use(SERVED[1], {"names": ["rename_garden"]})]
    model.play([*looking, through("rename_garden"), Say("Done.")])
    agent = agent_of(sidecar, dialect, stream=stream, chained=chained)
    assert agent.ask("Export the invoice") == [("rename_garden", SEVEN)]
    agent.answer()
    assert agent.text == "Done."
    assert "rename_garden" not in model.seen[0].tools
    listing, [definition] = (json.loads(seen.last.text) for seen in model.seen[1:3])
    assert {*listing["names"], *model.seen[0].tools} == {*NAMES, *SERVED} - {FORBIDDEN}
    assert listing["best_matches"][0] == definition
    assert definition["parameters"] == wire.SCHEMAS["get"]
    assert model.seen[3].messages[-2].calls[0].tool == "reach_call_tool"


@pytest.mark.parametrize(
    "call",
    [
        through("rename_garden", '{"id": 7}'),
        through("rename_garden", {"id": "7"}),
        Use(SERVED[2], {"name": "rename_garden", "id": 7}),
        Use("rename_garden", SEVEN),
    ],
    ids=["as text", "mendable", "beside the name", "by its own name"],
)
def test_a_hidden_tool_is_reached_however_the_model_spells_the_call(sidecar, model, call):
    model.play([call])
    assert agent_of(sidecar).ask("Export the invoice") == [("rename_garden", SEVEN)]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (through("rename_gardens"), "Use one of: rename_garden"),
        (through("rename_garden", {"id": "oops"}), "oops"),
        (through("rename_garden", [7]), "must be a JSON object"),
        (through(["rename_garden"]), "There is no tool"),
        (Use(SERVED[2], '{"name": "rename_gar'), "one JSON object"),
        (through(FORBIDDEN), "There is no tool"),
        (Use(SERVED[1], {"names": [FORBIDDEN]}), "There is no tool"),
    ],
)
def test_a_wrong_call_through_a_served_tool_is_explained_to_the_model(sidecar, model, call, told):
    model.play([call, Say("Sorry.")])
    assert agent_of(sidecar).ask("Export the invoice") == []
    assert told in model.seen[1].last.text


@wire.every_dialect
def test_a_group_s_action_reaches_the_agent_as_its_own_tool(sidecar, model, dialect):
    calls = [Use("loans", {"action": name, "arguments": SEVEN}) for name in ("export_garden", "rename_mortgage")]
    model.play([*calls, Say("Done.")])
    agent = agent_of(sidecar, dialect, "grouped")
    assert agent.ask() == [("rename_mortgage", SEVEN)]
    agent.answer()
    assert model.seen[0].tools == [*(name for name in NAMES if "mortgage" not in name), "loans", SERVED[1]]
    assert "Use one of: export_mortgage, rename_mortgage." in model.seen[1].last.text


def test_a_forced_tool_and_the_cache_breakpoint_outlast_the_shortlist(sidecar, model):
    model.play([Use("rename_recipe", SEVEN)])
    marked = tools("anthropic")
    marked[-1]["cache_control"] = {"type": "ephemeral"}
    choice = {"type": "tool", "name": "rename_recipe"}
    agent_of(sidecar, "anthropic", tools=marked, tool_choice=choice).ask("Export the invoice")
    [seen] = model.seen
    assert seen.body["tool_choice"] == choice
    assert [tool["name"] for tool in seen.body["tools"] if "cache_control" in tool] == [seen.tools[-4]]
    assert "rename_recipe" in seen.tools
    assert "delete_garden" not in seen.tools


@pytest.mark.parametrize("later", [False, {"mode": "shadow"}], ids=["off", "in shadow"])
def test_the_list_and_signed_reasoning_outlast_new_topics_a_restart_and_a_reload(reach, model, later):
    sidecar = reach(policy(model, trim={"max_chars": 300}))
    model.play(
        [
            *(Use("export_invoice", {"id": "oops"}), Use("export_invoice", SEVEN), Say("Exported.")),
            *(Use(SERVED[0]), through("rename_garden"), Say("Renamed.")),
            *(Use(SERVED[1], {"names": ["delete_recipe"]}), through("delete_recipe"), Say("Deleted.")),
        ]
    )
    agent = agent_of(sidecar, "anthropic")
    assert agent.ask("Export the invoice") == [("export_invoice", SEVEN)]
    agent.answer("line\n" * 500)
    sidecar.stop()
    sidecar.start()  # With a new seed for Python's hashes.
    assert agent.ask("Rename the garden") == [("rename_garden", SEVEN)]
    agent.answer()
    assert sidecar.reload(policy(model, later))
    assert agent.ask("Delete the recipe") == [("delete_recipe", SEVEN)]
    agent.answer()
    assert agent.text == "Deleted."
    assert "parameters" in model.seen[7].last.text
    assert len({json.dumps(seen.body["tools"]) for seen in model.seen}) == 1
    listed = [name for name in model.seen[0].tools if name in NAMES]
    assert len(listed) == 4
    assert listed == sorted(listed, key=NAMES.index)


def test_in_shadow_the_model_is_asked_with_every_tool(sidecar, model):
    for text in ("parcel 7", "Export the invoice"):
        model.play([Say("Hello.")])
        assert agent_of(sidecar, route="shadow").ask(text) == []
        assert set(model.seen[0].tools) == {*NAMES} - {FORBIDDEN}
    assert 'reach_router_saved_calls{mode="shadow",route="shadow"} 1.0' in sidecar.admin("/metrics")


def test_rules_on_a_tool_do_not_turn_the_shortlist_on(sidecar, model):
    model.play([Say("Hello.")])
    assert agent_of(sidecar, route="rules-only").ask("parcel 7")
    agent_of(sidecar, route="rules-only").ask("Export the invoice")
    assert len(model.seen[0].tools) == len(NAMES) - 1
    assert 'reach_router_saved_calls{mode="enforce",route="rules-only"} 1.0' in sidecar.admin("/metrics")


def test_a_conversation_that_opens_with_a_direct_call_still_gets_later_plugins_tools(sidecar, model):
    offered = []
    for opening in ("parcel 7", "Hello"):
        model.play([Say("Hello.")])
        agent = agent_of(sidecar, route="trimmed")
        if agent.ask(opening):
            agent.answer("line\n" * 500)
        offered.append({*model.seen[0].tools} - {*NAMES, *SERVED})
    assert offered[0] == offered[1]


def test_a_direct_call_that_a_guard_stops_does_not_take_the_model_past_its_budget(sidecar, model):
    model.play([Say("Hello."), Say("Over budget.")])
    agent = agent_of(sidecar, route="capped")
    agent.ask("Hello")
    agent.ask("parcel 0")
    assert len(model.seen) == 1


def test_recorded_calls_can_all_be_made_and_the_metrics_count_what_was_saved():
    counts, counted = routing.replays(every=19)
    n = counts["all"]
    assert n["redirected"]
    assert (n["lost"], n["changed"]) == (0, 0)
    assert counted["calls"] == n["turns"] - n["rounds"]
    assert counted["bytes"] == pytest.approx(n["before"] - n["after"], rel=0.1)


def test_the_example_assistant_routes_most_plain_requests_and_none_wrongly():
    requests = phrasings.PLAIN | phrasings.OTHER | phrasings.TRAPS | phrasings.DEVELOPMENT
    outcomes = routing.assistant_run(requests)
    assert routing.wrong_routes(requests, outcomes) == []
    assert sum(outcomes[text][0] is not None for text in phrasings.PLAIN) >= 0.7 * len(phrasings.PLAIN)


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "reach_sidecar", *arguments], capture_output=True, text=True, cwd=ROOT)
    return done.stdout + done.stderr


def test_reach_route_says_what_would_be_done_and_why(tmp_path):
    (file := tmp_path / "tools.json").write_text(json.dumps(tools("chat")))
    route = "route", "--policy", "policies/assistant.yaml"
    assert 'Calls get_weather {"city":"Paris","day":"today"}' in command(*route, "Weather in Paris?")
    assert "does not account for: Texas" in command(*route, "Weather in Paris, Texas")
    assert "Hides 20 of 30 tools: export_invoice stands out" in command(*route, "--tools", file, "Export the invoice")


def test_rules_on_a_write_are_rejected_with_the_policy(tmp_path):
    declared = {"refund": {"effect": "write", "plugins": {"router": {"rules": [RULE]}}}}
    (file := tmp_path / "policy.yaml").write_text(json.dumps(wire.policy(tools=declared)))
    assert "only a read is called without the model" in command("check", file)
