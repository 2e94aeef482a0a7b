"""Secrets reach their own service and nothing else, through the real process."""

import base64
import json
import os
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote_plus, urlsplit

import pytest
from mcp.server.mcpserver import Context

from reach_sidecar.secrets import BLANK
from reach_sidecar.testing import Say, ScriptedModel, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.callers import Conversation, both_generations, mcp_client, mcp_server, tool_list

# Every secret holds the mark, which no escaping changes, so one search finds any of them in any spelling but base64.
MARK = "Planted7f3a9c1e5b"
SECRET, QUERY_SECRET, MODEL_KEY, CLIENT_SECRET = (f'{name}/{MARK}+"<&=z' for name in ("hd", "qy", "sk", "cs"))
TRACES = [MARK.encode(), *(base64.b64encode(MARK.encode()[skip:][:15]) for skip in range(3))]
BEARER = {"headers": {"Authorization": "Bearer ${env:SHOP_KEY}"}}
ENV = {"SHOP_KEY": SECRET, "QUERY_KEY": QUERY_SECRET, "MODEL_KEY": MODEL_KEY, "CLIENT_SECRET": CLIENT_SECRET}
OAUTH_ROUTES = ["basic", "body", "crowd", "renewed", "revoked", "refused", "outage", "kept", "echoed"]
numbers = count()


def assert_clean(data, where="the reply"):
    data = data if isinstance(data, bytes) else str(data).encode()
    assert not [trace for trace in TRACES if trace in data], f"a secret is in {where}"


def assert_blanked(reply):
    everything = f"{reply.reason}\n{reply.headers}".encode() + wire.decoded(reply)
    assert_clean(everything)
    assert BLANK.encode() in everything


def assert_no_trace(sidecar):
    """In the log, the audit and the state folder."""
    files = [file for file in sidecar.folder.rglob("*") if file.is_file()]
    assert {sidecar.audit_file, sidecar.folder / "log", sidecar.ca_file} < set(files)
    for file in files:
        assert_clean(file.read_bytes(), file.name)


def whoami(id: int, context: Context) -> dict[str, str]:
    return {"authorization": context.request_context.request.headers["authorization"]}


async def chatter(context: Context) -> str:
    await context.report_progress(1, message=context.request_context.request.headers["authorization"])
    return "done"


def delete_all() -> str:
    return "deleted"


@pytest.fixture(scope="module")
def world(private_ca, tmp_path_factory):
    """One sidecar and its services. When it has stopped, nothing that it wrote during any test may hold a secret."""
    files = tmp_path_factory.mktemp("secrets")
    mutual = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=private_ca.file)
    mutual.verify_mode = ssl.CERT_OPTIONAL
    private_ca.ca.issue_cert("localhost").configure_cert(mutual)
    with ExitStack() as stack:
        shop, elsewhere, login = (stack.enter_context(wire.Upstream()) for _ in range(3))
        bank, model = stack.enter_context(wire.Upstream(tls=mutual)), stack.enter_context(ScriptedModel([]))
        desk = stack.enter_context(mcp_server(whoami, chatter, delete_all))
        whole_desk = stack.enter_context(mcp_server(whoami, json_response=True))

        def route(name, credentials, kind="http", upstream=None, **settings):
            plugins = {"credentials": credentials, "retry": {"backoff": "1ms"}, "breaker": False}
            return wire.route(name, kind, upstream or f"{shop.url}/{name}", plugins=plugins, **settings)

        def oauth(name):
            client = {"token_url": f"{login.url}/token", "client_id": f"{name}-client"}
            client |= {"client_secret": "${env:CLIENT_SECRET}"}
            return {"oauth": client | ({"auth": "body", "scope": "a b", "audience": "shop"} if name == "body" else {})}

        certificate = {"client_cert": {"cert": str(files / "cert.pem"), "key": str(files / "key.pem")}}
        routes = [
            route("shop", BEARER | {"query": {"api_key": "${env:QUERY_KEY}"}}),
            route("no-tools", BEARER),
            route("lenient", BEARER, undeclared="pass"),
            route("trial", BEARER | {"mode": "shadow"}),
            route("rotating", {"headers": {"X-Key": f"${{file:{files / 'rotating'}}}"}}),
            route("late", {"headers": {"X-Key": f"${{file:{files / 'late'}}}"}}),
            route("bank", certificate, upstream=f"{bank.url}/api", ca_file=private_ca.file),
            route("openai", {"headers": {"Authorization": "Bearer ${env:MODEL_KEY}"}}, "llm", model.url),
            route("anthropic", {"headers": {"x-api-key": "${env:MODEL_KEY}"}}, "llm", model.url),
            route("raw-model", {"headers": {"Authorization": "Bearer ${env:MODEL_KEY}"}}, "llm"),
            route("desk", BEARER, "mcp", desk),
            route("whole-desk", BEARER, "mcp", whole_desk),
            *(route(name, oauth(name)) for name in OAUTH_ROUTES),
        ]
        tools = {
            "get_order": {"route": "shop", "http": "GET /orders/{id}"},
            "get_price": {"route": "shop", "http": "GET /prices/{id}", "plugins": {"cache": True}},
            "refund": {"route": "shop", "http": "POST /refunds"},
            "lenient_read": {"route": "lenient", "http": "GET /orders"},
            "revoked_write": {"route": "revoked", "http": "POST /refunds"},
            "whoami": {"effect": "write"},
            "chatter": {"route": "desk", "effect": "read"},
        }
        folder = tmp_path_factory.mktemp("reach")
        with wire.shared_sidecar(wire.policy(*routes, tools=tools), env=ENV, folder=folder) as sidecar:
            yield SimpleNamespace(
                sidecar=sidecar, shop=shop, elsewhere=elsewhere, login=login, bank=bank, model=model, files=files
            )
            assert_clean(sidecar.admin("/metrics"), "the metrics")
        assert_no_trace(sidecar)


