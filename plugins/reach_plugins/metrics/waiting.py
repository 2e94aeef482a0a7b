"""How many approvals wait. That walks the store, so it is done behind a scrape, and shows in the next."""

from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily, Metric

from reach_sidecar.api import Services, StoreError

COUNT_SECONDS = 60.0


class Waiting:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._count, self._events, self._at = 0, -1, 0.0

    def collect(self, events: int) -> Metric:
        """`events` is how many approval events there have been. With none new and none waiting, nothing is read."""
        now = self._services.clock.monotonic()
        if events != self._events or (self._count and now - self._at >= COUNT_SECONDS):
            self._events, self._at = events, now
            self._services.spawn(self._recount())
        return GaugeMetricFamily("reach_approvals_waiting", "Calls in the store that wait for a person.", self._count)

    async def _recount(self) -> None:
        if listing := self._services.admin.get(("GET", "/api/approvals")):
            with suppress(StoreError):
                self._count = len(await listing({}))
