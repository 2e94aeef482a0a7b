"""The chart's dashboard and alerts, with a real Prometheus and promtool."""

import json
import re
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest
import yaml

from reach_sidecar.testing import ScriptedModel
from reach_sidecar.testing.process import eventually
from tests.helm.release import HOME, render
from tests.support import needs, wire
from tests.support.cluster import alive, process
from tests.support.doors import Service, tool

POD = {"namespace": "agents", "pod": "a"}
OLD, UP = ("process_start_time_seconds", "-9999x120"), ("reach_store_up", "1x120")
LONG, BREAKER = 'reach_long_sessions_total{over="10"}', 'reach_breaker_open{route="shop",tool="get"}'
VALID, INVALID = (f'reach_checked_calls_total{{tool="get",stage="proposed",valid="{v}"}}' for v in ("true", "false"))
EXECUTED = VALID.replace("proposed", "executing")
NAMESPACE, YOUNG = {"namespace": "agents"}, ("process_start_time_seconds", "_x84 5040x36")
# For each alert: the labels it fires with, series that fire it at minute 90, and series that do not.
CASES = {
    "ReachLongSession": (
        POD | {"over": "10"},
        [[OLD, (LONG, "0x85 1x10")], [YOUNG, (LONG, "_x85 1x10")]],
        [[OLD, (LONG, "0x120")], [OLD, (LONG, "0x20 1x100")], [YOUNG, (LONG, "_x85 0x10")]],
    ),
    "ReachCallSurge": (
        NAMESPACE,
        [[UP, (VALID, "0+20x80 1800+200x20")], [UP, (VALID, "_x81 200+200x20")]],
        [
            [UP, (VALID, "0+200x120")],
            [UP, (VALID, "0+1x80 100+20x20"), (EXECUTED, "0+1x80 100+20x20")],
            [("reach_store_up", "_x70 1x50"), (VALID, "_x70 0+200x50")],
        ],
    ),
    "ReachInvalidCalls": (
        NAMESPACE | {"tool": "get", "stage": "proposed"},
        [[(VALID, "0+8x120"), (INVALID, "0+2x120")]],
        [[(VALID, "0+9x120"), (INVALID, "0+1x120")], [(VALID, "0x120"), (INVALID, "0x70 3x50")]],
    ),
    "ReachBreakerOpen": (
        NAMESPACE | {"route": "shop", "tool": "get"},
        [[(BREAKER, "0x87 1 0x10")]],
        [[(BREAKER, "1x60 0x60")]],
    ),
    "ReachUnknownWrite": (
        NAMESPACE,
        [[("reach_unknown_writes", "0x10 1x110")]],
        [[("reach_unknown_writes", "1x80 0x40")], [("reach_unknown_writes", "0x89 1")]],
    ),
    "ReachPolicyRejected": (POD, [[("reach_policy_stale", "0x89 1")]], [[("reach_policy_stale", "1x80 0x40")]]),
    "ReachStoreDown": (POD, [[("reach_store_up", "1x85 0x10")]], [[UP], [("reach_store_up", "1x89 0")]]),
    "ReachAuditLinesDropped": (
        POD,
        [[OLD, ("reach_audit_lines_dropped", "0x85 1x10")], [YOUNG, ("reach_audit_lines_dropped", "_x85 1x10")]],
        [[OLD, ("reach_audit_lines_dropped", "0x20 5x100")]],
    ),
}


def rule_file(objects):
    return objects["PrometheusRule", HOME, "agent-reach"]["spec"]


def rules_of(objects):
    return {rule["alert"]: rule for rule in rule_file(objects)["groups"][0]["rules"]}


@pytest.fixture(scope="module")
def chart(tmp_path_factory):
    return render(tmp_path_factory.mktemp("chart"), alerts={"enabled": True})


def a_case(rule, series, labels):
    def of_pod(name):
        return name.replace("{", '{namespace="agents",pod="a",') if "{" in name else of_pod(name + "{}")

    def filled(text):
        return re.sub(r"{{ \$labels\.(\w+) }}", lambda found: labels[found[1]], text)

    alerts = []
    if labels:
        annotations = {key: filled(rule["annotations"][key]) for key in ("summary", "description")}
        alerts = [{"exp_labels": labels | rule["labels"], "exp_annotations": annotations}]
    return {
        "interval": "1m",
        "input_series": [{"series": of_pod(name), "values": values} for name, values in series],
        "alert_rule_test": [{"eval_time": "90m", "alertname": rule["alert"], "exp_alerts": alerts}],
    }


