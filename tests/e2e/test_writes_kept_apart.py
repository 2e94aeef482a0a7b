"""Writes that look alike and are not, and must each reach the downstream."""

import asyncio

import httpx
import jwt
import pytest
from aiohttp import web

from reach_sidecar.testing.process import eventually

SESSION = {"Reach-Session": "s"}


async def ok(received):
    return web.json_response({"jsonrpc": "2.0", "id": 1, "result": {"content": []}})


@pytest.fixture
def shop(reach, serve):
    def start(handler=ok, tool=None, **route):
        api = serve(handler)
        tools = {"order": {"route": "api", "http": "POST /orders", **(tool or {})}}
        tools["look"] = {"route": "api", "http": "GET /orders"}
        sidecar = reach({"version": 1, "routes": [{"name": "api", "upstream": api.url, **route}], "tools": tools})
        return api, sidecar.url + "/api/orders"

    return start


def test_a_write_that_is_redirected_is_sent_again_where_it_was_told(shop):
    async def wants_a_slash(received):
        return web.Response(status=201 if received.target.endswith("/") else 307, headers={"Location": "orders/"})

    _, url = shop(wants_a_slash)
    assert httpx.post(url, json={}, headers=SESSION, follow_redirects=True).status_code == 201


def test_an_argument_in_a_header_tells_two_writes_apart(shop):
    api, url = shop(tool={"link": {"order": "headers.x-order"}})
    for order in "ABB":
        httpx.post(url, headers=SESSION | {"X-Order": order})
    assert [request.headers["X-Order"] for request in api.requests] == ["A", "B"]


def bearer(subject, issued):
    return {"Authorization": "Bearer " + jwt.encode({"sub": subject, "iat": issued}, "k" * 32)}


@pytest.mark.parametrize(
    "callers",
    [[{"X-Tenant-Id": name} for name in "abb"], [bearer("a", 1), bearer("b", 1), bearer("b", 2)]],
    ids=["tenants", "subjects of rotating tokens"],
)
def test_one_key_from_two_callers_is_two_writes(shop, callers):
    _, url = shop()
    replies = [httpx.post(url, json={}, headers=caller | {"Idempotency-Key": "1"}) for caller in callers]
    assert [reply.headers.get("Reach-Code") for reply in replies] == [None, None, "replayed"]


def test_an_undeclared_write_of_the_session_comes_between(shop):
    api, url = shop()
    for method in ("POST", "DELETE", "POST", "POST"):
        httpx.request(method, url, headers=SESSION)
    assert [request.method for request in api.requests] == ["POST", "DELETE", "POST"]


def test_one_mcp_call_to_two_places_is_two_writes(reach, serve):
    servers = {"a": serve(ok), "b": serve(ok)}
    routes = [{"name": name, "kind": "mcp", "upstream": server.url} for name, server in servers.items()]
    sidecar = reach({"version": 1, "routes": routes, "tools": {"deploy": {"effect": "write"}}})
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "deploy", "arguments": {}}}
    for place in ("a", "b", "b?project=prod", "b?project=prod"):
        httpx.post(f"{sidecar.url}/{place}", json=call, headers=SESSION)
    assert [len(server.requests) for server in servers.values()] == [1, 2]


def test_one_attempts_late_refusal_does_not_give_the_write_a_new_key(shop):
    statuses, answered = [429], []

    async def slow(received):
        status = statuses.pop() if statuses else 201
        await asyncio.sleep(0.4)
        answered.append(status)
        return web.Response(status=status)

    retry = {"retry": {"attempts": 2, "backoff": "1ms"}}
    api, url = shop(slow, timeout="50ms", honours_idempotency_key=True, plugins=retry)
    httpx.post(url, json={}, headers=SESSION)
    assert eventually(lambda: len(answered) == 2)
    assert eventually(lambda: httpx.post(url, json={}, headers=SESSION) and len(api.requests) > 2)
    assert len({request.headers["Idempotency-Key"] for request in api.requests}) == 1


def test_one_broken_endpoint_does_not_cut_off_a_tool_that_works(shop):
    async def reads_fail(received):
        return web.Response(status=500 if received.method == "GET" else 201)

    _, url = shop(reads_fail, plugins={"retry": False})
    assert httpx.post(url, json={"n": 1}).status_code == 201
    assert [httpx.get(url).status_code for _ in range(12)][-2:] == [500, 503]
    assert httpx.post(url, json={"n": 2}).status_code == 201
