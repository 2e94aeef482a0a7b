import hashlib
import json
from datetime import UTC, datetime

import pytest

from reach_plugins.audit import Audit
from reach_sidecar.api import FieldPath, Tool
from reach_sidecar.testing import Say, ScriptedModel, Use, a_result, a_rig
from tests.support import wire

KEYS = {"time", "event", "status", "id", "trace_id", "session_id", "actor", "route", "tool_name", "params_hash"}
KEYS |= {"params", "attempt", "duration_ms", "code", "reason", "plugin", "policy_line", "shadow", "before_after"}
KEYS |= {"details", "format"}
POLICY = """\
version: 1
unmatched: deny
routes:
  - {name: model, kind: llm, upstream: "%s"}
  - {name: shop, upstream: "%s"}
tools:
  find: {route: shop, http: POST /find, effect: read}
  refund:
    route: shop
    http: POST /refunds
    parameters: {properties: {amount: {type: integer}}}
    plugins:
      audit: {fields: [amount, "items[].sku", absent]}
      validate: true
"""
WRITE = Tool("refund", "service", "write")


@pytest.fixture(scope="module")
def model():
    with ScriptedModel([]) as model:
        yield model


@pytest.fixture(scope="module")
def policy(model):
    with wire.Upstream(wire.whole({"private": "hunter2"})) as shop:
        yield POLICY % (model.url, shop.url)


def lines_of(sidecar, session, path, body):
    wire.send(f"{sidecar.url}/shop/{path}", body, wire.JSON | {"Reach-Session": session, "Reach-Actor": "ann"})
    sidecar.audit(session_id=session, event="result")
    return sidecar.audit(session_id=session)


def test_every_line_has_every_key_and_no_value_that_the_policy_does_not_list(sidecar, model):
    model.play([Use("get", {"id": "hunter2"}), Use("get", {"id": "7", "note": "hunter2"}), Say("hunter2")])
    for _ in range(2):
        wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat"))
    wire.send(f"{sidecar.url}/nowhere/hunter2")
    wire.send(f"{sidecar.url}/shop/hunter2?key=hunter2", headers={"Authorization": "Bearer hunter2"})
    lines_of(sidecar, "keys", "refunds?key=hunter2", {"amount": "5", "card": "hunter2"})

    lines = sidecar.audit()
    assert {line["event"] for line in lines} >= {"turn", "call", "verdict", "attempt", "result"}
    assert all(line.keys() == KEYS and datetime.fromisoformat(line["time"]).tzinfo == UTC for line in lines)
    assert "hunter2" not in sidecar.audit_file.read_text() + sidecar.log()


def test_a_write_is_told_from_its_attempt_to_its_result_with_only_the_listed_values(sidecar):
    lines = lines_of(sidecar, "listed", "refunds", {"amount": 5, "card": "x", "items": [{"sku": "a", "n": 1}]})
    assert [(line["event"], line["status"]) for line in lines] == [("attempt", "sending"), ("result", "ok")]
    assert len({(line["id"], line["trace_id"], line["params_hash"]) for line in lines}) == 1
    for line in lines:
        assert (line["actor"], line["route"], line["tool_name"], line["attempt"]) == ("ann", "shop", "refund", 1)
        assert line["params"] == {"amount": 5, "items[].sku": ["a"]}


def test_a_refusals_id_finds_the_plugin_and_the_policy_line_that_decided(sidecar):
    error = wire.send(f"{sidecar.url}/shop/refunds", {"amount": "lots"}).json()["error"]
    [line] = sidecar.audit(id=error["id"])
    assert (line["status"], line["code"]) == ("refused", "invalid_arguments")
    assert (line["plugin"], POLICY.splitlines()[line["policy_line"] - 1].strip()) == ("validate", "validate: true")


def test_the_hash_is_of_the_values_under_a_key_that_outlives_a_restart(sidecar, policy, reach):
    def hashed(sidecar, session, body):
        return lines_of(sidecar, session, "find", body)[-1]["params_hash"]

    body, other = b'{"a":1,"b":2}', reach(policy)
    first = hashed(other, "first", body)
    other.stop()
    assert hashed(other.start(), "respelled", b'{"b": 2, "a": 1}') == first
    assert hashed(other, "changed", b'{"a":1,"b":3}') != first
    assert first not in (hashed(sidecar, "elsewhere", body), hashlib.blake2s(body, digest_size=16).hexdigest())


async def test_a_writes_line_is_out_before_it_is_sent():
    async def send(call):
        return a_result([line["status"] for line in rig.journal.lines])

    async with a_rig({"audit": Audit()}, tool=WRITE, send=send) as rig:
        assert json.loads((await rig.chain.send(rig.call())).body) == ["sending"]


@pytest.mark.parametrize(
    ("tool", "mode", "sent"), [(WRITE, "enforce", 0), (WRITE, "shadow", 1), (Tool("find", effect="read"), "enforce", 1)]
)
async def test_an_audit_that_cannot_be_written_stops_only_enforced_writes(tool, mode, sent):
    async with a_rig({"audit": Audit()}, {"audit": Audit.Settings(mode=mode)}, tool=tool) as rig:
        rig.journal.broken = True
        result = await rig.chain.send(rig.call())
    assert (len(rig.sent), result.code) == (sent, None if sent else "unavailable")


async def test_odd_values_from_a_model_do_not_cost_a_line():
    async with a_rig({"audit": Audit()}, {"audit": Audit.Settings(fields=(FieldPath.parse("n"),))}) as rig:
        rig.call({"n": 2**70}, name="\ud83d\n" + "x" * 5000).report("call", "passed")
    [line] = rig.journal.lines
    assert (line.keys(), line["params"], len(line["tool_name"])) == (KEYS, {"n": 2**70}, 200)
