"""One turn with the model: ask, judge, ask again if need be, and give the agent only the final reply."""

import re
from dataclasses import replace
from time import perf_counter

from reach_sidecar import jsontext, limits
from reach_sidecar.calls import Call, Hold, Refuse
from reach_sidecar.conversation.editing import Editor
from reach_sidecar.conversation.history import History
from reach_sidecar.conversation.sessions import State
from reach_sidecar.events import Event, new_id
from reach_sidecar.gateway.answering import answer
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.execution import refusal_for
from reach_sidecar.gateway.judging import Judge, Judged
from reach_sidecar.gateway.outlets import Outlet, StreamOutlet, WholeOutlet
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.gateway.serving import serve
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.messages import Broken, Result
from reach_sidecar.protocols import encodings
from reach_sidecar.protocols.dialect import ModelRequest, Reply
from reach_sidecar.protocols.draft import Draft
from reach_sidecar.protocols.models import Dialect
from reach_sidecar.protocols.values import Json
from reach_sidecar.refusals import Refusal
from reach_sidecar.turns import NOTE, Answer, Message, Proposal, Turn, Usage

NOT_RUN = "Not run, because another call of the same reply was stopped. Make this call again if it is still needed."
LAST_ROUND = f"\n\n{NOTE}That was the last lookup of this turn. Go on with what you have."
OUT_OF_ROUNDS = Refusal("budget_exceeded", "Too many calls were made for one answer.", "out of rounds")


