"""The calls of one reply, each judged by its own tool's chain."""

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.calls import Call, Hold, Link, Refuse
from reach_sidecar.chain import Judgement
from reach_sidecar.conversation.editing import Editor
from reach_sidecar.conversation.history import is_unique
from reach_sidecar.conversation.sessions import State
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.execution import new_call
from reach_sidecar.limits import Unreadable
from reach_sidecar.policy.compiled import Place
from reach_sidecar.turns import Proposal, Turn


class Judged(msgspec.Struct):
    call: Call
    place: Place
    judgement: Judgement

    @property
    def blocks(self) -> bool:
        """Whether the call can never reach the agent as it is."""
        stop = self.judgement.stop
        return self.call.served or isinstance(stop, Hold) or (isinstance(stop, Refuse) and stop.then == "replace")

    def report(self, status: str, attempt: int) -> None:
        stop, plugin, mended, _ = self.judgement
        code, reason = (stop.refusal.code, stop.refusal.reason) if stop else (None, mended)
        event = self.call.event("call", status)
        event.attempt, event.plugin, event.code, event.reason = attempt, plugin, code, reason
        event.details = {"turn_id": self.call.turn.id} if self.call.turn else None
        self.call.observe(event)


class Judge:
    def __init__(self, visit: Visit, turn: Turn, state: State, editor: Editor, unlisted: bool) -> None:
        self._visit, self._turn, self._state = visit, turn, state
        self._served, self._unlisted = editor.offered, unlisted

    async def __call__(self, proposals: list[Proposal]) -> list[Judged]:
        twins: dict[str, int] = {}
        judged = []
        for proposal in proposals:
            item = await self._judge(proposal, twins if len(proposals) > 1 else None)
            if name := item.judgement.redirect:
                first = item.judgement
                real = Proposal(proposal.id, name, jsontext.dumps(item.call.arguments).decode())
                item = await self._judge(real, twins)
                item.judgement = item.judgement._replace(redirect=name)
                if not item.judgement.plugin:
                    item.judgement = first
            judged.append(item)
        return judged

    async def _judge(self, proposal: Proposal, twins: dict[str, int] | None) -> Judged:
        call, place = self._call(proposal)
        if call.link and twins is not None:
            key = jsontext.digest(call.name, call.arguments)
            call.link.nth = twins[key] = twins.get(key, -1) + 1
        return Judged(call, place, await place.chain(self._visit.parts.services).judge(call))

    def _call(self, proposal: Proposal) -> tuple[Call, Place]:
        visit, turn, state, name = self._visit, self._turn, self._state, proposal.name
        listed = f"{proposal.namespace}.{name}" if proposal.namespace else name
        offer = self._served.get(listed)
        spec = offer.tool if offer else turn.tools.get(listed)
        # A glob is about the agent's tools, not ours.
        place = visit.route.places[visit.policy.tools.get(name) if offer else visit.policy.names.get(name)]
        if offer and (owner := visit.policy.catalogue.get(offer.owner)):
            place = place.served_by(owner, visit.parts.services)
        call = new_call(visit.parts, place, name, turn.caller)
        call.stage, call.text, call.turn = "proposed", proposal.arguments, turn
        # With no list at all, the agent describes its tools in some other way.
        call.offered = (
            spec is not None or self._unlisted or bool(proposal.namespace) or not (turn.tools or turn.offered)
        )
        call.served = offer is not None
        call.schema = spec and spec.parameters
        call.link = Link(call.id, proposal.id, state.session, state.user_turn, turn.id, since=state.since)
        if place.entry:
            call.link.prompt, call.link.unique = state.prompt, is_unique(proposal.id)
        if proposal.freeform:
            call.arguments, call.freeform = proposal.arguments, True
        elif proposal.arguments.strip() in ("", "null"):
            call.arguments = {}
        else:
            try:
                call.arguments = jsontext.load_arguments(proposal.arguments)
            except Unreadable as error:
                call.flaw = f"the arguments cannot be read: {error}"
        return call, place
