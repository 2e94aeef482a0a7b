"""What is left of a budget goes along with the work, and what the delegate spent comes back."""

from types import SimpleNamespace

import pytest

from reach_sidecar.api import read_numbers
from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Say, ScriptedModel, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.team import Agent, ask, completion, hand, tokens
from tests.support.writes import unique

STOPPED = CODES["budget_exceeded"].en
PRICES = {"*": {"input": 10, "output": 100}}
CAPS = {"stop_at": 10, "max_tokens": 10_000, "max_cost": 2, "prices": PRICES}


def spends(read, written=0, content="Done."):
    return wire.whole(completion(content, usage=tokens(read, written)))


def to(route, **settings):
    return {"route": route, "handoff": {"model": "agent"}, **settings}


def once_then_done(seen):
    return Use("notes") if seen.last.role == "user" else Say("Done.")


@pytest.fixture(scope="module")
def stage():
    """`stub` says what it is told to. `agent` asks `model` through `near`, and `far_agent` through `far`."""
    with ScriptedModel([]) as model, wire.Upstream() as stub, Agent() as agent, Agent() as far_agent:
        common = wire.route("openai", "llm", model.url), wire.route("stub", "http", stub.url)
        two = {"one": {"tool": "stub", "args": "args"}, "two": {"tool": "look", "args": "args", "after": ["one"]}}
        tools = {"stub": to("stub"), "look": to("stub", effect="read"), "agent": to("agent"), "flow": {"steps": two}}
        own = {"budget": {"stop_at": 4, "prices": PRICES}}
        far_policy = wire.policy(*common, wire.route("agent", "http", far_agent.url), tools=tools, plugins=own)
        with wire.shared_sidecar(far_policy) as far:
            tools = tools | {f"far_{name}": {"route": "far", "handoff": {"tool": name}} for name in tools}
            tools["door"] = to("stub", handoff={"tool": "any"})
            tools["slow"] = to("stub", timeout="100ms")
            tools["kept"] = to("stub", effect="read", plugins={"cache": True})
            tools["trial"] = to("stub", plugins={"budget": {"mode": "shadow"}})
            tools["fetch"] = {"route": "stub", "rest": {"http": "GET /thing"}}
            routes = wire.route("agent", "http", agent.url), wire.route("far", "http", far.url)
            with wire.shared_sidecar(wire.policy(*common, *routes, tools=tools, plugins={"budget": CAPS})) as near:
                agent.model_url, far_agent.model_url = f"{near.url}/openai", f"{far.url}/openai"
                yield SimpleNamespace(near=near, far=far, model=model, stub=stub, agent=agent)


def carried(request):
    return read_numbers(request.headers["Reach-Carry"])


def used_by(stage, session):
    """What a session has used, as one more hand-off shows it."""
    stage.stub.play(spends(0))
    assert hand(stage.near, "look", session=session).status == 200
    left = carried(stage.stub.requests[0])
    return 9 - left["calls"], 10_000 - left["tokens"], pytest.approx(2 - left["cost"])


def at_the_model(model):
    read, written = map(sum, zip(*model.usage, strict=True))
    return read + written, (read * 10 + written * 100) / 1e6


def test_what_is_left_goes_along_until_nothing_is(stage):
    stage.stub.play(spends(5000, 1000))
    session = unique()
    replies = [hand(stage.near, "stub", unique(), session=session) for _ in range(3)]
    assert [carried(request) for request in stage.stub.requests] == [
        {"calls": 9, "tokens": 10_000, "cost": 2, "depth": 1},
        {"calls": 8, "tokens": 4000, "cost": 1.85, "depth": 1},
    ]
    assert replies[2].refusal == (429, "budget_exceeded")
    assert "10000 tokens" in replies[2].json()["error"]["message"]
    assert ask(stage.near, "Go on.", session=session) == STOPPED
    assert hand(stage.near, "fetch", {}, session=session).status == 200  # It spends no tokens.


def test_in_shadow_no_cap_goes_along_or_stops_the_work(stage):
    stage.stub.play(spends(10_000))
    session = unique()
    assert [hand(stage.near, "trial", unique(), session=session).status for _ in range(2)] == [200, 200]
    assert [carried(request) for request in stage.stub.requests] == [{"depth": 1}] * 2
    assert stage.near.audit(session_id=session, event="verdict", plugin="budget", code="budget_exceeded")


@pytest.mark.parametrize("usage", [None, tokens(3, 1)])
def test_a_delegate_behind_this_sidecar_is_charged_once_whatever_it_reports(stage, usage):
    stage.model.play(once_then_done)
    stage.agent.usage, session = usage, unique()
    assert hand(stage.near, "agent", session=session).status == 200
    assert used_by(stage, session) == (2, *at_the_model(stage.model))


def test_a_delegate_behind_another_sidecar_is_charged_once(stage):
    stage.model.play(once_then_done)
    session = unique()
    assert hand(stage.near, "far_agent", session=session).status == 200
    # The hand-off, the call at the far door, and the agent's own.
    assert used_by(stage, session) == (3, *at_the_model(stage.model))


