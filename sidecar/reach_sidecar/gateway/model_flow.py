"""A request to a model: whose conversation it is, and what plugins make of it before it is sent."""

from asyncio import to_thread
from collections.abc import Sequence
from functools import cache

from reach_sidecar.conversation.editing import Editor
from reach_sidecar.conversation.history import History
from reach_sidecar.conversation.sessions import State
from reach_sidecar.events import Caller
from reach_sidecar.gateway.answering import uninspected
from reach_sidecar.gateway.asking import Asking
from reach_sidecar.gateway.context import Visit, descriptions, json_or_none, unpacked
from reach_sidecar.heavy import LARGE
from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols.dialect import ModelRequest
from reach_sidecar.protocols.models import Dialect
from reach_sidecar.protocols.tool_list import constraints
from reach_sidecar.turns import Answer, Edit, Turn


async def handle(visit: Visit, dialect: Dialect) -> None:
    parts, sent = visit.parts, visit.request
    try:
        sent.body = await visit.exchange.read()
        body = await unpacked(sent.headers, sent.body) if "Content-Encoding" in sent.headers else sent.body
        large = len(body) >= LARGE
        request = await to_thread(dialect.request, body) if large else dialect.request(body)
        if request.deferred:
            raise Unreadable("it runs in the background, so its calls would not pass here; stream it instead")
    except Unreadable as error:
        return await uninspected(visit, error)

    given = await visit.caller(lambda: json_or_none(request.body))
    if parts.expected:
        given = parts.expected.caller(request.messages, given)
    history = await to_thread(History, request.messages, given) if large else History(request.messages, given)
    state, known = await parts.sessions.resume(request, history, given)
    editor = Editor(request, history, state, known, parts.memory, parts.services.clock.now())
    if state.tool_edits:
        await editor.find_tool_edits()
    chain = visit.route.places[None].chain(parts.services)
    turn = Turn(visit.route.route, request.messages, request.tools, request.model)
    turn.caller = Caller(state.session, given.actor, state.trace, given.roles, given.carried, given.span, given.sampled)
    turn.observe = chain.observe
    turn.fresh, turn.tools_fixed, turn.kept = editor.fresh, editor.tools_fixed, state.kept or {}
    turn.minted, turn.since, turn.continues = given.session is None, state.since, known
    turn.opens = turn.minted and not state.at

    if (known or not request.chained_to) and (mismatch := history.mismatch(list(state.names or ()))):
        turn.report("pairing", mismatch)
    told = []
    if known and state.calls and (notes := await parts.links.notes(state.calls)):
        tail = enumerate(request.messages[history.tail :], history.tail)
        told = [(at, notes[message.call_id]) for at, message in tail if message.call_id in notes]
    edits, own = (
        await _edits(visit, request, turn, state) if chain.request_editors or visit.route.describes else ((), None)
    )
    draft = await editor.apply(edits, told)
    turn.dropped = editor.dropped
    turn.offered = {name: offer.tool for name, offer in editor.offered.items() if name in visit.policy.doors}
    return await Asking(visit, dialect, request, turn, history, state, editor).run(draft, own)


async def _edits(
    visit: Visit, request: ModelRequest, turn: Turn, state: State
) -> tuple[Sequence[Edit], tuple[str, Answer] | None]:
    """What the policy and the plugins would change, and a plugin's own answer, if one has any."""
    turn.lookup = lambda name: visit.route.places[visit.policy.names.get(name)].view
    turn.constraints, turn.chained, turn.earlier_calls = (
        cache(lambda: constraints(request)),
        request.chains,
        state.names or {},
    )
    asked = await visit.route.places[None].chain(visit.parts.services).edit_request(turn)
    edits = [*([] if turn.tools_fixed else descriptions(visit.route, turn)), *(edit for _, edit in asked)]
    answers = [(plugin, edit) for plugin, edit in asked if isinstance(edit, Answer)]
    # A refusal wins over a call, and the first call over a later one.
    return edits, min(answers, key=lambda answer: answer[1].call is not None, default=None)
