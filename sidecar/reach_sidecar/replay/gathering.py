"""Turns recordings into cases: one for each conversation, and one for each route's requests that belong to none."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from reach_sidecar import recordings
from reach_sidecar.replay.cases import Call, Case, Message, ReplayError, Request, Round, Suite, Tool, Turn, Usage
from reach_sidecar.replay.comparing import outcome
from reach_sidecar.turns import ToolSpec

_IN_PATHS = "/%:@!$&'()*+,;="
NAME_WORDS, NAME_CHARS = 8, 60


@dataclass
class _Conversation:
    case: Case
    history: list[recordings.Message] = field(default_factory=list)
    route: str | None = None
    tools: str = ""
    model: str = ""
    # When each request ended that a replay can answer as it was answered, by its id.
    answered: dict[str, float] = field(default_factory=dict)
    # What the sidecar has carried out for the turn whose line is yet to come.
    served: list[Call] = field(default_factory=list)


class _Gatherer:
    def __init__(self) -> None:
        self.suite = Suite(version=1, cases=[])
        self.lost = 0
        self._kinds: dict[str, str] = {}
        self._lists: dict[str, str] = {}
        self._conversations: dict[str, _Conversation] = {}
        self._unended: dict[str, Turn] = {}

    def add(self, entry: recordings.Entry | recordings.Ending) -> None:
        match entry:
            case recordings.Route():
                self._kinds[entry.name] = entry.kind
            case recordings.Tools() if self._kinds.get(entry.route) == "mcp":
                listed = [*self.suite.servers.get(entry.route, ()), *map(_tool, entry.tools)]
                self.suite.servers[entry.route] = list({tool.name: tool for tool in listed}.values())
            case recordings.Tools():
                name = self._lists.setdefault(entry.id, f"list-{len(self._lists) + 1}")
                self.suite.tools[name] = list(map(_tool, entry.tools))
            case recordings.Turn():
                self._turn(entry, self._conversation(entry.session, entry))
            case recordings.Ending(usage=used) if turn := self._unended.pop(entry.id, None):
                counts = [max(0, count) for count in (used.input, used.output, used.cached)]
                turn.usage, turn.stopped = Usage(*counts) if any(counts) else None, entry.stopped
            case recordings.Request():
                self._request(entry, self._conversation(entry.session or f"requests to {entry.route}", entry))
            case recordings.Gap():
                self.lost += entry.lost

    def _conversation(self, name: str, entry: recordings.Turn | recordings.Request) -> _Conversation:
        if not entry.session:
            name += f" by {entry.actor}" if entry.actor else ""
        if name not in self._conversations:
            self._conversations[name] = _Conversation(Case(name=name, session=bool(entry.session), turns=[]))
            self.suite.cases.append(self._conversations[name].case)
        case = self._conversations[name].case
        case.actor, case.roles = case.actor or entry.actor, case.roles or list(entry.roles)
        return self._conversations[name]

    def _turn(self, entry: recordings.Turn, so_far: _Conversation) -> None:
        history, last, tools = entry.history(so_far.history), so_far.history, self._lists.get(entry.tools or "", "")
        same = next((at for at, pair in enumerate(zip(last, history, strict=False)) if pair[0] != pair[1]), None)
        same = min(len(last), len(history)) if same is None else same
        rounds: list[Round] = []
        for message in entry.written:
            if message.role == "assistant":
                rounds.append(Round(say=message.text, calls=list(map(_call, message.calls))))
            elif rounds:
                rounds[-1].results.append(message.text)
        expect = [
            Call(tool=call.tool, arguments=call.arguments, text=call.text) for call in map(_call, entry.reply.calls)
        ]
        turn = Turn(
            keep=None if same == len(last) else same,
            route=None if entry.route == so_far.route else entry.route,
            tools=None if tools == so_far.tools else tools,
            messages=list(map(_message, history[same:])),
            model=rounds,
            hidden=list(entry.hidden),
            expect=so_far.served + expect,
        )
        so_far.case.turns.append(turn)
        self._unended[entry.id] = turn
        if entry.model and not so_far.model:
            so_far.case.model = so_far.model = entry.model
        elif entry.model not in ("", so_far.model):
            turn.model_name = so_far.model = entry.model
        so_far.history, so_far.route, so_far.tools, so_far.served = [*history, entry.reply], entry.route, tools, []

    def _request(self, entry: recordings.Request, so_far: _Conversation) -> None:
        arguments = entry.arguments
        if entry.served:
            if outcome(entry.code) in ("sent", "replayed"):
                arguments = arguments | entry.mended if entry.mended else arguments
                so_far.served.append(Call(tool=str(entry.tool), arguments=arguments, served=True))
            return
        http = None if entry.door or entry.mcp else f"{entry.method} {quote(entry.path, _IN_PATHS, errors='replace')}"
        request = Request(route=entry.route, tool=entry.tool, http=http, mcp=entry.mcp, mended=entry.mended)
        request.expect = outcome(entry.code)
        request.status = entry.status if entry.status >= 200 and request.expect == "sent" else 200
        request.idempotency_key = entry.key
        if entry.repeat_of and not (entry.code == "replayed" and entry.repeat_of in so_far.answered):
            request.guard = entry.guard
        elif entry.repeat_of and entry.began < so_far.answered[entry.repeat_of]:
            request.guard = entry.guard  # The two ran at once, and a replay sends one at a time.
        elif not (entry.code or entry.failed or entry.left):
            so_far.answered[entry.id] = entry.time
        if http is None:
            request.arguments = arguments
        else:
            request.query = dict(entry.query)
            request.body = arguments if entry.encoding == "other" else entry.body
            request.encoding = entry.encoding if entry.encoding in ("form", "text") else "json"
        # With no conversation to say what belongs together, each but a repeat stands alone.
        if not (so_far.case.turns and (entry.session or entry.repeat_of)):
            so_far.case.turns.append(Turn())
        so_far.case.turns[-1].requests.append(request)


def gather(paths: Iterable[Path]) -> tuple[Suite, int]:
    """The cases, and how many entries the recordings say that they lack. Raises `RecordingError`."""
    gatherer = _Gatherer()
    for path in paths:
        for _, entry in recordings.numbered(path):
            gatherer.add(entry)
    gatherer.suite.cases = [case for case in gatherer.suite.cases if case.turns]
    if not gatherer.suite.cases:
        raise ReplayError("the recording holds no conversation and no request")
    _name(gatherer.suite.cases)
    return gatherer.suite, gatherer.lost


def _name(cases: list[Case]) -> None:
    """After the user's first words, where there are any."""
    counts, taken = Counter[str](), set[str]()
    for case in cases:
        said = (
            message.user.split(None, NAME_WORDS) for turn in case.turns for message in turn.messages if message.user
        )
        case.name = plain = " ".join(next(filter(None, said), [])[:NAME_WORDS])[:NAME_CHARS].rstrip() or case.name
        while case.name in taken:
            counts[plain] += 1
            case.name = f"{plain} ({counts[plain] + 1})"
        taken.add(case.name)


def _tool(spec: ToolSpec) -> Tool:
    name = spec.name.removeprefix(f"{spec.namespace}.") if spec.namespace else spec.name
    freeform = not spec.plain and spec.parameters is None
    return Tool(name=name, description=spec.description, parameters=spec.parameters, freeform=freeform)


def _call(call: recordings.Call) -> Call:
    return Call(tool=call.name, arguments={} if call.arguments is None else call.arguments, text=call.text, id=call.id)


def _message(message: recordings.Message) -> Message:
    match message.role:
        case "tool":
            return Message(result=message.text, id=message.call_id)
        case "assistant":
            return Message(assistant=message.text, calls=list(map(_call, message.calls)))
        case "system":
            return Message(system=message.text)
    return Message(user=message.text)
