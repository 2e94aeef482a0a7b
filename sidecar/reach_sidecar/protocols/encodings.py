"""Content-Encoding, undone a bounded piece at a time."""

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from reach_sidecar import limits
from reach_sidecar.limits import TooLarge, TooMany, Unreadable
from reach_sidecar.messages import Headers

PIECE = limits.MIB
MAX_LAYERS = 3
MAX_PIECES = 50_000


def _zlib(first: bytes) -> Any:
    # "deflate" is sent both with zlib's header, whose low four bits are 8, and without.
    return zlib.decompressobj(32 + zlib.MAX_WBITS if first[0] == 0x1F or first[0] & 0x0F == 8 else -zlib.MAX_WBITS)


def _zstd(first: bytes) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor()


class _Brotli:
    """Brotli behind the standard library's decompressor interface."""

    unused_data = b""

    def __init__(self, first: bytes) -> None:
        import brotli

        self._inner = brotli.Decompressor()
        self.eof = False

    def decompress(self, data: bytes, limit: int) -> bytes:
        piece: bytes = self._inner.process(data, output_buffer_limit=limit)
        self.eof = self._inner.is_finished()
        return piece


_CODECS: dict[str, Callable[[bytes], Any]] = {"gzip": _zlib, "x-gzip": _zlib, "deflate": _zlib}
_CODECS |= {"zstd": _zstd, "br": _Brotli}


class _Layer:
    def __init__(self, name: str) -> None:
        if name not in _CODECS:
            raise Unreadable(f"its Content-Encoding is not one of {', '.join(_CODECS)}")
        self._name = name
        self._inner: Any = None

    @property
    def whole(self) -> bool:
        return self._inner is None

    def feed(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        # What one layer gives the next is bounded too, since the next may make nothing of it.
        size = count = 0
        for chunk in chunks:
            # Small slices keep the copying of unused input linear, however many members a body has.
            for start in range(0, len(chunk), 16384):
                for piece in self._pieces(chunk[start : start + 16384]):
                    size, count = size + len(piece), count + 1
                    if size > limits.BODY_BYTES:
                        raise TooLarge("the decompressed body")
                    if count > MAX_PIECES:
                        raise TooMany(MAX_PIECES, "compressed parts")
                    yield piece

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (piece and self._inner):
            inner = self._inner = self._inner or _CODECS[self._name](data)
            try:
                piece = inner.decompress(data, PIECE)
            except Exception:  # Each library has an error class of its own.
                raise Unreadable(f"it is not valid {self._name}") from None
            data = inner.unused_data if inner.eof else getattr(inner, "unconsumed_tail", b"")
            if inner.eof:
                self._inner = None
            yield piece


class Decoder:
    def __init__(self, headers: Headers) -> None:
        names = ",".join(headers.getall("Content-Encoding", ())).lower().replace(",", " ").split()
        if len(names) > MAX_LAYERS:
            raise Unreadable(f"it is compressed more than {MAX_LAYERS} times over")
        self._layers = [_Layer(name) for name in reversed(names) if name != "identity"]

    @property
    def whole(self) -> bool:
        return all(layer.whole for layer in self._layers)

    def feed(self, data: bytes) -> bytes:
        pieces = iter([data])
        for layer in self._layers:
            pieces = layer.feed(pieces)
        plain = bytearray()
        for piece in pieces:
            plain += piece
        return bytes(plain)


def decoded(headers: Headers, body: bytes) -> bytes:
    if "Content-Encoding" not in headers or not body:
        return body
    decoder = Decoder(headers)
    plain = decoder.feed(body)
    if not decoder.whole:
        raise Unreadable("its compressed data is cut short")
    return plain


def for_new_body(headers: Headers) -> Headers:
    """A copy without the headers that describe the old body's bytes."""
    headers = headers.copy()
    for name in ("Content-Length", "Content-Encoding", "Content-MD5", "Content-Digest", "Digest", "ETag"):
        headers.popall(name, None)
    return headers
