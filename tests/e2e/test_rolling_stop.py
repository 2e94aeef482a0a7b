"""Replicas that share a store are replaced one after another, as a Deployment does it, while their agents work."""

import asyncio
import json
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from aiohttp import web

from reach_sidecar.testing import Say, Server
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.writes import Hold, unique

REPLICAS = 2
GRACE = 2
TIMEOUT, SLOW, TOO_SLOW = 0.1, 0.15, 0.4
EVENTS = wire.events("chat", Say("The order has shipped, and should arrive on Tuesday."))


class Downstream(Server):
    """The model and the shop. A request that names a `hold` gets the end of its answer when the test says so."""

    def __init__(self):
        super().__init__(self._serve)
        self.writes, self.holds = Counter(), defaultdict(Hold)

    async def _serve(self, request):
        if request.method == "GET":
            return web.json_response({"path": request.raw.path})
        if request.raw.path == "/v1/chat/completions":
            return await self._stream(request)
        self.writes[order := request.json()["order"]] += 1
        await self._wait(request, SLOW if request.raw.path == "/shop/refunds" else TOO_SLOW)
        return web.json_response({"done": order})

    async def _stream(self, request):
        response = web.StreamResponse(headers=wire.SSE)
        await response.prepare(request.raw)
        await response.write(b"".join(EVENTS[:2]))
        await self._wait(request, SLOW)
        await response.write_eof(b"".join(EVENTS[2:]))
        return response

    async def _wait(self, request, seconds):
        hold = request.raw.query.get("hold")
        await (self.holds[hold].passed() if hold else asyncio.sleep(seconds))

    def policy(self):
        return wire.policy(
            wire.route("model", "llm", self.url),
            wire.route("shop", "http", f"{self.url}/shop"),
            # Every call here times out, which would rightly open a breaker.
            wire.route("bank", "http", f"{self.url}/bank", timeout=f"{TIMEOUT}s", plugins={"breaker": False}),
            tools={
                "get_order": {"route": "shop", "http": "GET /orders/{order}", "effect": "read"},
                "refund": {"route": "shop", "http": "POST /refunds", "effect": "write"},
                "transfer": {"route": "bank", "http": "POST /transfers", "effect": "write"},
            },
        )


def write(client, url, order):
    return client.post(url, json={"order": order}, headers={"Idempotency-Key": order}, timeout=wire.PATIENCE)


class Agent:
    """Does each kind of work in a loop, on connections that it keeps alive. It never retries, which would hide a drop.

    `orders` has the path of every write that it made.
    """

    def __init__(self, url):
        self.url, self.orders, self.rounds = url, {}, Counter()
        self._stopping, self._pool = threading.Event(), ThreadPoolExecutor(8)
        self._kinds = self.stream, self.read, self.write_slowly, self.outlive_the_timeout
        self._work = [self._pool.submit(self._loop, kind) for kind in self._kinds]

    def stream(self, client, query=""):
        url = f"{self.url}/model/v1/chat/completions{query}"
        reply = client.post(url, json=wire.question("chat", stream=True), timeout=wire.PATIENCE)
        assert reply.content == b"".join(EVENTS)

    def read(self, client):
        path = f"/shop/orders/{unique()}"
        assert client.get(self.url + path, timeout=wire.PATIENCE).json() == {"path": path}

    def write_slowly(self, client, query=""):
        self.orders[order := unique()] = (path := f"/shop/refunds{query}")
        assert write(client, self.url + path, order).json() == {"done": order}

    def outlive_the_timeout(self, client, query=""):
        self.orders[order := unique()] = (path := f"/bank/transfers{query}")
        reply = write(client, self.url + path, order)
        # On a busy machine the answer may beat a timer that fires late.
        assert reply.headers.get("Reach-Code") == "outcome_unknown" or reply.json() == {"done": order}, reply.text

    def _loop(self, kind):
        with requests.Session() as client:
            while not self._stopping.wait(0.01):
                kind(client)
                self.rounds[kind] += 1
            # A task that was under way when the signal came has another step, on a new connection or an old one.
            self.read(client)
        self.read(requests)

    def begin(self, kind, hold):
        self._work.append(self._pool.submit(kind, requests, f"?hold={hold}"))

    def get_busy(self):
        def busy():
            return all(self.rounds[kind] >= 2 for kind in self._kinds) or any(work.done() for work in self._work)

        assert eventually(busy, wire.PATIENCE)

    def terminate(self):
        self._stopping.set()

    def wait(self):
        """Raises whatever went wrong with any request."""
        for work in self._work:
            work.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.terminate()
        self._pool.shutdown()


def is_listening(sidecar):
    try:
        wire.connect(sidecar.url).close()
    except ConnectionError:
        return False
    return True


def held(downstream, agent, *kinds):
    """Begin work that stays open upstream, and return the holds once it is all there."""
    holds = []
    for kind in kinds:
        holds.append(downstream.holds[name := unique()])
        agent.begin(kind, name)
        holds[-1].reached()
    return holds


def agent_first(downstream, agent, sidecar):
    """A native sidecar gets its signal when the agent has gone, though a write of that agent is still open."""
    holds = held(downstream, agent, agent.outlive_the_timeout)
    agent.terminate()
    agent.wait()
    sidecar.process.terminate()
    return holds


def both_together(downstream, agent, sidecar):
    """An ordinary container gets its signal with the agent, which goes on for a while."""
    holds = held(downstream, agent, agent.stream, agent.write_slowly, agent.outlive_the_timeout)
    sidecar.process.terminate()
    assert eventually(lambda: "stopping" in sidecar.log(), wire.PATIENCE)
    agent.terminate()
    return holds


@pytest.mark.parametrize(("stop", "grace"), [(agent_first, 0), (both_together, GRACE)], ids=["native", "together"])
def test_a_rolling_stop_under_load_drops_no_request_and_leaves_no_write_unknown(reach, running, valkey, stop, grace):
    downstream = running(Downstream())

    def start_pod():
        sidecar = reach(downstream.policy(), args=["--store", valkey.url], env={"REACH_GRACE": str(grace)})
        agent = running(Agent(sidecar.url))
        agent.get_busy()
        return agent, sidecar

    old, new = [start_pod() for _ in range(REPLICAS)], []
    for agent, sidecar in old:
        new.append(start_pod())
        holds = stop(downstream, agent, sidecar)
        assert eventually(lambda sidecar=sidecar: not is_listening(sidecar), wire.PATIENCE)
        # One at a time, so that the write whose caller has left is at last the only reason to stay.
        for hold in holds[:-1]:
            hold.set()
        agent.wait()
        assert not eventually(lambda sidecar=sidecar: sidecar.process.poll() is not None, 0.4)
        holds[-1].set()
        assert sidecar.process.wait(wire.PATIENCE) == 0
    for agent, _ in new:
        agent.terminate()
        agent.wait()

    survivor = new[0][1]

    def unsettled():
        return [
            each
            for state in ("running", "unknown")
            for each in json.loads(survivor.admin(f"/api/writes?state={state}"))
        ]

    eventually(lambda: not unsettled())
    assert unsettled() == []
    orders = {order: path for agent, _ in old + new for order, path in agent.orders.items()}
    with requests.Session() as client:
        for order, path in orders.items():
            reply = write(client, survivor.url + path, order)
            assert (reply.headers.get("Reach-Code"), reply.json()) == ("replayed", {"done": order})
    assert downstream.writes == dict.fromkeys(orders, 1)
    for _, sidecar in new:
        # Nothing is left to learn from sitting out their grace.
        sidecar.kill()
