"""YAML to plain values that remember their lines.

Scalars are read by the rules of YAML 1.2, so `no`, `0123` and `2024-01-01` stay the text that they look like.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from reach_sidecar import limits

_CONSTANTS: dict[str, Any] = dict.fromkeys(["", "~", "null", "Null", "NULL"])
_CONSTANTS |= dict.fromkeys(["true", "True", "TRUE"], True) | dict.fromkeys(["false", "False", "FALSE"], False)
_MERGE = _CONSTANTS["<<"] = type("Merge", (str,), {})("<<")  # Unlike a quoted one.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SLIPS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space on this line or the one above with a plain space",
    "```": "remove the ``` lines around it",
}


@dataclass(frozen=True, order=True)
class Fault:
    line: int
    message: str


class PolicyError(Exception):
    def __init__(self, file: str, faults: list[Fault]) -> None:
        self.faults = sorted(set(faults))
        super().__init__("\n".join(f"{file}:{fault.line}: {fault.message}" for fault in self.faults))


@dataclass(frozen=True, slots=True)
class Node:
    """`value` is a scalar, a list of nodes, or a mapping to nodes. In a mapping, `line` is that of the key."""

    value: Any
    line: int
    # A scalar as it was written, and how many values this node holds once its aliases are expanded.
    text: str | None = None
    size: int = 1
    depth: int = 0

    def about(self, message: str) -> "Node":
        """The node that a message begins by naming, as in `steps.first: ...`, or else this one."""
        node, named = self, re.match(r"([^\s.]+(?:\.[^\s.]+)+): ", message)
        for key in named[1].split(".") if named else ():
            node = node.value.get(key, node) if isinstance(node.value, dict) else node
        return node

    def find(self, text: str) -> "Node | None":
        """The first scalar within it that is written so."""
        inner = self.value.values() if isinstance(self.value, dict) else self.value if self.text is None else ()
        return self if self.text == text else next(filter(None, (node.find(text) for node in inner or ())), None)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


class _Stop(Exception):
    """Reading cannot go on."""


class _Reader:
    def __init__(self, events: Iterator[Any], faults: list[Fault]) -> None:
        self._events, self._faults = events, faults
        self._anchors: dict[str, Node] = {}
        self._written = 0

    def _stop(self, line: int, message: str) -> _Stop:
        self._faults.append(Fault(line, message))
        return _Stop()

    def document(self) -> Node:
        found = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 0)).value is not None:
                if found.value is not None:
                    raise self._stop(node.line, "a policy is one YAML document; join this one to the first")
                found = node
        return found

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        self._written += 1
        if self._written > limits.POLICY_VALUES:
            raise self._stop(line, f"the policy holds over {limits.POLICY_VALUES:,} values")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._stop(line, f"*{event.anchor} names no anchor above it; quote the value if it is a glob")
            return self._anchors[str(event.anchor)]
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._stop(line, f"the tag {event.tag} is not supported; quote the value if it begins with !")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(event.value if event.style or event.tag else _scalar(event.value), line, event.value)
        else:
            children: list[Node] = []
            while depth <= limits.NESTING and not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            size, height = 1 + sum(c.size for c in children), 1 + max((c.depth for c in children), default=0)
            if max(depth, height) > limits.NESTING:
                raise self._stop(line, f"this is nested more than {limits.NESTING} deep")
            if size > limits.POLICY_VALUES:
                raise self._stop(line, f"with aliases expanded, this holds over {limits.POLICY_VALUES:,} values")
            value = children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children)
            node = Node(value, line, None, size, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            if key.text is None:
                raise self._stop(key.line, "a key must be text; quote a value that holds { or [")
            if key.value is _MERGE:
                sources: dict[str, Node] = {}
                for source in reversed(node.value) if isinstance(node.value, list) else [node]:
                    if not isinstance(source.value, dict):
                        raise self._stop(key.line, "<< takes a mapping, or a list of mappings")
                    sources |= source.value
                merged = sources | merged
            elif key.text in own:
                first = own[key.text].line
                self._faults.append(Fault(key.line, f"{key.text} is given twice (first on line {first}); keep one"))
            else:
                own[key.text] = Node(node.value, key.line, node.text, node.size, node.depth)
        return merged | own


def _scalar(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[1] or number[2] else int(text)
    return _CONSTANTS.get(text, text)


def read(data: bytes, faults: list[Fault]) -> Node | None:
    """None if the text is not YAML. Every fault found is added to `faults`."""
    try:
        return _Reader(yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), faults).document()
    except yaml.MarkedYAMLError as error:
        mark, lines = error.problem_mark, data.splitlines()
        line = min(mark.line + 1 if mark else 1, len(lines))
        # The parser may stumble only on the line after the slip.
        near = b"".join(lines[max(0, line - 2) : line])
        usual = "check the indentation, and quote text that holds : { [ or *"
        mend = next((mend for slip, mend in _SLIPS.items() if slip.encode() in near), usual)
        faults.append(Fault(line, f"this is not valid YAML ({error.problem}); {mend}"))
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        faults.append(Fault(line, f"this is not text ({error.reason}); save the file as UTF-8"))
    except _Stop:
        pass
    return None
