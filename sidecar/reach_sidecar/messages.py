"""An HTTP request on its way out, and the result that comes back."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self
from urllib.parse import urlsplit

from multidict import CIMultiDict

from reach_sidecar import jsontext, limits
from reach_sidecar.refusals import CODES, Refusal

Headers = CIMultiDict[str]
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
KEY_HEADER = "Idempotency-Key"
# On a result: what the agent that was handed the work has spent on it.
USED_HEADER = "Reach-Used"
Delivery = Literal["not_sent", "answered", "unknown"]


class Broken(Exception):
    """A body ended before it was whole."""


class Stream(Protocol):
    @property
    def read(self) -> Callable[[], Awaitable[bytes]]:
        """Await it for the next bytes, or none at the end. Raises `Broken`."""

    def close(self) -> None: ...


@dataclass(slots=True)
class Request:
    """`target` is the path and query as they go on the wire. A body that is a stream can be sent only once."""

    method: str
    origin: str
    target: str
    headers: Headers = field(default_factory=CIMultiDict)
    body: bytes | Stream = b""
    # True only if the URL lies under the route's upstream however a server reads it. Secrets go nowhere else.
    within_route: bool = True
    # Text to blank wherever it shows in the reply, and the TLS context that holds a client certificate.
    secrets: tuple[str, ...] = ()
    tls: ssl.SSLContext | None = None
    # Stands between the sidecar and the network, inside the time limit. It is given the means to really send.
    via: "Callable[[Callable[[], Awaitable[Result]]], Awaitable[Result]] | None" = None

    @classmethod
    def to(cls, method: str, url: str, headers: Mapping[str, str] | None = None, body: bytes = b"") -> Self:
        parts = urlsplit(url)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(method, f"{parts.scheme}://{parts.netloc}", target, CIMultiDict(headers or {}), body)


@dataclass(slots=True)
class Result:
    """What became of a call. `delivery` says whether the request may have reached the server.

    The body is `body`, followed by `rest` while more is to come.
    """

    delivery: Delivery = "answered"
    status: int = 200
    headers: Headers = field(default_factory=CIMultiDict)
    body: bytes = b""
    rest: Stream | None = None
    reason: str | None = None
    # Set when we made or replayed the result: the plugin that did, and its `Reach-Code`.
    plugin: str | None = None
    code: str | None = None
    refusal: Refusal | None = None
    # What an answer means. `failed`: any error. `refused`: nothing was done. `retryable`: the server is in trouble.
    failed: bool = False
    refused: bool = False
    retryable: bool = False
    # True if the work may or may not have been done: no answer came, or one such as 503, which can follow a commit.
    in_doubt: bool = False
    # True if a tool that uses others has more to do. The same call made again goes on from here.
    unfinished: bool = False
    # True if it has failed in a way that going on would not mend.
    final: bool = False
    # A write that outlasted its timeout stays open; this is how it ends.
    later: "asyncio.Future[Result] | None" = None

    @classmethod
    def of(cls, data: Any, status: int = 200) -> Self:
        return cls("answered", status, Headers({"Content-Type": "application/json"}), jsontext.dumps(data))

    @classmethod
    def refusing(
        cls, refusal: Refusal, plugin: str | None = None, delivery: Delivery = "not_sent", *, retryable: bool = False
    ) -> Self:
        result = cls(delivery, CODES[refusal.code].status, plugin=plugin, code=refusal.code, refusal=refusal)
        result.failed, result.retryable, result.in_doubt = True, retryable, delivery == "unknown"
        return result

    @property
    def did_nothing(self) -> bool:
        """True only when that is certain: the request never left, or the server refused it."""
        return self.delivery == "not_sent" or self.refused

    @property
    def is_event_stream(self) -> bool:
        return "text/event-stream" in self.headers.get("Content-Type", "").lower()

    async def read(self, limit: int = limits.BODY_BYTES) -> bool:
        """Wait for the rest of the body, and say whether all of it is now in `body`. Raises `Broken`."""
        if self.rest is None:
            return True
        parts, size = [self.body], len(self.body)
        try:
            while size <= limit:
                if not (chunk := await self.rest.read()):
                    self.close()
                    return True
                parts.append(chunk)
                size += len(chunk)
            return False
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            self.body = b"".join(parts)

    def data(self) -> Any:
        """A whole, plain body as a value: for MCP, what the tool itself returned. Raises `Unreadable`."""
        value = jsontext.loads(self.body)
        if not (isinstance(value, dict) and value.get("jsonrpc") and isinstance(inner := value.get("result"), dict)):
            return value
        match inner:
            case {"structuredContent": structured}:
                return structured
            case {"content": [{"text": str(text)}]} if text.startswith(("{", "[")):
                return jsontext.loads(text)
        return inner

    def value(self) -> Any:
        """Like `data`, but a body that is not JSON is its text, and an empty one is None."""
        try:
            return self.data()
        except limits.Unreadable:
            return self.body.decode(errors="replace") or None

    def close(self) -> None:
        """Let go of a body that will not be read."""
        if self.rest is not None:
            self.rest.close()
            self.rest = None
