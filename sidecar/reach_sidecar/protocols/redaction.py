"""Blanks secrets that a server echoes, as they are or in the encodings that servers put them in."""

import base64
import html
import json
import re
from functools import lru_cache
from urllib.parse import quote, quote_plus

from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Broken, Headers, Result, Stream
from reach_sidecar.protocols import encodings
from reach_sidecar.secrets import BLANK, MIN_LENGTH


def _in_json(text: str, *, only_ascii: bool = False) -> str:
    return json.dumps(text, ensure_ascii=only_ascii)[1:-1]


def _spellings(secret: str) -> set[bytes]:
    texts = {_in_json(secret), _in_json(secret, only_ascii=True)}
    texts |= {text.replace("/", "\\/") for text in texts}
    for form in ("\\u{:04x}", "\\u{:04X}"):
        for chars in ("<>&", "<>&='", "<>&'+\""):  # As Go, Gson and .NET write JSON.
            texts.add("".join(form.format(ord(char)) if char in chars else _in_json(char) for char in secret))
    texts |= {_in_json(text) for text in texts}  # An MCP result often holds another service's JSON as text.
    url = quote(secret, safe="")
    texts |= {secret, html.escape(secret), html.escape(secret, quote=False)}
    texts |= {url, quote(secret), quote_plus(secret), quote(url), re.sub("%..", lambda m: m[0].lower(), url)}
    found = {text.encode() for text in texts}
    for skip in range(3):
        # Inside longer base64 the secret may start at any of three offsets. The ends depend on its neighbours.
        data = secret.encode()[skip:]
        if len(whole := data[: len(data) // 3 * 3]) >= MIN_LENGTH:
            found |= {base64.b64encode(whole), base64.urlsafe_b64encode(whole)}
    return found


class Redactor:
    def __init__(self, secrets: tuple[str, ...]) -> None:
        found = {form for secret in secrets if len(secret) >= MIN_LENGTH for form in _spellings(secret)}
        self._forms = sorted(found, key=len, reverse=True)

    def blank(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, BLANK.encode())
        return data

    def blank_text(self, text: str) -> str:
        return self.blank(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What can go out now, blanked, and the tail to put before the next bytes."""
        # The tail is kept as it came: a secret in it may be only the first part of a longer one.
        blanked, tail = self.blank(data), data[self._open_end(data) :]
        if not blanked.endswith(held := self.blank(tail)):  # It began inside a secret that is already whole.
            held = tail = blanked[self._open_end(blanked) :]
        return blanked.removesuffix(held), tail

    def _open_end(self, data: bytes) -> int:
        """Where the tail begins that the next bytes could turn into a secret."""
        found = len(data)
        for form in self._forms:
            at = data.find(form[:1], max(0, len(data) - len(form) + 1), found)
            while at >= 0 and not form.startswith(data[at:]):
                at = data.find(form[:1], at + 1, found)
            found = at if at >= 0 else found
        return found


redactor_for = lru_cache(64)(Redactor)


class _Redacted:
    """`first` is the part of the body that was read before `source`."""

    def __init__(self, first: bytes, source: Stream, decoder: encodings.Decoder, redactor: Redactor) -> None:
        self._first, self._source, self._decoder, self._redactor = first, source, decoder, redactor
        self._tail = b""

    async def read(self) -> bytes:
        while chunk := self._first[: encodings.PIECE] or await self._source.read():
            self._first = self._first[encodings.PIECE :]
            try:
                ready, self._tail = self._redactor.split(self._tail + self._decoder.feed(chunk))
            except Unreadable:
                raise Broken from None
            if ready:
                return ready
        if not self._decoder.whole:
            raise Broken
        tail, self._tail = self._tail, b""
        return self._redactor.blank(tail)

    def close(self) -> None:
        self._source.close()


def redact(result: Result, secrets: tuple[str, ...]) -> None:
    """Raises `Unreadable` if the body is in an encoding that we cannot look into."""
    redactor = redactor_for(secrets)
    result.reason = result.reason and redactor.blank_text(result.reason)
    head = "\n".join([*result.headers, *result.headers.values()])
    if redactor.blank_text(head) != head:
        kept = [(name, value) for name, value in result.headers.items() if redactor.blank_text(name) == name]
        result.headers = Headers((name, redactor.blank_text(value)) for name, value in kept)
    if result.status == 101:
        return
    if result.rest is not None:
        result.body, result.rest = b"", _Redacted(result.body, result.rest, encodings.Decoder(result.headers), redactor)
        for name in ("Content-Length", "Content-Encoding"):
            result.headers.popall(name, None)
    elif (blanked := redactor.blank(plain := encodings.decoded(result.headers, result.body))) != plain:
        result.headers, result.body = encodings.for_new_body(result.headers), blanked
