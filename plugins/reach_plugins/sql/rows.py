from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from reach_plugins.sql import failures
from reach_sidecar.api import jsontext


class Limits(NamedTuple):
    max_rows: int
    max_bytes: int

    def check(self, rows: int, size: int) -> None:
        if rows > self.max_rows:
            raise failures.too_large(f"{self.max_rows} rows")
        if size > self.max_bytes:
            raise failures.too_large(f"{self.max_bytes} bytes")

    def encode(self, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
        """A JSON list of objects. No row is asked for after the one that passes a limit."""
        names, size = _distinct(columns), 1
        parts: list[bytes] = []
        for row in rows:
            parts.append(part := jsontext.dumps(dict(zip(names, row, strict=True))))
            self.check(len(parts), size := size + len(part) + 1)
        return b"[%b]" % b",".join(parts)


def affected(rows: int | None) -> bytes:
    """What a statement that has no result gives."""
    return jsontext.dumps([{"rows_affected": rows}])


def _distinct(columns: Sequence[str]) -> list[str]:
    """A second `id` becomes `id_2`, or the first such name that no column has."""
    names: dict[str, None] = {}
    for name in columns:
        if name in names:
            name = next(new for n in count(2) if (new := f"{name}_{n}") not in names and new not in columns)
        names[name] = None
    return list(names)