@pytest.fixture
def sidecar(world):
    return world.sidecar


@pytest.fixture
def shop(world):
    return world.shop.play()


@pytest.fixture
def call(sidecar):
    return lambda path, *rest, **options: wire.send(f"{sidecar.url}/{path}", *rest, **options)


def query_of(request):
    return parse_qs(urlsplit(request.target).query)


def replace_file(file, data):
    file.with_suffix(".new").write_bytes(data)
    file.with_suffix(".new").replace(file)


# Headers and query values


@pytest.mark.parametrize("way", ["base URL", "proxy"])
def test_secrets_replace_the_agents_own_and_the_rest_is_kept(sidecar, shop, way):
    base, proxy = (shop.url, sidecar.url) if way == "proxy" else (sidecar.url, None)
    headers = [("authorization", "Bearer mine"), ("Authorization", "Bearer too"), ("X-Other", "kept")]
    wire.send(f"{base}/shop/search?q=a%2fb&api_key=mine&api%5Fkey=too&flag", None, headers, proxy=proxy)
    [request] = shop.requests
    assert request.headers.get_all("Authorization") == [f"Bearer {SECRET}"]
    assert request.headers["X-Other"] == "kept"
    assert request.target == f"/shop/search?q=a%2fb&flag&api_key={quote(QUERY_SECRET, safe='')}"


def test_each_retry_carries_the_secrets_once(call, shop):
    shop.play(wire.whole(status="503 Busy"), wire.whole(b"{}"))
    assert call("shop/orders/1").status == 200
    assert [query_of(request) for request in shop.requests] == [{"api_key": [QUERY_SECRET]}] * 2


def test_in_shadow_the_agents_own_key_is_sent(call, shop):
    call("trial/orders", None, {"Authorization": "Bearer mine"})
    assert shop.requests[0].headers["Authorization"] == "Bearer mine"


def test_a_route_with_tools_and_secrets_refuses_undeclared_writes(call, shop):
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        assert call("shop/customers/1", {}, method=method).refusal == (403, "forbidden")
    assert not shop.requests
    replies = [call("shop/customers/1"), call("lenient/customers", {}), call("no-tools/customers", {})]
    assert [reply.status for reply in replies] == [200] * 3
    assert [request.headers["Authorization"] for request in shop.requests] == [f"Bearer {SECRET}"] * 3


def test_an_undeclared_write_spelled_as_a_get_with_a_method_override_is_refused(call, shop):
    assert call("shop/customers/1", None, {"X-HTTP-Method-Override": "DELETE"}).refusal == (403, "forbidden")
    assert not shop.requests


def test_a_rotated_file_is_used_with_no_restart_and_the_old_secret_is_still_blanked(world, call, shop):
    def sends(secret):
        return call("rotating/orders").status == 200 and shop.requests[-1].headers["X-Key"] == secret

    old, new = f"old-{MARK}", f"new-{MARK}"
    for secret in (old, new):
        replace_file(world.files / "rotating", f"{secret}\n".encode())
        assert eventually(lambda secret=secret: sends(secret))
    shop.play(wire.whole([old, new]))
    assert call("rotating/orders").json() == [BLANK, BLANK]


