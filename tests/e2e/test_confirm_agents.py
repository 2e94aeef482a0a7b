"""Unmodified frameworks, whose refund tool makes a real request and raises on an error."""

import json
import urllib.request

import pytest

from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Say, Use
from tests.support import wire
from tests.support.agents import AGENTS, converse
from tests.support.confirming import LARGE, staffed
from tests.support.needs import ROOT

FRAMEWORKS = [name for name in AGENTS if name.startswith(("langgraph", "agents-sdk"))]
TOOL = {"route": "shop", "plugins": {"confirm": LARGE}}
TOOLS = {"refund": TOOL | {"http": "POST /refund"}, "gentle": TOOL | {"http": "POST /gentle", "refusal_status": 200}}


@pytest.fixture(scope="module")
def shared():
    with staffed(TOOLS, language="zh") as desk:
        yield desk


@pytest.fixture
def desk(shared):
    shared.reset().model.play(lambda seen: clerk(shared, seen))
    return shared


def clerk(desk, seen):
    """The scripted model tries the refund whenever the user speaks, and reports what the tool says."""
    return Say(seen.last.text) if seen.last.role == "tool" else Use("refund", {"order": desk.order, "amount": 500})


def refund_at(url):
    def refund(order: str, amount: int) -> str:
        """Pay money back to the customer."""
        request = urllib.request.Request(url, wire.encode({"order": order, "amount": amount}), wire.JSON)
        with urllib.request.urlopen(request, timeout=wire.PATIENCE) as reply:
            return reply.read().decode()

    return refund


def approve(desk):
    [approval] = (each["id"] for each in desk.waiting().values() if each["arguments"]["order"] == desk.order)
    desk.decide("approve", approval)


@pytest.mark.parametrize("agent", FRAMEWORKS)
@wire.streamed_or_not
@pytest.mark.parametrize("by", ["operator", "chat"])
async def test_a_large_refund_is_held_and_runs_once_when_it_is_approved(desk, agent, stream, by):
    def user():
        yield f"请为订单 {desk.order} 退款 500 元。"
        assert desk.runs == 0
        if by == "operator":
            approve(desk)
        yield "好了吗？" if by == "operator" else "确认"
        assert desk.runs == 1
        yield "确认"

    tools = [refund_at(f"{desk.sidecar.url}/shop/refund")]
    run = await converse(agent, f"{desk.sidecar.url}/model", tools, user(), stream=stream)

    question = f'即将执行 refund (order: "{desk.order}", amount: 500)，回复“确认”继续'
    assert run.answers[0].startswith(question)
    assert run.answers[1] == '{"receipt": 1}'
    assert run.answers[2].startswith(question)
    assert run.calls == [("refund", {"order": desk.order, "amount": 500})]
    assert [request.json() for request in desk.shop.requests] == [{"order": desk.order, "amount": 500}]
    assert desk.model.rejected == []


@pytest.mark.parametrize("agent", ["langgraph-chat", "agents-sdk-responses"])
async def test_refusal_status_200_keeps_a_run_alive_when_only_the_tools_traffic_is_seen(desk, agent):
    def user():
        yield "Refund it."
        assert desk.runs == 0
        approve(desk)
        yield "Try again."

    run = await converse(agent, desk.model.url, [refund_at(f"{desk.sidecar.url}/shop/gentle")], user())

    assert json.loads(run.answers[0])["error"]["say"] == CODES["pending_confirm"].zh
    assert (run.answers[1], desk.runs) == ('{"receipt": 1}', 1)


def test_the_example_policy_does_what_its_comments_say(desk, reach):
    text = (ROOT / "policies" / "permissions.yaml").read_text()
    text = text.replace("https://api.openai.com", desk.model.url).replace("https://shop.internal", desk.shop.url)
    sidecar = reach(text, env={"OPENAI_API_KEY": "key-of-the-model", "SHOP_TOKEN": "key-of-the-shop"})
    support, guest = wire.JSON | {"X-User": "mei", "X-Roles": "support"}, wire.JSON | {"X-User": "bo"}
    tools = [{"type": "function", "function": {"name": name}} for name in ("get_order", "refund", "send_email")]
    desk.model.strict = False

    def turn(headers, *messages):
        body = {"model": "scripted", "tools": tools, "messages": messages}
        return wire.send(f"{sidecar.url}/openai/v1/chat/completions", body, headers).json()["choices"][0]["message"]

    def refund(headers, amount):
        return wire.send(f"{sidecar.url}/shop/refunds", {"order": desk.order, "amount": amount}, headers)

    assert wire.send(f"{sidecar.url}/shop/orders/7", None, guest).status == 200
    assert refund(guest, 5).refusal == (403, "forbidden")
    assert refund(support, 5).status == 200

    question = turn(support, opening := {"role": "user", "content": "Refund it."})
    assert question["content"].startswith('Reply "confirm"')
    assert turn(support, opening, question, {"role": "user", "content": "confirm"})["tool_calls"]
    assert refund(support, 500).status == 200
    assert refund(support, 900).refusal == (428, "pending_confirm")

    desk.model.play([Use("send_email", {"to": "bo"}), Say("Hello.")])
    assert turn(support, {"role": "user", "content": "Write."})["content"].startswith(CODES["pending_confirm"].en)
    turn(guest, {"role": "user", "content": "Hello."})
    assert desk.model.seen[-1].tools == ["get_order"]
    assert {request.headers["Authorization"] for request in desk.model.requests} == {"Bearer key-of-the-model"}
    assert [request.headers["Authorization"] for request in desk.shop.requests] == ["Bearer key-of-the-shop"] * 3
