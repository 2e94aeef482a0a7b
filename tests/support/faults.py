"""Callers that retry, a downstream that keeps count, and a saboteur, around real sidecars.

The seed fixes every operation, what the downstream does to it and the order of the faults. It cannot fix how they
interleave, so each finding carries the history of its operation.
"""

import asyncio
import json
import random
import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import aiohttp
from aiohttp import web

from reach_sidecar.store.base import TIMEOUT_SECONDS
from reach_sidecar.testing import ScriptedModel, Sidecar, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire

ROWS = ("keyed", "linked", "session", "bare")
# What the downstream does with an operation's first request, in parts of a hundred. All but `busy` commit it.
FATES = {"prompt": 68, "slow": 6, "late": 6, "abandoned": 8, "reset": 3, "cut": 2, "error": 3, "busy": 4}
CALLERS = 32
TRIES = 4
TIMEOUT = 0.4
# The operations begun between one fault and the next.
CALM = 100
SCHEMA = {"type": "object", "required": ["ref"], "properties": {"ref": {"type": "string"}}}


@contextmanager
def locked(sidecar):
    """Hold the write lock of a sidecar's SQLite file, as a backup or a stuck process would."""
    with closing(sqlite3.connect(sidecar.state / "store.db", timeout=wire.PATIENCE, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@dataclass(eq=False)
class Operation:
    """One thing that one caller wants done. Twins have the same `ref` and key, and differ only in who is asking."""

    name: str
    row: str
    ref: str
    twin: bool
    random: random.Random
    fate: str
    arrivals: int = 0
    commits: int = 0
    answers: list[dict] = field(default_factory=list)
    done: bool = False
    history: list[str] = field(default_factory=list)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    left: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def actor(self):
        return self.name if self.twin and self.row != "session" else None

    @property
    def named(self):
        """Whether every request says which operation it is. A link does not: an outage or a crash can lose it.

        Without that, a twin of a write whose answer was sent is a new write, so only a named one may be repeated
        after an answer, or given up at a moment when the answer could be on its way.
        """
        return self.row in ("keyed", "session")

    def headers(self):
        # A token's bytes are no part of what makes a repeat, so they can tell the downstream who is really asking.
        headers = {"Authorization": f"Bearer {self.name}"} | ({"Reach-Actor": self.actor} if self.actor else {})
        known = {"keyed": {"Idempotency-Key": f"key-{self.ref}"}, "session": {"Reach-Session": self.name}}
        return headers | known.get(self.row, {})

    def is_in(self, line):
        return line["session_id"] == self.name if self.row == "session" else line["actor"] == self.actor


def operations(seed):
    chance = random.Random(seed)
    for number in count():
        row, twin = chance.choice(ROWS), chance.random() < 0.15
        for side in "ab" if twin else "a":
            [fate] = chance.choices(list(FATES), FATES.values())
            yield Operation(f"{number}{side}", row, f"r{number}", twin, random.Random(chance.random()), fate)


class FaultRun:
    """With `valkey`, three sidecars share it and each request goes to any of them. Without, one uses SQLite."""

    def __init__(self, folder, valkey, *, seed, writes):
        self.folder, self.valkey, self.seed, self.writes = folder, valkey, seed, writes
        self.operations, self.sidecars = {}, []
        self.faults, self.replies, self.crashes = Counter(), Counter(), []
        self._chance, self._began, self._enough = random.Random(seed), time.monotonic(), False

    async def run(self):
        async with AsyncExitStack() as stack:
            runner = web.ServerRunner(web.Server(self._downstream, access_log=None), shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            self._shop = f"http://127.0.0.1:{runner.addresses[0][1]}"
            self._model = stack.enter_context(ScriptedModel(lambda seen: Use("order", {"ref": seen.last.text})))
            args = ["--store", self.valkey.url] if self.valkey else []
            for number in range(3 if self.valkey else 1):
                sidecar = Sidecar(self._policy(), folder=self.folder / f"sidecar-{number}", args=args)
                self.sidecars.append(stack.enter_context(sidecar))
            self._client = await stack.enter_async_context(aiohttp.ClientSession())
            queue = operations(self.seed)
            await asyncio.gather(asyncio.to_thread(self._sabotage), *(self._caller(queue) for _ in range(CALLERS)))
            # A write that was given up may still be on its way, and must have the chance to be a second one.
            await asyncio.sleep(1)
        for sidecar in self.sidecars:
            self._keep_crashes(sidecar)
        self.seconds = time.monotonic() - self._began
        return self

    def _policy(self):
        edition = self.faults["reload"]
        plugins = {"audit": {"fields": ["ref"]}, "idempotency": {"lease": "500ms"}, "breaker": {"open_for": "200ms"}}
        order = {"route": "shop", "http": "POST /orders", "effect": "write", "parameters": SCHEMA}
        routes = wire.route("model", "llm", self._model.url), wire.route("shop", "http", self._shop)
        return wire.policy(
            *routes, plugins=plugins, tools={"order": order | {"timeout": f"{TIMEOUT + edition % 2 / 20}s"}}
        )

    def _note(self, operation, what):
        operation.history.append(f"{time.monotonic() - self._began:.3f} {what}")

    # The downstream

    async def _downstream(self, request):
        ref = json.loads(await request.content.read())["ref"]
        operation = self.operations[request.headers["Authorization"].removeprefix("Bearer ")]
        operation.arrivals += 1
        fate = operation.fate if operation.arrivals == 1 else "prompt"
        self._note(operation, f"DOWNSTREAM {fate}")
        if fate == "busy":
            return web.json_response({"for": operation.name}, status=429)
        operation.commits += 1
        result = {"for": operation.name, "ref": ref, "commit": operation.commits}
        operation.arrived.set()
        if fate == "abandoned":
            await operation.left.wait()
        if fate in ("slow", "late", "abandoned"):
            await asyncio.sleep(TIMEOUT * (1.5 if fate == "late" else 0.5))
        if fate in ("reset", "cut") and request.transport:
            if fate == "cut":
                request.transport.write(b'HTTP/1.1 201 Created\r\nContent-Length: 99\r\n\r\n{"for"')
            request.transport.abort()
        return web.json_response(result, status=503 if fate == "error" else 201)

    # The callers

    async def _caller(self, queue):
        while not self._enough:
            operation = next(queue)
            self.operations[operation.name] = operation
            if operation.row == "linked":
                await self._ask_model(operation)
            await self._carry_out(operation)
            operation.left.set()

    async def _ask_model(self, operation):
        tools = [{"type": "function", "function": {"name": "order", "parameters": SCHEMA}}]
        body = {"model": "m", "tools": tools, "messages": [{"role": "user", "content": operation.ref}]}
        deadline = time.monotonic() + wire.PATIENCE
        while time.monotonic() < deadline:
            with suppress(aiohttp.ClientError):
                if (await self._post(operation, "/model/v1/chat/completions", body))[0] == 200:
                    return self._note(operation, "the model made the call")
            await asyncio.sleep(0.1)
        return None

    async def _post(self, operation, path, body):
        number = operation.random.randrange(len(self.sidecars))
        self._note(operation, f"to sidecar {number}")
        async with self._client.post(self.sidecars[number].url + path, json=body, headers=operation.headers()) as reply:
            return reply.status, reply.headers.get("Reach-Code"), await reply.json()

    async def _carry_out(self, operation):
        tries, deadline = 0, time.monotonic() + wire.PATIENCE
        while tries < TRIES and time.monotonic() < deadline:
            outcome = await self._try(operation)
            self._note(operation, outcome)
            self.replies[outcome] += 1
            if outcome in ("no connection", "unavailable"):
                await asyncio.sleep(0.15)
                continue
            tries += 1
            # A named write is sometimes repeated even after its answer, as by a framework that replays a step.
            if outcome in ("201", "503", "replayed") and not (operation.named and operation.random.random() < 0.3):
                return
            await asyncio.sleep(operation.random.choice([0, 0, 0.02, 0.2]))

    async def _try(self, operation):
        request = asyncio.create_task(self._post(operation, "/shop/orders", {"ref": operation.ref}))
        impatient = operation.named and operation.random.random() < 0.15
        waits = [request]
        if operation.fate == "abandoned" and not operation.left.is_set():
            waits.append(asyncio.create_task(operation.arrived.wait()))
        patience = operation.random.uniform(0, 0.1) if impatient else wire.PATIENCE
        await asyncio.wait(waits, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        for task in waits:
            task.cancel()
        await asyncio.wait(waits)
        if operation.arrived.is_set():
            operation.left.set()
        try:
            status, code, body = request.result()
        except asyncio.CancelledError:
            return "gave up"
        except aiohttp.ClientConnectorError:
            return "no connection"
        except aiohttp.ClientError:
            return "broken"
        if code in (None, "replayed"):
            operation.answers.append(body)
        operation.done |= status < 300
        return code or str(status)

    # The saboteur

    def _sabotage(self):
        """Whole rounds of every fault, until enough writes have been begun."""
        outages = {"lock": partial(locked, self.sidecars[0])}
        if self.valkey:
            outages = {"pause": self.valkey.paused, "restart": self.valkey.stopped}
        first = next(iter(outages.values()))
        faults = [("kill", self._kill), ("kill", self._kill), ("reload", self._reload)]
        faults += [(f"short {name}", partial(_hold, outage, 0.7)) for name, outage in outages.items()]
        # Long enough for a write's search for its link, and then its claim, to give up on a locked file.
        faults += [("long outage", partial(_hold, first, 1.5 * TIMEOUT_SECONDS))]
        faults += [("kill in an outage", partial(self._kill_during, first))]
        try:
            while len(self.operations) < self.writes:
                for name, fault in self._chance.sample(faults, len(faults)):
                    self._calm()
                    self.faults[name] += 1
                    fault()
            self._calm()
        finally:
            self._enough = True

    def _calm(self):
        goal = len(self.operations) + CALM
        assert eventually(lambda: len(self.operations) >= goal, 3 * wire.PATIENCE), "the callers are stuck"

    def _kill(self):
        self._kill_during(nullcontext)

    def _kill_during(self, outage):
        sidecar = self._chance.choice(self.sidecars)
        with outage():
            time.sleep(0.2)
            sidecar.kill()
        self._keep_crashes(sidecar)
        sidecar.start()

    def _reload(self):
        for sidecar in self.sidecars:
            assert sidecar.reload(self._policy()), sidecar.log()

    def _keep_crashes(self, sidecar):
        if "Traceback" in (log := sidecar.log()):
            self.crashes.append(log)

    # The reckoning

    def _audit(self):
        lines = defaultdict(list)
        for sidecar in self.sidecars:
            for text in sidecar.audit_file.read_bytes().splitlines():
                # A kill may cut a line short. If that loses a record that matters, it is found missing.
                with suppress(ValueError):
                    line = json.loads(text)
                    lines[(line["params"] or {}).get("ref")].append(line)
        return lines

    def findings(self):
        """Each broken promise, with the stories of the operations that it was broken for."""
        audit, found = self._audit(), defaultdict(list)
        for each in self.operations.values():
            lines = [line for line in audit[each.ref] if each.is_in(line)]
            recorded = sum((line["event"], line["status"]) == ("attempt", "sending") for line in lines)
            broken = {
                "reached the downstream twice": each.commits > 1,
                "reported done, but was not": each.done and not each.commits,
                "sent with no audit record": recorded < each.arrivals,
                "given another's result": any(answer.get("for") != each.name for answer in each.answers),
            }
            for promise in filter(broken.get, broken):
                told = [f"{line['event']} {line['status']} {line['code']} {line['details']}" for line in lines]
                found[promise].append("\n  ".join([f"{each.name} ({each.row})", *each.history, "audit:", *told]))
        return found

    def share_done(self, row):
        done = [each.done for each in self.operations.values() if each.row == row]
        return sum(done) / len(done)

    def share_linked(self):
        audit = self._audit()
        linked = [
            any((line["details"] or {}).get("link_id") for line in audit[each.ref] if each.is_in(line))
            for each in self.operations.values()
            if each.row == "linked"
        ]
        return sum(linked) / len(linked)

    def summary(self):
        committed = sum(bool(each.commits) for each in self.operations.values())
        done = ", ".join(f"{row} {self.share_done(row):.1%}" for row in ROWS)
        return (
            f"seed {self.seed}: {len(self.operations)} writes in {self.seconds:.0f} s, {committed} committed\n"
            f"reported done: {done}; model calls linked: {self.share_linked():.1%}\n"
            f"faults: {dict(self.faults)}\nreplies: {dict(self.replies)}"
        )


def _hold(outage, seconds):
    with outage():
        time.sleep(seconds)