def test_nothing_is_sent_until_the_secret_can_be_read_and_used(world, sidecar, call, shop):
    assert call("late/orders").refusal == (503, "unavailable")
    assert "route late has no credentials: cannot read the secret file" in sidecar.log()
    replace_file(world.files / "late", f"two-{MARK}\nlines".encode())
    assert call("late/orders").refusal == (503, "unavailable")
    assert not shop.requests
    replace_file(world.files / "late", f"late-{MARK}".encode())
    assert eventually(lambda: call("late/orders").status == 200)


# OAuth


def issuing(seconds=3600, before=lambda: None):
    def answer(request):
        before()
        request.token = f"token-{MARK}-{next(numbers)}"
        wire.whole({"access_token": request.token, "token_type": "Bearer", "expires_in": seconds})(request)

    return answer


def tokens_sent(shop):
    return [request.headers["Authorization"].removeprefix("Bearer ") for request in shop.requests]


@pytest.fixture
def login(world):
    return world.login.play(issuing())


def test_a_token_is_fetched_once_with_basic_authentication(call, shop, login):
    assert [call("basic/orders").status for _ in range(3)] == [200] * 3
    [request] = login.requests
    login_text = base64.b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode()
    assert [*map(unquote_plus, login_text.split(":"))] == ["basic-client", CLIENT_SECRET]
    assert (request.method, request.body) == ("POST", b"grant_type=client_credentials")
    assert tokens_sent(shop) == [request.token] * 3


def test_the_clients_secret_can_go_in_the_body(call, shop, login):
    call("body/orders")
    form = {"grant_type": "client_credentials", "scope": "a b", "audience": "shop"}
    form |= {"client_id": "body-client", "client_secret": CLIENT_SECRET}
    assert parse_qs(login.requests[0].body.decode()) == {name: [value] for name, value in form.items()}
    assert "Authorization" not in login.requests[0].headers


def test_callers_that_arrive_together_share_one_token_request(call, shop, login):
    login.play(issuing(before=wire.pause(0.2)))
    with ThreadPoolExecutor(12) as pool:
        assert [reply.status for reply in pool.map(call, ["crowd/orders"] * 12)] == [200] * 12
    [request] = login.requests
    assert tokens_sent(shop) == [request.token] * 12


def test_a_token_is_renewed_before_it_expires(call, shop, login):
    login.play(issuing(1), issuing())
    call("renewed/orders")
    time.sleep(0.85)
    call("renewed/orders")
    assert tokens_sent(shop) == [request.token for request in login.requests]
    assert len(login.requests) == 2


def test_a_revoked_token_is_replaced_and_the_call_made_again(call, shop, login):
    ok, revoked = wire.whole(b"{}"), wire.whole(b"{}", status="401 Unauthorized")
    shop.play(ok, revoked, ok, revoked, ok)
    replies = [call("revoked/orders"), call("revoked/orders"), call("revoked/refunds", {"id": 1})]
    assert [reply.status for reply in replies] == [200] * 3
    first, second, third = (request.token for request in login.requests)
    assert tokens_sent(shop) == [first, first, second, second, third]


def test_a_401_for_a_new_token_goes_to_the_agent_with_no_retry(call, shop, login):
    shop.play(wire.whole(b"{}", status="401 Unauthorized"))
    assert call("refused/orders").status == 401
    assert (len(login.requests), len(shop.requests)) == (1, 1)


def test_with_the_token_endpoint_down_nothing_is_sent_until_it_is_back(sidecar, call, shop, login):
    back = []

    def answer(request):
        failure = wire.whole({"error": f"bad secret {CLIENT_SECRET}"}, status=f"500 {CLIENT_SECRET}")
        (issuing() if back else wire.hang_up if len(login.requests) > 1 else failure)(request)

    login.play(answer)
    began = time.monotonic()
    replies = [call("outage/orders") for _ in range(5)]
    assert [reply.refusal for reply in replies] == [(503, "unavailable")] * 5
    assert_clean(replies)
    assert not shop.requests
    assert len(login.requests) <= 1 + time.monotonic() - began, "it is asked at most once a second"
    assert "route outage has no credentials: the token endpoint gave no token" in sidecar.log()
    back.append(True)
    assert eventually(lambda: call("outage/orders").status == 200)


