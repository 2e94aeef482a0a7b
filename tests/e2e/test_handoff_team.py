"""Agents that know nothing of hand-offs, each behind a sidecar, as a pipeline and under a supervisor."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.needs import ROOT
from tests.support.team import Agent, ask, hand
from tests.support.writes import unique

FINDINGS = {"input_summary": "Tides", "result": "The moon pulls the sea.", "open_questions": ["And the sun?"]}
SUMMARY = {"input_summary": "Tides", "result": "The moon does it.", "open_questions": []}


def researching(seen):
    if seen.last.role == "user":
        return [Say("PRIVATE musing"), Use("notes", {"query": "PRIVATE query"})]
    return Say(json.dumps(FINDINGS | {"scratchpad": "PRIVATE draft"}))


def behind(agent, model, tools, *routes, **settings):
    """The policy of an agent's own sidecar."""
    own = wire.route("openai", "llm", model.url), wire.route("agent", "http", agent.url)
    return wire.policy(*own, *routes, tools=tools, **settings)


def to_agent(**settings):
    return {"route": "agent", "handoff": {"model": "agent"}, **settings}


@pytest.fixture(scope="module")
def pair():
    """A researcher behind `near`, and a writer behind `far`."""
    with (
        ScriptedModel([], thinking=True) as first_model,
        ScriptedModel([]) as second_model,
        Agent("PRIVATE prompt", "PRIVATE notes") as researcher,
        Agent() as writer,
    ):
        far_tools = {"summarise": to_agent(), "publish": to_agent(risk=["external"])}
        with wire.shared_sidecar(behind(writer, second_model, far_tools)) as far:
            steps = {
                "findings": {"tool": "research", "args": {"input_summary": "args.topic"}},
                "summary": {"tool": "summarise", "args": "steps.findings"},
            }
            tools = {name: {"route": "far", "handoff": {"tool": name}} for name in [*far_tools, "missing"]}
            tools |= {"research": to_agent(), "report": {"steps": steps, "parameters": {"properties": {"topic": {}}}}}
            policy = behind(researcher, first_model, tools, wire.route("far", "http", far.url))
            with wire.shared_sidecar(policy) as near:
                researcher.model_url, writer.model_url = f"{near.url}/openai", f"{far.url}/openai"
                yield SimpleNamespace(near=near, far=far, models=(first_model, second_model), writer=writer)


@pytest.fixture
def team(pair):
    pair.models[0].play(researching)
    pair.models[1].play(lambda seen: Say(SUMMARY["result"]))
    pair.writer.requests.clear()
    return pair


def test_a_pipeline_shares_a_trace_and_no_working_context(team):
    actor, (first_model, second_model) = unique(), team.models
    reply = hand(team.near, "report", {"topic": "Tides"}, actor=actor, session="PRIVATE-session").json()
    assert reply["data"] == {"findings": FINDINGS, "summary": SUMMARY}

    assert all(f"PRIVATE {what}".encode() in first_model.requests[1].body for what in ("prompt", "notes", "query"))
    [to_writer], [to_model] = team.writer.requests, second_model.requests
    assert "PRIVATE" not in f"{to_writer.headers} {to_writer.body} {to_model.headers} {to_model.body}"
    assert json.loads(second_model.seen[0].last.text) == FINDINGS

    assert team.near.audit(actor=actor, event="result", tool_name="report")
    assert team.far.audit(actor=actor, event="result", tool_name="summarise")
    turns = [team.near.audit(actor=actor, event="turn", at_least=2), team.far.audit(actor=actor, event="turn")]
    assert [len(each) for each in turns] == [2, 1]
    [trace] = {line["trace_id"] for sidecar in (team.near, team.far) for line in sidecar.audit(actor=actor)}
    assert len(trace) == 32
    assert len({line["session_id"] for each in turns for line in each} - {"PRIVATE-session"}) == 2


@pytest.mark.parametrize("name", ["张伟", "José Ñu", "a, b=c; d", "tab\there", "long" * 100])
def test_an_odd_actor_is_the_same_actor_at_the_far_side(team, name):
    session = unique()
    assert hand(team.near, "summarise", actor=name.encode().decode("latin-1"), session=session).status == 200
    [here] = team.near.audit(session_id=session, event="result")
    [there] = team.far.audit(trace_id=here["trace_id"], event="turn")
    assert there["actor"] == here["actor"]
    assert here["actor"] == name or not (name.isprintable() and len(name) <= 256)


def test_identical_work_for_two_actors_at_once_is_kept_apart(team):
    both, actors = threading.Barrier(2), [unique(), unique()]
    respond = team.writer.handler

    async def together(request):
        await asyncio.to_thread(both.wait, wire.PATIENCE)
        return await respond(request)

    team.writer.handler = together
    try:
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(lambda actor: hand(team.near, "summarise", actor=actor), actors))
    finally:
        team.writer.handler = respond
    assert [reply.status for reply in replies] == [200, 200]
    assert [len(team.far.audit(actor=actor, event="turn")) for actor in actors] == [1, 1]


@pytest.mark.parametrize("session", [{"session": "one"}, {}])
def test_work_that_the_far_side_holds_runs_once_it_is_approved_there(team, session):
    topic = unique()
    held, still = (hand(team.near, "publish", topic, **session).json() for _ in range(2))
    assert (held["status"], still["data"]["id"], team.writer.requests) == ("pending_confirm", held["data"]["id"], [])
    team.far.admin(f"/api/approvals/{held['data']['id']}/approve", {})
    assert hand(team.near, "publish", topic, **session).json()["data"]["result"] == SUMMARY["result"]
    assert len(team.writer.requests) == 1
    # The approval is spent, and is nobody else's.
    assert hand(team.near, "publish", topic, session="other").json()["status"] == "pending_confirm"


