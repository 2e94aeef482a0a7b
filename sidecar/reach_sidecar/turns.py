"""A model request in no provider's shape, and the edits that plugins ask for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.declared import Route, Tool
from reach_sidecar.events import NOBODY, Caller, Event, new_id
from reach_sidecar.refusals import Refusal
from reach_sidecar.settings import S

# Begins whatever the sidecar itself says to a model.
NOTE = "[Agent-Reach] "


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as the model is offered it."""

    name: str
    description: str = ""
    parameters: Any = None
    namespace: str = ""
    # False for a provider's built-in, and for a tool that is deferred, in a namespace or takes free text.
    plain: bool = True

    @classmethod
    def of(cls, tool: Tool) -> "ToolSpec":
        return cls(tool.name, tool.description or "", {"type": "object"} | dict(tool.parameters or {}))


class Proposal(msgspec.Struct, frozen=True, gc=False):
    """A call as a model wrote it. `arguments` is JSON text, unless the tool is `freeform`."""

    id: str
    name: str
    arguments: str
    freeform: bool = False
    namespace: str = ""


class Message(msgspec.Struct):
    """An assistant message is one whole reply, and a tool message is one result, in every dialect."""

    role: Literal["system", "user", "assistant", "tool"]
    content: msgspec.Raw | str
    # The provider's own items that it was read from, as a slice of the request's list.
    start: int = 0
    end: int = 0
    calls: Sequence[Proposal] = ()
    call_id: str | None = None
    # For a result that is one block of an item: which.
    block: int | None = None
    # For a result that the agent marks as a failure, which only Anthropic's dialect can.
    failed: bool = False
    _mixed: bool = False

    @property
    def text(self) -> str:
        """Decoded when first asked for: results are most of a request, and are seldom needed."""
        if not isinstance(self.content, str):
            parts = jsontext.loads(self.content) if self.content else ""
            self._mixed = isinstance(parts, list) and not all(isinstance(p, dict) and "text" in p for p in parts)
            self.content = text_of(parts)
        return self.content

    @property
    def is_only_text(self) -> bool:
        """False if it also holds an image, a file or a sound."""
        return self.text is not None and not self._mixed


def text_of(content: Any) -> str:
    """Every dialect writes content as a string, or as a list of parts of which some have `text`."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str))
    return content if isinstance(content, str) else ""


class Usage(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Tokens. `input` includes `cached`."""

    input: int = 0
    output: int = 0
    cached: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.input + other.input, self.output + other.output, self.cached + other.cached)


class Constraints(msgspec.Struct, frozen=True):
    forced: frozenset[str] = frozenset()
    can_serve: bool = True
    can_invent: bool = True


