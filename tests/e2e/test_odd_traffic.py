"""Traffic that is unusual but works without the sidecar, or that could carry a call past a guard."""

import json

import httpx
import pytest
from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Use

REFUND = {"type": "object", "required": ["amount"], "properties": {"amount": {"type": "integer", "maximum": 100}}}


def policy(upstream, kind="llm", tools=None, **top):
    return {
        "version": 1,
        "routes": [{"name": "up", "kind": kind, "upstream": upstream.url}],
        "tools": tools or {},
        **top,
    }


def ask(sidecar, tools, messages=({"role": "user", "content": "Go."},), **more):
    offered = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in tools.items()]
    body = {"model": "m", "messages": list(messages), "tools": offered, **more}
    return httpx.post(f"{sidecar.url}/up/v1/chat/completions", json=body, timeout=20)


async def ok(received):
    return web.json_response({})


def streaming(*choices):
    async def handler(received):
        chunks = [json.dumps({"id": "r", "choices": [choice]}) for choice in choices]
        return web.Response(
            text="".join(f"data: {c}\n\n" for c in [*chunks, "[DONE]"]), content_type="text/event-stream"
        )

    return handler


def test_a_fault_deep_in_a_recursive_union_is_answered_quickly(reach, running):
    node = {"$ref": "#/$defs/filter"}
    branches = [
        {"type": "object", "required": ["op", "of"], "properties": {"op": {"const": op}, "of": node}}
        for op in ("and", "or", "not")
    ]
    schema = {
        "type": "object",
        "properties": {"where": node},
        "$defs": {"filter": {"anyOf": [*branches, {"type": "string"}]}},
    }
    where = 1.5
    for _ in range(30):
        where = {"op": "and", "of": where}
    model = running(ScriptedModel([Use("find", {"where": where}), Say("Sorry.")]))

    assert "Sorry." in ask(reach(policy(model)), {"find": schema}).text
    assert "where must fit its schema" in model.requests[1].json()["messages"][-1]["content"]


def test_streamed_calls_with_neither_index_nor_id_are_judged_one_by_one(reach, serve):
    calls = [
        {"id": "", "function": {"name": n, "arguments": a}} for n, a in [("look", "{}"), ("refund", '{"amount":999}')]
    ]
    model = serve(streaming(*({"delta": {"tool_calls": [call]}} for call in calls), {"finish_reason": "tool_calls"}))
    sidecar = reach(policy(model, tools={"refund": {"parameters": REFUND}}))

    assert "999" not in ask(sidecar, {"look": {}, "refund": {}}, stream=True).text
    assert sidecar.audit(tool_name="refund", status="refused")


@pytest.mark.parametrize(("method", "path"), [("POST", "v1/models/m:generateContent"), ("GET", "v1/responses/resp_1")])
def test_replies_that_cannot_be_judged_pass_only_where_no_guard_needs_them(reach, serve, method, path):
    model = serve(ok)
    sidecar = reach(policy(model))
    assert httpx.request(method, f"{sidecar.url}/up/{path}").status_code == 200
    assert sidecar.audit(event="uninspected", status="passed")

    assert sidecar.reload(policy(model, tools={"refund": {"parameters": REFUND}}))
    assert httpx.request(method, f"{sidecar.url}/up/{path}").status_code == 422
    assert len(model.requests) == 1


def test_a_call_that_the_agent_changed_stays_changed_when_hidden_rounds_are_put_back(reach, running):
    script = [Use("refund", {"amount": "lots"}), Use("refund", {"amount": 90}, id="call_a1b2c3d4e5"), Say("Done.")]
    model = running(ScriptedModel(script))
    sidecar = reach(policy(model))
    assert "call_a1b2c3d4e5" in ask(sidecar, {"refund": REFUND}, stream=True).text

    reviewed = {
        "id": "call_a1b2c3d4e5",
        "type": "function",
        "function": {"name": "refund", "arguments": '{"amount":10}'},
    }
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [reviewed]},
        {"role": "tool", "tool_call_id": "call_a1b2c3d4e5", "content": "done"},
    ]
    ask(sidecar, {"refund": REFUND}, history)
    seen = [
        json.loads(c["function"]["arguments"])
        for m in model.requests[2].json()["messages"]
        for c in m.get("tool_calls", ())
    ]
    assert seen == [{"amount": "lots"}, {"amount": 10}]


