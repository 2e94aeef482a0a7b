"""Plays the agent's part in each case. Every turn starts from the recorded history, whatever the last one gave."""

import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import msgspec

from reach_sidecar import calls, jsontext, messages
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.events import new_id
from reach_sidecar.messages import Result
from reach_sidecar.protocols.values import Json, mapping, objects
from reach_sidecar.replay import chat, comparing, modes, placeholders, requests
from reach_sidecar.replay.cases import Call, Case, Message, ReplayError, Request, Round, Suite, Turn, Usage
from reach_sidecar.replay.comparing import Difference
from reach_sidecar.replay.live import LiveModel
from reach_sidecar.replay.operator import Operator
from reach_sidecar.replay.stage import IDENTITY, MARK, Respond, Stage, StandIn, load_policy, staged

# The sidecar's clock skips ahead, so that no case meets another's cache or writes, and no turn another's quota.
BETWEEN_CASES, BETWEEN_TURNS = 2 * 86400, 61


class Outcome(msgspec.Struct):
    name: str
    calls: int
    seconds: float
    differences: list[Difference]


async def run(
    suite: Suite,
    policy_file: Path,
    installed: Catalogue,
    live: LiveModel | None,
    done: Callable[[], object],
    warn: Callable[[str], object],
) -> list[Outcome]:
    """Raises `PolicyError` and `ReplayError`."""
    stand_in, outcomes = StandIn(), []
    policy = load_policy(policy_file, installed, stand_in)
    if warning := modes.shadow_warning(policy):
        warn(warning)
    placeholders.admit(suite, policy)
    async with staged(policy, stand_in) as stage:
        for case in suite.cases:
            started = time.perf_counter()
            stage.clock.skipped += BETWEEN_CASES
            differences = await Agent(stage, suite, case, live).play()
            expected = sum(len(turn.expect) for turn in case.turns)
            outcomes.append(Outcome(case.name, expected, round(time.perf_counter() - started, 3), differences))
            done()
    return outcomes


