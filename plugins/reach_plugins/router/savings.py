"""What the router saved, less what its extra rounds cost. Either figure can fall, so both are gauges."""

from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Gauge

from reach_sidecar.api import Call, Event, Lru, Turn

OPEN_TURNS = 10_000
# About what a message takes besides its text, and a call besides its arguments.
FRAME_BYTES = 60


def request_bytes(turn: Turn, tool_bytes: int) -> int:
    """An estimate of the request as the agent sent it."""
    calls = sum(len(call.arguments) + FRAME_BYTES for message in turn.messages for call in message.calls)
    return tool_bytes + calls + sum(len(message.content) + FRAME_BYTES for message in turn.messages)


@dataclass
class _Account:
    mode: str
    # The bytes by which each request of this turn is shorter, and that one would have without the router.
    shorter: int
    whole: int = 0
    answered: bool = False
    extra_rounds: set[int | None] = field(default_factory=set)


class Savings:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._bytes, self._calls = (
            Gauge(f"reach_router_saved_{unit}", f"{what}, net of extra rounds.", ["route", "mode"], registry=registry)
            for unit, what in (("bytes", "Request bytes not sent to a model"), ("calls", "Model calls not made"))
        )
        self._open: Lru[str | None, _Account] = Lru(OPEN_TURNS)

    def add(self, route: str | None, mode: str, size: int, calls: int) -> None:
        self._bytes.labels(route, mode).inc(size)
        self._calls.labels(route, mode).inc(calls)

    def open(self, turn: Turn, mode: str, tool_bytes: int, *, answered: bool) -> None:
        note = turn.kept.get("router", {})
        if note or answered:
            account = _Account(mode, note.get("saved", 0), request_bytes(turn, tool_bytes), answered)
            self._open.put(turn.id, account)

    def proposed(self, call: Call, turn: Turn) -> None:
        """The first call judged in a turn that we answered is our own. It saves nothing if a guard objects."""
        if (account := self._open.get(turn.id)) and account.answered:
            account.answered = False
            call.receipt.then(lambda out: self.add(turn.route.name, account.mode, account.whole, 1) if out else None)

    def served(self, call: Call, turn: Turn, result: bytes) -> None:
        """A hidden round stays in the history, so every later request carries it."""
        size, note = len(call.text or "") + len(result) + 4 * FRAME_BYTES, turn.kept.get("router", {})
        turn.kept["router"] = note | {"saved": note.get("saved", 0) - size}
        if account := self._open.get(turn.id):
            account.whole += size

    def observe(self, event: Event, lookups: tuple[str, ...]) -> None:
        if event.event == "call" and event.details and (account := self._open.get(event.details.get("turn_id"))):
            looked_up = event.status == "served" and event.tool in lookups
            if looked_up or (event.status == "reasked" and event.plugin == "router"):
                account.extra_rounds.add(event.attempt)
        elif event.event == "turn" and (account := self._open.pop(event.id)) and event.attempt:
            extra = len(account.extra_rounds)
            self.add(event.route, account.mode, event.attempt * account.shorter - extra * account.whole, -extra)
