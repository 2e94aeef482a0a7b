from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire
from tests.support.drafts import accept, drafted, run


def rpc(name, **arguments):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


# Each call of the scripted model, and the requests that the agent's code makes for it.
STEPS = [
    (Use("get_order", {"order_id": "A-7741"}), [("/shop/users/wilhelmina/orders/A-7741?key=k-31415926535", None)]),
    (
        Use("refund", {"order_id": "A-7741", "amount": 2599, "thought": "unhappy"}),
        [("/shop/orders/A-7741/total", None), ("/shop/refunds", {"order": {"id": "A-7741"}, "amount": 2599, "v": 2})],
    ),
    (Use("wiki__search", {"words": "zeppelin"}), [("/wiki", rpc("search", words="zeppelin"))]),
    (Use("send_note", {"text": "goodbye"}), [("/shop/health", None)]),
]


def offered(use):
    properties = {name: {"type": "integer" if name == "amount" else "string"} for name in use.arguments}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": use.tool, "description": "Does it.", "parameters": schema}}


def converse(url, model):
    """The status of each of the agent's requests."""
    model.play([*(use for use, _ in STEPS), Say("Done.")])
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": [offered(use) for use, _ in STEPS]}
    for _, requests in STEPS:
        reply = wire.send(f"{url}/model/v1/chat/completions", asked).json()["choices"][0]["message"]
        yield from (wire.send(url + target, body).status for target, body in requests)
        asked["messages"] += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "ok"}]


def test_a_shadow_run_gives_a_policy_under_which_the_same_agent_works(running, serve, reach, tmp_path):
    model, server, file = running(ScriptedModel([])), serve(accept), tmp_path / "recording.jsonl"
    routes = [
        wire.route("model", "llm", model.url),
        wire.route("shop", "http", f"{server.url}/api"),
        wire.route("wiki", "mcp", f"{server.url}/mcp"),
    ]
    shadow = reach({"version": 1, "mode": "shadow", "routes": routes, "plugins": {"record": {"file": str(file)}}})
    statuses = list(converse(shadow.url, model))
    shadow.stop()

    found = drafted("--from", file)
    assert [route["upstream"] for route in found.policy["routes"]] == [route["upstream"] for route in routes]
    assert {
        name: [tool.get(key) for key in ("route", "http", "mcp", "effect")] for name, tool in found.tools.items()
    } == {
        "get_order": ["shop", "GET /users/{segment_2}/orders/{order_id}", None, "read"],
        "refund": ["shop", "POST /refunds", None, "write"],
        "wiki__search": ["wiki", None, "search", "write"],
        "send_note": [None, None, None, "write"],
    }
    assert found.tools["refund"]["link"] == {"order_id": "body.order.id", "thought": None}
    for value in ("A-7741", "wilhelmina", "31415926535", "unhappy", "zeppelin", "goodbye", "redacted"):
        assert value not in found.text + found.warnings

    url = reach(found.enforced).url
    assert list(converse(url, model)) == statuses == [200] * 5
    assert wire.send(f"{url}/shop/refunds", {"order": {"id": "A-1"}, "amount": "all"}).status == 422


def test_a_file_that_is_no_recording(tmp_path):
    (file := tmp_path / "audit.jsonl").write_text('{"event": "result"}\n')
    done = run("--from", file)
    assert done.exit_code == 1
    assert "audit.jsonl:1: not a line of a recording" in done.stderr
