"""Spans at a real OTLP/HTTP receiver, from the sidecar and from an agent that traces with the real SDK."""

import os
import subprocess
import sys

import pytest
from aiohttp import web
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import inject
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from reach_sidecar.conversation.identity import from_headers
from reach_sidecar.testing import Say, ScriptedModel, Use, a_call
from reach_sidecar.testing.process import eventually
from reach_sidecar.testing.server import Server
from tests.support import wire
from tests.support.doors import Doors, Service, tool

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Receiver(Server):
    def __init__(self):
        super().__init__(self._accept)

    async def _accept(self, request):
        return web.Response(content_type="application/x-protobuf")

    def batches(self):
        return [
            each for sent in self.requests for each in ExportTraceServiceRequest.FromString(sent.body).resource_spans
        ]

    def spans(self):
        return {span.name: span for batch in self.batches() for scope in batch.scope_spans for span in scope.spans}


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


def carried():
    inject(headers := {})
    return headers


@pytest.fixture
def receiver(running):
    return running(Receiver())


@pytest.fixture
def start(reach, running, receiver):
    def start(otel=True, **env):
        service, model = running(Service()), running(ScriptedModel([]))
        tools = {name: tool(name) for name in ("first", "second")}
        tools["get"] = {"route": "api", "http": "GET /get/{id}"}
        tools["both"] = {"steps": {name: {"tool": name, "args": {"id": "args.id"}} for name in ("first", "second")}}
        routes = wire.route("openai", "llm", model.url), wire.route("api", "http", service.url)
        # So long a delay that only the flush at the stop sends anything.
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"} | env
        return Doors(reach(wire.policy(*routes, tools=tools, plugins={"otel": otel}), env=env), service, model)

    return start


def ask(doors, *replies, headers=None, **more):
    doors.model.play(replies)
    wire.send(f"{doors.sidecar.url}/openai{wire.PATHS['chat']}", wire.question("chat") | more, headers)


def test_spans_join_the_agents_trace(start, receiver):
    doors, provider = start(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{receiver.url}/v1/traces")))
    tracer = provider.get_tracer("agent")
    doors.service.plan("get", "7", 503)
    doors.service.plan("second", "private", 404)
    with tracer.start_as_current_span("run"):
        with tracer.start_as_current_span("think"):
            ask(doors, wire.INVALID, wire.VALID, headers=carried())
        wire.send(f"{doors.sidecar.url}/api/get/7")
        with tracer.start_as_current_span("act"):
            doors.http("both", {"id": "private"}, carried())
    doors.sidecar.stop()

    spans = receiver.spans()
    names = {span.span_id: name for name, span in spans.items()}
    assert {name: names.get(span.parent_span_id) for name, span in spans.items()} == {
        "run": None,
        "think": "run",
        "act": "run",
        "chat m": "think",
        "execute_tool get": "think",
        "execute_tool both": "act",
        "execute_tool first": "execute_tool both",
        "execute_tool second": "execute_tool both",
    }
    assert len({span.trace_id for span in spans.values()}) == 1
    chat, get, failed = spans["chat m"], spans["execute_tool get"], spans["execute_tool second"]
    assert spans["run"].start_time_unix_nano < chat.start_time_unix_nano < chat.end_time_unix_nano
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": sum(tokens for tokens, _ in doors.model.usage),
    }.items() <= attributes(chat).items()
    assert [attributes(event)["reach.status"] for event in chat.events] == ["reasked", "passed"]
    assert [event.name for event in get.events] == ["reach.attempt"]
    assert [link.span_id for link in get.links] == [chat.span_id]
    assert "error.type" not in attributes(get)
    assert (attributes(failed)["error.type"], failed.status.code) == ("404", failed.status.STATUS_CODE_ERROR)
    assert doors.sidecar.audit(event="result", id=get.span_id.hex(), tool_name="get")
    assert not [word for word in (b"private", b"oops", b"Look up") for sent in receiver.requests if word in sent.body]


def test_with_no_trace_of_the_agents_a_call_stands_under_its_turn(start, receiver):
    doors = start(OTEL_SERVICE_NAME="shop", OTEL_EXPORTER_OTLP_HEADERS="x-key=k", OTEL_BSP_SCHEDULE_DELAY="20")
    ask(doors, wire.VALID)
    wire.send(f"{doors.sidecar.url}/api/get/7")

    assert eventually(lambda: len(receiver.spans()) == 2)
    chat, get = receiver.spans()["chat m"], receiver.spans()["execute_tool get"]
    assert (chat.parent_span_id, get.parent_span_id, get.trace_id) == (b"", chat.span_id, chat.trace_id)
    assert attributes(receiver.batches()[0].resource)["service.name"] == "shop"
    assert receiver.requests[0].headers["x-key"] == "k"


def test_only_what_is_sampled_is_sent(start, receiver):
    doors = start(OTEL_TRACES_SAMPLER="parentbased_always_off")
    doors.http("both", {"id": "1"})
    ask(doors, wire.VALID, headers={"traceparent": f"00-{TRACE}-{PARENT}-02"})
    wire.send(f"{doors.sidecar.url}/api/get/7")
    doors.http("first", {"id": "2"}, {"traceparent": f"00-{'1' * 32}-{PARENT}-03"})
    doors.sidecar.stop()
    assert [(name, span.trace_id.hex()) for name, span in receiver.spans().items()] == [
        ("execute_tool first", "1" * 32)
    ]


@pytest.mark.parametrize("flags", ["00", "01"])
def test_work_handed_to_another_agent_stands_under_the_call_and_keeps_the_sampling(flags):
    call = a_call(caller=from_headers({"traceparent": f"00-{TRACE}-{PARENT}-{flags}"}))
    assert call.delegate.headers()["traceparent"] == f"00-{TRACE}-{call.id}-{flags}"


def test_the_policys_endpoint_comes_first_and_odd_names_do_not_spoil_a_batch(start, receiver):
    doors = start({"endpoint": f"{receiver.url}/own"})
    ask(doors, Use("\ud83d" + "x" * 5000), Say("Sorry."), model="模" * 300)
    doors.sidecar.stop()
    [(name, span)] = receiver.spans().items()
    assert (name, attributes(span.events[0])["gen_ai.tool.name"]) == ("chat " + "模" * 200, "?" + "x" * 199)
    assert receiver.requests[0].target == "/own"


def test_a_receiver_that_never_answers_holds_up_neither_traffic_nor_the_stop(start, running):
    silent = running(Service())
    silent.hold("v1", "traces")
    small = {"OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    doors = start(OTEL_EXPORTER_OTLP_ENDPOINT=silent.url, **small)
    assert {doors.http("first", {"id": str(n)})["status"] for n in range(20)} == {"success"}
    assert doors.sidecar.stop() == 0
    assert len(silent.requests) == 1


@pytest.mark.parametrize(
    ("prelude", "env", "words"),
    [
        ("sys.modules['opentelemetry'] = None", {}, "install agent-reach-sidecar[otel]"),
        ("pass", {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "OTEL_EXPORTER_OTLP_PROTOCOL"),
        ("pass", {"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "max_queue_size"),
    ],
)
def test_check_says_why_spans_cannot_be_sent(tmp_path, prelude, env, words):
    (policy := tmp_path / "policy.yaml").write_text("version: 1\nplugins:\n  otel: true\n")
    program = f"import sys; {prelude}; from reach_sidecar.cli import main; main()"
    command = [sys.executable, "-c", program, "check", policy]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "policy.yaml:3" in done.stdout + done.stderr
    assert words in done.stdout + done.stderr
