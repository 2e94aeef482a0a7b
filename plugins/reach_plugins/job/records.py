"""Jobs in the store, and the changes that can be made to them.

(none)     --a call claims a place---------------------> submitting
submitting --the submit gives an id--------------------> running
submitting --the submit fails, or its sidecar dies-----> (none)
running    --a poll or a callback says so--------------> done, failed
running    --polls are refused, or the tool is removed-> lost
running    --its ttl passes----------------------------> expired

Each tool has an index of its jobs and their owners, where a job stays until its end has been announced. An owner is
one sidecar process, and holds its jobs for as long as it renews its lease.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from reach_sidecar.api import Caller, Rows, jsontext

KEPT_SECONDS = 86400.0
INDEX_SECONDS = 365 * 86400.0
LEASE_SECONDS = 6.0
MAX_EARLY = 1000
MAX_SEEN = 100
MAX_NEWS = 20
State = Literal["submitting", "running", "done", "failed", "lost", "expired"]
# The endings that say nothing of the work itself.
UNKNOWN = ("lost", "expired")


class Reading(msgspec.Struct, frozen=True):
    """What a poll, a callback or the clock says of a job. `reason` goes to the audit, so it holds no values."""

    state: State = "running"
    reason: str | None = None
    progress: str | None = None
    output: bytes | None = None


class Job(msgspec.Struct, omit_defaults=True):
    id: str
    tool: str
    route: str
    caller: Caller
    # The run of calls that began it, and a name for the same call by the same caller, if that caller is known.
    call_id: str
    twin: str | None
    at: float
    expires: float
    state: State = "submitting"
    # The service's id for it, and the tool and arguments that ask after it.
    remote: str | None = None
    poll: tuple[str, bytes] | None = None
    progress: str | None = None
    # While it runs, what was amiss with the latest news of it. Afterwards, what was amiss with its end.
    reason: str | None = None
    ended: float | None = None
    # Whether a call has ended before the job did, and whether a call has delivered its outcome.
    outlived: bool = False
    heard: bool = False

    @property
    def is_open(self) -> bool:
        return self.ended is None


class Mailbox(msgspec.Struct):
    """The callbacks for one id of the service's, which may give one id to several submits."""

    jobs: list[str] = []
    seen: list[str] = []
    # What came when no job was there to take it, and when.
    early: Reading | None = None
    at: float = 0


def job_key(job_id: str) -> str:
    return f"job:{job_id}"


def index_key(tool: str) -> str:
    return f"job-index:{tool}"


def news_key(caller: Caller) -> str:
    return "job-news:" + jsontext.digest(caller.session, caller.actor)


def _mailbox_key(tool: str, remote: str | None) -> str:
    return "job-mail:" + jsontext.digest(tool, remote)


