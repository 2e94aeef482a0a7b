"""Kubernetes objects as plain values, so that fields we know nothing of pass through."""

from typing import Any

Object = dict[str, Any]


class InjectionError(Exception):
    """The message gives the cause and the mend."""


def mapping(parent: Object, key: str) -> Object:
    """The mapping under a key, or an empty one that is not attached."""
    value = parent.get(key)
    if not isinstance(value, dict | None):
        raise InjectionError(f"{key} must be a mapping of keys to values")
    return value or {}


def entries(parent: Object, key: str) -> list[Object]:
    value = parent.get(key) or []
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise InjectionError(f"{key} must be a list of mappings; begin each entry with a dash")
    return value


def containers(spec: Object) -> list[Object]:
    return [*entries(spec, "initContainers"), *entries(spec, "containers")]


def copied(value: Any) -> Any:
    """Unlike `deepcopy`, this parts what a YAML alias shares, so that an edit to one container is not made to two."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value
