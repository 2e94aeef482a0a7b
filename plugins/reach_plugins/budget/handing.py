"""What a call may pass on of its session's budget, and what its delegate then spent."""

from collections.abc import Mapping

from reach_plugins.budget.allowance import CARRIED, Price
from reach_plugins.budget.tally import Tally, Used
from reach_sidecar.api import USED_HEADER, Call, Result, Services, read_numbers, write_numbers


class Account:
    """Of one call. `price` is for tokens that come back with no cost."""

    def __init__(self, call: Call, tally: Tally, price: Price | None, services: Services) -> None:
        self._call, self._tally, self._price, self._services = call, tally, price, services
        # With no session, the steps of one workflow still share a budget.
        self._session = call.caller.session or f"{call.caller.trace} {call.caller.carried}"
        self._handed_over, self._before = bool(call.caller.carried), Used()

    async def left_of(self, caps: Mapping[str, float]) -> dict[str, float]:
        if caps or self._handed_over:
            self._before = await self._tally.of(self._session, self._services)
        return {name: max(0, round(cap - getattr(self._before, name), 9)) for name, cap in caps.items()}

    def close(self, result: Result | None) -> None:
        """`result` is None if the caller has left. A write that outlasts its timeout is charged when it ends."""
        if result and result.later:
            result.later.add_done_callback(lambda later: self.close(None if later.cancelled() else later.result()))
            return
        reported = read_numbers(result.headers.pop(USED_HEADER, "")) if result else {}
        if (spent := self._spent(reported)) != Used():
            self._tally.add(self._session, spent, self._services)
        if result and self._handed_over:
            # The session's own count takes in a workflow's steps. This call was counted before it began.
            after = self._tally.here(self._session) + Used(calls=1)
            grown = {name: getattr(after, name) - getattr(self._before, name) for name in CARRIED}
            result.headers[USED_HEADER] = write_numbers({name: more for name, more in grown.items() if more > 0})

    def _spent(self, reported: Mapping[str, float]) -> Used:
        """A delegate behind this sidecar is seen here and reports too. Both tell of the same work."""
        seen, tokens = self._tally.here(self._call.delegate.session), int(reported.get("tokens", 0))
        cost = reported.get("cost", seen.cost)
        if self._price and "cost" not in reported and (unseen := tokens - seen.tokens) > 0:
            written = min(unseen, int(reported.get("output_tokens", unseen)))
            cost += self._price.of(unseen - written, 0, written)
        return Used(int(reported.get("calls", 0)), 0, tokens, cost).at_least(
            Used(seen.calls, 0, seen.tokens, seen.cost)
        )