@pytest.mark.parametrize("name", CASES)
def test_each_alert_fires_when_it_should_and_only_then(chart, tmp_path, name):
    rule, (labels, firing, quiet) = rules_of(chart)[name], CASES[name]
    cases = [a_case(rule, each, labels) for each in firing] + [a_case(rule, each, None) for each in quiet]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule_file(chart)))
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    command = [needs.program("promtool"), "test", "rules", "cases.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_cases_and_is_documented(chart):
    pages = "".join(page.read_text("utf-8") for page in (needs.ROOT / "docs").glob("*.md"))
    assert set(rules_of(chart)) == set(CASES) == set(re.findall(r"(?m)^\| `(Reach[A-Z]\w+)`", pages))


def test_the_chart_needs_no_operator_by_default(tmp_path):
    objects = render(tmp_path)
    assert not [each for each in objects.values() if "coreos" in each["apiVersion"]]
    assert objects["ConfigMap", HOME, "agent-reach-dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_alerts_take_their_values(tmp_path):
    values = {"enabled": True, "sessionCalls": 25, "invalidRate": 0.05, "disabled": ["ReachStoreDown"]}
    rules = rules_of(render(tmp_path, alerts=values))
    assert 'over="25"' in rules["ReachLongSession"]["expr"]
    assert "> 0.05" in rules["ReachInvalidCalls"]["expr"]
    assert "ReachStoreDown" not in rules
    with pytest.raises(ValueError, match="there is no alert Typo"):
        render(tmp_path, alerts=values | {"disabled": ["Typo"]})


@pytest.fixture
def prometheus(running, tmp_path, chart):
    """Starts one that scrapes a sidecar with the labels of a PodMonitor, and returns a function that asks its API."""

    def start(sidecar):
        target = {"targets": [sidecar.admin_url.removeprefix("http://")], "labels": POD}
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "sidecars", "static_configs": [target]}],
        }
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule_file(chart)))
        (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        server = running(process([needs.program("prometheus"), *flags], tmp_path / "log", cwd=tmp_path))
        client = running(httpx.Client(base_url=f"http://{address}"))

        def api(path, **params):
            reply = client.get(f"/api/v1/{path}", params=params)
            assert reply.is_success, (params, reply.text)
            return reply.json()["data"]

        def scraping():
            with suppress(httpx.TransportError):
                return client.get("/-/ready").is_success and api("query", query="up == 1")["result"]

        assert eventually(lambda: alive(server) and scraping(), 60)
        return api

    return start


def interpolated(query):
    """As Grafana does."""
    values = {"namespace": "agents", "route": ".*", "tool": ".+", "__rate_interval": "1m", "__range": "1h"}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)


def test_every_query_gets_data_from_a_scraped_sidecar(chart, prometheus, reach, running):
    service, model = running(Service()), running(ScriptedModel([]))
    budget = {"prices": {"m": {"input": 1, "output": 2}}}
    routes = wire.route("model", "llm", model.url, plugins={"budget": budget}), wire.route("api", "http", service.url)
    tools = {"get": {"route": "api", "http": "GET /get/{id}"}}
    tools["pay"] = tool("pay", "POST", risk=["money"], mode="shadow")
    plugins = {"metrics": {"session_idle": "1s"}, "outcomes": {"tasks": {"payment": {"completed_by": ["pay"]}}}}
    sidecar = reach(wire.policy(*routes, tools=tools, plugins=plugins))
    api = prometheus(sidecar)
    dashboard = json.loads(chart["ConfigMap", HOME, "agent-reach-dashboard"]["data"]["agent-reach.json"])
    queries = [interpolated(target["expr"]) for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert queries

    def without_data():
        """Makes some traffic each time, since a rate needs a counter to move between scrapes."""
        model.play([wire.INVALID, wire.VALID])
        wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat"))
        service.plan("get", "8", 404)
        for number in (7, 8):
            wire.send(f"{sidecar.url}/api/get/{number}")
        session = str(len(service.requests))
        wire.send(f"{sidecar.url}/api/pay/{session}", {}, wire.JSON | {"Reach-Session": session})
        sidecar.admin("/api/outcomes", {"session": session, "task_type": "refund", "completed": True})
        results = {query: api("query", query=query)["result"] for query in queries}
        return [query for query, found in results.items() if all(each["value"][1] == "NaN" for each in found)]

    assert eventually(lambda: not without_data(), 30), without_data()
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", interpolated(variable["query"])).groups()
        assert api(f"label/{label}/values", **{"match[]": selector})
    for name in set(re.findall(r"\b(?:reach|process)_\w+", " ".join(r["expr"] for r in rules_of(chart).values()))):
        assert api("query", query=name)["result"], name

    def firing():
        return {alert["labels"]["alertname"] for alert in api("alerts")["alerts"] if alert["state"] == "firing"}

    assert firing() == set()
    assert not sidecar.reload("version: 1\nnonsense: true\n")
    for number in range(11):
        wire.send(f"{sidecar.url}/api/get/{number}", headers={"Reach-Session": "looping"})
    assert eventually(lambda: firing() == {"ReachLongSession", "ReachPolicyRejected"}), firing()
