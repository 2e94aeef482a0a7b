"""A tool call, and the verdicts that plugins pass on it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import msgspec

from reach_sidecar.declared import Route, Tool
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.events import NOBODY, Caller, Event, new_id
from reach_sidecar.messages import Request, Result
from reach_sidecar.refusals import Refusal

if TYPE_CHECKING:
    from reach_sidecar.turns import Turn

Send = Callable[["Call"], Awaitable[Result]]


class Receipt:
    """Whether an outcome reached whoever was waiting for it. None until that is known."""

    __slots__ = ("_callbacks", "delivered")

    def __init__(self) -> None:
        self.delivered: bool | None = None
        self._callbacks: list[Callable[[bool], object]] = []

    def then(self, callback: Callable[[bool], object]) -> None:
        if self.delivered is None:
            self._callbacks.append(callback)
        else:
            callback(self.delivered)

    def settle(self, delivered: bool) -> None:
        if self.delivered is None:
            self.delivered = delivered
            while self._callbacks:
                self._callbacks.pop(0)(delivered)


class Link(msgspec.Struct, gc=False):
    """The model's call that stands behind a request."""

    # The id that the call had when it was proposed, and the model's own id for it.
    id: str
    call_id: str
    session: str
    # The user message that led to it, the reply that holds it, and how many identical calls precede it there.
    user_turn: str
    reply: str
    nth: int = 0
    # A name for the history that the reply answered, and whether the model's id is one that no other call has.
    prompt: str = ""
    unique: bool = False
    # What this session did before this time may have been done by another conversation with the same history.
    since: float = 0
    # True if the request could as well be another conversation's. `session` then only keeps the count right.
    ambiguous: bool = False


class Errand(Protocol):
    """What a plugin that carries out a declared tool can do, under the policy that the call began with."""

    async def step(self, call: "Call", name: str, arguments: Any, label: str, nth: int = 0) -> Result:
        """Call one of the tools that it `uses`, through that tool's whole chain. A failure always has a `refusal`.

        A write is made once for each `label` of one run, however often the run is taken up again.
        `nth` tells apart steps that may be identical. The body is whole and decompressed.
        """

    async def forward(self, call: "Call", endpoint: Endpoint, places: Mapping[str, Any]) -> Result:
        """Send one request over the tool's route. `places` has the values for `path`, `query`, `headers` and `body`.

        The body is whole and decompressed.
        """

    def progress(self, message: str) -> None:
        """Tell whoever waits how far it has come, if their door has a way to."""


class Call(msgspec.Struct, eq=False):
    """A call is `proposed` by the model, or `executing` as an HTTP or MCP request.

    Every request on a route is wrapped as a call. One that is no tool call, such as a model request, has no name.
    """

    name: str | None
    route: Route
    stage: Literal["proposed", "executing"] = "executing"
    # None if they could not be read at all. `flaw` says why they are missing or in doubt, `text` is how they came.
    arguments: Any = None
    flaw: str | None = None
    text: str | None = None
    # True for a tool that takes plain text, not JSON.
    freeform: bool = False
    # The arguments that came in a URL or a form, where every value is text.
    textual: frozenset[str] = frozenset()
    # The arguments that a mend has changed, added or taken out.
    changed: frozenset[str] = frozenset()
    # The policy's entry for the tool, if any, and the schema that the agent or the MCP server gave for it.
    tool: Tool | None = None
    schema: Any = None
    # False when the tools on offer are known, and this is not one of them.
    offered: bool = True
    caller: Caller = NOBODY
    id: str = msgspec.field(default_factory=new_id)
    turn: "Turn | None" = None
    link: Link | None = None
    # How it was linked, or why it was not.
    linking: str | None = None
    request: Request | None = None
    # For a declared write: all that the request says, in one form however it was spelled.
    whole: Any = None
    timeout: float | None = None
    # True if the sidecar makes the call, as a probe, a snapshot or another question to the model.
    own: bool = False
    # True if the sidecar offered the tool to the model, and so carries the call out itself.
    served: bool = False
    # The id of the call that this one is a step of.
    parent: str | None = None
    # Set when it reaches the `serve` hook of a declared tool.
    errand: Errand | None = None
    # The id of the earlier write that this one sends again, under the same idempotency key.
    repeat_of: str | None = None
    # How often it has gone upstream so far.
    attempts: int = 0
    receipt: Receipt = msgspec.field(default_factory=Receipt)
    # The engine's own: where events go, how the call is sent, and how its last attempt ended.
    observe: Callable[[Event], None] = lambda event: None
    transport: Send | None = None
    last: Result | None = None

    @property
    def is_read(self) -> bool:
        return self.tool is not None and self.tool.effect == "read"

    @property
    def is_write(self) -> bool:
        return self.tool is not None and self.tool.effect == "write"

    @property
    def is_lookup(self) -> bool:
        """True for a tool that a plugin offered of its own accord, which only reads what the conversation has."""
        return self.served and not (self.tool and self.tool.has_door)

    @property
    def run(self) -> str:
        """The same for a write and for each repeat that takes it up again."""
        return self.repeat_of or self.id

    @property
    def delegate(self) -> Caller:
        """The caller for work that this call hands to another agent: the same, in a session of its own."""
        return msgspec.structs.replace(self.caller, session=f"handoff-{self.id}", span=self.id)

    def event(self, event: str, status: str, **fields: Any) -> Event:
        known = self.schema is not None or (self.tool is not None and self.tool.name == self.name)
        return Event(event, status, self.id, self.route.name, self.caller, self.name, known, self.arguments, **fields)

    def report(self, event: str, status: str, **fields: Any) -> None:
        """Tell the observers something about this call. `fields` are those of `Event`."""
        self.observe(self.event(event, status, **fields))


class Mend(msgspec.Struct, frozen=True):
    """Go on with these arguments. With no `reason` it is only a better reading: nothing is rewritten or reported."""

    arguments: Any
    reason: str | None
    # The arguments as they were read before the mend, if not as the call had them. Only what differs is rewritten.
    as_read: Any = None
    # For a proposed call: the tool that it really is a call of. That tool's chain then judges it anew.
    name: str | None = None


class Refuse(msgspec.Struct, frozen=True):
    """Stop the call. A model is told why and asked again, up to `reasks` times in one turn.

    After that the agent gets a fixed text in place of the call or, with `then="pass"`, the call as it is.
    An executing call has no model to ask, so it goes straight to `then`.
    """

    refusal: Refusal
    reasks: int = 1
    then: Literal["replace", "pass"] = "replace"


class Hold(msgspec.Struct, frozen=True):
    """Stop the call until a person has decided. The model is not asked again, and the user is told at once."""

    refusal: Refusal


Verdict = Mend | Refuse | Hold


class Rewrite(msgspec.Struct, frozen=True):
    """Give the agent this body in place of the result's own."""

    body: bytes
    reason: str
