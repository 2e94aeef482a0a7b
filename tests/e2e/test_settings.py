"""Settings whose features are tested elsewhere with the default value. Here another value makes its difference."""

import sqlite3
from contextlib import closing

import pytest

from reach_sidecar.testing import Say, ScriptedModel
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.wire import INVALID, VALID
from tests.support.writes import session


@pytest.fixture(scope="module")
def policy(model, upstream):
    def shop(name, **settings):
        return wire.route(name, "http", f"{upstream.url}/{name}", **settings)

    def post(name, route="shop", **plugins):
        return {name: {"route": route, "http": f"POST /{name}", "plugins": plugins}}

    routes = [
        wire.route("once", "llm", model.url, plugins={"validate": {"reasks": 1}}),
        wire.route("never", "llm", model.url, plugins={"validate": {"reasks": 0}}),
        wire.route("watchful", "llm", model.url, plugins={"budget": {"repeats": 2}}),
        shop("shop"),
        shop("moody", outcome={"retryable": "body.busy"}, plugins={"retry": {"backoff": "1ms"}}),
        shop("gentle", refusal_status=200),
        shop("baggage", identity={"roles": {"baggage": "roles"}}),
        shop("body", identity={"roles": {"body": "user.roles"}}),
    ]
    snapshot = {"tool": "order", "args": {"id": "order.number"}, "fields": ["status"]}
    tools = {
        "order": {"route": "shop", "http": "GET /orders/{id}"},
        "stock": {"route": "moody", "http": "GET /stock"},
        **post("cancel", audit={"before_after": snapshot}),
        **post("brief", idempotency={"ttl": "2s"}),
        **post("few", confirm={"max_items": 2}),
        **post("any", confirm={"max_items": None}),
        **post("held", "gentle", confirm={"when": "true"}),
    }
    for source in ("baggage", "body"):
        tools |= post(f"by_{source}", source, scopes={"roles": {"admin": ["*"]}})
    return wire.policy(*routes, tools=tools)


@pytest.mark.parametrize(("route", "asked"), [("never", 1), ("once", 2)])
def test_reasks_bounds_how_often_the_model_is_asked_again(sidecar, model, route, asked):
    model.play([INVALID] * 3)
    wire.Agent("chat", f"{sidecar.url}/{route}", False).ask()
    assert len(model.seen) == asked


def test_repeats_says_when_a_loop_is_noticed(sidecar, model):
    model.play([VALID, VALID, Say("Done.")])
    agent = wire.Agent("chat", f"{sidecar.url}/watchful", False)
    agent.ask()
    agent.answer()
    agent.answer()
    assert ["the same call 2 times" in seen.last.text for seen in model.seen] == [False, False, True]


def test_a_routes_retryable_rule_finds_trouble_inside_a_200(sidecar, upstream):
    upstream.play(wire.whole({"busy": True}), wire.whole({"busy": False}))
    assert wire.send(f"{sidecar.url}/moody/stock").json() == {"busy": False}
    assert len(upstream.requests) == 2


def test_a_routes_refusal_status_holds_for_its_tools(sidecar):
    assert wire.send(f"{sidecar.url}/gentle/held", {}, wire.JSON | session()).refusal == (200, "pending_confirm")


@pytest.mark.parametrize("source", ["baggage", "body"])
@pytest.mark.parametrize(("role", "status"), [("admin", 200), ("guest", 403)])
def test_roles_are_found_where_the_route_says(sidecar, upstream, source, role, status):
    upstream.play()
    roles = {"baggage": "admin", "body": "admin"} | {source: role}
    body, headers = {"user": {"roles": ["staff", roles["body"]]}}, {"baggage": f"roles=staff%2C{roles['baggage']}"}
    assert wire.send(f"{sidecar.url}/{source}/by_{source}", body, wire.JSON | headers).status == status


