"""Events as spans, by the GenAI semantic conventions. A span's id is the id that the audit has for it."""

from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from reach_plugins.otel import conventions
from reach_sidecar.api import Caller, Event, Lru

MAX_NOTES = 20_000
MAX_NOTES_EACH = 128
MAX_PROPOSED = 20_000
# What becomes a span event: its name, attributes and time.
Note = tuple[str, dict[str, Any], int]


class _Given(IdGenerator):
    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Spans:
    """The SDK reads the OTEL_* variables, and exports from a bounded queue in a thread of its own."""

    def __init__(self, endpoint: str | None) -> None:
        self._ids = _Given()
        resource = Resource.create({"service.name": "agent-reach"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("agent-reach")
        # By the id of a turn or call that has yet to end.
        self._notes: Lru[str, list[Note]] = Lru(MAX_NOTES)
        # The trace and turn of each proposed call, for the request that carries it out.
        self._proposed: Lru[str, tuple[str | None, str]] = Lru(MAX_PROPOSED)

    def observe(self, event: Event, now: int) -> None:
        if not event.id:
            return
        notes = self._notes.pop(event.id) or []
        if event.event == "turn" or (event.event == "result" and event.tool):
            self._export(event, event.id, notes, now)
        elif event.event != "result":
            owner = event.id
            if event.event == "call" and event.details:
                owner = event.details["turn_id"]
                self._proposed.put(event.id, (event.caller.trace, owner))
                notes = (self._notes.pop(owner) or []) + notes
            notes.append((f"reach.{event.event}", conventions.decision(event), now))
            self._notes.put(owner, notes := notes[:MAX_NOTES_EACH], len(notes))

    def _export(self, event: Event, span_id: str, notes: list[Note], now: int) -> None:
        caller, details = event.caller, event.details or {}
        if not caller.trace:
            return
        parent, links = details.get("parent_id") or caller.span, []
        trace, turn = self._proposed.get(details.get("link_id") or "") or (None, "")
        if trace and details.get("link") == "model call":
            links.append(Link(SpanContext(int(trace, 16), int(turn, 16), is_remote=False)))
            parent = parent or (turn if trace == caller.trace else None)
        self._ids.trace, self._ids.span = int(caller.trace, 16), int(span_id, 16)
        is_turn = event.event == "turn"
        name, attributes = conventions.chat(event) if is_turn else conventions.execute_tool(event)
        kind, began = SpanKind.CLIENT if is_turn else SpanKind.INTERNAL, now - int((event.duration or 0) * 1e9)
        span = self._tracer.start_span(name, self._under(parent, caller), kind, attributes, links, began)
        for note in notes:
            span.add_event(*note)
        if "error.type" in attributes:
            span.set_status(StatusCode.ERROR, attributes.get("reach.reason"))
        span.end(now)

    def _under(self, parent: str | None, caller: Caller) -> Context:
        if not parent:
            return Context()
        trace, sampled = self._ids.trace, caller.sampled
        if not caller.span:
            # The trace began here, so a child is kept when its root is.
            root = self._provider.sampler.should_sample(Context(), trace, "")
            sampled = root.decision is Decision.RECORD_AND_SAMPLE
        above = SpanContext(trace, int(parent, 16), parent == caller.span, TraceFlags(sampled))
        return set_span_in_context(NonRecordingSpan(above), Context())

    def close(self) -> None:
        """Sends what is queued, and blocks until then."""
        self._provider.shutdown()
