"""Follows `$ref` and `allOf` inside one document. Nothing is fetched."""

from typing import Any
from urllib.parse import unquote

from reach_sidecar.protocols.values import Json, mapping, objects

MOST_PARTS = 200
# Together these say which other keys an object may have, which holds for one part and not for the sum of several.
_CLOSING = ("additionalProperties", "patternProperties")


class References:
    def __init__(self, document: Any) -> None:
        self._document = document
        # Those that led nowhere, for the caller to report and clear.
        self.lost: dict[str, None] = {}

    def _target(self, reference: str) -> Json:
        node = self._document
        try:
            if reference != "#" and not reference.startswith("#/"):
                raise LookupError
            for step in unquote(reference).split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            self.lost[reference] = None
            return {}
        return mapping(node)

    def parts(self, node: Any) -> list[Json]:
        """The node and all that it is made of, each once, with the one that overrides the others last."""
        found: dict[int, Json] = {}
        waiting = [mapping(node)]
        while waiting and len(found) < MOST_PARTS:
            if id(part := waiting.pop()) not in found:
                found[id(part)] = part
                waiting += [self._target(part["$ref"])] if isinstance(part.get("$ref"), str) else []
                waiting += objects(part.get("allOf"))
        return list(found.values())[::-1]

    def whole(self, node: Any) -> Json:
        """The node with its parts merged. Where they disagree one wins, which allows more than both would."""
        parts = self.parts(node)
        merged = {key: value for part in parts for key, value in part.items() if key not in ("$ref", "allOf")}
        if shapes := [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]:
            merged["properties"] = {name: schema for shape in shapes for name, schema in shape.items()}
        if lists := [part["required"] for part in parts if isinstance(part.get("required"), list)]:
            merged["required"] = [name for names in lists for name in names]
        if len(shapes) > 1 or any(len(objects(part.get("allOf"))) > 1 for part in parts):
            merged = {key: value for key, value in merged.items() if key not in _CLOSING}
        if any(part.get("nullable") is True for part in parts):
            merged["nullable"] = True
        return merged
