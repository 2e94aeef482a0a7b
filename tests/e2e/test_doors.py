"""The doors to the sidecar's own tools, and every guard behind each of them."""

import gzip
import json
import os
import subprocess
import sys

import pytest
from aiohttp import web

from reach_sidecar.testing import Use
from tests.support import wire
from tests.support.callers import both_generations, mcp_client
from tests.support.doors import TAKES_ID, Doors, Service, code, doors_for, rpc, success, tool, with_steps
from tests.support.writes import HANG_UP, session, unique

WAYS = ("http", "events", "mcp", "step", "offer")
SECRET = "sk-door-0123456789"
BOSS = {"Reach-Actor": "boss"}
every_way = pytest.mark.parametrize("way", WAYS)
# Only a read is offered to a model.
every_way_to_write = pytest.mark.parametrize("way", WAYS[:-1])


def policy(kind, service, model):
    def route(name, **more):
        return wire.route(name, "http", service, **more)

    identity = {"actor": {"header": "X-User"}}
    granted = {"scopes": {"reads": "grant", "actors": {"boss": ["*"]}}}
    numbered = TAKES_ID | {"properties": {"id": {"type": "string"}, "count": {"type": "integer"}}}
    routes = [
        wire.route("model", "llm", model),
        wire.route("named_model", "llm", model, identity=identity),
        route("api", plugins={"breaker": False}),
        route("keyed", plugins={"credentials": {"headers": {"Authorization": "Bearer ${env:DOOR_SECRET}"}}}),
        route("named", identity=identity),
        route("watched", mode="shadow"),
        route("cached"),
    ]
    reads = {
        "get": {"parameters": numbered},
        "private": {"plugins": granted},
        "costly": {"effect": "read", "risk": ["money"]},
        "kept": {"route": "cached", "plugins": {"cache": True}},
        "signed": {"route": "keyed"},
        "mine": {"route": "named", "plugins": granted},
        "tried": {"route": "watched", "effect": "read", "risk": ["money"], "plugins": granted},
        "slow": {"timeout": "100ms", "plugins": {"retry": False}},
        "short": {"plugins": {"trim": {"for_agent": True, "fields": ["id"]}}},
        "busy": {"refusal_status": 200},
    }
    for way in WAYS:
        routes += [route(f"frail_{way}", plugins={"breaker": {"window": 2}, "retry": False})]
        routes += [route(f"scarce_{way}", plugins={"ratelimit": {"quota": "2/h", "share": 1, "wait": "1ms"}})]
        reads |= {name: {"route": name} for name in (f"frail_{way}", f"scarce_{way}")}
    writes = {
        "put": {},
        "put_cached": {"route": "cached"},
        "pay": {"risk": ["money"]},
        "erase": {"plugins": granted},
        "put_slowly": {"timeout": "300ms"},
        "put_tried": {"route": "watched"},
    }
    tools = {name: tool(name, "GET", kind, offer={"mode": "enforce"}, **more) for name, more in reads.items()}
    tools |= {name: tool(name, "POST", kind, **more) for name, more in writes.items()}
    others = {"doorless": {"route": "api", "http": "GET /doorless/{id}"}, "inside": {"description": "In the agent."}}
    return wire.policy(*routes, tools=with_steps(tools) | others, plugins={"retry": {"backoff": "5ms"}})


@pytest.fixture(scope="module", params=["http", "rest"])
def doors(request):
    with doors_for(lambda *urls: policy(request.param, *urls), env={"DOOR_SECRET": SECRET}) as started:
        yield started


@pytest.fixture
def id():
    return unique()


@pytest.fixture
def call(doors, way, id):
    return lambda name, headers=None, **more: getattr(doors, way)(name, {"id": id, **more}, headers)


# Envelopes


@every_way
def test_a_call_is_carried_out_once_and_its_answer_is_the_data(doors, call, id):
    assert call("get") == success({"tool": "get", "id": id, "nth": 1})
    assert [(each.method, each.target) for each in doors.service.got(id)] == [("GET", f"/get/{id}")]


@every_way
def test_an_error_of_the_service_is_an_error(doors, call, id, way):
    doors.service.plan("get", id, 404)
    envelope = call("get")
    data = envelope["data"]["failed"]["only"]["data"] if way == "step" else envelope["data"]
    assert (envelope["status"], code(envelope), data) == ("error", "tool_failed", {"fault": 404})
    assert "HTTP 404" in envelope["error"]["message"]


