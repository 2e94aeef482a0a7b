"""One pass over the recordings, straight to the stand-ins or by way of a new sidecar."""

import asyncio
import json
import random
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from reach_sidecar.testing.process import Sidecar
from tests.benchmarks.outcome.agent import Agent, Habits
from tests.benchmarks.outcome.downstream import Downstream
from tests.benchmarks.outcome.faults import Faults, Timing
from tests.benchmarks.outcome.model import ReplayedModel
from tests.benchmarks.outcome.task import Task, operation
from tests.support import wire

RECEIVERS = "model", "downstream", "agent"
AT_ONCE = 16


@dataclass(frozen=True)
class Setup:
    recordings: list
    habits: Habits
    faults: Faults
    timing: Timing
    honours_keys: bool = False

    def policy(self, model_url, tools_url):
        names = {tool["function"]["name"] for each in self.recordings for tool in each["tools"]}
        writes = {name for each in self.recordings for name in each["write_tools"]}
        tools = {
            name: {"route": "api", "http": f"POST /{name}", "effect": "write" if name in writes else "read"}
            for name in sorted(names)
        }
        keys = {"honours_idempotency_key": True} if self.honours_keys else {}
        api = wire.route("api", "http", tools_url, sla=f"{self.timing.sla * 1000:.0f}ms", **keys)
        return wire.policy(wire.route("model", "llm", model_url), api, tools=tools)


class Run:
    def __init__(self, setup):
        self._setup = setup
        self._tasks = {each["id"]: Task(each) for each in setup.recordings}
        retries = setup.habits.model_retries
        self._models = {task.id: ReplayedModel(task, setup.faults, retries) for task in self._tasks.values()}
        self._downstream = Downstream(setup.faults, setup.timing.slow_commit, setup.honours_keys)

    async def play(self, with_sidecar):
        async with AsyncExitStack() as stack:
            servers = [await stack.enter_async_context(RawTestServer(each)) for each in (self._model, self._tool)]
            urls = [f"http://127.0.0.1:{server.port}" for server in servers]
            if with_sidecar:
                sidecar = Sidecar(self._setup.policy(*urls))
                await asyncio.to_thread(sidecar.start)
                stack.push_async_callback(asyncio.to_thread, sidecar.__exit__)
                urls = [f"{sidecar.url}/model", f"{sidecar.url}/api"]
            http = await stack.enter_async_context(aiohttp.ClientSession())
            queue = list(self._tasks.values())
            random.Random(self._setup.faults.seed).shuffle(queue)
            await asyncio.gather(*(self._work(queue, http, urls) for _ in range(AT_ONCE)))
            if with_sidecar:
                assert "Traceback" not in sidecar.log(), sidecar.log()
        return list(self._tasks.values())

    async def _work(self, queue, http, urls):
        while queue:
            task = queue.pop()
            agent = Agent(task, http, *urls, self._setup.habits.attempts, self._setup.timing.timeout)
            await agent.converse(self._models[task.id].user_says)

    async def _receive(self, receiver, request):
        task, body = self._tasks[request.headers["User-Agent"]], await request.content.read()
        task.note(receiver, (request.method, request.raw_path), request.raw_headers, body)
        return task, body

    async def _model(self, request):
        task, body = await self._receive("model", request)
        message = self._models[task.id].reply(json.loads(body)["messages"])
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if message.get("tool_calls") else "stop",
        }
        return web.json_response({"id": f"{task.id}-{task.turns}", "object": "chat.completion", "choices": [choice]})

    async def _tool(self, request):
        task, body = await self._receive("downstream", request)
        if call := task.asked_for.get(operation(request.path[1:], body)):
            return await self._downstream.answer(call, request.headers.get("Idempotency-Key"))
        return web.json_response({"error": "the recording has no such call"}, status=404)


async def both_sides(setup):
    """The tasks as they ended without a sidecar, and with one."""
    return await asyncio.gather(Run(setup).play(with_sidecar=False), Run(setup).play(with_sidecar=True))


def total(tasks):
    counts = Counter()
    for task in tasks:
        counts.update(task.counts())
    return counts


def changed(without, with_sidecar):
    """For each receiver, the number of conversations in which it got other bytes."""
    pairs = list(zip(without, with_sidecar, strict=True))
    return {who: sum(one.received(who) != other.received(who) for one, other in pairs) for who in RECEIVERS}
