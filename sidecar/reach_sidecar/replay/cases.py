"""The case file: what it holds, and how it is read and written."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from reach_sidecar import jsontext
from reach_sidecar.fields import MISSING, FieldPath
from reach_sidecar.policy import source
from reach_sidecar.policy.source import Fault, Node, PolicyError

HEADER = """\
# Cases for `reach replay`. In each turn, `messages` are what is new since the last one, `model` is what the recorded
# model answers, `expect` the calls that must come out, and `requests` what the tools then send.
# To compare only some of a tool's arguments, add a line such as `key: {refund: [order_id]}`, here or in a case.
"""
Count = Annotated[int, msgspec.Meta(ge=0)]
Line = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f\x7f]*\Z")]


class ReplayError(Exception):
    """Bad input. The message names the cause."""


class Part(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Tool(Part):
    name: str
    description: str = ""
    parameters: Any = None
    freeform: bool = False


class Call(Part):
    """`text` stands for arguments that are not JSON. A `served` call is one that the sidecar carries out."""

    tool: str
    arguments: Any = {}
    text: str | None = None
    id: str | None = None
    served: bool = False


class Message(Part):
    system: str | None = None
    user: str | None = None
    assistant: str | None = None
    calls: list[Call] = []
    # A tool's result, and the id of its call. With no id, it answers the first call that has no result yet.
    result: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        if sum(text is not None for text in (self.system, self.user, self.assistant, self.result)) != 1:
            raise ValueError("a message has exactly one of system, user, assistant and result")


class Round(Part):
    """One reply of the model's. `results` are what the sidecar answered its calls with, if it asked again."""

    say: str = ""
    calls: list[Call] = []
    results: list[str] = []


class Usage(Part):
    """Tokens. `input` includes `cached`."""

    input: Count = 0
    output: Count = 0
    cached: Count = 0


class Request(Part):
    route: Line
    # The tool that it must be taken for.
    tool: str | None = None
    # One of: a method, path and query; the name of a tool on an MCP server; or neither, for the sidecar's door.
    http: Annotated[str, msgspec.Meta(pattern=r"^[A-Z-]+ (/[!-~]*)?\Z")] | None = None
    mcp: str | None = None
    query: dict[str, Any] = {}
    body: Any = None
    encoding: Literal["json", "form", "text"] = "json"
    arguments: Any = None
    status: Annotated[int, msgspec.Meta(ge=200, le=599)] = 200
    # What the sidecar is to do with it: send it, or answer with this code.
    expect: str = "sent"
    mended: dict[str, Any] = {}
    idempotency_key: Line | None = None
    # For a repeat whose first write cannot be played as it went, as when it timed out: the plugin that stopped it.
    # It may then be sent, as long as that plugin is still enforced for its tool.
    guard: str | None = None

    def __post_init__(self) -> None:
        if not (self.http or self.mcp or self.tool):
            raise ValueError("a request needs http, mcp or tool")


class Turn(Part):
    # How many of the earlier messages stay, if the agent did not just add to them.
    keep: Count | None = None
    # These hold from this turn on.
    route: Line | None = None
    tools: str | None = None
    model_name: str | None = None
    messages: list[Message] = []
    model: list[Round] = []
    usage: Usage | None = None
    # The code of the refusal that the sidecar is to give in place of asking the model.
    stopped: str | None = None
    hidden: list[str] = []
    expect: list[Call] = []
    requests: list[Request] = []

    @property
    def asks(self) -> bool:
        return bool(self.messages or self.model or self.expect or self.keep)


class Case(Part, kw_only=True):
    name: str
    model: str = "recorded"
    actor: Line | None = None
    roles: list[Line] = []
    # False for requests that no conversation is known for.
    session: bool = True
    key: dict[str, list[str]] = {}
    any_order: bool = False
    turns: Annotated[list[Turn], msgspec.Meta(min_length=1)]


class Suite(Part, kw_only=True):
    version: Literal[1]
    key: dict[str, list[str]] = {}
    cases: list[Case]
    tools: dict[str, list[Tool]] = {}
    # What each MCP route lists.
    servers: dict[Line, list[Tool]] = {}

    def __post_init__(self) -> None:
        for case in self.cases:
            if unknown := {turn.tools for turn in case.turns if turn.tools} - self.tools.keys():
                raise ValueError(f"case {case.name}: there is no list called {min(unknown)} under `tools`")
        for key in filter(None, (self.key, *(case.key for case in self.cases))):
            for tool, names in key.items():
                given = [call.arguments for turn in self.turns() for call in turn.expect if call.tool == tool]
                # A slip here would leave an argument uncompared, and every case passing.
                if not given:
                    raise ValueError(f"key: no case expects a call of {tool}")
                for name in names:
                    if all(FieldPath.parse(name).get(arguments) is MISSING for arguments in given):
                        raise ValueError(f"key: no expected call of {tool} has an argument {name}")

    def turns(self) -> Iterator[Turn]:
        return (turn for case in self.cases for turn in case.turns)


def read(path: Path) -> Suite:
    """Raises `PolicyError`, which names the line, and `OSError`."""
    faults: list[Fault] = []
    root = source.read(path.read_bytes(), faults)
    if faults or root is None:
        raise PolicyError(str(path), [Fault(f.line, f.message.replace("policy", "case file")) for f in faults])
    try:
        return msgspec.convert(root.plain(), Suite)
    except msgspec.ValidationError as error:
        raise PolicyError(str(path), [Fault(_line_of(str(error), root), str(error))]) from None


def _line_of(error: str, node: Node) -> int:
    steps = re.findall(r"\w+", error.partition(" - at `$")[2]) + re.findall(r"unknown field `(.*?)`", error)
    for step in steps:
        if isinstance(node.value, list) and step.isdecimal():
            node = node.value[int(step)]
        elif isinstance(node.value, dict):
            node = node.value.get(step, node)
    return node.line


class _Dumper(yaml.CSafeDumper):
    def text(self, text: str) -> yaml.Node:
        # YAML 1.2, which it is read as, takes more for a number than this library does.
        style = "|" if "\n" in text else "'" if re.fullmatch(r"[-+0-9.eE]+", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.text)


def written(suite: Suite) -> str:
    plain = jsontext.tame(jsontext.loads(jsontext.dumps(suite)))
    return HEADER + yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