def test_a_tool_that_the_far_side_lacks_is_named(team):
    error = hand(team.near, "missing").json()["error"]
    assert error["code"] == "unmatched"
    assert "no tool called 'missing'" in error["message"]


def test_a_workflow_that_is_killed_during_a_handoff_runs_the_delegate_once(reach, running):
    gate = wire.Gate()
    agent = running(wire.Upstream(wire.chunked([gate, wire.encode(wire.completion("chat", Say("Done.")))], wire.JSON)))
    far = reach(wire.policy(wire.route("agent", "http", agent.url), tools={"work": to_agent()}))
    tools = {
        "work": {"route": "far", "handoff": {"tool": "work"}},
        "flow": {"steps": {"only": {"tool": "work", "args": {"input_summary": "'Tides'"}}}},
    }
    route = wire.route("far", "http", far.url, honours_idempotency_key=True)
    near = reach(wire.policy(route, tools=tools, plugins={"idempotency": {"lease": "300ms"}}))
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(hand, near, "flow", {}, session="s")
        eventually(lambda: agent.requests)
        near.kill()
        assert lost.exception()
    gate.set()
    near.start()
    assert hand(near, "flow", {}, session="s").json()["data"]["only"]["result"] == "Done."
    assert len(agent.requests) == 1


def test_a_far_workflow_that_failed_goes_on_where_it_stopped(reach, serve):
    statuses = [200, 400, 200]

    async def shop(request):
        return web.json_response({}, status=statuses.pop(0))

    api = serve(shop)
    tools = {name: {"route": "shop", "http": f"POST /{name}"} for name in ("pay", "tell")}
    tools["flow"] = {"steps": {"pay": {"tool": "pay"}, "tell": {"tool": "tell", "after": ["pay"]}}}
    far = reach(wire.policy(wire.route("shop", "http", api.url), tools=tools))
    handoff = {"flow": {"route": "far", "handoff": {"tool": "flow"}}}
    near = reach(wire.policy(wire.route("far", "http", far.url), tools=handoff))
    assert [hand(near, "flow", session="s").json()["status"] for _ in range(2)] == ["error", "success"]
    assert [request.target for request in api.requests] == ["/pay", "/tell", "/tell"]


def delegating(seen):
    """Always hands the same work on, and then says what it heard."""
    return Use("delegate", {"input_summary": "Tides"}) if seen.last.role == "user" else Say(seen.last.text[-900:])


def loop(reach, running, **settings):
    model, agent = running(ScriptedModel(delegating)), running(Agent())
    tool = to_agent(effect="read", offer=True, handoff={"model": "agent", **settings})
    sidecar = reach(behind(agent, model, {"delegate": tool}))
    agent.model_url = f"{sidecar.url}/openai"
    return sidecar, agent


def test_an_agent_that_delegates_to_itself_is_stopped_by_depth(reach, running):
    sidecar, agent = loop(reach, running)
    assert "limit of 3 hand-offs" in ask(sidecar, "Go.")
    assert [request.headers["Reach-Carry"] for request in agent.requests] == ["depth=1", "depth=2", "depth=3"]
    assert len({line["trace_id"] for line in sidecar.audit(event="turn", at_least=4)}) == 1


def test_a_loop_that_cannot_be_traced_is_stopped_by_the_cap_on_open_handoffs(reach, running):
    sidecar, agent = loop(reach, running, max_open=5)
    agent.rewording = "Something else."
    assert "5 hand-offs of this tool are under way" in ask(sidecar, "Go.")
    assert [request.headers["Reach-Carry"] for request in agent.requests] == ["depth=1"] * 5


def test_doors_that_hand_work_to_each_other_are_stopped_by_depth(reach):
    sidecar = reach(wire.policy())
    tools = {"again": {"route": "self", "handoff": {"tool": "again"}}}
    assert sidecar.reload(wire.policy(wire.route("self", "http", sidecar.url), tools=tools))
    assert hand(sidecar, "again").refusal == (429, "budget_exceeded")
    assert len(sidecar.audit(event="result", at_least=4)) == 4


def test_the_example_policy_is_a_supervisor_and_a_pipeline(reach, running):
    def provider(seen):
        if seen.body["model"] == "gpt-5-mini":
            return Say(SUMMARY["result"])
        if seen.last.role == "user":
            return Use("research", {"input_summary": "Tides"})
        heard = json.loads(seen.last.text)
        return Use("summarise", heard) if heard == FINDINGS else Say(heard["result"])

    model, own_model = running(ScriptedModel(provider)), running(ScriptedModel(researching))
    researcher = running(Agent("PRIVATE prompt", "PRIVATE notes"))
    far = reach(behind(researcher, own_model, {"research": to_agent(effect="read")}))
    researcher.model_url = f"{far.url}/openai"
    policy = (ROOT / "policies" / "team.yaml").read_text()
    policy = policy.replace("https://api.openai.com", model.url).replace("http://researcher.internal:17400", far.url)
    near = reach(policy, env={"OPENAI_API_KEY": "sk-team-key"})

    assert ask(near, "Between us: why are there tides?") == SUMMARY["result"]
    assert sorted(model.seen[0].tools) == ["research", "summarise"]
    delegated = [*own_model.requests, *(r for r in model.requests if r.json()["model"] == "gpt-5-mini")]
    assert [b"Between us" in request.body for request in delegated] == [False] * 3
    assert not any(b"PRIVATE" in request.body for request in model.requests)
    assert hand(near, "report", {"topic": "Tides"}).json()["data"] == {"findings": FINDINGS, "summary": SUMMARY}