class Asking:
    def __init__(
        self,
        visit: Visit,
        dialect: Dialect,
        request: ModelRequest,
        turn: Turn,
        history: History,
        state: State,
        editor: Editor,
    ) -> None:
        self._visit, self._dialect, self._request, self._turn = visit, dialect, request, turn
        self._history, self._state, self._editor = history, state, editor
        self._place = visit.route.places[None]
        self._chain = self._place.chain(visit.parts.services)
        self._judge = Judge(visit, turn, state, editor, request.has_unlisted_tools)
        # The rounds that the agent will not see, as history.
        self._hidden: list[Json] = []
        # All rounds as plugins see them, if any listens.
        self._heard: list[Message] = []
        self._judged: list[Judged] = []
        self._rounds, self._reasks, self._started = 0, 0, perf_counter()
        self._usages: list[Usage] = []
        self._bytes_out = 0
        self._results: list[Result] = []
        self._outlet: Outlet = WholeOutlet(visit.exchange, request)
        # What the audit will say of the turn.
        self._event = Event("turn", "abandoned", turn.id, turn.route.name, turn.caller)

    async def run(self, draft: Draft | None, own: tuple[str, Answer] | None) -> None:
        """`draft` is the edited request, and `own` a plugin's answer in place of the model's."""
        try:
            if not (own and await self._answer(draft, *own)):
                await self._converse(draft)
        except (Broken, Unreadable):
            self._event.status = "error"
            raise Broken from None
        finally:
            self._outlet.close()
            for result in self._results:
                result.close()
            self._withdraw()
            self._report()

    def _withdraw(self) -> None:
        """Tell plugins of the calls that did not reach the agent, the last first, so that they can undo in order."""
        for item in reversed(self._judged):
            item.call.receipt.settle(False)

    def _ended(self, status: str, plugin: str | None, refusal: Refusal | None) -> None:
        self._event.status, self._event.plugin = status, plugin
        if refusal:
            self._event.code, self._event.reason = refusal.code, refusal.reason

    def _report(self) -> None:
        if self._outlet.late_usage:
            self._usages[-1] = self._outlet.late_usage
        usage = self._usages[0] if len(self._usages) == 1 else sum(self._usages, Usage())
        details = {
            "model": self._request.model[:200],
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cached_tokens": usage.cached,
            # What the agent sent, and what went upstream over all rounds.
            "bytes_in": len(self._request.body),
            "bytes_out": self._bytes_out,
        }
        duration = perf_counter() - self._started
        self._event.attempt, self._event.duration, self._event.details = self._rounds, duration, details
        self._turn.observe(self._event)

    async def _send(self, draft: Draft | None) -> Result:
        visit, request = self._visit, self._visit.request
        body = draft.encode() if draft else self._request.body
        self._bytes_out += len(body)
        if draft:
            request = replace(request, headers=encodings.for_new_body(request.headers), body=body)
            if self._rounds:
                request.headers.popall("Idempotency-Key", None)  # It would get the first reply again.
        turn, transport = self._turn, Sender(visit.parts, visit.route)
        self._call = call = Call(
            None, turn.route, caller=turn.caller, id=turn.id, request=request, observe=turn.observe
        )
        call.turn = turn
        call.transport, call.timeout, call.own = transport, self._place.timeout, self._rounds > 0
        self._rounds += 1
        self._results.append(result := await self._chain.send(call))
        return result

    async def _is_stream(self, result: Result) -> bool:
        """SDKs read a reply as what they asked for, whatever its label. Where the two differ, the bytes decide."""
        if result.is_event_stream == self._request.streamed or "Content-Encoding" in result.headers:
            return result.is_event_stream
        while result.rest and not result.body.strip() and (chunk := await result.rest.read()):
            result.body += chunk
        return re.match(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|:)", result.body) is not None

    async def _converse(self, draft: Draft | None) -> None:
        result = await self._send(draft)
        if not 200 <= result.status < 300 or result.refusal:
            self._ended("error", result.plugin, result.refusal)
            self._event.reason = self._event.reason or f"HTTP {result.status}"
            return await answer(self._visit, self._call, result)
        if await self._is_stream(result):
            self._outlet = StreamOutlet(self._visit.exchange, self._dialect.stream())
        try:
            reply = await self._outlet.receive(result, None)
            assert reply
            while answers := await self._consider(reply):
                draft = draft or self._request.draft()
                if not (better := await self._ask_again(draft, reply, answers)):
                    break
                reply = better
        except Unreadable as error:
            return await self._unreadable(result, error)
        return await self._conclude(reply)

    async def _unreadable(self, result: Result, error: Unreadable) -> None:
        visit, refusal = self._visit, refusal_for(error, "The model's reply", "upstream_failed")
        passes = not (
            visit.exchange.started or visit.is_strict or (isinstance(error, TooLarge) and not self._place.shadow)
        )
        self._turn.report("uninspected", "passed" if passes else "refused", code=refusal.code, reason=refusal.reason)
        self._event.status = "ok" if passes else "error"
        if not passes:
            result.close()
        if not visit.exchange.started:
            await answer(visit, self._call, result if passes else Result.refusing(refusal))

    async def _consider(self, reply: Reply) -> list[tuple[str, bool]] | None:
        """Judge a reply. Returns an answer to each of its calls if the model is to be asked again."""
        self._usages.append(reply.usage())
        if self._chain.listeners:
            self._heard.append(Message("assistant", reply.text(), calls=list(reply.calls)))
        self._judged = judged = await self._judge(reply.calls) if reply.calls else []
        stops = [item.judgement.stop for item in judged if item.judgement.stop]
        if not (stops or (self._editor.offered and any(item.call.served for item in judged))):
            return None
        if not reply.continuable or self._rounds >= limits.ROUNDS:
            return None
        if not all(isinstance(stop, Refuse) and stop.reasks > self._reasks for stop in stops):
            return None
        self._reasks += bool(stops)
        ours = [] if stops else [item for item in judged if item.call.served]
        served = iter(await serve(self._visit, ours, self._editor.offered))
        answers = [next(served) if ours and item.call.served else self._told(item) for item in judged]
        if self._rounds == limits.ROUNDS - 1 and not stops:
            answers[-1] = (answers[-1][0] + LAST_ROUND, answers[-1][1])
        return answers

    def _told(self, item: Judged) -> tuple[str, bool]:
        if stop := item.judgement.stop:
            return self._visit.policy.wording.for_model(stop.refusal, item.call.id), True
        return NOT_RUN, True

    async def _ask_again(self, draft: Draft, rejected: Reply, answers: list[tuple[str, bool]]) -> Reply | None:
        """None if the model cannot be asked, and the reply at hand must do."""
        attempt, results = self._rounds, rejected.results(answers)
        items = rejected.as_history() + results
        # A provider's `conversation` has the request and the rejected reply in it already.
        draft.history = [*results] if self._request.appends_upstream else [*draft.history, *items]
        result = await self._send(draft)
        streams = isinstance(self._outlet, StreamOutlet)
        usable = result.status == 200 and not result.refusal and await self._is_stream(result) == streams
        if not (reply := usable and await self._outlet.receive(result, rejected)):
            self._event.reason = f"asking again failed with HTTP {result.status}"
            if not any(item.judgement.stop for item in self._judged):
                # Nothing was wrong with the reply, so the agent gets the failure, and its SDK tries again.
                if result.failed and not self._visit.exchange.started:
                    await answer(self._visit, self._call, result)
                raise Broken
            return None
        for item in self._judged:
            item.report("reasked" if item.judgement.stop else "served" if item.call.served else "not_run", attempt)
        self._withdraw()
        self._hidden += items
        if self._chain.listeners:
            told = zip(rejected.calls, answers, strict=True)
            self._heard += [Message("tool", text, call_id=call.id, failed=failed) for call, (text, failed) in told]
        return reply

    async def _conclude(self, reply: Reply) -> None:
        upstream_id, blocked = reply.id, [item for item in self._judged if item.blocks]
        unseen = self._replace(reply, blocked) if blocked else []
        # Whether later requests must carry other items in place of the reply that the agent gets.
        instead = bool(blocked) or self._mend(reply)
        self._event.status = "replaced" if blocked else "ok"
        seen, seen_id = self._prepare(reply)
        if self._hidden:
            self._editor.hide(seen, self._hidden, instead=instead)
        if self._request.chains:
            self._editor.chain(upstream_id if upstream_id != seen_id else None, unseen)
        await self._deliver(reply, seen, seen_id, [] if blocked else self._judged)

    def _replace(self, reply: Reply, blocked: list[Judged]) -> list[Json]:
        """End the turn on a fixed text in place of the calls. Returns the history that the model has yet to see."""
        # The user hears of a hold first, since it is theirs to act on.
        stops = sorted(filter(None, (item.judgement.stop for item in blocked)), key=lambda s: not isinstance(s, Hold))
        text, unseen = self._visit.policy.wording.say(stops[0].refusal if stops else OUT_OF_ROUNDS), []
        if reply.continuable:
            unseen = reply.results([self._told(item) for item in self._judged])
            unseen += self._request.invent(text, None).as_history()
            self._hidden += reply.as_history() + unseen
        reply.replace_calls(text)
        for item in self._judged:
            stop = item.judgement.stop
            item.report("held" if isinstance(stop, Hold) else "refused" if stop else "not_run", self._rounds)
        return unseen

    def _mend(self, reply: Reply) -> bool:
        """Write the mends into the reply. True if the model's history must then differ from the agent's."""
        as_written = None
        for index, item in enumerate(self._judged):
            stop, _, mended, name = item.judgement
            if name:
                as_written = as_written or reply.as_history()
            if name or (mended and not stop):
                reply.set_call(index, name, item.call.arguments)
        if differs := bool(as_written or self._outlet.merged):
            self._hidden += as_written or reply.as_history()
        return differs

    async def _answer(self, draft: Draft | None, plugin: str, own: Answer) -> bool:
        """Reply in the model's place. False if a guard stops the plugin's call: the model is then asked."""
        request, refusal = self._request, own.refusal
        call = own.call and Proposal(f"call_{new_id(96)}", own.call[0], jsontext.dumps(own.call[1]).decode())
        self._judged = await self._judge([call]) if call else []
        if any(item.judgement.stop or item.judgement.mended or item.call.served for item in self._judged):
            self._withdraw()
            return False
        reply = request.invent(self._visit.policy.wording.say(refusal) if refusal else own.text, call)
        if request.streamed:
            self._outlet = StreamOutlet(self._visit.exchange, self._dialect.stream())
        self._ended("answered", plugin, refusal)
        seen, seen_id = self._prepare(reply, refusal.code if refusal else "answered")
        if request.chains:
            draft = draft or request.draft()
            self._editor.chain(draft.value("previous_response_id") or "", [*draft.history, *reply.as_history()])
        await self._deliver(reply, seen, seen_id, self._judged)
        return True

    def _prepare(self, reply: Reply, invented: str | None = None) -> tuple[Message, str]:
        if reply.ambiguous and self._visit.is_strict:
            reply.changed = True  # A guard counts on the agent getting the very calls that were judged.
        text, seen_id = self._outlet.prepare(reply, invented)
        return Message("assistant", text, calls=reply.calls), seen_id

    async def _deliver(self, reply: Reply, seen: Message, seen_id: str, released: list[Judged]) -> None:
        """The agent may act on the first byte, so the turn is filed before that."""
        if self._chain.listeners:
            self._chain.replied(
                self._turn, self._heard, Message("assistant", seen.text or reply.text(), calls=reply.calls)
            )
        # After the listeners, since an agent that has a stream's last event may hang up during this wait.
        await self._file(reply, seen, seen_id, released)
        while late := await self._outlet.deliver([item.call.receipt for item in released]):
            if late.calls[: len(reply.calls)] != reply.calls:
                raise Broken
            self._judged = await self._judge(late.calls[len(reply.calls) :])
            if any(item.judgement.stop or item.judgement.mended or item.call.served for item in self._judged):
                # Some calls are out already, so the rest can be neither mended nor asked for again.
                for item in self._judged:
                    item.report("refused", self._rounds)
                raise Broken
            await self._file(reply := late, *self._prepare(late), released := self._judged)

    async def _file(self, reply: Reply, seen: Message, seen_id: str, released: list[Judged]) -> None:
        parts, state, policy = self._visit.parts, self._state, self._visit.policy
        linked = []
        for item in released:
            call, entry, (stop, _, mended, _) = item.call, item.place.entry, item.judgement
            item.report("passed_invalid" if stop else "mended" if mended else "passed", self._rounds)
            if entry and call.link and (entry.tool.route or policy.has_mcp):
                parts.links.remember(
                    call, [name for name, at in entry.spec.link.items() if at is None], self._turn.minted
                )
                linked.append((call.link.call_id, call.id))
        state.calls, state.kept = tuple(linked), self._turn.kept or None
        state.names = {call.id: call.name for call in reply.calls} if self._request.chains and reply.calls else None
        state.acted |= bool(self._judged)
        chain_id = None
        if self._request.chains and reply.document.get("store") is not False:
            chain_id = self._request.chained_to if self._request.appends_upstream else seen_id
        parts.sessions.file(state, self._history, seen, chain_id)
        if self._editor.has_news or (parts.services.store.shared and any(item.call.is_write for item in released)):
            await parts.memory.settle()
