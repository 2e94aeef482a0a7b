"""What a model dialect must know. The engine's handling of turns is written once, against these three classes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Raw

from reach_sidecar import jsontext, limits
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.lru import Lru
from reach_sidecar.protocols import sse
from reach_sidecar.turns import Message, Proposal, ToolSpec, Usage

T = TypeVar("T")
Json = dict[str, Any]
# An entry of a request's history: the agent's own bytes, or a value of ours.
Item = Raw | Json
# Each token comes in an event of a few hundred bytes, so this is room for some 500,000 of them.
STREAM_BYTES = 128 * limits.MIB
NOTHING = Raw(b"")

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


def objects(value: Any) -> list[Json]:
    """The objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def count(value: Any) -> int:
    return value if isinstance(value, int) else 0


def argument_text(value: Any) -> str:
    """Some servers send arguments already parsed, or not at all."""
    return value if isinstance(value, str) else "" if value is None else jsontext.as_text(value)


def as_object(text: str) -> Json:
    """Arguments for a history that goes upstream again. Servers reject one whose arguments do not parse."""
    try:
        return mapping(jsontext.load_arguments(text))
    except Unreadable:
        return {}


def sendable(text: str) -> str:
    return text if as_object(text) else "{}"


def summed(first: Any, second: Any) -> Any:
    """Two usage objects added up field by field, whatever fields the provider has."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: summed(first.get(key), second.get(key)) for key in second | first}
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    return first if second is None else second


def with_text(content: Any, text: str, append: bool, part_type: str = "text") -> Any:
    """Content with its text replaced or added to. Images and cache marks stay."""
    if not isinstance(content, list):
        return f"{content}\n\n{text}" if append and content else text
    if append:
        return [*content, {"type": part_type, "text": text}]
    texts = [part for part in objects(content) if "text" in part]
    others = [part for part in objects(content) if "text" not in part]
    return [(texts[-1] if texts else {"type": part_type}) | {"text": text}, *others]


def split(data: bytes | Raw, decode: Callable[[bytes | Raw], T]) -> T:
    """An object's or a list's members, each as the bytes it came as wherever msgspec can skip over them."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        value = jsontext.loads(data)
        members: Any = (
            {key: Raw(jsontext.dumps(item)) for key, item in value.items()}
            if isinstance(value, dict)
            else [Raw(jsontext.dumps(item)) for item in value]
        )
        return members  # type: ignore[no-any-return]


class Draft:
    """A request being edited. What is not edited keeps its bytes and its place."""

    def __init__(self, body: bytes, history_key: str) -> None:
        self.fields: Json = split(body, _fields)
        self._key = history_key
        history = self.fields.get(history_key, NOTHING)
        opening = bytes(memoryview(history)[:1])
        self.history: list[Item] = list(split(history, _items)) if opening == b"[" else []
        if opening == b'"':
            self.history.append({"role": "user", "content": history})

    def value(self, name: str) -> Any:
        found = self.fields.get(name)
        return jsontext.loads(found) if isinstance(found, Raw) else found

    def members(self, name: str) -> list[Raw]:
        found = self.fields.get(name, NOTHING)
        return split(found, _items) if bytes(memoryview(found)[:1]) == b"[" else []

    def encode(self) -> bytes:
        return jsontext.dumps(self.fields | {self._key: self.history})


def opened(item: Item) -> Json:
    """An item as a value of our own, to change."""
    return mapping(jsontext.loads(item if isinstance(item, Raw) else jsontext.dumps(item)))


