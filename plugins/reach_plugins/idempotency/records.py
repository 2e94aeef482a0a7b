"""A write's record in the store, and the changes that can be made to it.

(none)  --claim-->   running --answer--------> done
running --never sent, or refused-------------> (none)
running --5xx, cut off, or its lease lapses--> unknown
unknown --a late answer, or settled as done--> done
unknown --settled as not done, or expired----> (none)
unknown --resent, where keys are honoured----> running

A run of steps that stops short is `unknown` too, and its repeat makes it `running` again.
"""

from typing import Literal

import msgspec

from reach_sidecar.api import Caller, Headers, Link, Refusal, Result, Rows, jsontext

DAY = 86400.0
# How long a write whose caller never heard of it blocks an identical one from a caller that we cannot name.
ORPHAN_SECONDS = 600.0
MAX_OPEN_TWINS = 100
State = Literal["running", "done", "unknown"]


class Reply(msgspec.Struct, array_like=True):
    status: int
    reason: str | None
    headers: list[tuple[bytes, bytes]]
    body: bytes
    failed: bool
    # As JSON, for a failure that a tool of the sidecar's own has worded.
    refusal: bytes | None = None

    @classmethod
    def of(cls, result: Result) -> "Reply":
        kept = [(name, value) for name, value in result.headers.items() if name.lower() != "set-cookie"]
        headers = [(name.encode(), value.encode(errors="surrogateescape")) for name, value in kept]
        reason = result.reason if (result.reason or "").isascii() else None
        refusal = jsontext.dumps(msgspec.structs.astuple(result.refusal)) if result.refusal else None
        return cls(result.status, reason, headers, result.body, result.failed, refusal)

    def replayed(self) -> Result:
        headers = Headers((name.decode(), value.decode(errors="surrogateescape")) for name, value in self.headers)
        result = Result("answered", self.status, headers, self.body, None, self.reason, "idempotency", "replayed")
        result.failed, result.refusal = self.failed, Refusal(*jsontext.loads(self.refusal)) if self.refusal else None
        return result


class Write(msgspec.Struct, omit_defaults=True):
    id: str
    route: str
    tool: str
    caller: Caller
    # Of the tool and the whole request. The actor is compared apart from it, since it may not always be known.
    fingerprint: str
    at: float
    expires: float
    lease: float
    state: State = "running"
    # Whether its outcome reached a caller. None while one is still waiting.
    heard: bool | None = None
    # Why the outcome is not known. Set on a running write once its caller has been told so.
    doubt: str | None = None
    # The latest model call that it stands for, and whether it might be another conversation's.
    link: Link | None = None
    ambiguous: bool = False
    # The Idempotency-Key that the downstream was sent.
    key: str | None = None
    # True if a repeat takes it up where it stopped. Only its steps can then need an operator.
    resumes: bool = False
    keyed: bool = False
    # The rows that its claim set: what it put there, and what was there before.
    undo: dict[str, tuple[str, str | None]] = {}

    def state_at(self, now: float) -> State:
        return "unknown" if self.state == "running" and self.lease < now else self.state

    def can_resume(self, now: float) -> bool:
        """Only while its steps are sure to be remembered."""
        return self.resumes and now < min(self.expires, self.at + DAY)

    @property
    def is_anonymous(self) -> bool:
        return self.ambiguous or self.caller.session is None


def load(rows: Rows, write_id: str | None) -> Write | None:
    return rows.get(f"write:{write_id}", Write) if write_id else None


def save(rows: Rows, write: Write, now: float) -> None:
    # One that is not done outlives its expiry, so that the expiry can be audited.
    rows.put(f"write:{write.id}", write, write.expires - now + (0 if write.state == "done" else DAY))


def open_twins(rows: Rows, fingerprint: str) -> list[str]:
    """Identical writes that are running, unknown, or were never heard of by their caller."""
    return rows.get(f"twins:{fingerprint}", list[str]) or []


def _close(rows: Rows, write: Write) -> None:
    if write.id in (twins := open_twins(rows, write.fingerprint)):
        twins.remove(write.id)
        if twins:
            rows.put(f"twins:{write.fingerprint}", twins, DAY)
        else:
            rows.delete(f"twins:{write.fingerprint}")


def begin(rows: Rows, write: Write, now: float) -> None:
    save(rows, write, now)
    if write.state == "running":
        others = [other for other in open_twins(rows, write.fingerprint) if other != write.id]
        rows.put(f"twins:{write.fingerprint}", [*others[-MAX_OPEN_TWINS:], write.id], DAY)
        if not write.resumes:
            rows.put(f"unsettled:{write.id}", write.id, write.expires - now + DAY)


def finish(rows: Rows, write_id: str, reply: Reply | None, now: float) -> None:
    if (write := load(rows, write_id)) is None:
        return
    write.state, write.doubt, write.undo = "done", None, {}
    save(rows, write, now)
    rows.delete(f"unsettled:{write.id}")
    if reply:
        rows.put(f"reply:{write.id}", reply, write.expires - now)


def doubt(rows: Rows, write_id: str, why: str, still_open: bool, now: float) -> None:
    if (write := load(rows, write_id)) and write.state != "done":
        write.state, write.doubt = "running" if still_open else "unknown", why
        save(rows, write, now)


def hear(rows: Rows, write_id: str, heard: bool, now: float) -> None:
    if (write := load(rows, write_id)) and not (write.heard and write.state == "done"):
        write.heard = heard
        save(rows, write, now)
        if heard and write.state == "done":
            _close(rows, write)


def renew(rows: Rows, write_id: str, lease: float, now: float) -> None:
    if write := load(rows, write_id):
        write.lease = lease
        save(rows, write, now)


def free(rows: Rows, write_id: str, now: float) -> None:
    """As if it had never been claimed."""
    if (write := load(rows, write_id)) is None:
        return
    for key, (ours, before) in write.undo.items():
        if rows.get(key, str) == ours:
            if before is None:
                rows.delete(key)
            else:
                rows.put(key, before, max(write.expires - now, ORPHAN_SECONDS))
    _close(rows, write)
    rows.delete(f"write:{write.id}")
    rows.delete(f"unsettled:{write.id}")