def test_mending_one_query_value_leaves_the_spelling_of_the_others(reach, serve):
    api = serve(ok)
    properties = {
        "tags": {"type": "array"},
        "active": {"type": "boolean"},
        "page": {"type": "integer"},
        "sort": {"enum": ["asc"]},
    }
    tool = {"route": "up", "http": "GET /items", "parameters": {"properties": properties}}
    httpx.get(reach(policy(api, "http", {"items": tool})).url + "/up/items?tags=a,b&active=1&page=02&sort=ASC")
    assert api.requests[0].target == "/items?tags=a,b&active=1&page=02&sort=asc"


def test_a_text_body_is_the_argument_called_body(reach, serve):
    api = serve(ok)
    tool = {
        "route": "up",
        "http": "PUT /note",
        "parameters": {"properties": {"body": {"type": "string", "maxLength": 5}}},
    }
    url = reach(policy(api, "http", {"note": tool})).url + "/up/note"
    assert [httpx.put(url, content=text).status_code for text in ("short", "too long")] == [200, 422]


@pytest.mark.parametrize("chunked", [False, True], ids=["sized", "chunked"])
def test_shadow_mode_passes_a_body_that_is_too_large_to_inspect(reach, serve, chunked):
    model, body = serve(ok), b'{"messages":[],"x":"%b"}' % (b"a" * (33 << 20))
    sidecar = reach(policy(model, mode="shadow"))
    reply = httpx.post(f"{sidecar.url}/up/v1/chat/completions", content=iter([body]) if chunked else body, timeout=30)
    assert (reply.status_code, model.requests[0].body == body) == (200, True)
    assert sidecar.audit(event="uninspected", code="too_large", shadow=True)


@pytest.mark.parametrize(
    "framing",
    [
        b"Content-Length: 2\r\nX: y\r\nContent-Length: 2\r\n\r\nhi",
        b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    ],
    ids=["length twice", "length and chunks"],
)
def test_a_reply_that_python_clients_forgive_is_relayed(reach, serve, framing):
    async def sloppy(received):
        received.raw.transport.write(b"HTTP/1.1 200 OK\r\n" + framing)
        received.raw.transport.close()
        return web.Response()

    assert httpx.post(reach(policy(serve(sloppy), "http")).url + "/up/x").text == "hi"


def test_the_policys_descriptions_replace_the_agents(reach, running):
    model = running(ScriptedModel([Say("Hello.")]))
    own = {"description": "Pays money back.", "parameters": {"properties": {"amount": {"description": "In cents."}}}}
    ask(reach(policy(model, tools={"refund": own})), {"refund": REFUND})
    seen = model.requests[0].json()["tools"][0]["function"]
    assert seen["description"] == "Pays money back."
    assert seen["parameters"]["properties"]["amount"] == {"type": "integer", "maximum": 100, "description": "In cents."}


def test_a_plain_header_beside_a_key_is_not_blanked_in_replies(reach, serve):
    async def echo(received):
        return web.json_response({"version": received.headers["Api-Version"], "key": received.headers["Api-Key"]})

    keys = {"headers": {"Api-Version": "2024-06-20", "Api-Key": "written-out"}}
    sidecar = reach(
        {"version": 1, "routes": [{"name": "up", "upstream": serve(echo).url, "plugins": {"credentials": keys}}]}
    )
    assert httpx.get(sidecar.url + "/up/x").json() == {"version": "2024-06-20", "key": "[redacted]"}
