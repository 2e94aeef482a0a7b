"""One HTTP/1.1 connection to a server. The parsing is llhttp's."""

import re

import httptools

from reach_sidecar import limits
from reach_sidecar.messages import Headers
from reach_sidecar.net.wire import Wire

# llhttp refuses this, but RFC 9110 lets a recipient accept it, and Python's clients do.
_SAME_LENGTH_TWICE = re.compile(rb"(?i)(\ncontent-length: *\d+\r)((?:\n[^\r]+\r){0,256}?)\1")
HEAD_BYTES = 4 * limits.HEADER_BYTES


class Connection(Wire):
    """`read` gives the body of the reply at hand or, once the connection has become a tunnel, its bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._parser: httptools.HttpResponseParser | None = None
        self._tunnel = True
        self.idle_since = 0.0

    def expect(self, method: str) -> None:
        """Get ready for the reply to a request."""
        if self._parser is None:
            self._parser = httptools.HttpResponseParser(self)
            # What Python's own clients accept, and so what an agent's servers may be sending.
            self._parser.set_dangerous_leniencies(
                lenient_headers=True,
                lenient_chunked_length=True,
                lenient_optional_cr_before_lf=True,
                lenient_spaces_after_chunk_size=True,
            )
        self._method, self._tunnel = method, False
        self.ended = self.broken = self.reusable = self._until_close = False
        # `status` is set when the head is whole. `heard` counts the bytes of the reply.
        self.status = self.heard = 0
        self.reason, self.headers = "", Headers()

    async def head(self) -> int:
        """Wait for the reply's head, and return its status, or 0 if none came."""
        while not self.status and not self.ended:
            await self.news()
        return self.status

    def data_received(self, data: bytes) -> None:
        if self._tunnel:
            return self.push(data)
        try:
            if self.ended or self._parser is None or (self.heard > HEAD_BYTES and not self.status):
                raise httptools.HttpParserError
            self.heard += len(data)
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._become_tunnel(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if self._method == "CONNECT" and self.status == 200:
                return self._become_tunnel(re.split(rb"\n\r?\n", data, maxsplit=1)[-1])
            if (
                self.heard == len(data)
                and not self.status
                and (once := _SAME_LENGTH_TWICE.sub(rb"\1\2", data, 1)) != data
            ):
                self._parser = None
                self.expect(self._method)
                return self.data_received(once)
            self.reusable = False
            self.end(broken=True)
            self.close()
        return None

    def _become_tunnel(self, first: bytes) -> None:
        self._tunnel, self._parser, self.ended, self.reusable = True, None, False, False
        if first:
            self.push(first)

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second reply to one request")

    def on_status(self, reason: bytes) -> None:
        self.reason += reason.decode(errors="surrogateescape")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Trailers belong to this hop.
            self.headers.add(name.decode("latin-1"), value.rstrip(b" \t").decode(errors="surrogateescape"))

    def on_headers_complete(self) -> None:
        assert self._parser
        status, headers = self._parser.get_status_code(), self.headers
        if status < 200 and status != 101:
            self.reason, self.headers = "", Headers()
            return
        self.status = status
        self.wake()
        if self._method == "CONNECT" and status == 200:
            raise ValueError("what follows is not HTTP")
        if self._method == "HEAD":
            # The parser cannot be told that no body follows, so the next reply gets a new one.
            self.on_message_complete()
            self._parser = None
        elif "chunked" in headers.get("Transfer-Encoding", "").lower():
            headers.popall("Content-Length", None)
        else:
            self._until_close = "Content-Length" not in headers

    def on_body(self, data: bytes) -> None:
        self.push(data)

    def on_message_complete(self) -> None:
        if self.status and self._parser:
            self.reusable = self._parser.should_keep_alive()
            self.end()

    def eof_received(self) -> bool:
        return self._tunnel and super().eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self.reusable, self._parser = False, None
        if not self._tunnel and not self._until_close:
            self.end(broken=True)
        super().connection_lost(error)
