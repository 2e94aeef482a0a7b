"""Is this write a repeat? One transaction decides, and claims the write if it is not."""

import base64
import re
from collections.abc import Container
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from reach_plugins.idempotency import records
from reach_plugins.idempotency.records import Reply, Write
from reach_sidecar import api
from reach_sidecar.api import KEY_HEADER, MISSING, Call, Duration, FieldPath, Rows, jsontext

# A lease renewed this long after we arrived shows that its caller had not left when we did.
PROOF_SECONDS = 0.1
# Headers that say on whose behalf a request is made. Tokens say so too, but they rotate between tries.
_WHOSE = re.compile(
    r"(?i)(?!.*(agent|token|key|secret|sign))(.*-)?(tenant|account|org|user|customer|workspace|project|team|behalf)"
)


class Settings(api.Settings, frozen=True):
    scope: Literal["call", "session"] = "call"
    repeatable: bool = False
    ignore: tuple[FieldPath, ...] = ()
    ttl: Duration = Duration(records.DAY)
    lease: Duration = Duration(6)

    def __post_init__(self) -> None:
        if self.repeatable and self.scope == "session":
            raise ValueError("repeatable and scope: session contradict each other; keep one")


class Decision(NamedTuple):
    """`send`: go ahead, as `write`. `wait`: for `write` to end. Anything else is said of the earlier `write`."""

    action: Literal["send", "resend", "wait", "replay", "unknown", "duplicate", "conflict"]
    write: Write
    why: str = ""
    reply: Reply | None = None


def _whose(call: Call) -> list[tuple[str, Any]]:
    headers = call.request.headers if call.request else api.Headers()
    whose: list[tuple[str, Any]] = sorted(
        (name.lower(), value) for name, value in headers.items() if _WHOSE.match(name)
    )
    if (token := headers.get("Authorization", "")).count(".") == 2:
        # A JWT's subject outlasts its rotation. Unverified, it can only keep two callers apart, never join them.
        with suppress(ValueError, LookupError, TypeError):
            whose.append(("subject", jsontext.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["sub"]))
    return whose


def _fingerprint(call: Call, settings: Settings, whose: object) -> str:
    whole = dict(call.whole or {"body": call.arguments})
    for field in settings.ignore:
        whole |= {part: field.put(whole[part], MISSING) for part in ("body", "query") if part in whole}
    return jsontext.digest(call.stage == "executing" and call.route.name, call.name, whole, whose)


def last_write_key(session: str) -> str:
    return "last:" + jsontext.digest(session)