@pytest.mark.parametrize(
    ("name", "answer", "status", "word", "reach_code"),
    [
        ("get", None, 200, "success", None),
        ("get", 404, 424, "error", "tool_failed"),
        ("busy", 404, 200, "error", "tool_failed"),
        ("put", 503, 504, "error", "outcome_unknown"),
        ("put", HANG_UP, 504, "error", "outcome_unknown"),
        ("pay", None, 428, "pending_confirm", "pending_confirm"),
        ("erase", None, 403, "error", "forbidden"),
    ],
)
def test_the_http_door_says_the_same_in_its_status(doors, id, name, answer, status, word, reach_code):
    doors.service.plan(name, id, answer)
    reply = doors.post(f"tools/{name}", {"id": id})
    assert (reply.refusal, reply.json()["status"]) == ((status, reach_code), word)
    assert list(reply.json()) == ["status", "data", "error"]


@pytest.mark.parametrize(
    ("answer", "data"),
    [
        ({"text": "plain words"}, "plain words"),
        ({"status": 204}, None),
        ({"body": gzip.compress(b"[1]"), "headers": {"Content-Encoding": "gzip"}}, [1]),
        ({"body": b"\xff!"}, "\ufffd!"),
    ],
    ids=["text", "empty", "compressed", "binary"],
)
@pytest.mark.parametrize("way", WAYS[:-1])
def test_any_answer_fits_the_envelope(doors, call, id, answer, data):
    doors.service.plan("get", id, web.Response(**answer))
    assert call("get") == success(data)


@pytest.mark.parametrize("name", ["get", "via_get"])
def test_numbers_in_an_answer_stay_exact(doors, id, name):
    numbers = b"[123456789012345678901234567890,0.10000000000000000001]"
    doors.service.plan("get", id, web.Response(body=numbers))
    assert numbers in doors.post(f"tools/{name}", {"id": id}).body


def test_a_redirect_is_not_followed(doors, id):
    doors.service.plan("get", id, web.Response(status=302, headers={"Location": f"/erase/{id}"}))
    assert (code(doors.http("get", {"id": id})), doors.service.called(id)) == ("tool_failed", ["get"])


@pytest.mark.parametrize("body", [b"{", b"[]", b'"id"', b'{"id": "1", "id": "2"}', b"\xff\xfe\xfd", b"[" * 5000])
def test_a_body_that_is_not_one_json_object_is_refused(doors, body):
    assert doors.post("tools/get", body).refusal == (422, "invalid_arguments")
    reply = doors.post("mcp", body)
    assert (reply.status, reply.json()["error"]["code"]) == (400, -32700)


@pytest.mark.parametrize("name", ["gett", "doorless", "inside", "", "get/more", "%2e%2e/api/get"])
def test_only_a_tool_with_a_door_can_be_called(doors, id, name):
    assert doors.post(f"tools/{name}", {"id": id}).refusal == (403, "unmatched")
    assert doors.post("mcp", rpc("tools/call", name=name, arguments={"id": id})).json()["error"]["code"] == -32602
    assert not doors.service.got(id)


def test_a_misspelt_name_gets_the_right_one(doors):
    assert "did you mean signed?" in doors.http("signd", {})["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "tools/get", 403), ("POST", "x", 403), ("GET", "mcp", 405)]
)
def test_there_is_no_other_door(doors, method, path, status):
    assert doors.post(path, None, method=method).status == status


def test_no_header_of_the_callers_goes_on(doors, id):
    doors.http("get", {"id": id}, {"Cookie": "a=b", "Authorization": "Bearer theirs"} | BOSS | session())
    assert not {"Cookie", "Authorization", "Reach-Actor", "Reach-Session"} & set(doors.service.got(id)[0].headers)


# The guards


@every_way
def test_validate_refuses_and_mends(doors, call, id):
    refused = call("get", count="many")
    assert (code(refused), doors.service.got(id)) == ("invalid_arguments", [])
    assert "count" in refused["error"]["message"]
    assert call("get", count="5")["status"] == "success"
    assert doors.sidecar.audit(status="mended", tool_name="get")


@every_way
def test_scopes_go_by_the_actor(doors, call, id):
    assert [code(call("private", who)) for who in ({}, {"Reach-Actor": "guest"}, BOSS)] == [
        "forbidden",
        "forbidden",
        None,
    ]
    assert len(doors.service.got(id)) == 1


@pytest.mark.parametrize(
    ("who", "granted"), [({}, set()), (BOSS, {"private", "erase"}), ({"X-User": "boss"}, {"mine"})]
)
def test_the_mcp_list_has_only_what_the_caller_may_use(doors, who, granted):
    names = {each["name"] for each in doors.post("mcp", rpc("tools/list"), who).json()["result"]["tools"]}
    assert names & {"private", "erase", "mine", "doorless", "inside"} == granted
    assert {"get", "put", "tried", "via_get"} <= names


