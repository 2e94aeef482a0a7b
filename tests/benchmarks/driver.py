"""Playing scripts through a proxy. Unlike wrk, it follows a conversation and makes each play of it a new one."""

import asyncio
import gc
import json
import os
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import httptools
import uvloop

from . import proof, table
from .load import CONNECTIONS, HEADERS
from .payloads import FRESH
from .processes import LOAD_CPU, cpu_seconds, pinned

PATIENCE_SECONDS = 120
WARM_UP_SECONDS = 0.15


class Connection:
    """HTTP/1.1 with keep-alive, and little else, so that one core can keep the proxy's busy."""

    def __init__(self, proxy):
        self._proxy, self._writer = proxy, None

    async def send(self, step, nonce):
        url = urlsplit(self._proxy.urls[step.route])
        if not self._writer:
            await self._open(url)
        body = fill(step.body, nonce)
        headers = HEADERS | {"Host": url.netloc, "Reach-Actor": "bench", "Bench-Reply": step.name, "Bench-Fresh": nonce}
        headers |= step.headers | ({"Content-Length": len(body)} if body else {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{'POST' if body else 'GET'} {url.path}{step.path} HTTP/1.1\r\n{lines}\r\n"
        self._writer.write(fill(head.encode(), nonce) + body)

    async def exchange(self, step, nonce):
        await self.send(step, nonce)
        self._pieces, self._complete = [], False
        parser = httptools.HttpResponseParser(self)
        while not self._complete:
            parser.feed_data(await self.read())
        body, status = b"".join(self._pieces), parser.get_status_code()
        if status != step.status:
            raise RuntimeError(f"{step.route}{step.path} was answered {status}: {body[:400]!r}")
        return body

    async def read(self):
        proof.require(data := await self._reader.read(1 << 18), "the proxy closed the connection")
        return data

    def on_body(self, piece):
        self._pieces.append(piece)

    def on_message_complete(self):
        self._complete = True

    def close(self):
        if self._writer:
            self._writer.transport.abort()

    async def _open(self, url):
        proxy = self._proxy
        self._reader, self._writer = await asyncio.open_connection(*(proxy.dial or (url.hostname, url.port)))
        if proxy.tunnels:
            self._writer.write(f"CONNECT {url.netloc} HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
            head = await self._reader.readuntil(b"\r\n\r\n")
            proof.require(head.split()[1] == b"200", f"no tunnel: {head!r}")
        if proxy.tls:
            await self._writer.start_tls(proxy.tls, server_hostname=url.hostname)


def fill(template, nonce):
    return template.replace(FRESH.encode(), nonce.encode())


def new_nonce():
    return os.urandom(len(FRESH) // 2).hex()


def for_seconds(steps, seconds):
    """Plays, each a list of steps and its nonce, until the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        yield steps, new_nonce()
        if time.monotonic() >= deadline:
            return


def drive(proxy, coroutine):
    """The collector is off meanwhile, since its pauses would be taken for the proxy's."""
    with ExitStack() as stack:
        stack.enter_context(pinned(LOAD_CPU))
        stack.enter_context(proxy.entered())
        gc.disable()
        stack.callback(gc.enable)
        return uvloop.run(asyncio.wait_for(coroutine, PATIENCE_SECONDS))


async def _share_out(plays, pool):
    plays, times = iter(plays), []

    async def agent(connection):
        for steps, nonce in plays:
            for step in steps:
                began = time.perf_counter()
                await connection.exchange(step, nonce)
                times.append(time.perf_counter() - began)

    await asyncio.gather(*map(agent, pool))
    return times


@contextmanager
def _pool(proxy, size):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Connection(proxy))) for _ in range(size)]


def play(proxy, plays, connections=CONNECTIONS):
    """The seconds that each request took. Any status but the expected one ends the run."""

    async def timed():
        with _pool(proxy, connections) as pool:
            return await _share_out(plays, pool)

    return drive(proxy, timed())


def require_reply(step, nonce, body):
    expected = fill(step.reply, nonce)
    right = json.loads(body)["data"] == json.loads(expected) if step.route == "door" else body == expected
    proof.require(right, f"{step.route}{step.path} did not give the upstream's answer: {body[:400]!r}")


def check(proxy, script):
    """Play it once, and look at each reply and at the audit."""

    async def once(nonce, traced):
        with closing(Connection(proxy)) as connection:
            for step in script.steps:
                body = await connection.exchange(replace(step, headers=step.headers | traced), nonce)
                if step.status == 200:
                    require_reply(step, nonce, body)

    with proof.audited(proxy, script.proof) as traced:
        drive(proxy, once(new_nonce(), traced))


def cpu_per_request(proxy, plays, opener, connections=CONNECTIONS):
    """Microseconds of the proxy's CPU for each request, with what it does behind the traffic.

    The connections first send the step `opener` for a while, so that handshakes on either side are not counted.
    """

    async def weighed():
        with _pool(proxy, connections) as pool:
            await asyncio.gather(*(connection.exchange(opener, new_nonce()) for connection in pool))
            await _share_out(for_seconds([opener], WARM_UP_SECONDS), pool)
            before = _settled(proxy)
            requests = len(await _share_out(plays, pool))
            return (_settled(proxy) - before) * 1e6 / requests

    return drive(proxy, weighed())


def contest(entries, options, seconds, connections=CONNECTIONS):
    """Each round's CPU per request, by name. `entries` gives each name's proxy and script."""

    def measure(name):
        proxy, script = entries[name]
        return cpu_per_request(
            proxy, for_seconds(script.steps, options.seconds or seconds), script.steps[0], connections
        )

    for proxy, script in entries.values():
        check(proxy, script)
    return table.in_turns(measure, entries, options.rounds)


def _settled(proxy):
    """The proxy's CPU seconds, once it is all but idle."""
    spent = cpu_seconds(proxy.pid)
    for _ in range(100):
        time.sleep(0.06)
        before, spent = spent, cpu_seconds(proxy.pid)
        if spent - before < 0.001:
            break
    return spent
