"""Law 5, kept in one place: an edit is made once, to what the model has not seen, and replayed ever after."""

import hashlib
from asyncio import to_thread
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.conversation.history import History, checksum
from reach_sidecar.conversation.memory import Memory
from reach_sidecar.conversation.sessions import DAY, EDITED_TTL, Splice, State
from reach_sidecar.heavy import LARGE
from reach_sidecar.protocols.dialect import ModelRequest
from reach_sidecar.protocols.draft import Draft, Item, opened
from reach_sidecar.protocols.history_items import adopt_arguments, order_results
from reach_sidecar.protocols.tool_list import ToolEdits, edit_tools
from reach_sidecar.protocols.values import Json
from reach_sidecar.turns import (
    Edit,
    Message,
    Notice,
    OfferTool,
    OrderResults,
    Pin,
    SetText,
    ToolEdit,
)

# A store that is full drops what was written longest ago, so a conversation in use writes its edits again.
REFRESH_SECONDS = 600.0
_decode = msgspec.json.Decoder(list[ToolEdit]).decode


@lru_cache(32)
def _tool_edits(blob: bytes) -> ToolEdits:
    return ToolEdits(_decode(blob))


class Editor:
    """Edits one request, and records the edits in the conversation's state."""

    def __init__(
        self, request: ModelRequest, history: History, state: State, known: bool, memory: Memory, now: float
    ) -> None:
        # A conversation that we meet midway is edited whole, as it would be on every turn.
        self.fresh = history.tail if known or state.splices else 0
        self._request, self._history, self._state, self._memory, self._now = request, history, state, memory, now
        if state.dialect != request.dialect or request.chained_to:
            # History that the provider holds was edited when it was sent.
            state.dialect, state.splices = request.dialect, ()
        self.tools_fixed = state.tools == request.tools.digest
        if not self.tools_fixed:
            state.tools, state.tool_edits = request.tools.digest, ""
        # The tools that the sidecar serves in this conversation.
        self.offered: dict[str, OfferTool] = {}
        self.dropped: frozenset[str] = frozenset()
        # True if a crash must not lose this turn. Earlier edits are found again only through the latest reply.
        self.has_news = bool(state.splices or state.owed or state.upstream_id is not None)

    async def find_tool_edits(self) -> None:
        """If the store has dropped them, they are worked out anew."""
        state = self._state
        if await self._memory.recall([state.tool_edits], bytes) == [None] and self._memory.store.up:
            self.tools_fixed, state.tool_edits = False, ""

    def _store(self, value: Any, *, news: bool = True) -> str:
        data = jsontext.dumps(value)
        key = "blob:" + hashlib.sha256(data).hexdigest()[:32]
        self._memory.keep_constant(key, data, EDITED_TTL + DAY, self._now)
        self._state.stored_at = self._state.stored_at or self._now
        self.has_news |= news
        return key

    async def apply(self, edits: Sequence[Edit], notes: Sequence[tuple[int, str]]) -> Draft | None:
        """The request with all edits, old and new, or None if it goes as it came. `notes` are added to results."""
        request, state = self._request, self._state
        if not (edits or notes or state.is_edited or request.invented_items):
            return None
        if large := len(request.body) >= LARGE:
            await to_thread(lambda: self._history.places)
        if edits or notes:
            self._record(edits, notes)
        blobs = await self._blobs()
        return await to_thread(self._draft, edits, blobs) if large else self._draft(edits, blobs)

    def _draft(self, edits: Sequence[Edit], blobs: dict[str, bytes]) -> Draft | None:
        request, state = self._request, self._state
        draft, untouched = request.draft(), True
        if found := blobs.get(state.tool_edits):
            tool_edits = _tool_edits(found)
            self.offered, self.dropped, untouched = tool_edits.offered, tool_edits.dropped, False
            edit_tools(request, draft, tool_edits)
            # Descriptions alone come out the same if they are worked out anew.
            self.has_news |= not tool_edits.only_describe
        for edit in edits:
            if isinstance(edit, Pin) and draft.value("temperature") != edit.temperature:
                draft.fields["temperature"], untouched = edit.temperature, False
        for at in request.invented_items:
            draft.history[at] = {key: value for key, value in opened(draft.history[at]).items() if key != "id"}
        self._splice(draft, blobs)
        if request.chained_to:
            untouched &= not self._rechain(draft, blobs)
        state.upstream_id, state.owed = None, ""
        return None if untouched and not (state.splices or request.invented_items) else draft

    def _record(self, edits: Sequence[Edit], notes: Sequence[tuple[int, str]]) -> None:
        state, messages = self._state, self._history.messages
        if not self.tools_fixed and (tool_edits := [edit for edit in edits if isinstance(edit, ToolEdit)]):
            state.tool_edits = self._store(tool_edits, news=False)
        last = next((at for at in reversed(range(len(messages))) if messages[at].role != "system"), None)
        changes = [(edit.index, False, edit.text) for edit in edits if isinstance(edit, SetText)]
        changes += [(at, True, text) for at, text in notes]
        changes += [(last, True, edit.text) for edit in edits if isinstance(edit, Notice) and last is not None]
        disordered = (
            self._history.disordered(self.fresh) if any(isinstance(edit, OrderResults) for edit in edits) else []
        )
        places = self._history.places if changes or disordered else []
        for at in disordered:
            order = self._store([call.id for call in messages[at].calls])
            state.splices = (*state.splices, Splice(places[at], "order", order))
        for at, append, text in changes:
            if self.fresh <= at < len(messages) and messages[at].role in ("user", "tool"):
                splice = Splice(places[at], "append" if append else "set", self._store(text), checksum(messages[at]))
                state.splices = (*state.splices, splice)

    async def _blobs(self) -> dict[str, bytes]:
        state = self._state
        keys = [key for key in (state.tool_edits, state.owed, *(splice.blob for splice in state.splices)) if key]
        blobs = {key: blob for key, blob in zip(keys, await self._memory.recall(keys, bytes), strict=True) if blob}
        if self._now - state.stored_at > REFRESH_SECONDS:
            state.stored_at = self._now
            for key, blob in blobs.items():
                self._memory.keep(key, blob, EDITED_TTL + DAY)
        return blobs

    def _splice(self, draft: Draft, blobs: dict[str, bytes]) -> None:
        if not self._state.splices:
            return
        by_place = dict(zip(self._history.places, self._history.messages, strict=True))
        inserted: dict[int, list[Item]] = {}
        replaced: set[int] = set()
        applied, orders = [], []
        for splice in self._state.splices:
            message, blob = by_place.get(splice.place), blobs.get(splice.blob)
            if message is None or blob is None:
                continue
            if splice.how in ("before", "instead"):
                inserted[message.start] = jsontext.loads(blob)
                if splice.how == "instead":
                    replaced.update(range(message.start, message.end))
                    # The agent may have changed a call since, as a person's review does. It ran what it says it ran.
                    adopt_arguments(inserted[message.start], message.calls)
            elif splice.how == "order":
                orders.append((message.end, jsontext.loads(blob)))
            elif splice.checksum == checksum(message):
                draft.history[message.start] = item = opened(draft.history[message.start])
                self._request.amend(item, message.block, jsontext.loads(blob), splice.how == "append")
            else:
                continue
            applied.append(splice)
        self._state.splices = tuple(applied)
        for start, call_ids in orders:  # Last, since it moves the items that the other edits point at.
            order_results(draft.history, start, call_ids)
        draft.history = [
            item
            for at, own in enumerate(draft.history)
            for item in (*inserted.get(at, ()), *(() if at in replaced else (own,)))
        ]

    def _rechain(self, draft: Draft, blobs: dict[str, bytes]) -> bool:
        state = self._state
        if owed := blobs.get(state.owed):
            draft.history[:0] = jsontext.loads(owed)
        if state.upstream_id is not None and not self._request.appends_upstream:
            draft.fields["previous_response_id"] = state.upstream_id
            if not state.upstream_id:
                del draft.fields["previous_response_id"]
        return bool(owed) or state.upstream_id is not None

    def hide(self, reply: Message, items: list[Json], *, instead: bool) -> None:
        """Have later requests carry these items before the reply that the agent got, or in its place."""
        place = self._history.place_of(reply)
        self._state.splices = (
            *self._state.splices,
            Splice(place, "instead" if instead else "before", self._store(items)),
        )

    def chain(self, upstream_id: str | None, owed: Sequence[Item]) -> None:
        """Say what the provider calls this point of the conversation, and which items it has yet to be told."""
        self._state.upstream_id = upstream_id
        self._state.owed = self._store(owed) if owed else ""
        self.has_news |= upstream_id is not None