@pytest.mark.parametrize(("who", "listed"), [({}, False), (BOSS, True)])
def test_the_offered_list_has_only_what_the_caller_may_use(doors, id, who, listed):
    doors.offer("get", {"id": id}, who)
    assert [("private" in seen.tools, "get" in seen.tools) for seen in doors.model.seen] == [(listed, True)] * 2


@every_way
def test_a_routes_identity_is_the_only_one_that_counts(doors, id, way):
    def call(who):
        return code(getattr(doors, way)("mine", {"id": id}, who, *(["named_model"] if way == "offer" else [])))

    assert (call(BOSS), doors.service.got(id)) == ("forbidden", [])
    assert call({"X-User": "boss"}) is None
    assert doors.sidecar.audit(event="result", tool_name="mine", status="ok")[-1]["actor"] == "boss"


@every_way
def test_a_held_call_goes_once_it_is_approved_and_only_once(doors, call, id, way):
    name, who = "costly" if way == "offer" else "pay", session()
    held = call(name, who)
    assert (held["status"], call(name, who)["data"]["id"]) == ("pending_confirm", held["data"]["id"])
    assert not doors.service.got(id)
    approval = doors.decide(id)
    assert (approval["id"], approval["summary"]) == (held["data"]["id"], held["data"]["summary"])
    assert call(name, session())["status"] == "pending_confirm"
    assert call(name, who)["status"] == "success"
    assert call(name, who)["status"] == ("pending_confirm" if way == "offer" else "success")
    assert len(doors.service.got(id)) == 1


@every_way_to_write
def test_a_caller_with_no_session_can_be_approved_too(doors, call, id):
    assert code(call("pay")) == "pending_confirm"
    doors.decide(id)
    assert [code(call("pay")), code(call("pay"))] == [None, "pending_confirm"]
    assert len(doors.service.got(id)) == 1


@every_way
def test_a_declined_call_stays_declined(doors, call, id):
    call("costly", who := session())
    doors.decide(id, "deny")
    assert (code(call("costly", who)), doors.service.got(id)) == ("denied", [])


@every_way_to_write
@pytest.mark.parametrize("header", ["Idempotency-Key", "Reach-Session"])
def test_a_repeated_write_gets_its_first_result(doors, call, id, header):
    first = call("put", who := {header: unique()})
    assert call("put", who) == first == success({"tool": "put", "id": id, "nth": 1})
    assert call("put", {header: unique()})["data"]["nth"] == 2


@every_way_to_write
def test_a_key_with_other_arguments_is_a_conflict(call):
    call("put", key := {"Idempotency-Key": unique()})
    assert code(call("put", key, note="other")) == "idempotency_conflict"


def test_a_write_is_the_same_write_at_every_door(doors, id):
    who = session()
    assert doors.http("put", {"id": id}, who) == doors.mcp("put", {"id": id}, who)
    assert doors.post("tools/put", {"id": id}, who).refusal == (200, "replayed")
    assert len(doors.service.got(id)) == 1


@every_way_to_write
@pytest.mark.parametrize("answer", [503, HANG_UP])
def test_a_write_whose_outcome_is_unknown_is_not_sent_again(doors, call, id, answer):
    doors.service.plan("put", id, answer)
    who = session()
    assert [code(call("put", who)), code(call("put", who))] == ["outcome_unknown"] * 2
    assert len(doors.service.got(id)) == 1


@every_way
def test_the_cache_answers_the_same_actor_until_a_write(doors, call, id):
    assert [call("kept", who)["data"]["nth"] for who in ({}, {}, BOSS, BOSS)] == [1, 1, 2, 2]
    doors.http("put_cached", {"id": unique()})
    assert call("kept")["data"]["nth"] == 3


@every_way
def test_a_read_is_retried_and_only_by_its_own_chain(doors, call, id):
    doors.service.plan("get", id, 503, HANG_UP, None, 503, 503, 503)
    assert call("get")["data"]["nth"] == 3
    assert (code(call("get")), len(doors.service.got(id))) == ("tool_failed", 6)


@every_way
def test_the_breaker_opens(doors, call, id, way):
    doors.service.plan(f"frail_{way}", id, 500, 500)
    assert [code(call(f"frail_{way}")) for _ in range(3)] == ["tool_failed", "tool_failed", "unavailable"]
    assert len(doors.service.got(id)) == 2