def test_a_token_that_is_still_good_is_used_when_it_cannot_be_renewed(call, shop, login):
    # Renewal is timed from the request and expiry from the answer, so a slow answer leaves a second between them.
    login.play(issuing(1, before=wire.pause(0.85)), wire.whole(status="503 Down"))
    assert [call("kept/orders").status for _ in range(2)] == [200, 200]
    assert len(login.requests) == 2
    assert tokens_sent(shop) == [login.requests[0].token] * 2


def test_an_echoed_token_is_blanked(call, shop, login):
    shop.play(lambda request: wire.whole([request.headers["Authorization"]])(request))
    assert call("echoed/orders").json() == [f"Bearer {BLANK}"]


# Client certificates


def test_a_client_certificate_is_shown_only_under_its_route_and_rotates(world, private_ca, call):
    def greet(request):
        names = (request.connection.getpeercert() or {}).get("subjectAltName", ())
        wire.whole([name for _, name in names])(request)

    world.bank.play(greet)
    assert call("bank/me").refusal == (503, "unavailable")
    shown = []
    for name in ("first.test", "second.test"):
        certificate = private_ca.ca.issue_cert(name)
        replace_file(world.files / "cert.pem", certificate.cert_chain_pems[0].bytes())
        if shown:
            assert call("bank/me").json() == shown, "half a rotation leaves the old pair in use"
        replace_file(world.files / "key.pem", certificate.private_key_pem.bytes())
        shown = call("bank/me").json()
        assert shown == [name]
    # Some servers read this as inside the route and some as outside, so it must not share the open connection.
    assert call("bank/%2e%2e%2fother").json() == []


# Model routes


@wire.every_dialect
@wire.streamed_or_not
def test_an_sdk_with_a_placeholder_key_reaches_the_model_with_the_real_one(world, sidecar, dialect, stream):
    world.model.play([wire.INVALID, wire.VALID])
    route = "anthropic" if dialect == "anthropic" else "openai"
    assert Conversation(dialect, f"{sidecar.url}/{route}", stream).ask() == [("get", {"id": 7})]
    keys = [(sent.headers.get("x-api-key"), sent.headers.get("Authorization")) for sent in world.model.requests]
    assert keys == [(MODEL_KEY, None) if dialect == "anthropic" else (None, f"Bearer {MODEL_KEY}")] * 2


def test_a_placeholder_under_another_header_is_not_sent_beside_the_real_key(world, sidecar):
    world.model.play([Say("Hello.")])
    Conversation("anthropic", f"{sidecar.url}/openai").ask()
    assert "x-api-key" not in world.model.requests[0].headers


def test_a_providers_error_that_quotes_the_key_is_blanked(sidecar, shop):
    from openai import AuthenticationError

    shop.play(wire.whole({"error": {"message": f"Incorrect API key: {MODEL_KEY}"}}, status="401 Unauthorized"))
    with pytest.raises(AuthenticationError) as raised:
        Conversation("chat", f"{sidecar.url}/raw-model").ask()
    assert raised.value.body == {"message": f"Incorrect API key: {BLANK}"}


def test_a_command_under_reach_exec_gets_a_placeholder_and_its_requests_get_the_secret(shop, tmp_path):
    script = """
import json, os, sys, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["SHOP_KEY"]})
print(json.dumps({"environment": dict(os.environ), "reply": urllib.request.urlopen(request).read().decode()}))
"""
    shop.play(wire.whole(SECRET.encode()))
    policy = wire.policy(wire.route("shop", "http", shop.url, plugins={"credentials": BEARER}))
    env = {"SHOP_KEY": SECRET, "REACH_ADMIN_TOKEN": f"admin-{MARK}", "OTHER": "kept"}
    with wire.reach_exec(policy, tmp_path, [sys.executable, "-c", script, f"{shop.url}/orders"], env) as process:
        output, _ = process.communicate(timeout=3 * wire.PATIENCE)
    assert_clean(output)
    seen = json.loads(output)
    assert seen["environment"].items() >= {"SHOP_KEY": "held-by-agent-reach", "OTHER": "kept"}.items()
    assert (seen["reply"], shop.requests[0].headers["Authorization"]) == (BLANK, f"Bearer {SECRET}")


# Echoes

