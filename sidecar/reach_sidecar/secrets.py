"""Policy text that draws on `${file:...}` and `${env:...}`, and the blanking of what it drew."""

import hmac
import logging
import os
import re
import time
from collections import deque
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from reach_sidecar.settings import Parsed

BLANK = "[redacted]"
# Blanking anything shorter would corrupt ordinary text, and hide nothing that could not be guessed.
MIN_LENGTH = 6
REREAD_SECONDS = 0.5
_REFERENCE = re.compile(r"\$\{(file|env):([^}]+)\}")


class SecretError(Exception):
    """A secret cannot be read. The message names where it should be, never what it holds."""


class Revealed(NamedTuple):
    text: str
    # The confidential parts: what the references stand for or, with none, the text past its scheme word.
    parts: tuple[str, ...]


class Secret(Parsed):
    def __init__(self, template: str) -> None:
        self._template = template
        self._cached: Revealed | None = None
        self._read_at = 0.0

    @classmethod
    def parse(cls, text: str) -> Self:
        if "${" in _REFERENCE.sub("", text):
            raise ValueError("write a secret as ${file:/path/to/it} or ${env:NAME}")
        return cls(text)

    def reveal(self, *, plain_is_secret: bool = True) -> Revealed:
        """The value as it is now, so that a rotated file needs no restart.

        Turn `plain_is_secret` off where text with no reference in it is harmless, as an API version is.
        """
        if self._cached is None or time.monotonic() - self._read_at > REREAD_SECONDS:
            parts = [_read(*reference) for reference in _REFERENCE.findall(self._template)]
            values = iter(parts)
            text = _REFERENCE.sub(lambda _: next(values), self._template)
            plain = [re.sub(r"(?i)^(bearer|basic|token) +", "", text)]
            self._cached = Revealed(text, tuple(parts or (plain if plain_is_secret else ())))
            self._read_at = time.monotonic()
            BlankingFormatter.learn(*self._cached.parts)
        return self._cached

    def __repr__(self) -> str:
        return f"Secret({BLANK})"


class BlankingFormatter(logging.Formatter):
    """The last defence for the log: a library's or a plugin's error may quote a secret."""

    _seen: ClassVar[deque[str]] = deque(maxlen=1024)

    @classmethod
    def learn(cls, *secrets: str) -> None:
        cls._seen.extend(secret for secret in secrets if len(secret) >= MIN_LENGTH and secret not in cls._seen)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for secret in tuple(self._seen):
            text = text.replace(secret, BLANK)
        return text


def placeholder(text: str, key: bytes) -> str:
    """What stands for a redacted value. It depends on the value alone, and digits stay digits."""
    digest = hmac.digest(key, b"record:" + text.encode(errors="surrogatepass"), "sha256")
    return f"990099{int.from_bytes(digest) % 10**9:09}" if text.isdecimal() else f"redacted-{digest[:6].hex()}"


def variables_in(text: str) -> set[str]:
    return {name for kind, name in _REFERENCE.findall(text) if kind == "env"}


def _read(kind: str, name: str) -> str:
    try:
        value = (os.environ.get(name, "") if kind == "env" else Path(name).read_text("utf-8-sig")).strip()
    except (OSError, UnicodeError) as error:
        raise SecretError(f"cannot read the secret file {name}: {getattr(error, 'strerror', 'not UTF-8')}") from None
    if not value:
        raise SecretError(f"the variable {name} is not set" if kind == "env" else f"the secret file {name} is empty")
    return value
