"""What a model dialect must know of requests and replies. The engine handles turns once, against these classes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from reach_sidecar import jsontext, limits
from reach_sidecar.limits import Unreadable
from reach_sidecar.lru import Lru
from reach_sidecar.protocols.draft import Draft, members
from reach_sidecar.protocols.values import (
    Json,
    as_object,
    objects,
    string,
    summed,
)
from reach_sidecar.turns import Message, Proposal, ToolSpec, Usage

# A large request is read in a thread.
_SHARED = threading.Lock()


class Reply(ABC):
    """One whole answer from the model, in the shape it has when it is not streamed."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self.calls: list[Proposal] = self._read_calls()
        self.changed = False
        # True if its pieces came in a way that some SDKs would join into other calls than these.
        self.ambiguous = False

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
        with _SHARED:
            known, found = self._toolsets.get(key) or (None, None)
        if found is None or known != raw:
            # One by one, since the event loop can have its turn only between two calls of the parser.
            found = Toolset(self.specs(objects([jsontext.loads(tool) for tool in members(raw)])))
            with _SHARED:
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
    def amend(self, item: Json, block: int | None, text: str, append: bool) -> None:
        """Replace or add to the text of a history item, or of the result that is one `block` of it."""

    @abstractmethod
    def read_reply(self, document: Json) -> Reply: ...

    @abstractmethod
    def invent(self, text: str, call: Proposal | None) -> Reply:
        """A reply from the sidecar."""

    def draft(self) -> Draft:
        return Draft(self.body, self.history_key)


class Toolset(Mapping[str, ToolSpec]):
    """Agents send the same tools with every request, so one of these serves them all."""

    def __init__(self, specs: Iterator[ToolSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        # An entry with no name stands for tools that only the provider knows.
        self.partial = self._specs.pop("", None) is not None
        self.digest = jsontext.digest(list(self._specs))
        # The edits that were last made to it, and the list that they gave.
        self.last_edited: tuple[object, Raw] | None = None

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
