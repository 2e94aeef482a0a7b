"""Tool results that do not pair with their calls."""

import httpx
import pytest
from aiohttp import web

from tests.support import wire


def history(dialect, answered):
    if dialect == "chat":
        calls = [{"id": i, "type": "function", "function": {"name": "now", "arguments": "{}"}} for i in "ab"]
        results = [{"role": "tool", "tool_call_id": i, "content": f"<{i}>"} for i in answered]
        return {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    if dialect == "responses":
        calls = [{"type": "function_call", "call_id": i, "name": "now", "arguments": "{}"} for i in "ab"]
        return {"input": calls + [{"type": "function_call_output", "call_id": i, "output": f"<{i}>"} for i in answered]}
    calls = [{"type": "tool_use", "id": i, "name": "now", "input": {}} for i in "ab"]
    results = [{"type": "tool_result", "tool_use_id": i, "content": f"<{i}>"} for i in answered]
    return {"messages": [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]}


async def empty(received):
    return web.json_response({})


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_each_mismatch_is_reported_and_only_the_order_is_mended_and_only_on_request(reach, serve, dialect):
    model = serve(empty)
    routes = [wire.route("plain", "llm", model.url), wire.route("tidy", "llm", model.url, plugins={"pairing": True})]
    sidecar = reach(wire.policy(*routes))

    def sent(route, answered):
        httpx.post(f"{sidecar.url}/{route}{wire.PATHS[dialect]}", json=history(dialect, answered))
        return "".join(part[0] for part in model.requests[-1].body.decode().split("<")[1:])

    cases = ["ab", "ba", "a", "abc", "abb"]
    assert [sent("plain", answered) for answered in cases] == cases
    assert [sent("tidy", answered) for answered in cases] == ["ab", "ab", "a", "abc", "abb"]
    reported = [line["status"] for line in sidecar.audit(event="pairing", route="plain", at_least=4)]
    assert reported == ["disordered", "unanswered", "orphaned", "repeated"]
    assert 'event="pairing"' in sidecar.admin("/metrics")
