import asyncio
import os
from collections.abc import AsyncIterator
from threading import Thread
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from reach_sidecar import api
from reach_sidecar.api import Event, Services, hookimpl

if TYPE_CHECKING:
    from reach_plugins.otel.spans import Spans

FLUSH_SECONDS = 3.0
MAX_ENDPOINTS = 8
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Otel:
    """Exports a span for each turn and each tool call, as children of the agent's own."""

    kind = "optimiser"
    rank = 90

    class Settings(api.Settings, frozen=True):
        endpoint: Annotated[str, Meta(pattern=r"^https?://[^/\s]+/\S+$")] | None = None

    def __init__(self) -> None:
        self._exporters: dict[str | None, Spans] = {}

    @hookimpl
    def check(self, settings: Settings) -> str | None:
        variable = next(filter(os.environ.get, PROTOCOL_VARIABLES), None)
        if variable and os.environ[variable] != "http/protobuf" and not settings.endpoint:
            return f"spans go only by http/protobuf, and {variable} asks otherwise; change it, or give endpoint"
        try:
            self._spans(settings)
        except ImportError:
            return "OpenTelemetry needs the otel extra: install agent-reach-sidecar[otel]"
        except ValueError as error:
            return f"an OTEL_ variable cannot be used: {error}"
        return None

    def _spans(self, settings: Settings) -> "Spans":
        if settings.endpoint not in self._exporters:
            from reach_plugins.otel.spans import Spans

            if len(self._exporters) >= MAX_ENDPOINTS:
                _closing(self._exporters.pop(next(iter(self._exporters))))
            self._exporters[settings.endpoint] = Spans(settings.endpoint)
        return self._exporters[settings.endpoint]

    @hookimpl
    async def lifespan(self) -> AsyncIterator[None]:
        yield
        threads = [_closing(spans) for spans in self._exporters.values()]
        await asyncio.gather(*(asyncio.to_thread(thread.join, FLUSH_SECONDS) for thread in threads))

    @hookimpl
    def observe(self, event: Event, settings: Settings, services: Services) -> None:
        self._spans(settings).observe(event, int(services.clock.now() * 1e9))


def _closing(spans: "Spans") -> Thread:
    # A daemon, so that a receiver that is down cannot hold up the exit.
    thread = Thread(target=spans.close, daemon=True)
    thread.start()
    return thread
