"""What is measured, and the targets. A new workload is a row here, with its route and tool if they are new."""

from dataclasses import dataclass, field

from . import payloads, proof

MAX_RSS_MIB = 100
MAX_READY_SECONDS = 1


@dataclass(frozen=True)
class Workload:
    about: str
    route: str
    path: str
    body: bytes | None
    reply: bytes
    target: float | None
    """The most CPU the sidecar may use per request, as a share of mitmproxy's."""
    seconds: float = 2
    headers: dict[str, str] = field(default_factory=dict)
    proof: tuple[dict, ...] = proof.PROPOSAL


_CHAT = "/v1/chat/completions"
_READ = proof.result("get_weather")
_STREAM = b"".join(payloads.EVENTS)

WORKLOADS = {
    "S": Workload("2 kB chat request, 3 tools", "model", _CHAT, payloads.SMALL, payloads.COMPLETION, 1 / 3),
    "L": Workload("100 kB chat request, 40 tools", "model", _CHAT, payloads.LARGE, payloads.COMPLETION, 1 / 2),
    "T": Workload(
        "declared read tool, 1 kB reply", "api", "/v1/weather?city=Paris", None, payloads.WEATHER, 1 / 3, proof=_READ
    ),
    "SSE": Workload("200 chunks with no gap", "stream", _CHAT, payloads.STREAMED, _STREAM, None),
    "SSEP": Workload("200 chunks 4 ms apart", "stream", _CHAT, payloads.PACED, _STREAM, 0.6, seconds=5),
}

# Each route has an upstream port of its own, because mitmproxy picks the upstream by listening port.
ROUTES = {"model": {"kind": "llm"}, "stream": {"kind": "llm"}, "api": {"kind": "http"}}

TOOLS = {
    "get_weather": {
        "route": "api",
        "http": "GET /v1/weather",
        "effect": "read",
        "parameters": {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}},
    },
}
