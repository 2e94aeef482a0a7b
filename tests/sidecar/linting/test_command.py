import json
import subprocess
import sys
from functools import cache, reduce
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from openai import OpenAI

from reach_sidecar.catalogue import Catalogue, PluginError
from reach_sidecar.cli import main
from reach_sidecar.hookspecs import hookimpl
from reach_sidecar.linting import rule_names
from reach_sidecar.testing import Say, ScriptedModel
from tests.support.needs import ROOT, records

CLEAN = (ROOT / "policies" / "orders.yaml").read_text("utf-8")
GOOD = "Reads a parcel. Use it when the user gives its number. Do not use it for orders. Returns its place."
CHINESE = "查询订单。当用户给出订单号时使用。不要用于退款。返回状态和金额。"
SHOP, GET, REFUND = "routes.1", "tools.get_order", "tools.refund"
ARGUMENT, RETRYABLE = f"{GET}.parameters.properties.x", f"{SHOP}.outcome.retryable"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Catalogue, "installed", installed)


installed = cache(Catalogue.installed)


def changed(changes):
    """The clean policy with these dotted keys set, or removed by None."""
    policy = json.loads(json.dumps(yaml.safe_load(CLEAN)))
    for path, value in changes.items():
        *keys, last = path.split(".")
        holder = reduce(lambda at, key: at[int(key)] if isinstance(at, list) else at.setdefault(key, {}), keys, policy)
        holder.pop(last) if value is None else holder.update({last: value})
    return yaml.safe_dump(policy, sort_keys=False, allow_unicode=True)


def run(policy, *flags):
    Path("p.yaml").write_text(policy, "utf-8")
    return CliRunner().invoke(main, ["lint", "p.yaml", *flags], catch_exceptions=False)


def findings(policy, *flags, keys=("rule", "tool")):
    result = run(policy, "--json", *flags)
    found = [tuple(finding[key] for key in keys) for finding in json.loads(result.stdout)]
    assert result.exit_code == bool(found)
    return found


def recording(*lists):
    lines = [{"type": "route", "name": "openai", "kind": "llm", "upstream": "https://api.openai.com"}]
    lines += [{"type": "tools", "id": str(n), "route": "openai", "tools": tools} for n, tools in enumerate(lists)]
    Path("r.jsonl").write_text("".join(json.dumps({"format": 1} | line) + "\n" for line in lines))
    return "--recording", "r.jsonl"


