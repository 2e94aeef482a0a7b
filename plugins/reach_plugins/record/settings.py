import re
from typing import Annotated

from msgspec import Meta

from reach_sidecar import api


class Recording(api.Settings, frozen=True):
    file: Annotated[str, Meta(min_length=1)]
    max_mb: Annotated[float, Meta(gt=0)] = 256
    # Whether e-mail addresses, phone numbers and card numbers are redacted. Secrets always are.
    redact_personal: bool = True
    fields: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in self.fields:
            if not re.fullmatch(r"[\w -]*[^\W_][\w -]*", name):
                raise ValueError(f"fields: {name!r} is not a plain name; a name is redacted at every depth")
        for pattern in self.patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"patterns: {pattern!r} is not a regular expression: {error}") from None
