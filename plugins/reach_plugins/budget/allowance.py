"""What a session may use, and what that costs."""

from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from reach_plugins.budget import loops
from reach_sidecar import api
from reach_sidecar.api import Caller

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
# The caps that go along with a hand-off, by their names in `Used`, and how each is worded.
CARRIED = {"calls": "tool calls", "tokens": "tokens", "cost": "in cost"}


class Price(api.Section, frozen=True):
    """For a million tokens."""

    input: Amount
    output: Amount
    cached: Amount | None = None

    def of(self, read: int, cached: int, written: int) -> float:
        cached_price = self.input if self.cached is None else self.cached
        return max(0, (read - cached) * self.input + cached * cached_price + written * self.output) / 1e6


class Allowance(api.Settings, frozen=True):
    calls: Count | None = 15
    tokens: Count | None = None
    cost: Amount | None = None
    stop_at: Count | None = None
    max_turns: Count | None = None
    max_tokens: Count | None = None
    max_cost: Amount | None = None
    repeats: Annotated[int, Meta(ge=2, le=loops.REMEMBERED)] | None = 3
    temperature: Amount | None = None
    prices: dict[str, Price] = {}

    def __post_init__(self) -> None:
        if (self.cost is not None or self.max_cost is not None) and not self.prices:
            raise ValueError('a limit on cost needs prices, as in prices: {"gpt-5*": {input: 1.25, output: 10}}')

    @property
    def dearest(self) -> Price | None:
        return max(self.prices.values(), key=lambda price: price.output, default=None)

    def price(self, model: str) -> Price | None:
        """A model that has no price counts at the highest, so that a new snapshot's name does not lift a cap."""
        matching = (price for name, price in self.prices.items() if fnmatchcase(model, name))
        return self.prices.get(model) or next(matching, self.dearest)


def caps_on(caller: Caller, *allowances: Allowance) -> dict[str, float]:
    """The lowest of each hard cap: of these settings, and of what was handed over with the work."""
    caps = {name: cap for name, cap in caller.carried if name in CARRIED}
    for each in allowances:
        for name, own in zip(CARRIED, (each.stop_at, each.max_tokens, each.max_cost), strict=True):
            if own is not None:
                caps[name] = min(own, caps.get(name, own))
    return caps
