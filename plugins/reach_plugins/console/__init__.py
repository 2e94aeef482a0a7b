"""A console on the admin port. It reads the audit's latest lines, and so adds nothing to a request."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from reach_sidecar import api


async def events(services: api.Services, given: Mapping[str, Any]) -> dict[str, Any]:
    after = str(given.get("after", 0))
    if not (after.isascii() and after.isdigit() and len(after) < 20):
        raise api.AdminError(400, "after must be the cursor of an earlier answer, or 0")
    cursor, lines = services.journal.recent(int(after))
    return {"cursor": cursor, "events": api.jsontext.loads(b"[" + b",".join(lines) + b"]")}


class Console:
    kind = "optimiser"
    rank = 90

    @api.hookimpl
    async def lifespan(self, services: api.Services) -> AsyncIterator[None]:
        services.admin["GET", "/api/events"] = partial(events, services)
        yield