@pytest.mark.parametrize("tool", ["stub", "kept"])
def test_a_result_that_is_given_again_costs_no_tokens(stage, tool):
    stage.stub.play(spends(100))
    session = unique()
    assert [hand(stage.near, tool, session, session=session).status for _ in range(2)] == [200, 200]
    assert used_by(stage, session) == (2, 100, 0.001)


@pytest.mark.parametrize(
    ("headers", "used"),
    [
        ({"Reach-Used": "calls=2, tokens=100, cost=0.5"}, (3, 100, 0.5)),
        ({"Reach-Used": "tokens=100"}, (1, 100, 0.01)),
        ({"Reach-Used": "tokens=100", "Reach-Code": "cached"}, (1, 0, 0)),
        ({"Reach-Used": "tokens=-100, cost=nan, calls"}, (1, 0, 0)),
    ],
)
def test_what_a_door_reports_is_added(stage, headers, used):
    stage.stub.play(wire.whole({"status": "success", "data": "Done.", "error": None}, wire.JSON | headers))
    session = unique()
    assert hand(stage.near, "door", session=session).status == 200
    assert used_by(stage, session) == used


@pytest.mark.parametrize(("tool", "calls"), [("stub", 1), ("far_stub", 2)])
def test_a_reply_that_cannot_be_used_is_still_paid_for(stage, tool, calls):
    stage.stub.play(spends(100, content=""))
    session = unique()
    assert hand(stage.near, tool, session=session).json()["error"]["code"] == "tool_failed"
    assert used_by(stage, session) == (calls, 100, 0.001)


def test_a_handoff_that_outlasts_its_timeout_is_paid_for_when_it_ends(stage):
    gate, session = wire.Gate(), unique()
    stage.stub.play(wire.chunked([gate, wire.encode(completion("Done.", usage=tokens(100)))], wire.JSON))
    assert hand(stage.near, "slow", session=session).refusal == (504, "outcome_unknown")
    assert eventually(lambda: stage.stub.requests)
    gate.set()
    assert stage.near.audit(session_id=session, event="late")
    assert used_by(stage, session) == (1, 100, 0.001)


@pytest.mark.parametrize(("tool", "calls"), [("flow", 1), ("far_flow", 2)])
def test_a_workflow_is_one_call_whose_steps_share_what_is_left(stage, tool, calls):
    stage.stub.play(spends(1000))
    session = unique()
    assert hand(stage.near, tool, session=session).status == 200
    assert [carried(request)["tokens"] for request in stage.stub.requests] == [10_000, 9000]
    assert used_by(stage, session) == (calls, 2000, 0.02)


def test_steps_share_a_budget_when_the_caller_has_no_session(stage):
    stage.stub.play(spends(1000))
    assert [hand(stage.near, "flow").status for _ in range(2)] == [200, 200]
    assert [carried(request)["tokens"] for request in stage.stub.requests] == [10_000, 9000] * 2


@pytest.mark.parametrize(("carry", "calls"), [("calls=3", 2), ("calls=99", 3)])
def test_a_carried_cap_can_only_lower_the_far_sides_own(stage, carry, calls):
    stage.stub.play(spends(7))
    reply = hand(stage.far, "stub", session=unique(), carry=f"{carry}, tokens=50, depth=1")
    assert carried(stage.stub.requests[0]) == {"calls": calls, "tokens": 50, "depth": 2}
    assert read_numbers(reply.headers["Reach-Used"]) == {"calls": 1, "tokens": 7, "cost": 0.00007}


@pytest.mark.parametrize(("carry", "turns"), [("calls=3", 3), ("tokens=1", 1), ("cost=0.000001", 1)])
def test_a_carried_cap_stops_an_agent_that_passes_on_no_header(stage, carry, turns):
    stage.model.play(lambda seen: Use("notes", {"about": unique()}))
    assert hand(stage.far, "agent", session=unique(), carry=carry).json()["data"]["result"] == STOPPED
    assert len(stage.model.requests) == turns


def test_a_budget_on_the_models_route_binds_offered_handoffs_and_counts_each_once(reach, running):
    model = running(ScriptedModel(lambda seen: Use("look", {"input_summary": unique()})))
    stub = running(wire.Upstream(spends(1000)))
    capped = wire.route("openai", "llm", model.url, plugins={"budget": {"stop_at": 3, "max_tokens": 100_000}})
    tools = {"look": to("stub", effect="read", offer=True)}
    sidecar = reach(wire.policy(capped, wire.route("stub", "http", stub.url), tools=tools))
    assert ask(sidecar, "Go.") == STOPPED
    assert [(left["calls"], left["tokens"]) for left in map(carried, stub.requests)] == [(2, 100_000), (1, 99_000)]


@pytest.mark.parametrize("everywhere", [True, False])
def test_an_offered_tool_is_counted_once(reach, running, everywhere):
    model, stub = running(ScriptedModel(lambda seen: Use("fetch", {"id": unique()}))), running(wire.Upstream())
    budget = {"plugins": {"budget": {"stop_at": 3}}}
    routes = wire.route("openai", "llm", model.url, **budget), wire.route("stub", "http", stub.url)
    tools = {"fetch": {"route": "stub", "rest": {"http": "GET /thing"}, "description": "Fetches.", "offer": True}}
    assert ask(reach(wire.policy(*routes, tools=tools, **(budget if everywhere else {}))), "Go.") == STOPPED
    assert len(stub.requests) == 3