def test_a_snapshots_args_give_the_read_a_value_that_the_write_calls_something_else(sidecar, upstream):
    upstream.play(*(wire.whole({"status": status}) for status in ("paid", "cancelling", "cancelled")))
    wire.send(f"{sidecar.url}/shop/cancel", {"order": {"number": 7}})
    [change] = sidecar.audit(event="change", tool_name="cancel")
    assert [request.target for request in upstream.requests] == ["/shop/orders/7", "/shop/cancel", "/shop/orders/7"]
    assert change["before_after"]["after"] == {"status": "cancelled"}


def test_a_write_is_new_again_once_its_records_ttl_is_up(sidecar, upstream):
    upstream.play()
    headers = wire.JSON | session()

    def code():
        return wire.send(f"{sidecar.url}/shop/brief", {}, headers).refusal[1]

    assert [code(), code()] == [None, "replayed"]
    assert eventually(lambda: code() is None)
    assert len(upstream.requests) == 2


@pytest.mark.parametrize(("tool", "count", "status"), [("few", 2, 200), ("few", 3, 428), ("any", 11, 200)])
def test_max_items_says_how_long_a_list_is_held(sidecar, upstream, tool, count, status):
    upstream.play()
    assert wire.send(f"{sidecar.url}/shop/{tool}", {"ids": [*range(count)]}, wire.JSON | session()).status == status


def test_retries_that_one_session_spent_are_not_denied_to_another(reach, running):
    down = wire.whole(status="503 Service Unavailable")
    api = running(wire.Upstream(down, down, down, down, wire.whole({})))
    route = wire.route("api", "http", api.url, plugins={"retry": {"backoff": "1ms"}})
    sidecar = reach(wire.policy(route, tools={"look": {"route": "api", "http": "GET /look"}}))
    assert [wire.send(f"{sidecar.url}/api/look", headers={"Reach-Session": who}).status for who in "ab"] == [503, 200]


@pytest.mark.parametrize(("rule", "count"), [("filter(o, o == 'x').size() > 0", 2001), ("exists(o, o == 'x')", 10_001)])
def test_a_list_too_long_for_match_does_not_take_a_write_past_its_guards(reach, running, rule, count):
    api = running(wire.Upstream(wire.whole({})))
    tool = {"route": "api", "http": "POST /ops", "match": f"body.ops.{rule}", "risk": ["irreversible"]}
    sidecar = reach(wire.policy(wire.route("api", "http", api.url), tools={"wipe": tool}))
    assert wire.send(f"{sidecar.url}/api/ops", {"ops": ["a"] * count + ["x"]}, wire.JSON).status == 422
    assert api.requests == []


def test_a_write_on_a_models_route_clears_its_cache_and_a_turn_does_not(reach, running):
    api = running(wire.Upstream(*[wire.whole({})] * 4))
    tool = {"route": "model", "http": "GET /v1/files", "plugins": {"cache": True}}
    url = reach(wire.policy(wire.route("model", "llm", api.url), tools={"files": tool})).url + "/model"
    codes = []
    for path in (None, wire.PATHS["chat"], "/v1/files"):
        if path:
            wire.send(url + path, wire.question("chat", False))
        codes.append(wire.send(f"{url}/v1/files").headers["Reach-Code"])
    assert codes == [None, "cached", None]


def test_tool_edits_that_the_store_has_dropped_are_worked_out_anew(reach, running):
    model = running(ScriptedModel(lambda seen: Say("Hello.")))
    tools = {"secret": {"effect": "write"}, "look": {"effect": "read"}}
    sidecar = reach(wire.policy(wire.route("model", "llm", model.url), tools=tools, plugins={"scopes": True}))
    listed = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in tools]
    history = [{"role": "user", "content": "Hi."}]
    for _ in range(2):
        reply = wire.send(f"{sidecar.url}/model/v1/chat/completions", {"messages": history, "tools": listed})
        history += [reply.json()["choices"][0]["message"], {"role": "user", "content": "Go on."}]
        sidecar.stop()
        with closing(sqlite3.connect(sidecar.state / "store.db")) as db, db:
            assert db.execute("DELETE FROM rows WHERE key LIKE 'blob:%'").rowcount == 1
        sidecar.start()
    assert [len(request.json()["tools"]) for request in model.requests] == [1, 1]
