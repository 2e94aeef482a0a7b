"""An API description's bytes as plain values."""

import gzip
import io
import zlib
from typing import Any, BinaryIO

from reach_sidecar import jsontext, limits
from reach_sidecar.drafting.draft import DraftError
from reach_sidecar.policy import source

MOST_BYTES = 64 * limits.MIB


def read(file: BinaryIO, name: str) -> Any:
    data = file.read(MOST_BYTES + 1)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DraftError(f"{name} cannot be unpacked: {error}") from None
    if len(data) > MOST_BYTES:
        raise DraftError(str(limits.TooLarge(name, MOST_BYTES)))
    try:
        document = jsontext.loads(data)
    except limits.Unreadable:
        return _yaml(data, name)
    if jsontext.too_deep(document):
        raise DraftError(f"{name} is nested more than {limits.NESTING} deep")
    return jsontext.tame(document)


def _yaml(data: bytes, name: str) -> Any:
    faults: list[source.Fault] = []
    root = source.read(data, faults)
    if faults or not root:
        raise DraftError(f"{name}:{faults[0].line}: {faults[0].message}")
    return _plain(root)


def _plain(node: source.Node) -> Any:
    if isinstance(node.value, list):
        return [_plain(item) for item in node.value]
    if not isinstance(node.value, dict):
        return node.value
    found = {key: _plain(item) for key, item in node.value.items()}
    if found.get("type") == "string" and isinstance(found.get("enum"), list):
        # An unquoted 1.10 among strings is that text, and not the number 1.1.
        found["enum"] = [_plain(item) if item.value is None else item.text for item in node.value["enum"].value]
    return found