class Reply(ABC):
    """One whole answer from the model, in the shape it has when it is not streamed."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self.calls: list[Proposal] = self._read_calls()
        self.changed = False

    @abstractmethod
    def _read_calls(self) -> list[Proposal]: ...

    @property
    def id(self) -> str:
        return string(self.document.get("id"))

    @property
    def calls_are_whole(self) -> bool:
        """Whether a stream that just stops here can be taken to have finished its calls."""
        return all(call.freeform or call.arguments == "{}" or as_object(call.arguments) for call in self.calls)

    @property
    def continuable(self) -> bool:
        """Whether the model can be asked again on top of this reply."""
        return True

    @abstractmethod
    def text(self) -> str: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def as_history(self) -> list[Json]:
        """The reply as a later request must carry it, reasoning and signatures included."""

    @abstractmethod
    def results(self, answers: Sequence[tuple[str, bool]]) -> list[Json]:
        """History that answers each call with a text, and whether that is an error."""

    @abstractmethod
    def _set_arguments(self, index: int, arguments: Any) -> Json:
        """Returns the object that holds them, and the tool's name."""

    @abstractmethod
    def _replace_calls(self, text: str) -> None: ...

    def set_call(self, index: int, name: str | None, arguments: Any) -> None:
        """Change a call's arguments, and its tool too if `name` is given."""
        self._set_arguments(index, arguments)["name"] = name or self.calls[index].name
        self.calls, self.changed = self._read_calls(), True

    def replace_calls(self, text: str) -> None:
        """Take every call out, and end the turn on this text."""
        self._replace_calls(text)
        self.calls, self.changed = self._read_calls(), True

    def add_usage(self, earlier: Any) -> None:
        if earlier:
            self.document["usage"] = summed(earlier, self.document.get("usage"))
            self.changed = True


class Stream(ABC):
    """Makes one stream for the agent out of one or more from the model.

    Events pass as they come until the first piece of a call. From there all are held, to keep their order.
    """

    def __init__(self) -> None:
        self.round = 0
        # All the text that the agent has been sent, and the usage of the rounds that it will not see.
        self.shown: list[str] = []
        self.earlier_usage: Any = None
        # The reply id that the agent was given.
        self.id = ""
        self._reset()

    def _reset(self) -> None:
        self.held: list[tuple[bytes, Json | None]] = []
        self._size = 0
        # `finished`: the model has said that it is done. `ended`: no event can follow. `failed`: with an error.
        self.finished = self.ended = self.failed = False

    def take(self, event: bytes) -> bytes:
        """Absorb an event, and return what the agent gets now."""
        data = sse.data_of(event)
        value = None if data is None else sse.json_of(data)
        if data is not None or self.held:
            self._size += len(event)
            if self._size > STREAM_BYTES:
                raise TooLarge("the streamed reply", STREAM_BYTES)
        if value is None:
            self.ended |= data is not None and data.startswith(b"[DONE]")
        if (value is not None and self._absorb(value)) or self.held:
            self.held.append((event, value))
            return b""
        return self._forward(event, value)

    def release(self, reply: Reply) -> bytes:
        """The held events: as they came if nothing changed, else written anew from `reply`."""
        held, self.held = self.held, []
        if reply.changed:
            return self._rewrite(held, reply)
        return b"".join([self._forward(event, value) for event, value in held])

    def errors(self) -> bytes:
        """The held events that report an error."""
        return b"".join(
            event for event, value in self.held if value and (value.get("error") or value.get("type") == "error")
        )

    def next_round(self, rejected: Reply) -> bytes:
        """Drop what is held, and return what closes the parts that the agent has begun to receive."""
        closing = self._close_round()
        self.earlier_usage = summed(self.earlier_usage, rejected.document.get("usage"))
        self.round += 1
        self._reset()
        return closing

    @abstractmethod
    def _absorb(self, value: Json) -> bool:
        """Add an event to the reply, and say whether it must be held."""

    @abstractmethod
    def _forward(self, event: bytes, value: Json | None) -> bytes:
        """An event as the agent gets it: the same bytes in the first round, renumbered in later ones."""

    @abstractmethod
    def _rewrite(self, held: list[tuple[bytes, Json | None]], reply: Reply) -> bytes: ...

    @abstractmethod
    def _close_round(self) -> bytes: ...

    @abstractmethod
    def reply(self) -> Reply:
        """This round's reply, as far as it has come."""

    @abstractmethod
    def play(self, reply: Reply) -> bytes:
        """The events of a reply that the sidecar wrote, as this round."""


