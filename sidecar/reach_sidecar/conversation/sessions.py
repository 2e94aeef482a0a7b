"""Finds a conversation again by its history. Each reply is filed with all that its continuation will need."""

from typing import Any, Literal

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.clock import Clock
from reach_sidecar.conversation.history import History
from reach_sidecar.conversation.memory import Memory
from reach_sidecar.events import Caller, new_id
from reach_sidecar.protocols.dialect import ModelRequest
from reach_sidecar.turns import Message

DAY = 86400.0
# A conversation whose history we edit must be edited the same way whenever it is taken up again.
PLAIN_TTL, EDITED_TTL = DAY, 30 * DAY
WAITING_SECONDS = 600
MAX_TWINS = 256


class Splice(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One edit to the history. `blob` names the text, or the items, that it puts in."""

    place: str
    how: Literal["before", "instead", "set", "append", "order"]
    blob: str
    # Of the text that was edited. If the agent has changed that since, the edit no longer applies.
    checksum: int = 0


class State(msgspec.Struct, omit_defaults=True):
    """A conversation as it stood after one reply."""

    session: str
    trace: str = ""
    # Names for the history that the reply answered, and for the latest user message in it.
    prompt: str = ""
    user_turn: str = ""
    since: float = 0
    at: float = 0
    dialect: str = ""
    kept: dict[str, Any] | None = None
    # True once the model has made a call.
    acted: bool = False
    # The reply's calls that may come back as requests: the model's id for each, and ours.
    calls: tuple[tuple[str, str], ...] = ()
    # For history that the provider holds: the tool of each of the reply's calls.
    names: dict[str, str] | None = None
    splices: tuple[Splice, ...] = ()
    # The digest of the agent's tools, and the blob of the edits made to them. When the blobs were last stored.
    tools: str = ""
    tool_edits: str = ""
    stored_at: float = 0
    # For history that the provider holds: its own id for this point, and a blob of the items that it has not seen.
    upstream_id: str | None = None
    owed: str = ""
    # The sessions that reached this very history and have not gone on yet, and whether there was more than one.
    waiting: list[str] | None = None
    shared: bool = False

    @property
    def is_edited(self) -> bool:
        return bool(self.splices or self.tool_edits or self.owed or self.upstream_id is not None)

    @property
    def weight(self) -> int:
        return 32 * len(self.splices) + (200 * len(self.kept) if self.kept else 0)


class Sessions:
    def __init__(self, memory: Memory, clock: Clock) -> None:
        self._memory, self._clock = memory, clock

    async def resume(self, request: ModelRequest, history: History, caller: Caller) -> tuple[State, bool]:
        """The state to go on from, as a copy, and whether it is that of the history's very last reply."""
        found, direct = await self._find(request, history)
        if found is None:
            state = State(new_id())
        else:
            state = msgspec.structs.replace(found, waiting=None, shared=False, kept=dict(found.kept or {}))
            taken = found.waiting.pop(0) if found.waiting else None
            if found.shared and not caller.session:
                # Conversations with the same history cannot be told apart, but they are still so many. Where calls
                # were made, each takes over one of the sessions, so that its repeats are still found.
                state.session = taken if taken and found.acted else new_id()
                state.since = self._clock.now() if state.session == taken else 0
        state.session = caller.session or state.session
        # The same history gives the same name, so a turn that is generated again is not a new one.
        state.prompt = history.digest[:32]
        if request.chained_to:
            state.prompt = jsontext.digest(history.digest, request.chained_to, request.appends_upstream and state.at)
        if not state.user_turn or history.has_new_user_message:
            state.user_turn = state.prompt
            state.trace = new_id(128)
        state.trace = caller.trace or state.trace
        return state, direct

    async def _find(self, request: ModelRequest, history: History) -> tuple[State | None, bool]:
        if request.chained_to:
            [found] = await self._memory.recall(
                [_chain_key(request.chained_to)], State, latest=request.appends_upstream
            )
            return found, found is not None
        if not history.tail:
            return None, False
        exact = history.last_key()
        if found := self._memory.local(exact):
            return found, True
        loose = history.loose_keys()
        keys = [exact, *filter(None, loose)]
        for key, found in zip(keys, await self._memory.recall(keys, State), strict=True):
            if found and (key == exact or not found.shared):
                return found, key in (exact, loose[0])
        return None, False

    def file(self, state: State, history: History, reply: Message, chain_id: str | None) -> None:
        """`reply` is as the agent got it, and `chain_id` is what it may send as `previous_response_id`."""
        is_new = not state.at and history.is_anonymous
        state.at = now = self._clock.now()
        ttl = EDITED_TTL if state.is_edited else PLAIN_TTL
        if chain_id:
            self._memory.keep(_chain_key(chain_id), state, ttl)
        exact, loose = history.keys_for(reply)
        if loose:
            earlier = self._memory.local(loose)
            shared = earlier is not None and (earlier.shared or earlier.session != state.session)
            self._memory.keep(loose, msgspec.structs.replace(state, shared=shared), ttl)
        earlier = self._memory.local(exact)
        # The list is handed on, not copied: the entry that held it is replaced.
        waiting = earlier.waiting if earlier and earlier.waiting and now - earlier.at < WAITING_SECONDS else []
        if is_new or state.session not in waiting:
            waiting.append(state.session)
            del waiting[:-MAX_TWINS]
        self._memory.keep(exact, msgspec.structs.replace(state, waiting=waiting, shared=len(waiting) > 1), ttl)


def _chain_key(chain_id: str) -> str:
    return "chain:" + chain_id[:200].encode(errors="replace").decode()
