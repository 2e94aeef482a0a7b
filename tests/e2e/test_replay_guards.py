"""A replay passes under the policy that was recorded, and fails once a guard is taken out of it."""

import asyncio
import json
from copy import deepcopy
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Server, Sidecar, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.callers import Conversation, tool_list
from tests.support.replaying import reach_replay

ALICE = "alice@example.com"
WRITE = {"route": "shop", "effect": "write"}
REPEATS = {"twice", "late", "failed", "requests to shop"}


async def shop(request):
    await asyncio.sleep(0.5 if request.json()["id"] == "late" else 0)
    return web.json_response({}, status=503 if request.json()["id"] == "failed" else 200)


def send_requests(sidecar):
    def post(path, value, session=None, **headers):
        headers = wire.JSON | headers | ({"Reach-Session": session} if session else {})
        return wire.send(f"{sidecar.url}/shop/{path}", wire.encode({"id": value}), headers).status

    assert [post("refunds", "twice", "twice") for _ in range(2)] == [200, 200]
    assert post("refunds", "late", "late") == 504
    assert eventually(lambda: post("refunds", "late", "late") == 200)
    assert [post("refunds", "failed", "failed") for _ in range(2)] == [503, 504]
    assert [post("refunds", value, **{"Idempotency-Key": "k"}) for value in (1, 1, 2)] == [200, 200, 422]
    for step, status in (("deny", 403), ("approve", 200)):
        assert post("payouts", 1, step) == 428
        decide(sidecar, step)
        assert post("payouts", 1, step) == status
    assert post("closures", 1, "granted", **{"Reach-Actor": ALICE}) == 200


def decide(sidecar, step):
    [held] = json.loads(sidecar.admin("/api/approvals"))
    sidecar.admin(f"/api/approvals/{held['id']}/{step}", {})


def converse(sidecar, model):
    def agent(dialect):
        return Conversation(dialect, f"{sidecar.url}/model", True, tools=tool_list(dialect, ["get", "pay"]))

    model.play([Use("pay", {"id": 2}), Use("pay", {"id": 2}), Use("get", {"id": 2})])
    assert (denied := agent("anthropic")).ask("Pay it.") == []
    decide(sidecar, "deny")
    assert denied.ask("Again.") == [("get", {"id": 2})]
    for dialect in ("anthropic", "responses"):
        model.play([Say("word " * 8000)])
        (capped := agent(dialect)).ask("Tell me\nall that you know about order 42 and its parcel.")
        capped.ask("Go on.")
        assert "word" not in capped.text


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    recording = folder / "recording.jsonl"
    with ScriptedModel([]) as model, Server(shop) as service:
        policy = wire.policy(
            wire.route("model", "llm", model.url, plugins={"budget": {"max_tokens": 5000}}),
            wire.route("shop", "http", service.url),
            plugins={"record": {"file": str(recording)}},
            tools={
                "refund": WRITE | {"http": "POST /refunds", "timeout": "300ms"},
                "pay": WRITE | {"http": "POST /payouts", "risk": ["money"]},
                "close": WRITE | {"http": "POST /closures", "plugins": {"scopes": {"actors": {ALICE: ["close"]}}}},
            },
        )
        with Sidecar(policy, folder=folder) as sidecar:
            send_requests(sidecar)
            converse(sidecar, model)
    return SimpleNamespace(recording=recording, policy=policy, state=sidecar.state, file=sidecar.policy_file)


@pytest.fixture
def replay(world, tmp_path):
    """Gives the differences of each case that has any, and the warnings."""

    def run(change=lambda policy: None, source=world.recording, state=world.state):
        change(policy := deepcopy(world.policy))
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump(policy))
        done = reach_replay(source, "--policy", tmp_path / "policy.yaml", "--state", state, "--json")
        report = json.loads(done.stdout)
        assert done.stderr == "".join(f"Warning: {text}\n" for text in report["warnings"])
        assert done.returncode == bool(report["failed"])
        return {c["name"]: json.dumps(c["differences"]) for c in report["cases"] if c["differences"]}, report[
            "warnings"
        ]

    return run


def test_repeats_decisions_caps_and_grants_pass_when_nothing_changed(replay):
    assert replay() == ({}, [])


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"plugins": {"idempotency": False}}, "+ sent"),
        ({"http": "POST /refund"}, "+ no tool"),
    ],
)
def test_a_repeat_that_is_no_longer_stopped_is_a_difference(replay, change, shown):
    found, _ = replay(lambda policy: policy["tools"]["refund"].update(change))
    assert found.keys() == REPEATS
    assert all(shown in each for each in found.values())


def test_a_request_that_now_matches_another_tool_is_a_difference(replay):
    found, _ = replay(lambda policy: policy["tools"].update(other=policy["tools"].pop("close")))
    assert "no longer matches close" in found["granted"]


@pytest.mark.parametrize(
    ("budget", "case", "shown"),
    [
        ({"max_tokens": 1}, "Pay it.", "the cap of 1 tokens"),
        ({"max_cost": 0.001, "prices": {"*": {"input": 1000, "output": 1000}}}, "Pay it.", "in cost"),
        (False, "Tell me all that you know about order (2)", "+ the model is asked"),
    ],
)
def test_a_changed_cap_is_a_difference(replay, budget, case, shown):
    found, _ = replay(lambda policy: policy["routes"][0]["plugins"].update(budget=budget))
    assert shown in found[case]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda policy: policy.update(mode="shadow"), "route model, route shop in shadow"),
        (lambda policy: policy["tools"]["close"].update(mode="shadow"), "tool close in shadow"),
        (lambda policy: policy["plugins"].update(validate={"mode": "shadow"}), "plugin validate in shadow"),
    ],
)
def test_shadow_is_warned_of(replay, change, named):
    assert named in replay(change)[1][0]


def test_a_redacted_actor_is_known_only_by_the_hash_key_and_can_be_saved(world, replay, tmp_path):
    assert "alice" not in world.recording.read_text()
    found, [warning] = replay(state=tmp_path)
    assert found.keys() == {"granted"} and "REACH_HASH_KEY" in warning
    saved = tmp_path / "cases.yaml"
    reach_replay(world.recording, "--save", saved, "--policy", world.file, "--state", world.state)
    assert replay(source=saved, state=tmp_path) == ({}, [])
    found, _ = replay(lambda policy: policy["tools"]["close"].update(plugins={"scopes": True}), source=saved)
    assert "forbidden" in found["granted"]
