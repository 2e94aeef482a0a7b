"""The secrets that the policy in force holds, whether or not a plugin has used them yet."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

import msgspec

from reach_sidecar.secrets import Secret, SecretError

_KEY_LIKE = re.compile(r"(?i)auth|key|token|secret|pass|cookie|sig|cred|session|code|url|proxy")


class Held:
    """Iterate over it, from any one thread, for their values as they are now."""

    def __init__(self, settings: list[Any]) -> None:
        found = dict(_within(settings))
        # Copies, since a secret remembers how it was last asked for, and its owner relies on that.
        self._secrets = [(deepcopy(secret), bool(_KEY_LIKE.search(name))) for secret, name in found.items()]

    def __iter__(self) -> Iterator[str]:
        for secret, key_like in self._secrets:
            with suppress(SecretError):
                yield from secret.reveal(plain_is_secret=key_like).parts


def _within(value: Any, name: str = "") -> Iterator[tuple[Secret, str]]:
    if isinstance(value, Secret):
        yield value, name
    elif isinstance(value, msgspec.Struct):
        yield from _within(msgspec.structs.asdict(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _within(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _within(item, name)
