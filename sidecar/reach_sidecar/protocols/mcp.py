"""MCP over Streamable HTTP, with sessions (to 2025-11-25) and without (from 2026-07-28). The body decides."""

import base64
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.declared import Tool
from reach_sidecar.messages import Headers, Request
from reach_sidecar.protocols import encodings
from reach_sidecar.protocols.values import Json, mapping, string
from reach_sidecar.turns import ToolSpec

_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS = "2026-07-28"
_UNCACHED: Json = {"ttlMs": 0, "cacheScope": "private"}


def is_call(message: Any) -> bool:
    return isinstance(message, dict) and message.get("method") == "tools/call"


def name_of(message: Json) -> str:
    return string(mapping(message.get("params")).get("name"))


def arguments_of(message: Json) -> Any:
    arguments = mapping(message.get("params")).get("arguments")
    return {} if arguments is None else arguments


def answers(message: Json | None, request_id: Any) -> bool:
    """Whether this is the response to a request, and not a notification or a request from the server."""
    return message is not None and "method" not in message and message.get("id") in (request_id, None)


def is_unfinished(response: Json) -> bool:
    """The server asks for input and has done nothing yet. The client will send the call again."""
    return mapping(response.get("result")).get("resultType") == "input_required"


def response(request_id: Any, result: Json) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "result": result | {"resultType": "complete"}}


def error(request_id: Any, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def _content(envelope: Json) -> Json:
    return {"content": [{"type": "text", "text": jsontext.dumps(envelope).decode()}]}


def tool_result(request_id: Any, envelope: Json) -> Json:
    return response(request_id, _content(envelope) | {"structuredContent": envelope, "isError": False})


def error_result(request_id: Any, envelope: Json) -> Json:
    """A refusal. A client hands this to the model as any result, while an HTTP error would lose its text."""
    return response(request_id, _content(envelope) | {"isError": True})


def progress(token: Any, step: int, message: str) -> Json:
    params = {"progressToken": token, "progress": step, "message": message}
    return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}


def listing(tools: Iterable[Tool]) -> Json:
    entries = [
        {
            "name": tool.name,
            "description": tool.description or "",
            "inputSchema": ToolSpec.of(tool).parameters,
            "annotations": {"readOnlyHint": tool.effect == "read"},
        }
        for tool in tools
    ]
    return {"tools": entries} | _UNCACHED


def about_us(method: str, params: Json, version: str) -> Json | None:
    """The sidecar's own server's answer to a request that is about no tool. It keeps no session."""
    server = {"name": "agent-reach", "version": version}
    capabilities: Json = {"capabilities": {"tools": {}}}
    if method == "initialize":
        asked = params.get("protocolVersion")
        return {
            "protocolVersion": asked if asked in _REVISIONS else _REVISIONS[-1],
            "serverInfo": server,
        } | capabilities
    if method == "server/discover":
        about = {"supportedVersions": [_STATELESS], "_meta": {"io.modelcontextprotocol/serverInfo": server}}
        return about | capabilities | _UNCACHED
    return {} if method == "ping" else None


def _header_value(value: Any) -> str:
    text = jsontext.as_text(value)
    if re.fullmatch(r"[!-~]([ -~]*[!-~])?", text) and not text.startswith("=?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def with_arguments(request: Request, message: Json, arguments: Any, schema: Any) -> Request:
    """The call with other arguments. The server checks those that are mirrored in headers, so these change too."""
    headers, old = encodings.for_new_body(request.headers), mapping(arguments_of(message))
    properties = mapping(mapping(schema).get("properties"))
    for name, value in mapping(arguments).items():
        if mirror := string(mapping(properties.get(name)).get("x-mcp-header")):
            stale = [f"Mcp-Param-{mirror}"] if "Mcp-Method" in headers else []
        else:
            was = _header_value(old.get(name))
            stale = [key for key, item in headers.items() if key.lower().startswith("mcp-param-") and item == was]
        for key in stale if value != old.get(name) else ():
            headers[key] = _header_value(value)
    body = jsontext.dumps(message | {"params": message["params"] | {"arguments": arguments}})
    return replace(request, headers=headers, body=body)


def own_call(name: str, arguments: Any, request_id: str, like: Request | None) -> tuple[Headers, Json]:
    """A call that the sidecar makes: in the session of the agent's request `like`, or else with no session."""
    if like is not None and isinstance(like.body, bytes):
        headers = encodings.for_new_body(like.headers)
        for key in [key for key in headers if key.lower().startswith(("mcp-param-", "idempotency-"))]:
            headers.popall(key, None)
        meta = mapping(jsontext.loads(encodings.decoded(like.headers, like.body))["params"].get("_meta"))
        meta.pop("progressToken", None)
    else:
        headers = Headers({"Content-Type": "application/json", "Accept": "application/json, text/event-stream"})
        headers.update({"MCP-Protocol-Version": _STATELESS, "Mcp-Method": "tools/call"})
        meta = {
            "io.modelcontextprotocol/protocolVersion": _STATELESS,
            "io.modelcontextprotocol/clientInfo": {"name": "agent-reach", "version": "1"},
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    if "Mcp-Method" in headers:
        headers["Mcp-Name"] = _header_value(name)
    params: Mapping[str, Any] = {"name": name, "arguments": arguments, "_meta": meta}
    return headers, {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}
