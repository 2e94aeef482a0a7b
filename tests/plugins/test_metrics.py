import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reach_plugins.metrics import MAX_TOOLS, Metrics
from reach_plugins.metrics.sessions import MAX_SESSIONS
from reach_sidecar.api import Caller
from reach_sidecar.testing import Say, ScriptedModel, Use, a_rig
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.doors import Service, tool
from tests.support.writes import HANG_UP


@pytest.fixture
def model(running):
    return running(ScriptedModel([]))


@pytest.fixture
def sidecar(reach, running, model):
    routes = wire.route("model", "llm", model.url), wire.route("shop", "http", running(wire.Upstream()).url)
    get = {"route": "shop", "http": "GET /orders/{id}", "parameters": wire.SCHEMAS["get"]}
    return reach(wire.policy(*routes, tools={"get": get, "mail_*": {}}))


def ask(sidecar, headers=None):
    wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat"), headers)


def total(sidecar, name, **labels):
    families = text_string_to_metric_families(wire.send(f"{sidecar.admin_url}/metrics").body.decode())
    return sum(s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items())


def test_turns_calls_tokens_and_durations_are_counted(sidecar, model):
    model.play([wire.INVALID, wire.VALID])
    ask(sidecar)
    for order in ("7", "8", "oops"):
        wire.send(f"{sidecar.url}/shop/orders/{order}")

    assert total(sidecar, "reach_turns_total", route="model", status="ok") == 1
    assert total(sidecar, "reach_proposed_calls_total", tool="get", status="reasked", plugin="validate") == 1
    assert total(sidecar, "reach_proposed_calls_total", tool="get", status="passed") == 1
    assert total(sidecar, "reach_executed_calls_total", tool="get", status="ok") == 2
    assert total(sidecar, "reach_executed_calls_total", tool="get", code="invalid_arguments") == 1
    assert total(sidecar, "reach_tokens_total", kind="input") == sum(tokens for tokens, _ in model.usage)
    assert total(sidecar, "reach_duration_seconds_bucket", tool="get", le="+Inf") == 3
    assert total(sidecar, "reach_duration_seconds_count", route="model") == 0
    assert total(sidecar, "reach_turn_duration_seconds_count", route="model") == 1


def test_what_a_model_invents_never_becomes_a_label(sidecar, model):
    model.play([[Use("invented"), Use("mail_invented")], Say("Sorry.")])
    ask(sidecar)
    wire.send(f"{sidecar.url}/shop/invented")
    wire.send(f"{sidecar.url}/invented/path")

    assert eventually(lambda: total(sidecar, "reach_proposed_calls_total", tool="other") == 2)
    assert "invented" not in sidecar.admin("/metrics")


async def test_even_the_names_that_an_agent_vouches_for_are_bounded():
    async with a_rig({"metrics": Metrics()}) as rig:
        for name in ["x" * 500, "a\nb", "\ud83d", *(f"tool_{n}" for n in range(2 * MAX_TOOLS))]:
            rig.call(name=name, schema={}).report("result", "ok", duration=0.1)
        labels = {sample.labels.get("tool") for family in rig.services.metrics.collect() for sample in family.samples}
    assert labels == {None, "other", *(f"tool_{n}" for n in range(MAX_TOOLS))}


def test_each_tools_outcomes_and_reasons_are_counted(reach, running):
    service = running(Service())
    service.plan("get", "flaky", 503)
    service.plan("get", "missing", 404)
    sidecar = reach(wire.policy(wire.route("api", "http", service.url), tools={"get": tool("get")}))
    for name in ("fine", "fine", "flaky", "missing"):
        wire.send(f"{sidecar.url}/api/get/{name}")

    outcomes = [total(sidecar, "reach_tool_calls_total", outcome=o) for o in ("first_attempt", "after_retry", "failed")]
    assert outcomes == [2, 1, 1]
    assert total(sidecar, "reach_tool_failures_total", tool="get", reason="http_404") == 1
    assert 'reach_tool_calls_total{outcome="held",route="api",tool="get"} 0.0' in sidecar.admin("/metrics")


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_an_invalid_call_counts_once_in_either_mode(reach, running, model, mode):
    routes = wire.route("model", "llm", model.url), wire.route("shop", "http", running(wire.Upstream()).url)
    get = {"route": "shop", "http": "GET /orders/{id}", "parameters": wire.SCHEMAS["get"]}
    sidecar = reach(wire.policy(*routes, tools={"get": get}, mode=mode))
    model.play([wire.MENDABLE, wire.INVALID, wire.VALID])
    for _ in range(2 if mode == "enforce" else 3):
        ask(sidecar)
    for order in ("8", "oops"):
        wire.send(f"{sidecar.url}/shop/orders/{order}")

    for stage, expected in (("proposed", [1, 2]), ("executing", [1, 1])):
        assert [
            total(sidecar, "reach_checked_calls_total", stage=stage, valid=v) for v in ("true", "false")
        ] == expected


def test_a_session_is_long_at_its_eleventh_call_and_a_call_seen_twice_counts_once(sidecar, model):
    who = {"Reach-Session": "the-session"}
    model.play([[Use("get", {"id": n}) for n in range(10)], wire.VALID])
    ask(sidecar, who)
    for n in range(10):
        wire.send(f"{sidecar.url}/shop/orders/{n}", headers=who)
    assert 'reach_long_sessions_total{over="10"} 0.0' in sidecar.admin("/metrics")
    ask(sidecar, who)
    assert total(sidecar, "reach_long_sessions_total", over="10") == total(sidecar, "reach_long_sessions_total") == 1
    assert "the-session" not in sidecar.admin("/metrics")


async def test_a_session_is_measured_when_it_goes_idle_or_is_crowded_out():
    async with a_rig({"metrics": Metrics()}) as rig:
        value, call = rig.services.metrics.get_sample_value, rig.call(caller=Caller("s"))
        for _ in range(2):
            call.report(
                "turn", "ok", details={"input_tokens": 30, "output_tokens": 5, "cached_tokens": 9, "cost": 0.25}
            )
            call.report("call", "passed")
            await rig.clock.advance(599)
            assert value("reach_session_calls_count") == 0
        await rig.clock.advance(2)
        assert [value(f"reach_session_{what}_sum") for what in ("calls", "tokens", "cost")] == [2, 70, 0.5]
        for n in range(MAX_SESSIONS + 3):
            rig.call(caller=Caller(str(n))).report("result", "ok")
        assert value("reach_session_calls_count") == 1 + 3


def test_unknown_writes_and_approvals_are_counted_until_a_person_decides(reach, running):
    service = running(Service())
    service.plan("put", "1", HANG_UP)
    tools = {"put": tool("put", "POST"), "pay": tool("pay", "POST", risk=["money"])}
    sidecar = reach(wire.policy(wire.route("api", "http", service.url), tools=tools))
    for name in tools:
        wire.send(f"{sidecar.url}/api/{name}/1", {}, wire.JSON)

    for gauge, path, step in (("unknown_writes", "writes", "settle"), ("approvals_waiting", "approvals", "deny")):
        assert eventually(lambda gauge=gauge: total(sidecar, f"reach_{gauge}") == 1)
        [waiting] = json.loads(sidecar.admin(f"/api/{path}"))
        sidecar.admin(f"/api/{path}/{waiting['id']}/{step}", {"outcome": "done"})
        assert eventually(lambda gauge=gauge: total(sidecar, f"reach_{gauge}") == 0)