class Agent:
    def __init__(self, stage: Stage, suite: Suite, case: Case, live: LiveModel | None) -> None:
        self._stage, self._suite, self._case, self._live = stage, suite, case, live
        self._keys = suite.key | case.key
        facts = {"session": new_id() if case.session else None, "actor": case.actor, "roles": ",".join(case.roles)}
        self._headers = {IDENTITY[fact]: value for fact, value in facts.items() if value} | {MARK: stage.stand_in.mark}
        self._history: list[Json] = []
        # The calls that have no result yet: the id that the case knows each by, and its id in this run.
        self._waiting: list[tuple[str | None, str]] = []
        self._route: str | None = None
        self._tools = ""
        self._listed: dict[str, set[str]] = {}
        self._model = case.model
        self._operator = Operator(stage)
        self._number = 0
        self._found: list[Difference] = []

    async def play(self) -> list[Difference]:
        turns = self._case.turns
        for self._number, turn in enumerate(turns, 1):
            self._stage.clock.skipped += BETWEEN_TURNS
            self._route, self._tools = turn.route or self._route, self._tools if turn.tools is None else turn.tools
            self._model = turn.model_name or self._model
            # The requests carry out the expected calls, so with other calls they would not have been made.
            if not turn.asks or await self._ask(turn):
                following = turns[self._number].messages if self._number < len(turns) else []
                results = iter([message.result for message in following if message.result is not None])
                for request in turn.requests:
                    await self._request(request, turn, next(results, "{}"))
        return self._found

    async def _send(self, wire: requests.Wire, respond: Respond) -> Result:
        stand_in, (method, target, headers, body) = self._stage.stand_in, wire
        stand_in.respond, stand_in.calls, stand_in.events = respond, [], []
        return await self._stage.ask(
            messages.Request.to(method, self._stage.url + target, headers | self._headers, body)
        )

    def _note(self, difference: Difference | None) -> bool:
        """True if there is none."""
        if difference:
            for event in self._stage.stand_in.events:
                if event.reason and event.plugin:
                    line = f" (policy line {event.policy_line})" if event.policy_line else ""
                    cause = f"{event.plugin}{line}: {event.tool or 'the turn'} {event.status}: {event.reason}"
                    difference.causes += [] if cause in difference.causes else [cause]
            self._found.append(difference)
        return difference is None

    def _model_route(self) -> str:
        names = [name for name, route in self._stage.policy.upstreams.items() if route.route.kind == "llm"]
        if self._route not in names and len(names) != 1:
            wanted = f"called {self._route}" if self._route else "to take; name one with `route:`"
            raise ReplayError(f"case {self._case.name}: the policy has no route of kind llm {wanted}")
        return self._route if self._route in names else names[0]

    def _add(self, message: Message, freeform: set[str]) -> None:
        if message.assistant is not None:
            self._said(chat.assistant(message.assistant, message.calls, freeform, self._prefix()), message.calls)
        elif message.result is not None:
            known = [pair for pair in self._waiting if pair[0] == message.id]
            unnamed = [pair for pair in self._waiting if None in (pair[0], message.id)]
            if pair := next(iter(known + unnamed), None):
                self._waiting.remove(pair)
            call_id = pair[1] if pair else message.id
            self._history.append({"role": "tool", "tool_call_id": call_id, "content": message.result})
        else:
            role, text = ("user", message.user) if message.system is None else ("system", message.system)
            self._history.append({"role": role, "content": text})

    def _prefix(self) -> str:
        return f"call_{new_id(96)}"

    def _said(self, message: Json, recorded: list[Call]) -> None:
        self._history.append(message)
        made = chat.calls_in(message)
        if self._case.any_order:
            made.sort(key=lambda call: comparing.shown(call, self._keys))
            ranks = sorted(range(len(recorded)), key=lambda at: comparing.shown(recorded[at], self._keys))
            made = [made[ranks.index(at)] for at in range(len(made))]
        self._waiting = [(known.id, str(call.id)) for known, call in zip(recorded, made, strict=True)]

    async def _ask(self, turn: Turn) -> bool:
        """Whether the expected calls came out."""
        tools = self._suite.tools.get(self._tools, [])
        names, freeform = {tool.name for tool in tools}, {tool.name for tool in tools if tool.freeform}
        if turn.keep is not None:
            del self._history[turn.keep :]
        for message in turn.messages:
            self._add(message, freeform)
        rounds, current, hidden, failures = iter(turn.model), Round(), list[str](), list[ReplayError]()
        # The turn's tokens all count in its first round.
        usages = iter([turn.usage or Usage()])

        async def model(request: messages.Request) -> Result:
            nonlocal current
            assert isinstance(request.body, bytes)
            body, current = jsontext.loads(request.body), next(rounds, Round())
            if not self._live:
                hidden.extend({call.tool for call in current.calls} & names - chat.offered(body) - set(turn.hidden))
                message = chat.assistant(current.say, current.calls, freeform, self._prefix())
                return chat.completion(message, next(usages, Usage()))
            try:
                return await self._live.answer(body, self._stage.client)
            except ReplayError as error:
                failures.append(error)
                return Result.of({}, 400)

        self._stage.stand_in.result_of = lambda call: _recorded_result(call, [current, *turn.model])
        await self._operator.before_turn(turn)
        body = {"model": self._model, "messages": self._history}
        body |= {"tools": list(map(chat.tool, tools))} if tools else {}
        result = await self._send(requests.posted(f"/{quote(self._model_route())}{self._path()}", body), model)
        if failures:
            raise ReplayError(f"case {self._case.name}, turn {self._number}: {failures[0]}")
        reply = chat.message_in(result.value()) or {}
        got = self._served() + chat.calls_in(reply)
        agrees = self._note(
            comparing.of_calls(self._number, turn.expect, got, self._keys, self._case.any_order)
            or comparing.of_stop(self._number, turn.stopped, self._stopped())
            if reply
            else Difference(self._number, "error", f"the sidecar answered HTTP {result.status}: {result.reason}")
        )
        if agrees:
            await self._operator.remember()
            for name in sorted(hidden):
                self._note(
                    Difference(self._number, "hidden", f"the model is no longer offered {name}, which it called")
                )
        expected, last = [call for call in turn.expect if not call.served], turn.model[-1] if turn.model else Round()
        if len(last.calls) == len(expected):
            expected = [msgspec.structs.replace(e, id=e.id or c.id) for e, c in zip(expected, last.calls, strict=True)]
        if not agrees or (self._live and last.say and not expected):
            reply = chat.assistant(last.say, expected, freeform, self._prefix())
        self._said(reply, expected)
        return agrees

    def _path(self) -> str:
        prefix = self._stage.policy.upstreams[self._model_route()].spec.upstream.prefix
        return "/chat/completions" if prefix.endswith("/v1") else "/v1/chat/completions"

    def _stopped(self) -> str | None:
        events = self._stage.stand_in.events
        return next((event.code for event in events if (event.event, event.status) == ("turn", "answered")), None)

    def _served(self) -> list[Call]:
        stand_in = self._stage.stand_in
        codes = {event.id: event.code for event in stand_in.events if event.event == "result"}
        return [
            Call(tool=str(call.name), arguments=call.arguments, served=True)
            for call in stand_in.calls
            if call.served and comparing.outcome(codes.get(call.id)) in ("sent", "replayed")
        ]

    async def _request(self, request: Request, turn: Turn, text: str) -> None:
        async def service(sent: messages.Request) -> Result:
            return requests.answer(request, text)

        if request.mcp and request.expect == "sent" and await self._is_hidden(request):
            self._note(Difference(self._number, "hidden", f"route {request.route} no longer lists {request.mcp}"))
        stand_in, policy = self._stage.stand_in, self._stage.policy
        await self._operator.before_request(request)
        stand_in.result_of = lambda call: requests.result(text)
        result = await self._send(requests.wire(request, turn.expect, policy), service)
        seen = stand_in.calls
        mended = {name: mapping(call.arguments).get(name) for call in seen for name in call.changed}
        # One that is refused before any plugin judges it has only its event.
        tools = [call.name for call in seen] + [event.tool for event in stand_in.events if event.event == "result"]
        guards = modes.enforced(policy, seen[0]) if seen else ()
        fate = comparing.Fate(result.headers.get("Reach-Code"), next(iter(tools), None), mended, guards)
        if self._note(comparing.of_request(self._number, request, fate)):
            await self._operator.remember(request)

    async def _is_hidden(self, request: Request) -> bool:
        tools = self._suite.servers.get(request.route, [])
        sent = [each for turn in self._case.turns for each in turn.requests if each.route == request.route]
        names = {str(each.tool): each.mcp for each in sent if each.mcp}

        async def server(sent: messages.Request) -> Result:
            return requests.listing(tools, names)

        if tools and request.route not in self._listed:
            asking = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
            result = await self._send(requests.posted(f"/{quote(request.route)}", asking), server)
            self._listed[request.route] = {tool["name"] for tool in objects(mapping(result.value()).get("tools"))}
        return any(tool.name == request.tool for tool in tools) and request.mcp not in self._listed[request.route]


def _recorded_result(call: calls.Call, rounds: list[Round]) -> Result:
    """The result of the same call if there is one, and else of the same tool."""
    pairs = [
        pair for each in rounds for pair in zip(each.calls, each.results, strict=False) if pair[0].tool == call.name
    ]
    pairs.sort(key=lambda pair: pair[0].arguments != call.arguments)
    return requests.result(pairs[0][1] if pairs else "{}")
