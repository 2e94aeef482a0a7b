"""Keeps only the fields that a policy lists, each in its place."""

from collections.abc import Sequence
from typing import Any

from reach_plugins.trim import marks

Steps = tuple[str | int, ...]
EACH = -1


class _Projection:
    matched = dropped = False

    def of(self, value: Any, paths: Sequence[Steps]) -> Any:
        if () in paths:
            self.matched = True
            return value
        if isinstance(value, dict):
            members = {
                key: self.of(item, inner) if inner else item
                for key, item in value.items()
                if (inner := [path[1:] for path in paths if path[0] == key]) or marks.is_mark(item)
            }
            self.dropped |= len(members) < len(value)
            return members
        if isinstance(value, list):
            # A name with no `[]` before it means that field of each item.
            every = [path for path in paths if isinstance(path[0], str)] + [p[1:] for p in paths if p[0] == EACH]
            items = [
                self.of(item, inner)
                for at, item in enumerate(value)
                if (inner := every + [path[1:] for path in paths if path[0] == at])
            ]
            self.dropped |= len(items) < len(value)
            return items
        return value


def project(value: Any, paths: Sequence[Steps]) -> Any:
    """The very same value if nothing would go, or if it has none of the fields and so is some other kind of answer."""
    projection = _Projection()
    try:
        kept = projection.of(value, paths)
    except RecursionError:
        return value
    return kept if projection.matched and projection.dropped else value
