"""What real providers and real agents were recorded saying passes through the default chain unchanged."""

import random
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise

import pytest

from tests.support import trajectories, wire
from tests.support.needs import data, records


@dataclass(frozen=True)
class Recording:
    name: str
    path: str
    request: bytes
    status: int
    content_type: str
    reply: bytes


def providers():
    for each in records("providers/exchanges.jsonl.gz"):
        request, reply = wire.encode(each["request"]), each["body"].encode()
        yield Recording(each["id"], each["path"], request, each["status"], each["content_type"], reply)


def llama_cpp():
    for file in sorted(data("llama-cpp").glob("*.sse")):
        path, request = wire.PATHS[file.name.split("-")[0]], file.with_suffix(".request.json").read_bytes()
        yield Recording(file.stem, path, request, 200, "text/event-stream", file.read_bytes())


def in_one_piece(body, rng):
    return [body]


def at_random(body, rng):
    cuts = sorted(rng.sample(range(1, len(body)), min(30, len(body) - 1)))
    return wire.paced(body[start:end] for start, end in pairwise([0, *cuts, len(body)]))


def byte_by_byte(body, rng):
    return wire.paced(wire.single_bytes(body), gap=0)


@pytest.fixture(scope="module")
def model():
    with wire.Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def sidecar(model):
    with wire.shared_sidecar(wire.policy(wire.route("model", "llm", model.url))) as sidecar:
        yield sidecar


@pytest.mark.parametrize("source", [providers, llama_cpp])
@pytest.mark.parametrize(
    ("split", "seed"), [(in_one_piece, 0), (at_random, 1), (at_random, 2), (at_random, 3), (byte_by_byte, 0)]
)
def test_a_recorded_exchange_passes_byte_for_byte(sidecar, model, source, split, seed):
    recordings, altered = list(source()), []
    assert recordings
    for each in recordings:
        rng = random.Random(f"{each.name} {seed}")
        status = f"{each.status} {HTTPStatus(each.status).phrase}"
        model.play(wire.chunked(split(each.reply, rng), {"Content-Type": each.content_type}, status))
        headers = wire.JSON | {"Content-Length": len(each.request)}

        reply = wire.send(f"{sidecar.url}/model{each.path}", iter(split(each.request, rng)), headers)

        checks = {
            "request": [(sent.target, sent.body) for sent in model.requests] == [(each.path, each.request)],
            "head": (reply.status, reply.headers["Content-Type"]) == (each.status, each.content_type),
            "body": reply.body == each.reply,
        }
        altered += [f"{part} of {each.name}" for part, same in checks.items() if not same]
    assert not altered, "\n".join(altered)
    # Bytes would also pass unchanged through a sidecar that had given up on reading them.
    assert not sidecar.audit(event="uninspected", at_least=0)


@wire.streamed_or_not
def test_a_successful_tau_conversation_is_not_altered(sidecar, model, stream):
    conversations = trajectories.conversations("tau", success=True)
    assert conversations
    for conversation in conversations:
        turns = trajectories.replay(conversation, f"{sidecar.url}/model", model, stream=stream)
        for number, turn in enumerate(turns):
            assert turn.forwarded == [turn.sent], f"{conversation['id']}, turn {number}"
            assert turn.received == turn.answered, f"{conversation['id']}, turn {number}"
    assert not sidecar.audit(event="uninspected", at_least=0)