@every_way
def test_the_rate_limit_holds(doors, call, id, way):
    assert [code(call(f"scarce_{way}")) for _ in range(3)] == [None, None, "rate_limited"]
    assert len(doors.service.got(id)) == 2


@every_way
@pytest.mark.parametrize("status", [200, 401])
def test_credentials_go_out_and_never_come_back(doors, call, id, status):
    doors.service.plan("signed", id, web.json_response({"echo": f"you sent {SECRET}"}, status=status))
    told = json.dumps(call("signed", {"Authorization": "Bearer theirs"}))
    assert doors.service.got(id)[0].headers.getall("Authorization") == [f"Bearer {SECRET}"]
    assert "you sent" in told
    assert SECRET not in told + doors.sidecar.audit_file.read_text() + doors.sidecar.log()


@every_way
def test_trim_projects_for_a_tool_that_asks_but_never_for_a_step(call, id, way):
    data = call("short")["data"]
    assert (data["id"], "nth" in data) == (id, way == "step")


@every_way
def test_a_call_is_audited_once_with_its_caller_and_without_its_values(doors, call, id, way):
    trace, who = os.urandom(16).hex(), session()
    call("get", who | BOSS | {"traceparent": f"00-{trace}-0123456789abcdef-01"})
    [line] = doors.sidecar.audit(event="result", tool_name="get", trace_id=trace)
    assert (line["status"], line["session_id"], line["actor"]) == ("ok", who["Reach-Session"], "boss")
    assert line["params_hash"]
    assert id not in doors.sidecar.audit_file.read_text()
    if way == "step":
        [run] = doors.sidecar.audit(event="result", tool_name="via_get", trace_id=trace)
        assert (line["details"]["parent_id"], run["route"]) == (run["id"], "_workflow")


@every_way_to_write
def test_a_write_is_audited_before_it_is_sent(doors, call):
    call("put", who := session())
    lines = doors.sidecar.audit(at_least=2, tool_name="put", session_id=who["Reach-Session"])
    assert [line["status"] for line in lines] == ["sending", "ok"]


@every_way
def test_in_shadow_guards_report_and_stop_nothing(doors, call):
    assert call("tried", who := session())["status"] == "success"
    for verdict in ("forbidden", "pending_confirm"):
        assert doors.sidecar.audit(code=verdict, shadow=True, tool_name="tried", session_id=who["Reach-Session"])


@pytest.mark.parametrize("way", WAYS[:3])
def test_in_shadow_a_repeat_is_reported_and_sent(doors, call):
    who = session()
    assert [call("put_tried", who)["data"]["nth"] for _ in range(2)] == [1, 2]
    assert doors.sidecar.audit(status="repeat", shadow=True, session_id=who["Reach-Session"])


@every_way
def test_a_read_times_out(doors, call, id):
    hold = doors.service.hold("slow", id)
    assert code(call("slow")) == "timeout"
    hold.set()


@every_way_to_write
def test_the_repeat_of_a_write_that_timed_out_gets_its_true_result(doors, call, id):
    hold, who = doors.service.hold("put_slowly", id), session()
    assert code(call("put_slowly", who)) == "outcome_unknown"
    hold.set()
    assert doors.sidecar.audit(event="late", session_id=who["Reach-Session"])
    assert call("put_slowly", who) == success({"tool": "put_slowly", "id": id, "nth": 1})


@pytest.mark.parametrize("headers", [{}, {"Accept": "text/event-stream"}], ids=["whole", "events"])
def test_a_write_runs_to_its_end_when_its_caller_leaves(doors, id, headers):
    hold, who = doors.service.hold("put", id), session()
    with doors.begin("put", {"id": id}, who | headers):
        hold.reached()
    hold.set()
    assert doors.http("put", {"id": id}, who)["data"]["nth"] == 1


@pytest.mark.parametrize("name", ["erase", "via_erase"])
def test_a_call_at_a_door_is_linked_to_the_models_call_behind_it(doors, id, name):
    doors.model.play([Use(name, {"id": id})])
    tools = [{"type": "function", "function": {"name": name, "parameters": TAKES_ID}}]
    question = {"model": "scripted", "messages": [{"role": "user", "content": id}], "tools": tools}
    wire.send(f"{doors.sidecar.url}/model/v1/chat/completions", question, wire.JSON | BOSS)
    assert [code(doors.http(name, {"id": id})) for _ in range(2)] == [None, None]
    assert len(doors.service.got(id)) == 1


# MCP


