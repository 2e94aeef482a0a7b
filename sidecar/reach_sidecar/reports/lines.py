"""Audit lines out of files that may be gzipped, torn, or mixed with other output."""

import gzip
import heapq
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from io import BufferedReader
from operator import attrgetter
from typing import Annotated, Any, Generic, TypeVar

import msgspec

FORMAT = 1
CHUNK = 1 << 16
MAX_LINE = 1 << 22
_START = b'{"time":'
# A model's text may hold half a surrogate pair, which the decoder refuses.
_SURROGATE = re.compile(rb"(?<!\\)\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class AuditError(Exception):
    pass


class Head(msgspec.Struct, gc=False, kw_only=True):
    """What both commands need of a line."""

    format: int
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    event: str
    status: str
    id: str | None = None
    session_id: str | None = None
    tool_name: str | None = None
    attempt: int | None = None
    duration_ms: float | None = None
    code: str | None = None
    plugin: str | None = None
    shadow: bool = False


class _Version(msgspec.Struct):
    format: int
    time: Any
    event: Any


L = TypeVar("L", bound=Head)


class Reader(Generic[L]):
    """Decodes only the fields of `kind`. With `words`, it passes over lines that have none of them."""

    def __init__(
        self, kind: type[L], progress: Callable[[int], object] = lambda lines: None, words: Collection[bytes] = ()
    ) -> None:
        self._decode, self._version = msgspec.json.Decoder(kind).decode, msgspec.json.Decoder(_Version).decode
        self._progress, self._words = progress, words
        self.lines = self.skipped = 0

    def read(self, files: Mapping[str, BufferedReader]) -> Iterator[L]:
        """In order of time, whatever the order of the files."""
        yield from heapq.merge(*(self._lines(*named) for named in files.items()), key=attrgetter("time"))
        if self.skipped and not self.lines and not self._words:
            raise AuditError(
                f"no audit lines in {', '.join(files)}; they are JSON in UTF-8, as `reach run` writes them"
            )

    def _lines(self, name: str, file: BufferedReader) -> Iterator[L]:
        decode = self._decode
        for texts in self._batches(name, file):
            for text in filter(None, texts):
                try:
                    line: L | None = decode(text)
                except (ValueError, RecursionError):
                    line = self._salvage(name, text)
                if line is not None:
                    if line.format > FORMAT:
                        raise _later(name, line.format)
                    self.lines += 1
                    yield line
            self._progress(self.lines)

    def _salvage(self, name: str, text: bytes) -> L | None:
        """The line may follow a prefix of `kubectl logs`, or a line that a crash cut short."""
        for start in {text.find(b"{"), text.find(_START), text.rfind(_START)} - {-1}:
            part = text[start:]
            part = _SURROGATE.sub(rb"\\ufffd", part) if b"\\u" in part else part
            try:
                if (version := self._version(part).format) > FORMAT:
                    raise _later(name, version)
                line = self._decode(part)
            except (ValueError, RecursionError):
                continue
            self.skipped += _START in text[:start]
            return line
        self.skipped += bool(text.strip())
        return None

    def _batches(self, name: str, file: BufferedReader) -> Iterator[list[bytes]]:
        rest = b""
        try:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while chunk := stream.read1(CHUNK):
                whole, _, rest = (rest + chunk.replace(b"\r", b"\n")).rpartition(b"\n")
                if len(rest) > MAX_LINE:
                    rest = b"too long"
                yield self._wanted(whole)
        except EOFError:
            # A gzip file that is still being written.
            rest = rest or b"cut short"
        except (OSError, zlib.error) as error:
            raise AuditError(f"cannot read {name}: {error}") from None
        yield self._wanted(rest)

    def _wanted(self, block: bytes) -> list[bytes]:
        if not self._words:
            return block.split(b"\n")
        words = [word for word in self._words if word in block]
        return [text for text in block.split(b"\n") if any(word in text for word in words)] if words else []


def _later(name: str, version: int) -> AuditError:
    return AuditError(f"{name} has audit format {version}, and this version reads format {FORMAT}; upgrade reach")