class ModelRequest(ABC):
    """A request to a model, read only as far as it is needed."""

    dialect: ClassVar[str]
    history_key: ClassVar[str] = "messages"
    _toolsets: ClassVar[Lru[tuple[int, bytes], tuple[Raw, "Toolset"]]]

    model = ""
    streamed = False
    # The id of history that the provider holds for us, and whether every reply is added to it for good.
    chains: ClassVar[bool] = False
    chained_to: str | None = None
    appends_upstream = False
    # True when the provider may know of tools that the request does not list.
    has_unlisted_tools = False
    # True when the reply's calls will reach the agent by some later request.
    deferred = False
    # History items with an id that we made up, which the provider would refuse.
    invented_items: tuple[int, ...] = ()
    messages: list[Message]
    tools: "Toolset"

    def __init_subclass__(cls) -> None:
        cls._toolsets = Lru(2 * limits.MIB)

    def __init__(self, body: bytes) -> None:
        self.body = body
        try:
            try:
                self._read(body)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if isinstance(error, msgspec.ValidationError):
                    raise
                # Lone surrogates and NaN, which Python agents send: read a near copy, and forward the original.
                self._read(msgspec.json.encode(jsontext.tame(jsontext.loads(body))))
        except msgspec.ValidationError as error:
            raise Unreadable(f"it is not a {self.dialect} request ({error})") from None
        except RecursionError:
            raise Unreadable("it is nested too deeply") from None

    def _toolset(self, raw: Raw) -> "Toolset":
        # Comparing the bytes is ten times quicker than hashing them.
        key = (len(raw), bytes(memoryview(raw)[-256:]))
        known, found = self._toolsets.get(key) or (None, None)
        if found is None or known != raw:
            found = Toolset(self.specs(objects(jsontext.loads(raw)) if raw else []))
            self._toolsets.put(key, (raw.copy(), found), len(raw) + 512)
        return found

    @abstractmethod
    def _read(self, body: bytes) -> None: ...

    @abstractmethod
    def specs(self, tools: list[Json]) -> Iterator[ToolSpec]:
        """The tools that the agent runs, among these entries of `tools`."""

    @abstractmethod
    def tool_entry(self, spec: ToolSpec) -> Json: ...

    @abstractmethod
    def amend(self, item: Json, call_id: str | None, text: str, append: bool) -> None:
        """Replace or add to the text of a history item, or of the result for `call_id` inside it."""

    @abstractmethod
    def read_reply(self, document: Json) -> Reply: ...

    @abstractmethod
    def invent(self, text: str, call: Proposal | None) -> Reply:
        """A reply from the sidecar."""

    def constraints(self) -> tuple[frozenset[str], bool]:
        """The tools that `tool_choice` names, and whether a call that we invent could be followed up."""
        draft = self.draft()
        choice = draft.value("tool_choice") or draft.value("function_call")
        allowed = mapping(mapping(choice).get("allowed_tools") or choice)
        named = [
            mapping(entry.get("function") or entry.get("custom") or entry)
            for entry in [mapping(choice), *objects(allowed.get("tools"))]
        ]
        forced = frozenset(string(entry.get("name")) for entry in named) - {""}
        free = (mapping(choice).get("type") or choice) in (None, "auto", "required", "any")
        # These providers refuse a call in the history that lacks the model's own reasoning or signature.
        thinks = mapping(draft.value("thinking")).get("type") not in (None, "disabled")
        signs = re.search(r"(?i)gemini|deepseek|kimi.*think", self.model) is not None
        return forced, free and not (thinks or signs or self.appends_upstream or draft.value("n") not in (None, 1))

    def draft(self) -> Draft:
        return Draft(self.body, self.history_key)


class Toolset(Mapping[str, ToolSpec]):
    """Agents send the same tools with every request, so one of these serves them all."""

    def __init__(self, specs: Iterator[ToolSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        # An entry with no name stands for tools that only the provider knows.
        self.partial = self._specs.pop("", None) is not None
        self.digest = jsontext.digest(list(self._specs))

    def __getitem__(self, name: str) -> ToolSpec:
        return self._specs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


def spec_of(entry: Json, schema_key: str = "parameters") -> ToolSpec:
    schema = entry.get(schema_key)
    plain = (
        entry.get("type") in (None, "function", "custom")
        and isinstance(schema, dict)
        and not entry.get("defer_loading")
    )
    return ToolSpec(string(entry.get("name")), string(entry.get("description")), schema, plain=plain)


def function_entry(spec: ToolSpec) -> Json:
    return {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