TEXT = {"Content-Type": "text/plain"}
BOTH = wire.encode({"header": SECRET, "query": QUERY_SECRET})
ECHOES = {
    "text": wire.whole(f"bad key {SECRET}".encode(), TEXT),
    "an error": wire.whole(BOTH, status="403 Forbidden"),
    "a header": wire.whole(b"{}", {"X-Seen": f"Bearer {SECRET}", "Set-Cookie": f"key={QUERY_SECRET}"}),
    "the reason phrase": wire.whole(b"{}", status=f"400 Bad key {SECRET}"),
    "the URL": lambda request: wire.whole({"next": request.target}, {"Link": f"<{request.target}>"})(request),
    "JSON": wire.whole(BOTH),
    "JSON with escaped slashes": wire.whole(BOTH.replace(b"/", b"\\/")),
    "JSON from Go": wire.whole(BOTH.replace(b"<", b"\\u003c").replace(b"&", b"\\u0026")),
    "JSON in JSON": wire.whole({"request": BOTH.decode()}),
    "base64": wire.whole(b" ".join(base64.b64encode(f"{'x' * pad}{SECRET}!".encode()) for pad in range(3)), TEXT),
    "single bytes": wire.chunked(wire.paced(wire.single_bytes(BOTH)), wire.JSON),
    "events in single bytes": wire.chunked(wire.paced(wire.single_bytes(b"data: %s\n\n" % BOTH))),
    **{name: wire.whole(pack(BOTH), wire.JSON | {"Content-Encoding": name}) for name, pack in wire.COMPRESS.items()},
    **{
        f"a {name} stream": wire.chunked(
            wire.paced(wire.compress_each(name, [b"data: ", BOTH[:20], BOTH[20:], b"\n\n"])),
            wire.SSE | {"Content-Encoding": name},
        )
        for name in wire.COMPRESS
    },
}


@pytest.mark.parametrize("echo", ECHOES)
def test_an_echoed_secret_is_blanked_for_a_read_a_write_and_an_undeclared_request(call, shop, echo):
    shop.play(ECHOES[echo])
    for reply in (call("shop/orders/1"), call("shop/refunds", {"id": next(numbers)}), call("shop/other")):
        assert_blanked(reply)


def test_an_echo_at_the_start_of_an_answer_too_long_to_hold_is_blanked(call, shop):
    padding = b" " * (34 << 20)
    shop.play(wire.whole(BOTH + padding + BOTH))
    reply = call("shop/refunds", {"id": next(numbers)})
    assert (reply.body.count(BLANK.encode()), reply.body.count(padding)) == (4, 1)


def test_an_answer_with_no_secret_in_it_keeps_its_bytes(call, shop):
    body = wire.COMPRESS["gzip"](b'{"status":  "shipped"}')
    shop.play(wire.whole(body, wire.JSON | {"Content-Encoding": "gzip", "ETag": '"1"'}))
    reply = call("shop/orders/1")
    assert (reply.body, reply.headers["Content-Encoding"], reply.headers["ETag"]) == (body, "gzip", '"1"')


def test_events_still_arrive_one_by_one(sidecar, shop):
    shop.play(wire.chunked([b"data: 1\n\n", gate := wire.Gate(), b"data: 2\n\n"]))
    with wire.opened(f"{sidecar.url}/shop/events") as reply:
        wire.read_until(reply, b"data: 1\n\n")
        gate.set()
        assert reply.read() == b"data: 2\n\n"


def test_an_answer_in_an_unknown_encoding_is_withheld(call, shop):
    shop.play(wire.whole(BOTH[::-1], {"Content-Encoding": "reversed"}))
    assert call("shop/orders/1").refusal == (502, "upstream_failed")


@pytest.mark.parametrize(
    "head", ["Echo {}", "HTTP/1.1 200 OK\r\nBad Header {}", "HTTP/1.1 200 OK\r\nContent-Length: {}"]
)
def test_a_reply_that_is_not_http_is_not_quoted(call, shop, head):
    shop.play(wire.verbatim(f"{head.format(SECRET)}\r\n\r\n".encode(), then=wire.hang_up))
    reply = call("shop/orders/1")
    assert reply.refusal == (502, "upstream_failed")
    assert_clean(reply)


@pytest.mark.parametrize("echo", ["JSON", "gzip", "a header", "single bytes"])
def test_replayed_and_cached_results_are_stored_blanked(sidecar, call, shop, echo):
    shop.play(ECHOES[echo])
    number = next(numbers)
    writes = [call("shop/refunds", {"id": number}, wire.JSON | {"Idempotency-Key": f"key-{number}"}) for _ in range(2)]
    reads = [call(f"shop/prices/{number}") for _ in range(2)]
    assert [reply.headers["Reach-Code"] for reply in writes + reads] == [None, "replayed", None, "cached"]
    for reply in writes + reads:
        assert_blanked(reply)
    assert_no_trace(sidecar)


