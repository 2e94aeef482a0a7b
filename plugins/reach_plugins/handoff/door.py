"""A tool at another sidecar's door."""

from contextlib import suppress
from typing import Any

import msgspec

from reach_plugins.handoff.message import Message, answered, failure, unusable
from reach_sidecar.api import KEY_HEADER, USED_HEADER, Call, Refusal, Result, Store, StoreError, jsontext

KEPT_SECONDS = 86400.0
ERROR_CHARS = 1000
_WORKING = Refusal("timeout", "The other agent is still working. Make the same call again later.", "unfinished")


class Ticket(msgspec.Struct, frozen=True):
    """What the far door knows a hand-off by: approvals belong to its session, and finished writes to its key."""

    session: str | None
    key: str


class Tickets:
    """A hand-off that the far door holds or stops short keeps its ticket, so that the same call goes on from there."""

    def __init__(self, call: Call, store: Store) -> None:
        self._store = store
        whose = call.caller.session, call.caller.actor, call.request and call.request.headers.get(KEY_HEADER)
        self._row = "handoff:" + jsontext.digest(call.name, call.arguments, whose)

    async def earlier(self) -> Ticket | None:
        return await self._store.get(self._row, Ticket)

    async def note(self, ticket: Ticket, result: Result) -> None:
        with suppress(StoreError):
            if result.refused:
                await self._store.update(lambda rows: rows.put(self._row, ticket, KEPT_SECONDS))
            elif not (result.did_nothing or result.in_doubt):
                await self._store.update(lambda rows: rows.delete(self._row))


def read(reply: Result, sent: Message, max_chars: int) -> Result | None:
    """None for an error that is not the door's own."""
    match reply.value():
        case {"status": "success", "data": data, "error": None} if not reply.failed:
            result = _stopped(_WORKING) if reply.status == 202 else answered(data, sent, max_chars)
        case {"status": str(), "data": data, "error": {"code": str(code), "id": str(id_), "message": str(said)}}:
            result = _refused(code, f"{said[:ERROR_CHARS]} (Audit id there: {id_[:64]}.)", data, reply)
        case _ if reply.failed or reply.status >= 300:
            return None
        case _:
            return unusable("it is not from a sidecar's door")
    if (used := reply.headers.get(USED_HEADER)) and reply.headers.get("Reach-Code") != "cached":
        result.headers[USED_HEADER] = used
    return result


def _refused(code: str, said: str, data: Any, reply: Result) -> Result:
    """An error's `data` stays behind: it may hold a service's whole answer, or the steps of a workflow."""
    data, wait = data if isinstance(data, dict) else {}, reply.headers.get("Retry-After", "")
    held = {key: str(data.get(key))[:ERROR_CHARS] for key in ("id", "summary")} if code == "pending_confirm" else None
    message, seconds = f"The other agent's sidecar says: {said}", float(wait[:9]) if wait.isdecimal() else None
    try:
        refusal = Refusal(code, message, f"the other sidecar answered {code}", held, seconds)
    except ValueError:
        refusal = Refusal("tool_failed", message, "the other sidecar answered with a code that is not known here")
    if code == "outcome_unknown":
        return Result.refusing(refusal, delivery="unknown")
    # A workflow whose step failed can still be taken up again.
    ended = refusal.code in ("tool_failed", "possible_duplicate") and "not_run" not in data
    return failure(refusal) if ended else _stopped(refusal)


def _stopped(refusal: Refusal) -> Result:
    """A repeat may be sent: it has the same ticket, and the far door knows what it has done for that."""
    result = Result.refusing(refusal, delivery="answered", retryable=refusal.retry_after is not None)
    result.refused = True
    if refusal.retry_after:
        result.headers["Retry-After"] = f"{refusal.retry_after:.0f}"
    return result
