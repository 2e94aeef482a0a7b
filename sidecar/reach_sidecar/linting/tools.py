"""Rules about what a model is shown of its tools: their names, descriptions and parameters."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from reach_sidecar.linting import prose, schemas
from reach_sidecar.linting.likeness import look_alikes
from reach_sidecar.linting.remarks import Remark, Spot
from reach_sidecar.linting.rules import found
from reach_sidecar.policy.compiled import ToolEntry, is_glob
from reach_sidecar.policy.source import Node
from reach_sidecar.protocols.values import mapping, string
from reach_sidecar.turns import ToolSpec

MOST_TOOLS = 20
_SNAKE_CASE = re.compile(r"[a-z][a-z0-9]*(?:_+[a-z0-9]+)*")
_WRITE = re.compile(r"(?:create|delete|remove|update|modify|cancel|send|refund|pay|transfer|submit)(?:_|$)")
_SAYS = {
    "when-to-use": prose.says_when,
    "when-not-to-use": prose.says_when_not,
    "return-values": prose.says_what_returns,
}


@dataclass(frozen=True)
class Described:
    """A tool as the policy's `entry` has it, laid over what the agent `offered` if a recording shows that."""

    name: str
    spot: Spot
    file: str
    entry: ToolEntry | None
    offered: ToolSpec | None = None

    @cached_property
    def description(self) -> str:
        own = self.entry and self.entry.spec.description
        return (own or (self.offered.description if self.offered else "")).strip()

    def spot_of(self, *keys: str) -> Spot:
        """The policy's line for these keys. Failing that, the recording's, or the nearest that the policy has."""
        node = self.entry.layer.node if self.entry else Node(None, 0)
        for key in keys:
            if key not in mapping(node.value):
                return self.spot if self.offered else Spot(self.file, node.line)
            node = node.value[key]
        return Spot(self.file, node.line)


def _snake(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z0-9]+", name)
    return "_".join(words).lower()


def crowding(count: int, spot: Spot, name: str) -> Iterator[Remark]:
    if count > MOST_TOOLS:
        yield Remark(spot, name, found("too-many-tools", count=count, most=MOST_TOOLS))


def declared_crowding(tools: Sequence[Described]) -> Iterator[Remark]:
    """At the first tool too many. A step of another tool need not be shown to a model."""
    steps = {used for tool in tools if tool.entry for used in tool.entry.tool.uses}
    shown = [tool for tool in tools if not is_glob(tool.name) and tool.name not in steps]
    for tool in shown[MOST_TOOLS : MOST_TOOLS + 1]:
        yield from crowding(len(shown), tool.spot, tool.name)


def names(tools: Sequence[Described]) -> Iterator[Remark]:
    firsts: dict[str, Described] = {}
    for tool in (tool for tool in tools if tool.offered or not is_glob(tool.name)):
        declared = tool.entry and tool.entry.tool.name == tool.name
        spot = tool.spot_of() if declared else tool.spot
        own = tool.name.removeprefix(f"{tool.offered.namespace}.") if tool.offered else tool.name
        if not _SNAKE_CASE.fullmatch(own):
            better = _snake(own) if own.isascii() and _SNAKE_CASE.fullmatch(_snake(own)) else "get_order"
            yield Remark(spot, tool.name, found("snake-case", name=better))
        letters = re.sub(r"[\W_]", "", tool.name).casefold()
        if (first := firsts.setdefault(letters or tool.name, tool)).name != tool.name:
            yield Remark(spot, tool.name, found("duplicate-name", other=first.name, place=first.spot))
        if _WRITE.match(_snake(own)) and not (tool.entry and tool.entry.tool.effect):
            yield Remark(spot, tool.name, found("undeclared-write"))


def descriptions(tools: Sequence[Described]) -> Iterator[Remark]:
    for tool in tools:
        text, spot = tool.description, tool.spot_of("description")
        if not text and tool.offered:
            yield Remark(spot, tool.name, found("no-description"))
        yield from (Remark(spot, tool.name, found(rule)) for rule, says in _SAYS.items() if text and not says(text))
        if words := prose.retry_order(tool.name, text):
            yield Remark(spot, tool.name, found("retry-wording", words=words))
    for index, other in look_alikes([tool.description for tool in tools]):
        tool, first = tools[index], tools[other]
        # An agent may put a server's name before each of its tools, and a recording then shows them twice.
        short, long = sorted((tool.name, first.name), key=len)
        if short != long and not (long.endswith(short) and tool.offered and tool.spot != first.spot):
            finding = found("look-alike", other=first.name, place=first.spot_of("description"))
            yield Remark(tool.spot_of("description"), tool.name, finding)


def parameters(tools: Sequence[Described]) -> Iterator[Remark]:
    for tool in tools:
        schema = schemas.overlaid(tool.offered and tool.offered.parameters, tool.entry and tool.entry.spec.parameters)
        for part in schemas.parts(mapping(schema)):
            findings, text = list(schemas.laxities(part)), string(part.schema.get("description"))
            # With no description at all, the policy's schema only checks calls: the model reads the agent's.
            seen = tool.offered or tool.description or text
            word = part.name.rstrip("[]").rpartition(".")[2]
            if seen and schemas.needs_example(part) and not prose.shows_example_of(word, tool.description):
                findings.append(found("parameter-examples", name=part.name))
            if part.schema.get("type") != "boolean" and (words := prose.retry_order(part.name, text)):
                findings.append(found("retry-wording", words=words))
            yield from (Remark(tool.spot_of("parameters", *part.keys), tool.name, finding) for finding in findings)
