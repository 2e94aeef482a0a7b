"""Writes whose outcome is unknown: listed for operators, settled by them, or expired."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from prometheus_client import Gauge

from reach_plugins.idempotency import records
from reach_plugins.idempotency.records import Write
from reach_plugins.idempotency.repeats import Settings
from reach_sidecar.api import AdminError, Event, Rows, Services, StoreError

SWEEP_SECONDS = 300.0
# Counting walks the store, so it is done only for a sidecar that is scraped, and no more often than this.
COUNT_SECONDS = 60.0


def _shown_state(write: Write, now: float) -> str:
    return "unknown" if write.doubt else write.state_at(now)


class Settling:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._unknown: set[str] = set()
        self._scraped = False
        gauge = Gauge(
            "reach_unknown_writes", "Unknown writes in the store, not yet settled.", registry=services.metrics
        )
        gauge.set_function(self._scrape)

    def _scrape(self) -> int:
        self._scraped = True
        return len(self._unknown)

    async def _unsettled(self) -> list[Write]:
        store = self._services.store
        ids = await store.scan("unsettled:", str, limit=10_000)
        writes = await store.peek([f"write:{write_id}" for write_id in ids], Write) if ids else []
        found, now = sorted(filter(None, writes), key=lambda write: write.at), self._services.clock.now()
        self._unknown = {write.id for write in found if write.expires > now and _shown_state(write, now) == "unknown"}
        return found

    def _describe(self, write: Write) -> dict[str, Any]:
        now = self._services.clock.now()
        lapsed = "its sidecar stopped while it was running" if write.state_at(now) == "unknown" else None
        return {
            "id": write.id,
            "state": _shown_state(write, now),
            "reason": write.doubt or lapsed,
            "route": write.route,
            "tool": write.tool,
            "session": write.caller.session,
            "actor": write.caller.actor,
            "time": datetime.fromtimestamp(write.at, UTC),
            "expires": datetime.fromtimestamp(write.expires, UTC),
        }

    async def listing(self, asked: Mapping[str, Any]) -> Any:
        if (state := asked.get("state")) not in (None, "unknown", "running"):
            raise AdminError(400, "state must be unknown or running")
        now = self._services.clock.now()
        writes = [self._describe(write) for write in await self._unsettled() if write.expires > now]
        return [write for write in writes if state in (None, write["state"])]

    async def settle(self, asked: Mapping[str, Any]) -> Any:
        outcome, now = asked.get("outcome"), self._services.clock.now()
        if outcome not in ("done", "not_done"):
            raise AdminError(400, 'give {"outcome": "done"} if the write took effect, or {"outcome": "not_done"}')

        def change(rows: Rows) -> Write:
            if (write := records.load(rows, asked["id"])) is None:
                raise AdminError(404, "there is no such write")
            if (state := _shown_state(write, now)) != "unknown":
                raise AdminError(409, f"only an unknown write can be settled, and this one is {state}")
            if outcome == "done":
                records.finish(rows, write.id, None, now)
            else:
                records.free(rows, write.id, now)
            return write

        write = await self._services.store.update(change, durable=True)
        self._unknown.discard(write.id)
        self._report(write, "settled", {"outcome": outcome, "by": str(asked.get("by") or "admin token")[:200]})
        return self._describe(write) | {"state": outcome, "reason": None}

    async def expire(self) -> None:
        clock, swept, counted = self._services.clock, 0.0, 0.0
        while True:
            await clock.sleep(1)
            declared = self._services.engine.settings(Settings)
            ttls = [settings.ttl for _, tool, settings in declared if tool and tool.effect == "write"]
            to_count = self._scraped and clock.now() - counted >= COUNT_SECONDS
            if not ttls or not (to_count or clock.now() - swept >= min(SWEEP_SECONDS, *ttls)):
                continue
            swept = clock.now()
            if self._scraped:
                self._scraped, counted = False, swept
            with suppress(StoreError):
                for write in await self._unsettled():
                    due = max(write.expires, write.lease) < swept
                    if due and await self._services.store.update(partial(_take_out, write.id, swept)):
                        self._report(write, "expired", None)

    def _report(self, write: Write, status: str, details: dict[str, Any] | None) -> None:
        event = Event("write", status, write.id, write.route, write.caller, write.tool, plugin="idempotency")
        event.details = details
        self._services.engine.report(event)


def _take_out(write_id: str, now: float, rows: Rows) -> bool:
    """True for the one replica that does."""
    found = records.load(rows, write_id) is not None
    records.free(rows, write_id, now)
    return found