def test_the_example_is_clean():
    command = [sys.executable, "-m", "reach_sidecar", "lint", "policies/orders.yaml"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "policies/orders.yaml: ok\n"


FAULTY = [
    ("snake-case", "getParcel", {"tools.getParcel": {}}),
    ("duplicate-name", "getorder", {"tools.getorder": {}}),
    ("undeclared-write", "delete_user", {"tools.delete_user": {}}),
    ("when-to-use", "get_order", {f"{GET}.description": "Reads it. Do not use it for gifts. Returns an id."}),
    ("when-not-to-use", "get_order", {f"{GET}.description": "当用户给出订单号时使用。返回状态。"}),
    ("return-values", "get_order", {f"{GET}.description": "Use it for orders, not for gifts."}),
    ("retry-wording", "get_order", {f"{GET}.description": CHINESE + "失败请重试。"}),
    ("retry-wording", "get_order", {ARGUMENT: {"enum": ["a"], "description": "On error, try again."}}),
    ("look-alike", "refund", {f"{GET}.description": GOOD, f"{REFUND}.description": GOOD + " Quickly."}),
    ("parameter-examples", "get_order", {ARGUMENT: {"type": "string"}}),
    ("additional-properties", "get_order", {f"{GET}.parameters.additionalProperties": None}),
    ("additional-properties", "get_order", {ARGUMENT: {"properties": {"y": {"type": "boolean"}}}}),
    ("unbounded-number", "refund", {f"{REFUND}.parameters.properties.amount.maximum": None}),
    ("unbounded-number", "get_order", {ARGUMENT: {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": 1}}),
    (
        "unbounded-list",
        "get_order",
        {
            ARGUMENT: {"$ref": "#/$defs/t"},
            f"{GET}.parameters.$defs.t": {"type": "array", "items": {"$ref": "#/$defs/t"}},
        },
    ),
    ("too-many-tools", "t17", {f"tools.t{n}": {} for n in range(18)}),
    ("timeout-sla", "route shop", {f"{SHOP}.timeout": "1s"}),
    ("timeout-sla", "get_order", {f"{GET}.timeout": "3s"}),
    ("write-idempotency", "refund", {"plugins.idempotency": False}),
    ("write-idempotency", "refund", {f"{REFUND}.plugins.idempotency.mode": "shadow"}),
    ("write-audit", "refund", {f"{SHOP}.plugins.audit": False}),
    ("write-confirmation", "refund", {f"{REFUND}.risk": None}),
    ("write-confirmation", "refund", {f"{REFUND}.plugins.confirm": False}),
    ("write-confirmation", "refund", {f"{REFUND}.risk": None, f"{REFUND}.plugins.confirm": True}),
    ("write-confirmation", "send_email", {"tools.send_email.effect": "write"}),
    ("no-rate-limit", "route shop", {f"{SHOP}.plugins": None}),
    ("no-rate-limit", "refund", {f"{REFUND}.plugins.ratelimit": False}),
    ("breaker-business-errors", "route shop", {RETRYABLE: "status >= 400"}),
    ("breaker-business-errors", "route shop", {RETRYABLE: "status == 202"}),
    ("breaker-business-errors", "route shop", {RETRYABLE: "body.ok == false"}),
    ("breaker-business-errors", "refund", {f"{REFUND}.outcome.retryable": "body.code != 0"}),
]


@pytest.mark.parametrize(("rule", "tool", "changes"), FAULTY, ids=[case[0] for case in FAULTY])
def test_one_fault_gives_one_finding(rule, tool, changes):
    assert findings(changed(changes)) == [(rule, tool)]
    assert findings(changed(changes), "--ignore", f"look-alike,{rule}") == []


@pytest.mark.parametrize(
    "changes",
    [
        {f"{GET}.description": CHINESE + "失败时不要重试。"},
        {"tools.Github-*": {"effect": "read"}},
        {f"{GET}.description": None, ARGUMENT: {"type": "string"}},
        {ARGUMENT: {"type": "object", "additionalProperties": {"type": "string"}}},
        {ARGUMENT: {"allOf": [{"type": "integer", "minimum": 0}, {"maximum": 9}]}},
        {f"{GET}.parameters.properties.user_id": {"type": "integer", "examples": [7]}},
        {f"{GET}.description": GOOD + ' Example: {"x": "A1"}', ARGUMENT: {"type": "string"}},
        {f"tools.t{n}": {} for n in range(17)},
        {f"{SHOP}.sla": "100ms", f"{SHOP}.timeout": "300ms", f"{GET}.sla": "9s"},
        {"mode": "shadow"},
        {f"{REFUND}.risk": None, f"{REFUND}.plugins.confirm.when": "args.amount > 100"},
        {f"{REFUND}.risk": None, "routes.0.plugins.confirm.when": "tool == 'refund'"},
        {RETRYABLE: "status >= 500 || status == 429"},
        {RETRYABLE: 'status == 403 && headers["x-ratelimit-remaining"] == "0"'},
        {RETRYABLE: "status >= 400", "plugins.breaker": False},
    ],
)
def test_no_false_alarm(changes):
    assert findings(changed(changes)) == []


def test_a_finding_is_at_its_line_in_the_policys_language():
    policy = CLEAN.replace(", maximum: 10000", "") + "language: zh\n"
    start = f"p.yaml:{CLEAN.count(chr(10))}: unbounded-number: refund: "
    assert run(policy).stdout == start + "数值参数 amount 没有界限；请设置 `maximum`\n"
    assert run(policy, "--language", "en").stdout == start + "amount is a number with no bound; give it `maximum`\n"


def test_a_policy_that_does_not_load_gives_its_faults():
    result = run(CLEAN + "moed: shadow\n")
    assert (result.exit_code, result.stdout) == (1, CliRunner().invoke(main, ["check", "p.yaml"]).stdout)
    assert findings(CLEAN + "moed: shadow\n", keys=["rule", "line"]) == [("check", CLEAN.count("\n") + 1)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ignore", "retry-wordin"], "retry-wording"),
        (["--recording", "gone.jsonl"], "gone.jsonl: cannot be read"),
        (["--recording", "p.yaml"], "p.yaml:1: not a line of a recording"),
        (["--recording", "r.jsonl"], "it shows no tools"),
    ],
)
def test_a_wrong_flag_is_an_error(flags, cause):
    recording()
    result = run(CLEAN, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_recorded_tools_are_linted_once_under_the_policys_descriptions():
    schema = {"type": "object", "properties": {"amount": {"type": "number"}, "note": {"type": "string"}}}
    refund = {"name": "refund", "description": "Retry on error.", "parameters": schema}
    parcel = {"name": "get_parcel", "description": GOOD}
    flags = recording([refund, {"name": "web_search", "plain": False}], [refund, parcel, parcel, {"name": "ping"}])
    assert findings(CLEAN, *flags, keys=["file", "line", "rule", "tool"]) == [
        ("r.jsonl", 2, "parameter-examples", "refund"),
        ("r.jsonl", 3, "duplicate-name", "get_parcel"),
        ("r.jsonl", 3, "no-description", "ping"),
    ]


def test_a_recorded_name_cannot_break_the_line():
    result = run(CLEAN, *recording([{"name": "a\n\x1b[2Jb", "description": GOOD}]))
    assert result.stdout.startswith("r.jsonl:2: snake-case: a\\n\\x1b[2Jb: ")


def test_what_a_sidecar_recorded_is_linted(reach, running, tmp_path):
    model = running(ScriptedModel([Say("Hello.")]))
    routes = [{"name": "openai", "kind": "llm", "upstream": model.url}]
    sidecar = reach({"version": 1, "routes": routes, "plugins": {"record": {"file": str(tmp_path / "r.jsonl")}}})
    tool = {"type": "function", "function": {"name": "get_parcel", "description": GOOD + " On error, try again."}}
    with OpenAI(base_url=f"{sidecar.url}/openai/v1", api_key="none") as client:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], tools=[tool])
    sidecar.stop()
    [(line, *finding)] = findings(CLEAN, "--recording", "r.jsonl", keys=["line", "rule", "tool"])
    assert finding == ["retry-wording", "get_parcel"]
    assert "try again" in Path("r.jsonl").read_text().splitlines()[line - 1]


def test_thousands_of_public_tools():
    tools = [record["tool"]["function"] for record in records("routing/catalogue.jsonl.gz")]
    rules = {rule for rule, _ in findings("version: 1", *recording(tools))}
    assert {"look-alike", "too-many-tools", "when-not-to-use"} <= rules
    assert "retry-wording" not in rules


def test_every_rule_is_documented():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [rule for rule in rule_names(installed()) if f"`{rule}`" not in text] == []


def test_a_plugin_must_name_its_rules():
    class Nameless:
        kind, rank = "optimiser", 1

        @hookimpl
        def lint(self):
            return []

    with pytest.raises(PluginError, match="lint_rules"):
        Catalogue.of({"nameless": Nameless()})


def test_the_warnings_of_check_go_to_stderr():
    assert "warning: openai suggests a model" in run(changed({"routes.0.kind": None})).stderr
