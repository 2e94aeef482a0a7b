"""A document's path as a policy's `http:` and `match:`."""

import json
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

from reach_sidecar.drafting import names
from reach_sidecar.endpoints import Endpoint


class Path(NamedTuple):
    endpoint: Endpoint
    # Each variable's name in the document, or None where the server may cut its segment otherwise than we do.
    variables: dict[str, str | None]
    # For a path that is written with a query, as in /files?action=copy.
    match: str | None


def read(method: str, path: str) -> Path:
    """Raises ValueError."""
    bare, _, query = re.sub(r"\{[?&][^{}]*\}", "", path).partition("#")[0].partition("?")
    variables: dict[str, str | None] = {}
    segments = []
    for segment in re.sub(r"/:(\w+)", r"/{\1}", bare).removeprefix("/").split("/"):
        if segment in (".", ".."):
            raise ValueError("its path has a step of dots")
        pieces = re.split(r"\{([^{}]+)\}", segment.replace("}{", "_"))
        pieces[::2] = [quote(piece, safe="{}%:@!$&'()*+,;=") for piece in pieces[::2]]
        for at in range(1, len(pieces), 2):
            given = pieces[at].strip("+*")
            name = re.sub(r"[^\w-]", "_", given).strip("_")
            name = names.unique("path_" + name if name in ("", "body") else name, variables)
            variables[name] = given if len(pieces) == 3 else None
            pieces[at] = "{" + name + "*" * (given != pieces[at]) + "}"
        segments.append("".join(pieces))
    tests = [
        f"query[{_text(name)}] == {_text(value)}" if value and "{" not in value else f"{_text(name)} in query"
        for name, value in parse_qsl(query, keep_blank_values=True)
    ]
    return Path(Endpoint.parse(f"{method} /{'/'.join(segments)}"), variables, " && ".join(tests) or None)


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
