"""A case's tool requests as they go on the wire, and what the stand-in answers them with."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode

from reach_sidecar import jsontext
from reach_sidecar.messages import KEY_HEADER, Result
from reach_sidecar.policy.compiled import Policy
from reach_sidecar.protocols import mcp
from reach_sidecar.protocols.values import mapping
from reach_sidecar.replay.cases import Call, Request, Tool

_LABELS = {"json": "application/json", "form": "application/x-www-form-urlencoded", "text": "text/plain"}
# A method, a target on the sidecar, headers and a body.
Wire = tuple[str, str, dict[str, str], bytes]


def posted(target: str, body: Any) -> Wire:
    return "POST", target, {"Content-Type": _LABELS["json"]}, jsontext.dumps(body)


def wire(request: Request, calls: Sequence[Call], policy: Policy) -> Wire:
    method, target, headers, body = _keyless(request, calls, policy)
    return method, target, headers | ({KEY_HEADER: request.idempotency_key} if request.idempotency_key else {}), body


def _keyless(request: Request, calls: Sequence[Call], policy: Policy) -> Wire:
    route = f"/{quote(request.route)}"
    if request.mcp:
        params = {"name": request.mcp, "arguments": request.arguments}
        return posted(route, {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    if not request.http:
        return posted(f"/_reach/tools/{quote(str(request.tool), safe='')}", request.arguments or {})
    method, _, path = request.http.partition(" ")
    target = route + path + (f"?{_form(request.query)}" if request.query else "")
    headers = _linked_headers(request, calls, policy)
    if request.body is None:
        return method, target, headers, b""
    if request.encoding == "json":
        body = jsontext.dumps(request.body)
    else:
        text = _form(mapping(request.body)) if request.encoding == "form" else jsontext.as_text(request.body)
        body = text.encode(errors="replace")
    return method, target, headers | {"Content-Type": _LABELS[request.encoding]}, body


def _form(values: dict[str, Any]) -> str:
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return urlencode(
        [(name, jsontext.as_text(item)) for name, items in lists.items() for item in items], errors="replace"
    )


def _linked_headers(request: Request, calls: Sequence[Call], policy: Policy) -> dict[str, str]:
    """No header is recorded, so an argument that travels in one is taken from the model's call."""
    entry = policy.tools.get(request.tool or "")
    arguments = next((mapping(call.arguments) for call in calls if call.tool == request.tool), {})
    places = {name: place.steps for name, place in entry.spec.link.items() if place} if entry else {}
    found = {str(at[-1]): arguments.get(name) for name, at in places.items() if at[0] == "headers"}
    texts = {name: jsontext.as_text(value) for name, value in found.items() if value is not None}
    return {name: text for name, text in texts.items() if text.isprintable()}


def answer(request: Request, text: str) -> Result:
    """A service's trouble is played as a plain error, so that no retry waits for it and no breaker opens."""
    if request.mcp:
        return Result.of(mcp.response(1, {"content": [{"type": "text", "text": text}]}))
    status = 400 if request.status >= 500 or request.status in (408, 429) else request.status
    return result(text, status)


def result(text: str, status: int = 200) -> Result:
    found = Result.of({}, status)
    found.body = text.encode(errors="replace")
    return found


def listing(tools: list[Tool], names: dict[str, str]) -> Result:
    """`names` has the server's own name for each tool that the policy calls otherwise."""
    listed = [
        {"name": names.get(tool.name, tool.name), "description": tool.description, "inputSchema": tool.parameters}
        for tool in tools
    ]
    return Result.of(mcp.response(1, {"tools": listed}))
