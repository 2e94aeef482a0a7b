"""What a downstream sees of a flood, and what goes on while the store cannot be written."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from reach_sidecar.store.base import TIMEOUT_SECONDS
from reach_sidecar.testing import ScriptedModel, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.channel import Service, busiest
from tests.support.faults import locked

QUOTA, ALLOWED = 100, 70


@pytest.mark.parametrize(("kind", "replicas"), [("http", 1), ("mcp", 1), ("http", 3)])
def test_a_flood_never_shows_the_downstream_more_than_its_share(kind, replicas, running, reach, request):
    shop = running(Service(kind))
    # One answer in five asks for a retry, which is too few to open the breaker.
    shop.play(*[503, 200, 200, 200, 200] * 400, 200)
    plugins = {
        "ratelimit": {"quota": f"{QUOTA}/s", "wait": "100ms"},
        "retry": {"backoff": "1ms"},
        "breaker": {"probe": {"tool": "ping", "every": "50ms", "failures": 1000}},
    }
    args = ["--store", request.getfixturevalue("valkey").url] if replicas > 1 else []
    sidecars = [reach(shop.policy(plugins), args=args) for _ in range(replicas)]
    assert eventually(lambda: shop.sent("ping"))
    numbers, deadline = count(), time.monotonic() + wire.PATIENCE

    def flood(caller):
        codes = set()
        while shop.sent() < 3.5 * ALLOWED and time.monotonic() < deadline:
            number = next(numbers)
            tool = ("look", "look", "make", "other")[number % 4]
            codes.add(shop.call(sidecars[caller % replicas], tool, n=number).code)
            time.sleep(0.02)
        return codes

    with ThreadPoolExecutor(24) as callers:
        codes = set().union(*callers.map(flood, range(24)))
    assert codes == {None, "rate_limited"}
    assert ALLOWED / 2 < busiest([arrival.at for arrival in shop.arrivals], 1) <= ALLOWED
    assert any(line["attempt"] > 1 for sidecar in sidecars for line in sidecar.audit(event="result"))


def test_reads_and_model_calls_go_on_while_the_sqlite_file_is_locked(running, reach):
    shop = running(Service("http"))
    model = running(ScriptedModel(lambda seen: [Use("look", {"n": 1}), Use("make", {"n": 1})]))
    policy = shop.policy({"ratelimit": {"quota": "10000/s"}}, {"look": {"plugins": {"cache": True}}})
    policy["routes"].append(wire.route("model", "llm", model.url))
    sidecar = reach(policy)
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("look", "make")]

    def converse(words):
        """Two turns, since the second must find the session and the notes of the first."""
        url, messages = f"{sidecar.url}/model/v1/chat/completions", [{"role": "user", "content": words}]
        for _ in range(2):
            message = wire.send(url, {"model": "m", "tools": tools, "messages": messages}).json()["choices"][0][
                "message"
            ]
            assert shop.call(sidecar, "look", n=1).ok
            assert shop.call(sidecar, "ping").ok
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in message["tool_calls"]]
            messages += [message, *results]

    converse("Warm up.")
    with locked(sidecar), ThreadPoolExecutor(1) as background:
        write = background.submit(shop.call, sidecar, "make", {"Idempotency-Key": "a"}, n=2)
        converse("Look it up, and make one.")
        # Whatever waited for the disk would have ended no sooner than the first transaction that gave up on it.
        assert "the store is unavailable" not in sidecar.log()
        assert (write.result().code, shop.sent("make")) == ("unavailable", 0)
        converse("And again.")
    assert eventually(lambda: shop.call(sidecar, "make", {"Idempotency-Key": "a"}, n=2).ok)
    assert shop.sent("make") == 1


def test_reads_do_not_each_wait_for_a_shared_store_that_has_stopped_answering(running, reach, valkey):
    shop = running(Service("http"))
    sidecar = reach(shop.policy(tools={"look": {"plugins": {"cache": True}}}), args=["--store", valkey.url])
    assert shop.call(sidecar, "look").ok
    with valkey.paused():
        # The first may have to find out.
        assert shop.call(sidecar, "look").ok
        began = time.monotonic()
        assert shop.call(sidecar, "look").ok
        assert time.monotonic() - began < TIMEOUT_SECONDS * 0.9
