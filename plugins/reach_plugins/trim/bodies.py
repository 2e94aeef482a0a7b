"""Trims a result on its way to the agent's own code."""

from reach_plugins.trim.shaping import Shape, trim
from reach_plugins.trim.values import encode
from reach_sidecar.api import Result, Unreadable, jsontext


def of_http(result: Result, shape: Shape) -> bytes:
    kind = result.headers.get("Content-Type", "").lower()
    # Part of a body, or one in a format that a mark would break, is left whole.
    if result.status == 206 or not result.body or not ("json" in kind or kind.startswith("text/plain")):
        return result.body
    try:
        text = result.body.decode()
    except UnicodeDecodeError:
        return result.body
    return encode(trim(text, shape, failed=result.failed, fetchable=False))


def of_mcp(result: Result, shape: Shape) -> bytes:
    """Only text blocks change. A client checks `structuredContent` against the tool's schema, and raises."""
    try:
        response = jsontext.loads(result.body)
    except Unreadable:
        return result.body
    changed = False
    match response:
        case {"result": {"content": list(blocks)}}:
            for block in blocks:
                match block:
                    case {"type": "text", "text": str(text)}:
                        block["text"] = trim(text, shape, failed=result.failed, fetchable=False)
                        changed |= block["text"] != text
    return jsontext.dumps(response) if changed else result.body