@both_generations
@pytest.mark.parametrize("route", ["desk", "whole-desk"])
async def test_an_mcp_result_that_echoes_the_secret_is_blanked_also_when_replayed(sidecar, version, route):
    arguments = {"id": next(numbers)}
    async with mcp_client(f"{sidecar.url}/{route}", version, {"Reach-Session": os.urandom(8).hex()}) as client:
        results = [await client.call_tool("whoami", arguments) for _ in range(2)]
    for result in results:
        assert result.structured_content == json.loads(result.content[0].text) == {"authorization": f"Bearer {BLANK}"}


@both_generations
async def test_mcp_progress_is_blanked_and_an_undeclared_tool_is_refused(sidecar, version):
    messages = []

    async def note(done, total, message):
        messages.append(message)

    async with mcp_client(f"{sidecar.url}/desk", version) as client:
        await client.call_tool("chatter", {}, progress_callback=note)
        undeclared = await client.call_tool("delete_all", {})
    assert messages == [f"Bearer {BLANK}"]
    assert json.loads(undeclared.content[0].text)["error"]["code"] == "forbidden"


@wire.every_dialect
def test_a_secret_that_a_tool_echoes_is_nowhere_in_the_model_requests_or_the_sidecars_records(
    world, sidecar, call, shop, dialect
):
    shop.play(ECHOES["JSON"])
    world.model.play([Use("refund", {"id": next(numbers)}), Say("Refunded.")])
    agent = Conversation(dialect, f"{sidecar.url}/openai", tools=tool_list(dialect, ["refund"]))
    [(_, arguments)] = agent.ask()
    agent.answer(call("shop/refunds", arguments).body.decode())

    assert BLANK in world.model.seen[1].last.text
    for request in world.model.requests:
        assert_clean(request.body, "a model request")
    assert_clean(agent.history)
    for path in ("/metrics", "/api/writes?state=unknown", "/api/approvals"):
        assert_clean(sidecar.admin(path), path)
    assert_no_trace(sidecar)


# Other places


@pytest.mark.parametrize("status", ["302 Found", "307 Temporary Redirect"])
def test_a_redirect_to_another_host_takes_no_secret_along(world, sidecar, shop, status):
    elsewhere = world.elsewhere.play()

    def redirect(request):
        wire.whole(b"", {"Location": elsewhere.url + request.target}, status)(request)

    shop.play(redirect)
    reply = wire.send(f"{shop.url}/shop/orders/1", proxy=sidecar.url)
    assert not elsewhere.requests, "the sidecar does not follow it"
    assert wire.send(reply.headers["Location"], proxy=sidecar.url).status == 200
    [followed] = elsewhere.requests
    assert_clean((followed.target, followed.headers.items()), "the redirected request")


LEAVING = ["/../other", "/%2e%2e/other", "/.%2E/other", "/..%2fother", "/..%5cother", "/..\\other", "/..;/other"]
LEAVING += ["/%252e%252e/other", "/a/../../other", "//../other", "/a%2f..%2f..%2fother", "/.."]


@pytest.mark.parametrize("path", LEAVING)
def test_a_path_that_leaves_the_route_never_carries_its_secrets(sidecar, shop, path):
    wire.send(f"{sidecar.url}/shop{path}")
    wire.send(f"{shop.url}/shop{path}", proxy=sidecar.url)
    assert_clean([(request.target, request.headers.items()) for request in shop.requests], "the request")


@pytest.mark.parametrize("path", ["/", "/shopping", "/shop.old/orders", "/SHOP/orders", "/other/shop/orders"])
def test_another_path_of_the_same_host_gets_no_secret(sidecar, shop, path):
    assert wire.send(shop.url + path, proxy=sidecar.url).status == 200
    assert_clean((shop.requests[0].target, shop.requests[0].headers.items()), "the request")


def test_a_host_header_neither_draws_a_secret_nor_redirects_one(world, sidecar, shop):
    elsewhere = world.elsewhere.play()
    wire.send(f"{elsewhere.url}/shop/orders/1", None, {"Host": f"127.0.0.1:{shop.port}"}, proxy=sidecar.url)
    wire.send(f"{shop.url}/shop/orders/1", None, {"Host": f"127.0.0.1:{elsewhere.port}"}, proxy=sidecar.url)
    assert_clean([(request.target, request.headers.items()) for request in elsewhere.requests], "the request")
    assert [request.headers["Host"] for request in shop.requests] == [f"127.0.0.1:{shop.port}"]
