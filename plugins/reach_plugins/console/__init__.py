"""A console on the admin port. It reads the audit's latest lines, and so adds nothing to a request."""

from collections.abc import AsyncIterator

from reach_plugins.console import shell
from reach_plugins.console.feed import Feed
from reach_sidecar import api


class Console:
    kind = "optimiser"
    rank = 90

    @api.hookimpl
    async def lifespan(self, services: api.Services) -> AsyncIterator[None]:
        feed = Feed(services)
        services.admin["GET", "/api/events"] = feed.events
        services.admin["GET", "/api/breakers"] = feed.breakers
        services.open["GET", "/"] = services.open["GET", "/console"] = shell.lead
        services.open["GET", "/console/{name:[^/]*}"] = shell.serve
        yield
