"""The tools that the sidecar serves, where they meet the agent's own choices and the provider's failures."""

import json

import httpx
import pytest
from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire

LONG = json.dumps([{"sku": f"S{n:05}", "note": "words " * 20} for n in range(200)])
READ = Use("reach_read_result", {"ref": "unknown"})


def start(reach, model, tools=None, **plugins):
    sidecar = reach(wire.policy(wire.route("m", "llm", model.url, plugins=plugins), tools=tools or {}))

    def ask(messages, names=("look",), **more):
        functions = [
            {"name": name, "description": f"About {name}. " * 20, "parameters": {"type": "object"}} for name in names
        ]
        body = {"model": "m", "messages": messages, "tools": [{"type": "function", "function": f} for f in functions]}
        return httpx.post(f"{sidecar.url}/m/v1/chat/completions", json=body | more)

    return sidecar, ask


def after_a_result(text):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": text},
    ]


def test_a_failure_after_a_served_call_reaches_the_agent_as_the_failure_it_is(reach, serve):
    replies = [web.json_response(wire.completion("chat", READ)), web.json_response({"error": "slow down"}, status=429)]

    async def model(received):
        return replies.pop(0)

    reply = start(reach, serve(model), trim=True)[1](after_a_result(LONG))
    assert (reply.status_code, reply.json()) == (429, {"error": "slow down"})


def test_the_model_is_told_of_its_last_lookup(reach, running):
    model = running(ScriptedModel(lambda seen: Say("Found.") if "last lookup" in seen.last.text else READ))
    assert "Found." in start(reach, model, trim=True)[1](after_a_result(LONG)).text
    assert len(model.requests) == 7


def test_a_glob_in_the_policy_does_not_govern_a_served_tool(reach, running):
    model = running(ScriptedModel([READ, Say("Done.")]))
    sidecar, ask = start(reach, model, {"*": {"parameters": {"required": ["id"]}}}, trim=True)
    ask(after_a_result(LONG))
    assert sidecar.audit(event="call", tool_name="reach_read_result", status="served")


def test_nothing_is_cut_when_the_model_may_call_no_tool(reach, running):
    model = running(ScriptedModel([Say("Done.")]))
    start(reach, model, trim=True)[1](after_a_result(LONG), tool_choice="none")
    assert model.seen[0].last.text == LONG


def test_a_result_that_the_agent_marks_as_a_failure_is_enveloped_as_one(reach, running):
    model = running(ScriptedModel([Say("Sorry.")]))
    sidecar, _ = start(reach, model, trim={"envelope": True})
    messages = [
        {"role": "user", "content": "Pay."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "pay", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Declined", "is_error": True}],
        },
    ]
    body = {"model": "m", "max_tokens": 9, "messages": messages, "tools": [{"name": "pay", "input_schema": {}}]}
    httpx.post(f"{sidecar.url}/m/v1/messages", json=body)
    assert json.loads(model.seen[0].last.text)["status"] == "error"


def test_a_grouped_tool_that_a_later_request_forces_is_listed_again(reach, running):
    model = running(ScriptedModel([Say("Hello."), Use("add", {})]))
    _, ask = start(reach, model, router={"groups": {"calendar": {"tools": ["add", "drop"]}}})
    history, choice = [{"role": "user", "content": "Hi."}], {"type": "function", "function": {"name": "add"}}
    history += [ask(history, ["add", "drop"]).json()["choices"][0]["message"], {"role": "user", "content": "Add."}]
    ask(history, ["add", "drop"], tool_choice=choice)
    assert "add" not in model.seen[0].tools
    assert ("add" in model.seen[1].tools, model.seen[1].body["tool_choice"]) == (True, choice)


@pytest.mark.parametrize(("more", "asked"), [([], 0), ([{"type": "image_url", "image_url": {"url": "data:,"}}], 1)])
def test_a_message_with_an_image_is_not_routed_by_its_words(reach, running, more, asked):
    model = running(ScriptedModel([Say("I see.")]))
    tools = {"look": {"effect": "read", "plugins": {"router": {"rules": [{"keywords": ["look around"]}]}}}}
    _, ask = start(reach, model, tools, router=True)
    assert ask([{"role": "user", "content": [{"type": "text", "text": "look around"}, *more]}]).status_code == 200
    assert len(model.requests) == asked
