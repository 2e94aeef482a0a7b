"""An upstream's event stream, decompressed and cut into events as it arrives."""

from reach_sidecar.messages import Broken, Result
from reach_sidecar.protocols import encodings, sse


class Events:
    def __init__(self, result: Result) -> None:
        compressed = "Content-Encoding" in result.headers
        self._decoder = encodings.Decoder(result.headers) if compressed else None
        # The headers that go with the events.
        self.headers = encodings.for_new_body(result.headers) if compressed else result.headers.copy()
        self._first, self._rest, self._framer = result.body, result.rest, sse.Framer()

    async def read(self) -> list[bytes]:
        """The next events, or none at the end. Raises `Broken` and `Unreadable`."""
        while True:
            if self._first:
                chunk, self._first = self._first, b""
            elif not self._rest or not (chunk := await self._rest.read()):
                self._rest = None
                if self._decoder and not self._decoder.whole:
                    raise Broken
                return [rest] if (rest := self._framer.rest()) else []
            if events := self._framer.feed(self._decoder.feed(chunk) if self._decoder else chunk):
                return events
