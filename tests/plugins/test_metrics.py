import pytest
from prometheus_client.parser import text_string_to_metric_families

from reach_plugins.metrics import MAX_TOOLS, Metrics
from reach_sidecar.testing import Say, ScriptedModel, Use, a_rig
from reach_sidecar.testing.process import eventually
from tests.support import wire


@pytest.fixture
def model(running):
    return running(ScriptedModel([]))


@pytest.fixture
def sidecar(reach, running, model):
    routes = wire.route("model", "llm", model.url), wire.route("shop", "http", running(wire.Upstream()).url)
    get = {"route": "shop", "http": "GET /orders/{id}", "parameters": wire.SCHEMAS["get"]}
    return reach(wire.policy(*routes, tools={"get": get, "mail_*": {}}))


def ask(sidecar):
    wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat"))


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
        labels = {sample.labels["tool"] for family in rig.services.metrics.collect() for sample in family.samples}
    assert labels == {"other", *(f"tool_{n}" for n in range(MAX_TOOLS))}
