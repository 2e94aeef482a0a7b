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


def _spellings(secret: str) -> set[bytes]:
    escaped, url = json.dumps(secret)[1:-1], quote(secret, safe="")
    texts = {secret, escaped, escaped.replace("/", "\\/"), json.dumps(escaped)[1:-1], html.escape(secret)}
    texts |= {url, quote(secret), quote_plus(secret), quote(url), re.sub("%..", lambda m: m[0].lower(), url)}
    for form in ("\\u{:04x}", "\\u{:04X}"):
        for chars in ("<>&", "<>&='", "<>&'+\""):  # As Go, Gson and .NET write JSON.
            texts.add("".join(form.format(ord(char)) if char in chars else char for char in secret))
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

    def open_end(self, data: bytes) -> int:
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
    def __init__(self, source: Stream, decoder: encodings.Decoder, redactor: Redactor) -> None:
        self._source, self._decoder, self._redactor = source, decoder, redactor
        self._tail = b""

    async def read(self) -> bytes:
        while chunk := await self._source.read():
            try:
                data = self._redactor.blank(self._tail + self._decoder.feed(chunk))
            except Unreadable:
                raise Broken from None
            cut = self._redactor.open_end(data)
            self._tail = data[cut:]
            if cut:
                return data[:cut]
        if not self._decoder.whole:
            raise Broken
        tail, self._tail = self._tail, b""
        return tail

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
        result.rest = _Redacted(result.rest, encodings.Decoder(result.headers), redactor)
        for name in ("Content-Length", "Content-Encoding"):
            result.headers.popall(name, None)
    elif (blanked := redactor.blank(plain := encodings.decoded(result.headers, result.body))) != plain:
        result.headers, result.body = encodings.for_new_body(result.headers), blanked
