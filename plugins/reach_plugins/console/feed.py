"""What the console shows, behind the token."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from reach_sidecar.api import AdminError, Services


class Feed:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._started = self._now()

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._services.clock.now(), UTC)

    async def events(self, asked: Mapping[str, Any]) -> Any:
        """A cursor holds for one process, which `started` tells from the next."""
        after = str(asked.get("after", 0))
        if not (after.isdecimal() and len(after) < 20):
            raise AdminError(400, "after must be the cursor of an earlier answer, or 0")
        cursor, lines = self._services.journal.recent(int(after))
        # The lines are JSON already, and to read megabytes of them would hold up traffic.
        events = msgspec.Raw(b"[%b]" % b",".join(lines))
        return {"cursor": cursor, "events": events, "started": self._started, "now": self._now()}

    async def breakers(self, asked: Mapping[str, Any]) -> Any:
        gauges = self._services.metrics.restricted_registry(["reach_breaker_open"]).collect()
        return [
            {"route": each.labels["route"], "tool": each.labels["tool"] or None, "open": bool(each.value)}
            for gauge in gauges
            for each in gauge.samples
        ]