class Turn(msgspec.Struct, eq=False):
    """One request from the agent to its model, however many times the sidecar then asks."""

    route: Route
    messages: Sequence[Message] = ()
    tools: Mapping[str, ToolSpec] = {}
    model: str = ""
    caller: Caller = NOBODY
    id: str = msgspec.field(default_factory=new_id)
    # Where the messages that the model has not seen begin. Only these can be edited.
    fresh: int = 0
    # True if they follow straight on a reply that we saw.
    continues: bool = False
    # True once the model has seen the tool list. It is then edited as it was the first time.
    tools_fixed: bool = False
    # The declared tools that plugins ahead of this one have offered.
    offered: Mapping[str, ToolSpec] = {}
    # The tools that edits have taken out of the model's view.
    dropped: frozenset[str] = frozenset()
    # Small JSON values, under each plugin's name, that come back with the conversation's next turn.
    kept: dict[str, Any] = {}
    # True if the session's name is our own. What it did before `since` may have been another conversation's doing.
    minted: bool = True
    since: float = 0
    # True if the session begins with this very turn, so that nothing is stored about it yet.
    opens: bool = False
    # The engine's own: where events go, and what the policy says of a tool.
    observe: Callable[[Event], None] = lambda event: None
    lookup: Callable[[str], tuple[Tool | None, Mapping[type, Any]]] = lambda name: (None, {})
    constraints: Callable[[], Constraints] = Constraints
    # True if the provider may hold the history. `earlier_calls` then has the last reply's tools, by call id.
    chained: bool = False
    earlier_calls: Mapping[str, str] = {}
    _tools_of: dict[int, str | None] | None = None

    @property
    def forced(self) -> frozenset[str]:
        """The tools that the request's `tool_choice` names."""
        return self.constraints().forced

    @property
    def can_serve(self) -> bool:
        """Whether the model is free to call a tool that the sidecar serves, and can then be asked again."""
        return self.constraints().can_serve

    @property
    def can_invent(self) -> bool:
        """Whether a call from the sidecar, in the model's place, would suit the request and could be followed up."""
        return self.constraints().can_invent

    @property
    def unseen(self) -> int:
        """A rough size for `aside`, of work that goes through each new message."""
        return (len(self.messages) - self.fresh) * 1000

    def tool_of(self, index: int) -> str | None:
        """The tool whose result this message is. Ids repeat, so it pairs with the nearest earlier call."""
        if self._tools_of is None:
            names, self._tools_of = dict(self.earlier_calls), {}
            for at, message in enumerate(self.messages):
                for call in message.calls:
                    names[call.id] = call.name
                if message.call_id is not None:
                    self._tools_of[at] = names.get(message.call_id)
        return self._tools_of.get(index)

    def called(self, name: str) -> str:
        """The name that a listed tool is called by. In a namespace it is listed as `namespace.name`."""
        spec = self.tools.get(name)
        return name.removeprefix(spec.namespace + ".") if spec and spec.namespace else name

    def declared(self, name: str) -> Tool | None:
        return self.lookup(self.called(name))[0]

    def settings_for(self, name: str, kind: type[S]) -> S | None:
        """A plugin's settings for one tool, found by their class, or None if it is off for that tool."""
        return self.lookup(self.called(name))[1].get(kind)

    def report(self, event: str, status: str, **fields: Any) -> None:
        self.observe(Event(event, status, self.id, self.route.name, self.caller, **fields))


class DropTools(msgspec.Struct, frozen=True, tag=True):
    names: tuple[str, ...]
    # True if they are only out of view, and come back for a request whose `tool_choice` names them.
    unless_forced: bool = False


class OfferTool(msgspec.Struct, frozen=True, tag=True):
    """Add a tool to the model's list. The agent never sees its calls.

    Those of a declared tool that has a door take that tool's chain, and any other goes to the `serve` hook.
    """

    tool: ToolSpec
    # Set by the engine: the plugin that offered it.
    owner: str = ""
    # In one reply: whether its calls may run beside others that may, and the tools whose calls must end first.
    parallel: bool = False
    after: tuple[str, ...] = ()


class DescribeTool(msgspec.Struct, frozen=True, tag=True):
    name: str
    description: str | None
    # For parameters of the tool, by name.
    parameters: dict[str, str] = {}


class SetText(msgspec.Struct, frozen=True):
    """Show the model this text in place of that of `turn.messages[index]`."""

    index: int
    text: str


class Notice(msgspec.Struct, frozen=True):
    """Add text at the very end of what the model reads."""

    text: str


class OrderResults(msgspec.Struct, frozen=True):
    """Put the results that the model has not seen in the order of their calls."""


class Pin(msgspec.Struct, frozen=True):
    temperature: float


class Answer(msgspec.Struct, frozen=True):
    """Reply to the agent without asking the model: with a refusal's sentence, or with text, or with a call."""

    text: str = ""
    call: tuple[str, Any] | None = None
    refusal: Refusal | None = None


ToolEdit = DropTools | OfferTool | DescribeTool
Edit = ToolEdit | SetText | Notice | OrderResults | Pin | Answer