@both_generations
async def test_the_real_mcp_client_lists_and_calls(doors, id, version):
    async with mcp_client(f"{doors.sidecar.url}/_reach/mcp", version, session()) as client:
        listed = {each.name: each for each in (await client.list_tools()).tools}
        assert (listed["put"].description, listed["put"].input_schema) == ("About put.", TAKES_ID)
        assert [listed[name].annotations.read_only_hint for name in ("get", "put", "via_put")] == [True, False, False]
        found = await client.call_tool("get", {"id": id})
        assert (found.is_error, found.structured_content) == (False, success({"tool": "get", "id": id, "nth": 1}))
        held = await client.call_tool("pay", {"id": id})
        assert (held.is_error, json.loads(held.content[0].text)["status"]) == (True, "pending_confirm")
        doors.decide(id)
        assert not (await client.call_tool("pay", {"id": id})).is_error
    assert doors.service.called(id) == ["get", "pay"]


@both_generations
async def test_the_real_mcp_client_gets_progress_and_protocol_errors(doors, id, version):
    from mcp import MCPError

    heard = []

    async def listen(step, total, message):
        heard.append((step, message))

    async with mcp_client(f"{doors.sidecar.url}/_reach/mcp", version) as client:
        found = await client.call_tool("via_get", {"id": id}, progress_callback=listen)
        with pytest.raises(MCPError, match="no tool called"):
            await client.call_tool("gett", {})
    assert (found.structured_content["data"]["only"]["id"], heard) == (id, [(1, "only is done (1 of 1)")])


@pytest.mark.parametrize(
    ("message", "status", "error"),
    [
        (rpc("ping"), 200, None),
        (rpc("resources/list"), 200, -32601),
        (rpc("tools/call") | {"params": 5}, 200, -32602),
        ({"jsonrpc": "2.0", "method": "notifications/initialized"}, 202, None),
    ],
)
def test_other_mcp_messages_get_the_protocols_answer(doors, message, status, error):
    reply = doors.post("mcp", message)
    assert (reply.status, json.loads(reply.body or "{}").get("error", {}).get("code")) == (status, error)


@pytest.mark.parametrize("arguments", [[], "id", 5])
def test_mcp_arguments_that_are_no_object_are_refused(doors, arguments):
    assert code(doors.mcp("via_get", arguments)) == "invalid_arguments"


# Who can reach a door


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "pages.example"},
    ],
    ids=lambda headers: " ".join(*headers.items()),
)
def test_a_web_page_is_refused(doors, id, headers):
    for path, body in {"tools/put": {"id": id}, "mcp": rpc("tools/call", name="put", arguments={"id": id})}.items():
        assert doors.post(path, body, headers).refusal == (403, "forbidden")
    assert not doors.service.got(id)


@pytest.fixture(scope="module")
def closed():
    """A sidecar that denies whatever is unmatched or undeclared."""

    def policy(service, model):
        routes = wire.route("api", "http", service, undeclared="deny"), wire.route("model", "llm", model)
        return wire.policy(*routes, tools=with_steps({"get": tool("get", offer=True)}), unmatched="deny")

    with doors_for(policy) as started:
        yield started


@every_way
def test_the_doors_are_open_where_all_else_is_denied(closed, id, way):
    assert getattr(closed, way)("get", {"id": id})["status"] == "success"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_client_with_proxy_variables_reaches_the_door(closed, id, host):
    script = "import sys, httpx; r = httpx.post(sys.argv[1], json={'id': sys.argv[2]}); print(r.text)"
    url = f"{closed.sidecar.url.replace('127.0.0.1', host)}/_reach/tools/get"
    env = os.environ | {"HTTP_PROXY": closed.sidecar.url, "HTTPS_PROXY": closed.sidecar.url}
    printed = subprocess.run([sys.executable, "-c", script, url, id], env=env, capture_output=True, check=True).stdout
    assert json.loads(printed)["data"]["id"] == id
    assert wire.send(url, {"id": id}, proxy=closed.sidecar.url).json()["data"]["nth"] == 2


def test_another_servers_path_is_no_door(doors, serve):
    async def theirs(_):
        return web.Response(text="theirs")

    assert wire.send(f"{serve(theirs).url}/_reach/tools/get", {"id": "1"}, proxy=doors.sidecar.url).body == b"theirs"


def test_a_reload_opens_and_closes_doors(reach, running, id):
    api = wire.route("api", "http", running(Service()).url)
    doors = Doors(reach(wire.policy(api, tools={"old": tool("old")})))
    assert doors.sidecar.reload(wire.policy(api, tools={"new": tool("new")}))
    assert [code(doors.http(name, {"id": id})) for name in ("old", "new")] == ["unmatched", None]
    assert [each["name"] for each in doors.post("mcp", rpc("tools/list")).json()["result"]["tools"]] == ["new"]
