"""The conversation's side: the user's answer to a question, and news for the model."""

import unicodedata
from contextlib import suppress

from reach_plugins.confirm import approvals
from reach_plugins.confirm.approvals import Approval
from reach_plugins.confirm.triggers import Rules
from reach_sidecar.api import NOTE, Answer, Call, Edit, Notice, Rows, Services, StoreError, Turn, jsontext

QUESTIONS = {
    "en": 'Reply "confirm" to go ahead with {summary}, or "cancel" to drop it.',
    "zh": "即将执行 {summary}，回复“确认”继续，或回复“取消”放弃。",
}
_WORDS = dict.fromkeys(["confirm", "confirmed", "i confirm", "确认", "我确认", "确认执行", "確認"], "approve")
_WORDS |= dict.fromkeys(["cancel", "取消"], "deny")
_NEWS = {
    "approved": "The held call {} has been approved. Make it again now, with exactly the same arguments.",
    "denied": "The held call {} was declined, and was not carried out. Do not make it again.",
    "expired": "The held call {} was not confirmed in time, and was not carried out.",
}
# What a conversation keeps: that it may have approvals, the one its last reply asked about, and what it was told.
WATCH, ASKED, TOLD = "confirm.watch", "confirm.asked", "confirm.told"


def sentence(call: Call, approval: Approval, rules: Rules, standard: str, language: str) -> str:
    """What the user reads in place of a held call. Its reference also keeps two like conversations apart."""
    asks = "chat" in approval.approvers
    if call.turn:
        # The user is shown only the first held call of a reply, so that is the only one that they can confirm.
        call.turn.kept.setdefault(ASKED, approval.id if asks else None)
    if asks:
        standard = (rules.question or QUESTIONS[language]).replace("{summary}", approval.summary)
    return f"{standard} (#{approval.id})"


def _answer_in(turn: Turn) -> str | None:
    """Only one whole user message, straight after the question. A tool's result or a longer text is no answer."""
    new = [message for message in turn.messages[turn.fresh :] if message.role != "system"]
    if not turn.continues or len(new) != 1 or new[0].role != "user" or len(new[0].text) > 100:
        return None
    return _WORDS.get(unicodedata.normalize("NFKC", new[0].text).casefold().strip().rstrip(".!。 "))


async def edits_for(turn: Turn, services: Services) -> list[Edit]:
    asked, session = turn.kept.pop(ASKED, None), turn.caller.session
    if not (session and turn.kept.get(WATCH)):
        return []
    step = _answer_in(turn) if asked else None
    approval = await _decide(turn, asked, step, services) if step else None
    # A call of an offered tool never goes to the agent, so the model is told to make it again.
    if approval and approval.state == "approved" and not _is_offered(approval.tool, turn):
        return [Answer(call=(approval.tool, jsontext.loads(approval.arguments)))]
    # With the store down the model goes untold, and a call that it makes again is refused.
    with suppress(StoreError):
        if services.store.up:
            return await _news(turn, session, services)
    return []


def _is_offered(name: str, turn: Turn) -> bool:
    tool = turn.declared(name)
    return tool is not None and tool.has_door and name not in map(turn.called, turn.tools)


async def _decide(turn: Turn, approval_id: str, step: str, services: Services) -> Approval | None:
    now, caller = services.clock.now(), turn.caller

    def change(rows: Rows) -> tuple[Approval | None, bool]:
        approval = approvals.load(rows, approval_id)
        if not approval or (approval.caller.session, approval.caller.actor) != (caller.session, caller.actor):
            return None, False
        approval.by = f"chat: {caller.actor or 'the user'}"
        moved = approval.move(rows, step, now)
        if moved and step == "deny":
            rows.delete(approval.key)  # A user may change their mind, and is then asked again.
        return approval if approval.state_at(now) != "expired" else None, moved

    approval, moved = await services.store.update(change, durable=True)
    if approval and moved:
        services.engine.report(approval.event(approval.state))
    return approval


async def _news(turn: Turn, session: str, services: Services) -> list[Edit]:
    store, now = services.store, services.clock.now()
    [ids] = await store.peek([approvals.session_key(session)], list[str])
    found = await store.peek([f"approval:{approval_id}" for approval_id in ids], Approval) if ids else []
    mine = [a for a in found if a and a.at >= turn.since and a.caller.actor == turn.caller.actor]
    news = {f"{a.id} {state}": _NEWS[state].format(a.summary) for a in mine if (state := _newsworthy(a, now))}
    told, turn.kept[TOLD] = turn.kept.get(TOLD, ()), list(news)
    return [Notice(NOTE + text) for key, text in news.items() if key not in told]


def _newsworthy(approval: Approval, now: float) -> str | None:
    state = "denied" if approval.state == "denied" else approval.state_at(now)
    # Once a call has had the approval, the model has acted on it, whatever came of that.
    return state if state in _NEWS and (approval.holder is None or state == "denied") else None