class Records:
    """One transaction of one owner. `events` are the jobs that it changed, each with a status for the audit."""

    def __init__(self, rows: Rows, owner: str, now: float) -> None:
        self._rows, self._owner, self._now = rows, owner, now
        self.events: list[tuple[Job, str]] = []

    def load(self, job_id: str | None) -> Job | None:
        return self._rows.get(job_key(job_id), Job) if job_id else None

    def output(self, job_id: str) -> bytes | None:
        return self._rows.get(f"job-output:{job_id}", bytes)

    def _save(self, job: Job) -> None:
        left = (job.ended or max(job.expires, self._now)) + KEPT_SECONDS - self._now
        self._rows.put(job_key(job.id), job, left)

    def _index(self, tool: str) -> dict[str, str]:
        return self._rows.get(index_key(tool), dict[str, str]) or {}

    def _own(self, tool: str, job_ids: Iterable[str]) -> None:
        if (owned := (index := self._index(tool)) | dict.fromkeys(job_ids, self._owner)) != index:
            self._rows.put(index_key(tool), owned, INDEX_SECONDS)
        self._rows.put(f"job-lease:{self._owner}", True, LEASE_SECONDS)

    def _enter(self, job: Job) -> None:
        self._save(job)
        self._own(job.tool, [job.id])
        self._point(job.call_id, job)
        self._point(job.twin, job)

    def _point(self, name: str | None, job: Job) -> None:
        if name:
            self._rows.put(f"job-for:{name}", job.id, max(job.expires - self._now, 0) + KEPT_SECONDS)

    def _found(self, name: str | None) -> Job | None:
        return self.load(self._rows.get(f"job-for:{name}", str)) if name else None

    def claim(self, job: Job, max_open: int, write: bool) -> Job | None:
        """The job that the same call began before, or else this one. None if there is no place for it."""
        if earlier := self._found(job.call_id):
            return earlier
        twin = self._found(job.twin)
        # Which writes are one run is for idempotency to say. But a caller that was told to ask again may always do so.
        if twin and not twin.heard and (not write or (twin.outlived and twin.state not in UNKNOWN)):
            self._point(job.call_id, twin)
            return twin
        if len(self._index(job.tool)) >= max_open:
            return None
        self._enter(job)
        return job

    def start(self, submitted: Job, mailbox_since: float | None) -> Job:
        """With `mailbox_since` it takes callbacks, and also one that has come since that time."""
        job = msgspec.structs.replace(submitted, state="running")
        self._enter(job)
        self.events.append((job, "submitted"))
        if mailbox_since is not None:
            key = _mailbox_key(job.tool, job.remote)
            box = self._rows.get(key, Mailbox) or Mailbox()
            box.jobs = [*(other.id for other in self._running(box)), job.id]
            self._rows.put(key, box, job.expires + KEPT_SECONDS - self._now)
            if box.early and box.at >= mailbox_since:
                self.advance(job.id, box.early)
        return self.load(job.id) or job

    def advance(self, job_id: str, reading: Reading) -> None:
        if not (job := self.load(job_id)) or job.state != "running":
            return
        if reading.state != "running":
            self._end(job, reading)
            return
        statuses = ["progress"] if reading.progress not in (None, job.progress) else []
        statuses += ["unclear"] if reading.reason not in (None, job.reason) else []
        if statuses or reading.reason != job.reason:
            job.progress, job.reason = reading.progress or job.progress, reading.reason
            self._save(job)
            self.events += [(job, status) for status in statuses]

    def _end(self, job: Job, reading: Reading) -> None:
        job.state, job.reason, job.ended, job.poll = reading.state, reading.reason, self._now, None
        self._save(job)
        # Whoever ends a job announces it, so no replica has to watch for another's callbacks.
        self._own(job.tool, [job.id])
        self.events.append((job, job.state))
        if reading.output is not None:
            self._rows.put(f"job-output:{job.id}", reading.output, KEPT_SECONDS)
        if job.caller.session:
            self._put_news(job.caller, dict([*self._news(job.caller).items(), (job.id, "")][-MAX_NEWS:]))

    def _running(self, box: Mailbox) -> list[Job]:
        return [job for job in map(self.load, box.jobs) if job and job.is_open]

    def deliver(self, tool: str, remote: str, message: str, reading: Reading, ttl: float) -> tuple[str, list[Job]]:
        """Take a callback. Returns what became of it, and the jobs that it went to."""
        key = _mailbox_key(tool, remote)
        if (box := self._rows.get(key, Mailbox)) is None:
            box = Mailbox()
            self._make_room(tool, key)
        elif message in box.seen:
            return "repeat", []
        box.seen, jobs = [*box.seen, message][-MAX_SEEN:], self._running(box)
        for job in jobs:
            self.advance(job.id, reading)
        # Progress that is delivered late must not displace an ending.
        if not jobs and (box.early is None or box.early.state == "running" or reading.state != "running"):
            box.early, box.at = reading, self._now
        self._rows.put(key, box, ttl + KEPT_SECONDS)
        return "accepted" if jobs else "late" if box.jobs else "early", jobs

    def _make_room(self, tool: str, key: str) -> None:
        """A service may also call back about work that was never ours."""
        waiting = [*(self._rows.get(f"job-early:{tool}", list[str]) or ()), key]
        if len(waiting) > MAX_EARLY and (box := self._rows.get(waiting[0], Mailbox)) and not box.jobs:
            self._rows.delete(waiting[0])
        self._rows.put(f"job-early:{tool}", waiting[-MAX_EARLY:], INDEX_SECONDS)

    def adopt(self, tool: str, shared: bool) -> list[str]:
        """Renew the lease, take over from owners that are gone, and list the jobs that are now ours."""
        index = self._index(tool)
        others = {*index.values()} - {self._owner}
        alive = {owner for owner in others if shared and self._rows.get(f"job-lease:{owner}", bool)}
        if ours := [job_id for job_id, owner in index.items() if owner not in alive]:
            self._own(tool, ours)
        return ours

    def resign(self) -> None:
        self._rows.delete(f"job-lease:{self._owner}")

    def owned(self, tool: str, job_id: str) -> Job | None:
        """The job, if it is ours to follow. One whose submit nobody waits for any more gives up its place."""
        if self._index(tool).get(job_id) != self._owner:
            return None
        if (job := self.load(job_id)) and job.state != "submitting":
            return job
        self.events += [(job, "interrupted")] if job else []
        self.withdraw(tool, job_id)
        return None

    def withdraw(self, tool: str, job_id: str) -> None:
        if (job := self.load(job_id)) is None or job.state == "submitting":
            self._rows.delete(job_key(job_id))
            self.release(tool, job_id)

    def release(self, tool: str, job_id: str) -> None:
        if (index := self._index(tool)).pop(job_id, None):
            self._rows.put(index_key(tool), index, INDEX_SECONDS)

    def outlive(self, job_id: str) -> None:
        if (job := self.load(job_id)) and not job.outlived:
            job.outlived = True
            self._save(job)

    def hear(self, job_id: str) -> None:
        if (job := self.load(job_id)) and not job.heard:
            job.heard = True
            self._save(job)
            if (news := self._news(job.caller)).pop(job.id, None) is not None:
                self._put_news(job.caller, news)

    def _news(self, caller: Caller) -> dict[str, str]:
        """A session's ended jobs, each with the turn that told the model of it, if one has."""
        return self._rows.get(news_key(caller), dict[str, str]) or {}

    def _put_news(self, caller: Caller, news: dict[str, str]) -> None:
        self._rows.put(news_key(caller), news, KEPT_SECONDS)

    def tell(self, caller: Caller, turn: str, since: float) -> list[tuple[Job, bytes | None]]:
        """The ended jobs that no other turn has told of, with their output."""
        news = self._news(caller)
        untold = [self.load(job_id) for job_id, told in news.items() if told in ("", turn)]
        jobs = [job for job in untold if job and job.at >= since]
        if jobs:
            self._put_news(caller, news | {job.id: turn for job in jobs})
        return [(job, self.output(job.id)) for job in jobs]
