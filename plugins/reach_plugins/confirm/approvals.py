"""An approval's record in the store. Each change here is one transaction, so an approval is spent only once."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from reach_plugins.confirm.triggers import Approver, Rules, as_it_came, is_shown_whole, summary
from reach_sidecar.api import Call, Caller, Event, Rows, jsontext

State = Literal["pending", "approved", "denied", "released", "spent"]
# `released`: the model's call has gone to the agent, whose request is yet to come. `refund`: nothing was done.
_NEXT: dict[tuple[State, str], State] = {
    ("pending", "approve"): "approved",
    ("pending", "deny"): "denied",
    ("approved", "deny"): "denied",
    ("approved", "release"): "released",
    ("approved", "spend"): "spent",
    ("released", "spend"): "spent",
    ("released", "refund"): "approved",
    ("spent", "refund"): "approved",
}
# A record outlives its approval, so that the model can be told of its expiry and a repeat is still known.
AFTERLIFE_SECONDS = 86400.0
PER_SESSION = 16
_EMPTY: tuple[Any, ...] = (None, "", [], {})


class Approval(msgspec.Struct, omit_defaults=True):
    id: str
    # The row that leads to it from its call.
    key: str
    route: str
    tool: str
    arguments: bytes
    caller: Caller
    summary: str
    reason: str
    approvers: tuple[Approver, ...]
    at: float
    ttl: float
    expires: float
    state: State = "pending"
    by: str | None = None
    # The parameters that the model could have given and did not, as JSON, each with its default.
    left_out: bytes = b"{}"
    # The call that has it now, the user message behind that call, and whether its caller learned the outcome.
    holder: str | None = None
    user_turn: str | None = None
    heard: bool = False

    def state_at(self, now: float) -> str:
        return "expired" if now >= self.expires and self.state != "spent" else self.state

    def move(self, rows: Rows, step: str, now: float) -> bool:
        if now >= self.expires or (self.state, step) not in _NEXT:
            return False
        self.state = _NEXT[self.state, step]
        if step in ("approve", "deny"):
            self.expires = now + self.ttl
            rows.delete(f"pending:{self.id}")
        self.save(rows)
        return True

    def save(self, rows: Rows) -> None:
        rows.put(f"approval:{self.id}", self, self.ttl + AFTERLIFE_SECONDS)

    def describe(self, now: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": self.state_at(now),
            "summary": self.summary,
            "reason": self.reason,
            "route": self.route,
            "tool": self.tool,
            "arguments": jsontext.loads(self.arguments),
            "session": self.caller.session,
            "actor": self.caller.actor,
            "approvers": self.approvers,
            "time": datetime.fromtimestamp(self.at, UTC),
            "expires": datetime.fromtimestamp(self.expires, UTC),
            "by": self.by,
        }

    def event(self, status: str) -> Event:
        event = Event("approval", status, self.id, self.route, self.caller, self.tool, plugin="confirm")
        event.arguments, event.reason, event.details = jsontext.loads(self.arguments), self.reason, {"by": self.by}
        return event


def load(rows: Rows, approval_id: str | None) -> Approval | None:
    return rows.get(f"approval:{approval_id}", Approval) if approval_id else None


def session_key(session: str) -> str:
    return "approvals:" + jsontext.digest(session)


def spent_key(call: Call) -> str:
    """Shows that a write had its approval, which then covers each repeat that takes it up again."""
    return f"spent:{call.run}"


def exact_key(call: Call) -> str:
    """One tool, exact arguments, one session and one actor. Identical calls of one reply each need their own."""
    said = (call.flaw, as_it_came(call)) if call.flaw else call.arguments
    return "asked:" + jsontext.digest(
        call.name, said, call.caller.session, call.caller.actor, call.link.nth if call.link else 0
    )


def ask(rows: Rows, call: Call, rules: Rules, reason: str, now: float) -> tuple[Approval, str]:
    """Use the call's approval if it has one, or else ask for one.

    Returns it, with `go`, `repeat` (it was spent on this very write), `denied`, `waiting` or `asked`.
    """
    link = call.link
    if call.stage == "executing" and link and not (link.ambiguous or call.flaw):
        released = load(rows, rows.get(f"released:{link.id}", str))
        if released and released.holder == link.id and released.state == "spent" and call.tool and not call.tool.route:
            # It was spent as the call went to the agent, which turns out to carry it out at an MCP server.
            released.state = "released"
        if released and _covers(released, call) and _take(rows, released, call, "spend", now):
            return released, "go"
        if released and released.holder == link.id and not _covers(released, call):
            released.move(rows, "refund", now)
            reason += "; the request sets a parameter that the approved call left out"
    elif link and link.ambiguous:
        reason += "; several conversations made this call at once, and only Reach-Session can tell them apart"
    found = load(rows, rows.get(key := exact_key(call), str))
    if found and not (link and found.at < link.since):
        # A tool with no route sends us no request, so its approval is spent as its call goes to the agent.
        routed = call.stage == "proposed" and call.tool is not None and call.tool.route is not None
        if _take(rows, found, call, "release" if routed else "spend", now):
            rows.put(f"released:{call.id}", found.id, found.ttl)
            return found, "go"
        state, same_turn = found.state_at(now), link is not None and link.user_turn == found.user_turn
        if state == "spent" and routed and call.is_write and (same_turn or not found.heard):
            # Its request will get the first result. Should it count as a new write after all, it is held then.
            return found, "repeat"
        if state in ("pending", "denied"):
            return found, "waiting" if state == "pending" else "denied"
    return _new(rows, key, call, rules, reason, now), "asked"


def _covers(approval: Approval, call: Call) -> bool:
    """The tool's code may add fields of its own to a request, but not values that the model could have chosen."""
    left_out = jsontext.loads(approval.left_out)
    given = {name: value for name, value in call.arguments.items() if name in left_out and value not in _EMPTY}
    same = all(
        jsontext.as_text(value).lower() == jsontext.as_text(left_out[name]).lower() for name, value in given.items()
    )
    return same and approval.caller.actor in (None, call.caller.actor)