class Claim:
    def __init__(self, call: Call, settings: Settings, arrived: float, awaited: Container[str]) -> None:
        """`awaited` holds the writes of this process whose callers are still there."""
        self._call, self._settings, self._arrived, self._awaited = call, settings, arrived, awaited
        self._link, self._actor = call.link, call.caller.actor
        self.fingerprint = fingerprint = _fingerprint(call, settings, whose := _whose(call))
        self.key = call.request.headers.get(KEY_HEADER) if call.request else None
        self._may_resend = call.route.honours_idempotency_key and settings.mode == "enforce"
        # A tool that uses others guards each of their writes, so it can be taken up again wherever it stopped.
        self.resumes = bool(call.tool and call.tool.uses) and settings.mode == "enforce"
        self._ambiguous = bool(call.link and call.caller.session is None)
        session = call.caller.session or (call.link and call.link.session)
        # A step is the twin of no other, since its run has been judged as a whole.
        nth = (call.link.id if call.parent else call.link.nth) if call.link and settings.scope == "call" else 0
        # The rows that lead to an earlier write: by key, and by being this session's latest twin.
        self._by_key = self.key and "key:" + jsontext.digest(
            call.route.name, self._actor, whose, self.key.strip().strip('"')
        )
        self._by_twin = session and "twin:" + jsontext.digest(fingerprint, session, nth)
        # Nor does it come between its run and that run's repeat.
        self._last = None if call.parent else session and last_write_key(session)
        # A tool with no route is claimed where the model asks and again at an MCP server, as one and the same write.
        self._mark = fingerprint if call.tool and call.tool.route else jsontext.digest(call.name, call.arguments)
        self.keys = [key for key in (self._by_key, self._by_twin, self._last, f"twins:{fingerprint}") if key]

    @property
    def can_be_replayed(self) -> bool:
        return bool(self._by_key or self._by_twin) and (bool(self._by_key) or not self._ambiguous)

    def decide(self, rows: Rows, now: float) -> Decision:
        if self._by_key and (earlier := self._found(rows, self._by_key, now)):
            if earlier.fingerprint != self.fingerprint:
                return Decision("conflict", earlier, "the same key with other arguments")
            return self._repeat(rows, earlier, "the same key", now, certain=True)
        earlier = self._found(rows, self._by_twin, now) if self._by_twin else None
        if earlier and self._may_be_mine(earlier) and (why := self._why_repeat(rows, earlier, now)):
            doubted = earlier.ambiguous or self._ambiguous or earlier.at < (self._link.since if self._link else 0)
            return self._repeat(rows, earlier, why, now, certain=not doubted and earlier.caller.actor == self._actor)
        return self._against_orphans(rows, now) or self._begin(rows, now)

    def _found(self, rows: Rows, pointer: str, now: float) -> Write | None:
        write = records.load(rows, rows.get(pointer, str))
        return write if write and write.expires > now and write.id != self._call.id else None

    def _may_be_mine(self, earlier: Write) -> bool:
        return None in (self._actor, earlier.caller.actor) or self._actor == earlier.caller.actor

    def _is_same_caller(self, earlier: Write) -> bool:
        """A run that has a key is found by that key alone: another key may well mean another run."""
        same = (earlier.caller.session, earlier.caller.actor) == (self._call.caller.session, self._actor)
        return same and not (self.key or earlier.keyed)

    def _why_repeat(self, rows: Rows, earlier: Write, now: float) -> str | None:
        link, before = self._link, earlier.link
        if link and before and (link.id == before.id or (link.unique and link.call_id == before.call_id)):
            return "no new model call"
        if self._settings.scope == "session":
            return "the same session"
        if link and self._settings.repeatable:
            return None
        if not earlier.heard or earlier.state_at(now) != "done":
            return "the first outcome never reached its caller"
        if link and before and link.prompt == before.prompt:
            return "the turn was generated again"
        if self._settings.repeatable or (link and before and link.user_turn != before.user_turn):
            return None
        if rows.get(self._last or "", str) == self._mark:
            return "asked again with no user message and no other write between" if link else "no other write between"
        return None

    def _repeat(self, rows: Rows, earlier: Write, why: str, now: float, certain: bool) -> Decision:
        if self._by_key and rows.get(self._by_key, str) != earlier.id:
            rows.put(self._by_key, earlier.id, earlier.expires - now)
        state, link = earlier.state_at(now), self._link
        if link and self._call.stage == "executing" and (earlier.link is None or earlier.link.id != link.id):
            # From here on it stands for this model call, and so for that call's own retries.
            earlier.link = link
            records.save(rows, earlier, now)
            self._point_at(rows, earlier, now)
        if state == "running":
            return Decision("wait", earlier, why)
        if (
            state == "unknown"
            and certain
            and ((self._may_resend and earlier.key) or (self.resumes and earlier.can_resume(now)))
        ):
            return self._again(rows, earlier, why, now)
        if state == "unknown":
            return Decision("unknown", earlier, why)
        reply = rows.get(f"reply:{earlier.id}", Reply) if certain else None
        if certain and self._call.parent:
            # Settled by an operator, or too large to keep. It is done all the same, and its run must go on.
            reply = reply or Reply(204, None, [], b"", False)
        return Decision("replay" if reply else "duplicate", earlier, why, reply)

    def _point_at(self, rows: Rows, earlier: Write, now: float) -> None:
        for key, value in ((self._by_twin, earlier.id), (self._last, self._mark)):
            if key:
                rows.put(key, value, earlier.expires - now)

    def _again(self, rows: Rows, earlier: Write, why: str, now: float) -> Decision:
        earlier.state, earlier.lease, earlier.doubt, earlier.heard = "running", now + self._settings.lease, None, None
        records.begin(rows, earlier, now)
        self._point_at(rows, earlier, now)
        return Decision("resend", earlier, why)

    def _against_orphans(self, rows: Rows, now: float) -> Decision | None:
        """The last resort, where this call or an earlier one has no session to go by."""
        twins = [records.load(rows, other) for other in records.open_twins(rows, self.fingerprint)]
        for other in twins:
            if not other or other.id == self._call.id or not self._may_be_mine(other):
                continue
            if self._by_twin and (other.link or not other.is_anonymous):
                continue
            state = other.state_at(now)
            if state == "unknown" and self.resumes and other.can_resume(now) and self._is_same_caller(other):
                return self._again(rows, other, "an identical run is unfinished", now)
            if other.heard is None and state != "unknown" and other.lease > now:
                # Its caller is still waiting, if its sidecar is still alive: it must show that it is.
                if other.id in self._awaited or other.lease - self._settings.lease > self._arrived + PROOF_SECONDS:
                    continue
                return Decision("wait", other, "an identical write is under way")
            if state == "running":
                return Decision("wait", other, "the first caller left")
            if now - max(other.at, other.lease - self._settings.lease) < records.ORPHAN_SECONDS:
                return Decision("duplicate", other, "the first caller left or never learned the outcome")
        return None

    def _begin(self, rows: Rows, now: float) -> Decision:
        call, ttl = self._call, self._settings.ttl
        write = Write(
            call.id,
            call.route.name,
            call.name or "",
            call.caller,
            self.fingerprint,
            now,
            now + ttl,
            now + self._settings.lease,
        )
        write.link, write.ambiguous, write.resumes = self._link, self._ambiguous, self.resumes
        write.keyed = bool(self.key)
        if self._may_resend:
            # A step keeps its key after a refusal, which the service would then only give again.
            write.key = self.key if self.key and self.key.isascii() and not call.parent else f"reach-{call.id}"
        if call.stage == "proposed":
            # We never learn how a tool inside the agent fared. Once the call is out, it counts as done.
            write.state, write.heard = "done", True
        for key, value in ((self._by_key, call.id), (self._by_twin, call.id), (self._last, self._mark)):
            if key:
                write.undo[key] = (value, rows.get(key, str))
                rows.put(key, value, ttl)
        records.begin(rows, write, now)
        return Decision("send", write)
