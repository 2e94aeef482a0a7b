"""Nodes to typed settings, with every fault and its mend."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from reach_sidecar.policy.source import Fault, Node
from reach_sidecar.settings import Parsed, Section
from reach_sidecar.templates import Template

BAD: Any = object()
_SWITCHES = {"on": True, "yes": True, "off": False, "no": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def suggest(given: str, known: Iterable[str]) -> str:
    known = list(known)
    if close := difflib.get_close_matches(unicodedata.normalize("NFKC", given).lower(), known, 1):
        return f"did you mean {close[0]}?"
    return f"use one of: {', '.join(known[:20])}" if known else "there are none"


def switch(node: Node) -> bool | None:
    """The node as true or false, if it is either."""
    return node.value if isinstance(node.value, bool) else _SWITCHES.get((node.text or "").lower())


@cache
def fields_of(section: type[Section]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(section)}


def _is_a(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _shape(kind: Any) -> type | None:
    """Whether a type is written as a mapping, a list or a scalar."""
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    if _is_a(kind, Section) or get_origin(kind) is dict:
        return dict
    return list if get_origin(kind) in (list, tuple) else None


class Converter:
    def __init__(self, faults: list[Fault]) -> None:
        self.faults = faults

    def fault(self, node: Node, message: str) -> Any:
        self.faults.append(Fault(node.line, message))
        return BAD

    def convert(self, node: Node, kind: Any, name: str) -> Any:
        """The value, or BAD once its faults are recorded."""
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is Any or kind is Node:
            return node if kind is Node else node.plain()
        if origin is Annotated:
            return self._constrained(node, kind, name)
        if origin in (Union, UnionType):
            if node.value is None and NoneType in arguments:
                return None
            shape = type(node.value) if node.text is None else None
            return self.convert(node, next((a for a in arguments if _shape(a) is shape), arguments[0]), name)
        if _is_a(kind, Section):
            values = self.fields(node, kind, name)
            return BAD if values is BAD else self.build(node, kind, values, name)
        if _is_a(kind, Template) and isinstance(node.value, dict | list):
            tree = self.convert(node, dict[str, kind] if isinstance(node.value, dict) else list[kind], name)
            return BAD if tree is BAD else kind(tree)
        if _is_a(kind, Template) and node.value is None:
            return kind.parse("null")
        if origin is dict:
            if not isinstance(node.value, dict | None):
                return self.fault(node, f"{name} must be a mapping of keys to values")
            found = {key: self.convert(item, arguments[1], key) for key, item in (node.value or {}).items()}
            return BAD if BAD in found.values() else found
        if origin in (list, tuple):
            if isinstance(node.value, dict):
                return self.fault(node, f"{name} must be a list; begin each entry with a dash")
            nodes = node.value if isinstance(node.value, list) else [] if node.value is None else [node]
            items = [self.convert(item, arguments[0], name) for item in nodes]
            return BAD if BAD in items else origin(items)
        return self._scalar(node, kind, name)

    def _constrained(self, node: Node, kind: Any, name: str) -> Any:
        value = self.convert(node, get_args(kind)[0], name)
        try:
            return msgspec.convert(value, kind) if type(value) in (int, float, str) else value
        except msgspec.ValidationError as error:
            rule = f"be {str(error).split('` ', 1)[-1]}".replace("be matching regex", "match")
            return self.fault(node, f"{name} must {rule}; got {node.text}")

    def _scalar(self, node: Node, kind: Any, name: str) -> Any:
        text = None if node.value is None else node.text
        if get_origin(kind) is Literal:
            options = {str(option): option for option in get_args(kind)}
            if text in options:
                return options[text]
            given = text or ("empty" if node.value in (None, "") else "a list or a mapping")
            return self.fault(node, f"{name} cannot be {given}; {suggest(text or '', options)}")
        if _is_a(kind, Parsed) and text is not None:
            try:
                return kind.parse(text)
            except ValueError as error:
                return self.fault(node, f"{name}: {error}")
        if kind is str and text is not None:
            return text
        if kind is bool and (value := switch(node)) is not None:
            return value
        if kind in (int, float) and type(node.value) in (int, kind):
            return kind(node.value)
        given = f"got {text!r}" if text else "it is empty" if node.value is None else "quote it if it holds { or ["
        return self.fault(node, f"{name} must be {_NAMES.get(kind, 'text')}; {given}")

    def fields(self, node: Node, section: type[Section], name: str, others: Collection[str] = ()) -> Any:
        """The fields that a mapping gives, by their Python names. One that is at fault is BAD. `others` are skipped."""
        if not isinstance(node.value, dict | None):
            return self.fault(node, f"{name} must be a mapping with keys such as {', '.join(fields_of(section))}")
        known, values = fields_of(section), {}
        for key, item in (node.value or {}).items():
            if key in known:
                values[known[key].name] = self.convert(item, known[key].type, key)
            elif key not in others:
                self.fault(item, f"{name} has no key {key}; {suggest(key, [*known, *others])}")
                for meant in difflib.get_close_matches(key, known, 1):
                    # One slip should not also be reported as a missing key.
                    values.setdefault(known[meant].name, BAD)
        return values

    def build(self, node: Node, section: type[Section], values: dict[str, Any], name: str) -> Any:
        missing = [key for key, field in fields_of(section).items() if field.required and field.name not in values]
        if missing:
            return self.fault(
                node, f"{name} needs {' and '.join(missing)}; add {'it' if len(missing) == 1 else 'them'}"
            )
        if BAD in values.values():
            return BAD
        try:
            return section(**values)
        except ValueError as error:
            return self.fault(node.about(str(error)), f"{name}: {error}")
