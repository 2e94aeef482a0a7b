"""Names for points in a conversation that survive the way clients store and resend their history."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence

from reach_sidecar import jsontext
from reach_sidecar.events import Caller
from reach_sidecar.protocols.values import as_object
from reach_sidecar.turns import Message

# Eight or more letters and digits, mixed: `call_x7Kp2mQa`, and not `get_order:0` or `call_00000017`.
_RANDOM_ID = re.compile(r"(?<![^\W_])(?=[a-zA-Z]*[0-9][0-9]*[a-zA-Z]|(?:[a-z0-9]*[A-Z]){4})[A-Za-z0-9]{8}")
DISTINCT_TEXT = 40
# A long reply is known by this many characters at each end.
GIST = 2000


def is_unique(call_id: str) -> bool:
    """Whether an id looks drawn at random. Some servers count from zero in every reply."""
    return len(call_id) >= 8 and _RANDOM_ID.search(call_id, 0, 200) is not None


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _hash(text: str) -> str:
    return hashlib.sha256(_bytes(text)).hexdigest()[:32]


def _gist(reply: Message) -> str:
    """Clients drop the text beside calls, write arguments anew, and rejoin text blocks. This much they keep."""
    if reply.calls:
        return "\0".join([f"{call.id}\0{call.name}" for call in reply.calls])
    start, end = reply.text[: 8 * GIST], reply.text[-8 * GIST :]
    words = "".join(start.split())
    return words[:GIST] + (words if start is end else "".join(end.split()))[-GIST:] if len(words) > GIST else words


class History:
    def __init__(self, messages: Sequence[Message], caller: Caller) -> None:
        self.messages = messages
        self.is_anonymous = caller.session is None
        self.owner = f"{caller.session}\0{caller.actor}\0"
        self._replies: list[int] = []
        self._places: list[str] = []
        # The history in outline: without system prompts, which hold the time, and results, which agents prune.
        parts, cut = [self.owner], 0
        for at, message in enumerate(messages):
            if message.role == "assistant":
                self._replies.append(at)
                cut = len(parts)
            if message.calls:
                for call in message.calls:
                    parts += (call.id, call.arguments)
            elif message.role == "user" or message.role == "assistant":
                parts.append(message.text)
        # Where the messages after the model's last reply begin.
        self.tail = self._replies[-1] + 1 if cut else 0
        running = hashlib.sha256(_bytes("\0".join(parts[:cut])))
        self._before_last_reply = running.hexdigest() if cut else ""
        running.update(_bytes("\0" * bool(cut) + "\0".join(parts[cut:])))
        self.digest = running.hexdigest()

    @property
    def has_new_user_message(self) -> bool:
        return "user" in [message.role for message in self.messages[self.tail :]]

    def last_key(self) -> str:
        """The key that the last reply in this history was filed under."""
        return _exact_key(self._before_last_reply, self.messages[self.tail - 1])

    def loose_keys(self) -> list[str | None]:
        """Keys of the last few replies, latest first, that hold even if the history before them was cut short."""
        return [self._loose_key(self.messages[at], at) for at in self._replies[:-4:-1]]

    def keys_for(self, reply: Message) -> tuple[str, str | None]:
        """Where to file a reply to this history: its exact key, and a loose one if it is distinct enough."""
        return _exact_key(self.digest, reply), self._loose_key(reply, len(self.messages))

    def _loose_key(self, reply: Message, at: int) -> str | None:
        if reply.calls:
            return "turn:" + _hash(self.owner + _gist(reply)) if is_unique(reply.calls[0].id) else None
        if len(gist := _gist(reply)) < DISTINCT_TEXT or not at:
            return None
        return "turn:" + _hash(f"{self.owner}{gist}\0{self.messages[at - 1].text}")

    def _pairs(self, fresh: int) -> Iterator[tuple[int, list[str], list[str]]]:
        """For each reply whose results are fresh: where it is, its calls' ids, and the ids that follow it."""
        for at, end in (
            zip(self._replies, [*self._replies[1:], len(self.messages)], strict=True) if self._replies else ()
        ):
            if end > fresh:
                answered = [m.call_id for m in self.messages[at + 1 : end] if m.call_id is not None]
                yield at, [call.id for call in self.messages[at].calls], answered

    def disordered(self, fresh: int) -> list[int]:
        return [
            at for at, asked, answered in self._pairs(fresh) if asked != answered and sorted(asked) == sorted(answered)
        ]

    def mismatch(self, held_calls: Sequence[str] = ()) -> str | None:
        """How the latest results fail to pair with their calls. `held_calls` are in history that we cannot see."""
        asked = [call.id for call in self.messages[self.tail - 1].calls] if self.tail else list(held_calls)
        answered = [message.call_id for message in self.messages[self.tail :] if message.call_id is not None]
        if asked == answered:
            return None
        if set(answered) - set(asked):
            return "orphaned"
        return (
            "unanswered" if set(asked) - set(answered) else "repeated" if len(asked) != len(answered) else "disordered"
        )

    @property
    def places(self) -> list[str]:
        """A name for each message. Those that are not replies are named after the reply before them."""
        # Not a cached_property, whose lock in Python 3.11 would make the event loop wait for a thread.
        if found := self._places:
            return found
        seen: dict[str, int] = {}
        reply, ordinal = "", 0
        for message in self.messages:
            if message.role == "assistant":
                mark = _mark(message)
                seen[mark] = count = seen.get(mark, 0) + 1
                reply, ordinal = f"{mark}.{count}", 0
                found.append(reply)
            elif message.call_id:
                place = f"{reply}/{zlib.crc32(_bytes(message.call_id))}"
                seen[place] = count = seen.get(place, 0) + 1
                found.append(f"{place}.{count}")
            else:
                ordinal += message.role != "system"
                found.append(f"{reply}/{message.role}{ordinal}")
        return found

    def place_of(self, reply: Message) -> str:
        """The name that a reply to this history will have."""
        mark = _mark(reply)
        return f"{mark}.{1 + sum(self.places[at].startswith(mark) for at in self._replies)}"


def _mark(reply: Message) -> str:
    return _hash(_gist(reply))[:16]


def _exact_key(before: str, reply: Message) -> str:
    # With an id that any conversation might have, only the arguments tell two replies apart.
    weak = [as_object(call.arguments) for call in reply.calls if not is_unique(call.id)]
    return "turn:" + _hash(before + _gist(reply) + (jsontext.dumps(weak, sort=True).decode() if weak else ""))


def checksum(message: Message) -> int:
    return zlib.crc32(_bytes(message.text))