def _take(rows: Rows, approval: Approval, call: Call, step: str, now: float) -> bool:
    if not approval.move(rows, step, now):
        return False
    approval.holder, approval.user_turn = call.id, call.link.user_turn if call.link else None
    approval.save(rows)
    if step == "spend" and call.is_write:
        rows.put(spent_key(call), approval.id, approval.ttl + AFTERLIFE_SECONDS)
    return True


def _new(rows: Rows, key: str, call: Call, rules: Rules, reason: str, now: float) -> Approval:
    route, ttl = (call.tool and call.tool.route) or call.route.name, float(rules.ttl)
    # A user can be asked only in a model's reply, and only about what they are shown. Else it falls to an operator.
    approvers = rules.approvers if call.stage == "proposed" and is_shown_whole(call) else ("operator",)
    about = (route, call.name or "", jsontext.dumps(call.arguments), call.caller, summary(call), reason)
    approval = Approval(call.id, key, *about, approvers, now, ttl, now + ttl, left_out=_left_out(call))
    approval.save(rows)
    rows.put(key, approval.id, 2 * ttl + AFTERLIFE_SECONDS)
    rows.put(f"pending:{approval.id}", approval.id, ttl)
    if session := call.caller.session:
        earlier = rows.get(session_key(session), list[str]) or []
        rows.put(session_key(session), [*earlier, approval.id][-PER_SESSION:], 2 * ttl + AFTERLIFE_SECONDS)
    return approval


def _left_out(call: Call) -> bytes:
    known = call.schema.get("properties") if isinstance(call.schema, dict) else None
    if not (isinstance(known, dict) and isinstance(call.arguments, dict)):
        return b"{}"
    empty = [name for name in known | call.arguments if call.arguments.get(name) in _EMPTY]
    return jsontext.dumps(
        {name: part.get("default") if isinstance(part := known.get(name), dict) else None for name in empty}
    )


def conclude(rows: Rows, approval_id: str, holder: str, outcome: Literal["refund", "heard"], now: float) -> None:
    if (approval := load(rows, approval_id)) and approval.holder == holder:
        if outcome == "refund":
            approval.move(rows, "refund", now)
        else:
            approval.heard = True
            approval.save(rows)
