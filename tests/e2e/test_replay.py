import json
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from copy import deepcopy
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import yaml
from aiohttp import web

from reach_sidecar.replay import cases
from reach_sidecar.testing import Say, ScriptedModel, Server, Sidecar, Use
from tests.support import wire
from tests.support.callers import Conversation, tool_list
from tests.support.replaying import reach_replay, record_trajectories, script_of

PHONE = {"type": "string", "pattern": r"^\+44 [0-9 ]{12}$", "maxLength": 16}
REFUND = {"id": 7, "phone": "+44 20 7946 0958", "pin": 1234}
LOOKUP = {"name": "lookup", "inputSchema": {"type": "object"}}


async def service(request):
    if request.target == "/mcp":
        listing = request.json()["method"] == "tools/list"
        return web.json_response(
            {"jsonrpc": "2.0", "id": 1, "result": {"tools": [LOOKUP]} if listing else {"content": []}}
        )
    return web.json_response({"ok": True, "access_token": "t0ken-of-oauth", "token_type": "Bearer"})


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A recording in three dialects, with requests of every kind. Its servers stay up, and count."""
    folder = tmp_path_factory.mktemp("replay")
    recording, database = folder / "recording.jsonl", folder / "shop.db"
    with closing(sqlite3.connect(database)) as db:
        db.execute("create table notes (id integer)")
    with ExitStack() as stack:
        model, shop = stack.enter_context(ScriptedModel([])), stack.enter_context(Server(service))
        oauth = {"token_url": f"{shop.url}/token", "client_id": "me", "client_secret": "${env:SHOP_SECRET}"}
        hook = {"url": f"{shop.url}/hook", "secret": "${env:SHOP_SECRET}"}
        numbered = {"type": "object", "properties": {"id": {"type": "integer"}}}
        refund = {"type": "object", "properties": {"phone": PHONE, "pin": {"type": "integer", "maximum": 9999}}}
        policy = wire.policy(
            wire.route("model", "llm", model.url),
            wire.route("shop", "http", f"{shop.url}/api", undeclared="pass", plugins={"credentials": {"oauth": oauth}}),
            wire.route("kb", "mcp", f"{shop.url}/mcp"),
            plugins={"record": {"file": str(recording)}, "confirm": {"webhook": hook}},
            tools={
                "get": {"route": "shop", "http": "GET /orders/{id}", "effect": "read"},
                "refund": {"route": "shop", "http": "POST /refunds", "effect": "write", "parameters": refund},
                "wipe": {"effect": "write", "risk": ["irreversible"]},
                "track": {
                    "route": "shop",
                    "http": "GET /parcels/{id}",
                    "description": "Tracks a parcel.",
                    "effect": "read",
                    "parameters": numbered,
                    "offer": True,
                },
                "note": {
                    "description": "Keeps a note.",
                    "effect": "write",
                    "parameters": numbered,
                    "sql": {"url": f"sqlite:///{database}", "query": "insert into notes values (:id)"},
                },
            },
        )
        with Sidecar(policy, env={"SHOP_SECRET": "s3cret-of-shop"}) as sidecar:
            for dialect in wire.PATHS:
                converse(dialect, sidecar, model)
            wire.send(f"{sidecar.url}/shop/mails", wire.encode({"to": "a@example.com", "urgent": "true"}), wire.JSON)
            wire.send(f"{sidecar.url}/_reach/tools/note", wire.encode({"id": 9}), wire.JSON)
            for method in ("tools/list", "tools/call"):
                message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"name": "lookup", "arguments": {}}}
                wire.send(f"{sidecar.url}/kb", wire.encode(message), wire.JSON)
        assert reach_replay(recording, "--save", folder / "cases.yaml").returncode == 0
        suite = yaml.safe_load((folder / "cases.yaml").read_text())

        def touched():
            return len(model.requests), len(shop.requests), recording.read_bytes(), database.read_bytes()

        yield SimpleNamespace(recording=recording, policy=policy, suite=suite, touched=touched)


def converse(dialect, sidecar, model):
    wipe = Use("wipe", {"id": 1})
    model.play([Use("track", {"id": 1}), [Use("get", {"id": "7"}), Use("refund", REFUND)], wipe, wipe, Say("Done.")])
    agent = Conversation(dialect, f"{sidecar.url}/model", tools=tool_list(dialect, ["get", "refund", "wipe"]))
    assert len(agent.ask(f"Refund 7 in {dialect}, and call +44 20 7946 0958.")) == 2
    assert wire.send(f"{sidecar.url}/shop/orders/7").status == 200
    assert wire.send(f"{sidecar.url}/shop/refunds", wire.encode(REFUND), wire.JSON).status == 200
    assert agent.answer() == []
    [held] = json.loads(sidecar.admin("/api/approvals"))
    sidecar.admin(f"/api/approvals/{held['id']}/approve", {})
    assert agent.ask("It is approved.") == [("wipe", {"id": 1})]
    agent.answer()


@pytest.fixture
def replay(world, tmp_path):
    """Gives the differences of each case, and checks that nothing real was touched."""

    def run(*args, suite=None, tools=None, plugins=None, env=None):
        policy, before = deepcopy(world.policy), world.touched()
        for name, more in (tools or {}).items():
            policy["tools"][name] = policy["tools"].get(name, {}) | more
        policy["plugins"] |= plugins or {}
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump(policy))
        (tmp_path / "cases.yaml").write_text(yaml.safe_dump(suite))
        source = tmp_path / "cases.yaml" if suite else world.recording
        done = reach_replay(source, "--policy", tmp_path / "policy.yaml", "--json", *args, env=env)
        assert done.stderr == ""
        assert world.touched() == before
        found = [case["differences"] for case in json.loads(done.stdout)["cases"]]
        assert done.returncode == any(found)
        return found

    return run


def kinds(found):
    return [case[0]["kind"] if case else None for case in found]


def test_nothing_changed_passes_with_no_secret_and_nothing_sent(world, replay):
    assert "7946" not in world.recording.read_text()
    assert replay() == replay(suite=world.suite) == [[]] * 6


STRICT = {"type": "object", "properties": {"id": {"type": "integer", "maximum": 5}}}
MAIL = {"route": "shop", "http": "POST /mails", "effect": "write"}
URGENT = {"type": "object", "properties": {"urgent": {"type": "boolean"}, "to": {"pattern": "@example.com$"}}}


@pytest.mark.parametrize(
    ("tools", "expected", "shown"),
    [
        ({"get": {"parameters": STRICT}}, ["calls"] * 3 + [None] * 3, "validate"),
        ({"refund": {"risk": ["money"]}}, ["calls"] * 3 + [None] * 3, "refund held"),
        ({"note": {"risk": ["money"]}}, [None] * 4 + ["request", None], "+ pending_confirm"),
        ({"track": {"parameters": STRICT | {"required": ["day"]}}}, ["calls"] * 3 + [None] * 3, "(served)"),
        ({"get": {"plugins": {"validate": False}}}, ["arguments"] * 3 + [None] * 3, "get.id"),
        ({"mail": MAIL | {"risk": ["external"]}}, [None] * 3 + ["request", None, None], "+ pending_confirm"),
        ({"mail": MAIL | {"parameters": URGENT}}, [None] * 3 + ["request", None, None], "+ sent, mended"),
        (
            {"lookup": {"route": "kb", "effect": "write", "plugins": {"scopes": True}}},
            [None] * 5 + ["hidden"],
            "forbidden",
        ),
    ],
)
def test_a_changed_policy_is_a_difference(replay, tools, expected, shown):
    found = replay(tools=tools)
    assert kinds(found) == expected
    assert shown in json.dumps(found)


def edited(suite):
    suite = deepcopy(suite)
    first, second = (case["turns"][0]["expect"] for case in suite["cases"][:2])
    first[1], first[2] = first[2], first[1]
    second[2]["arguments"]["id"] = 8
    return suite


def test_an_edited_case_differs_and_junit_says_how(world, replay, tmp_path):
    found = replay("--junit", tmp_path / "out.xml", suite=edited(world.suite))
    assert kinds(found) == ["order", "arguments"] + [None] * 4
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (root.get("tests"), root.get("failures")) == ("6", "2")
    assert [each.get("message") for each in root.iter("failure")][1] == "other arguments: refund.id"


def test_key_and_any_order_narrow_the_comparison(world, replay):
    suite = edited(world.suite)
    suite["cases"][0]["any_order"], suite["cases"][1]["key"] = True, {"refund": ["phone"]}
    assert replay(suite=suite) == [[]] * 6


def test_a_live_model_is_asked_with_its_key_and_compared(world, replay, running):
    suite = world.suite | {"cases": world.suite["cases"][:3]}
    model = running(ScriptedModel(script_of(suite, lambda case, turn, calls: calls[::-1] if case == 1 else calls)))
    env = os.environ | {"REACH_MODEL_KEY": "live-key"}
    found = replay("--model-url", f"{model.url}/v1", "--model", "other", suite=suite, env=env)
    assert kinds(found) == [None, "order", None]
    assert {(r.headers["Authorization"], r.json()["model"]) for r in model.requests} == {("Bearer live-key", "other")}


CASE = "version: 1\ncases:\n  - name: a\n    turns:\n      - expect: [{tool: get, arguments: {id: 1}}]\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CASE.replace("expect", "expekt"), "cases.yaml:5: Object contains unknown field `expekt`"),
        (CASE + "key: {get: [idd]}\n", "no expected call of get has an argument idd"),
        ('{"format":2}\n', "format 2"),
        ("version: 1\ncases: []\n", "has no cases"),
    ],
)
def test_bad_input_exits_2_with_its_cause(tmp_path, text, cause):
    (tmp_path / "cases.yaml").write_text(text)
    done = reach_replay(tmp_path / "cases.yaml", "--policy", tmp_path / "unread.yaml")
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_case_file_reads_back_as_it_was_and_is_never_written_over(world, tmp_path):
    odd = {"a": ["1e3", "007", "no", "2024-05-15", "x\n y \n", "\x1b", "中文", 1e20, 10**30, None], "1": {}}
    suite = cases.Suite(version=1, cases=[cases.Case(name="a", turns=[cases.Turn(expect=[cases.Call("t", odd)])])])
    (path := tmp_path / "cases.yaml").write_text(cases.written(suite))
    assert reach_replay(world.recording, "--save", path).returncode == 2
    assert cases.read(path) == suite


def test_a_quoted_key_is_never_a_merge(tmp_path):
    (path := tmp_path / "cases.yaml").write_text(CASE.replace("id", "'<<'"))
    assert cases.read(path).cases[0].turns[0].expect[0].arguments == {"<<": 1}


@pytest.mark.parametrize(
    "attempt", ["socket.create_connection(('127.0.0.1', {port}))", "open({file!r}, 'a')", "sqlite3.connect({file!r})"]
)
def test_the_fence_stops_a_plugin_that_reaches_out_by_itself(tmp_path, attempt):
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempt = attempt.format(port=server.getsockname()[1], file=str(tmp_path / "outside"))
        code = "import pathlib, socket, sqlite3; from reach_sidecar.replay.fence import fence\n"
        code += f"with fence(pathlib.Path({str(tmp_path / 'inside')!r})): {attempt}"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "a replay does not allow" in done.stderr
    assert not (tmp_path / "outside").exists()


def test_120_conversations_pass_and_a_swap_and_a_changed_argument_are_caught(tmp_path, running):
    recording, policy, conversations = record_trajectories(tmp_path)
    path = tmp_path / "cases.yaml"
    assert reach_replay(recording, "--save", path).returncode == 0

    def failures(*args):
        done = reach_replay(path, "--policy", policy, "--json", *args)
        report = json.loads(done.stdout)
        assert len(report["cases"]) == 120 and done.returncode == bool(report["failed"])
        assert report["calls"] == sum(len(m.get("tool_calls") or ()) for c in conversations for m in c["messages"])
        return {
            at: [d["turn"] - 1 for d in c["differences"]] for at, c in enumerate(report["cases"]) if c["differences"]
        }

    assert failures() == {}
    suite = yaml.load(path.read_text(), yaml.CSafeLoader)
    calling = {at: [n for n, t in enumerate(c["turns"]) if "expect" in t] for at, c in enumerate(suite["cases"])}
    swapped, changed = [at for at, turns in calling.items() if len(turns) > 1][:2]
    (one, two), three = calling[swapped][:2], calling[changed][0]

    def changed_in(calls_of):
        copy = deepcopy(suite)
        first, second = (calls_of(copy["cases"][swapped]["turns"][at]) for at in (one, two))
        first[:], second[:] = second[:], first[:]
        arguments = calls_of(copy["cases"][changed]["turns"][three])[0]["arguments"]
        arguments[next(iter(arguments))] += "x"
        return copy

    caught = {swapped: [one, two], changed: [three]}
    model = running(ScriptedModel(script_of(changed_in(lambda turn: turn["model"][0]["calls"]))))
    assert failures("--model-url", f"{model.url}/v1") == caught
    path.write_text(yaml.dump(changed_in(lambda turn: turn["expect"]), Dumper=yaml.CSafeDumper))
    assert failures() == caught
