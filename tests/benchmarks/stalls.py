"""The longest gap in a paced stream while 10 MB pass through the same sidecar."""

import asyncio
import gzip
import time
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from statistics import median

from reach_sidecar.testing import Say

from . import driver, policies, proof, scripts, table
from .payloads import FRESH, dump, prose
from .proxies import sidecar
from .upstreams import scripted

MAX_GAP_MS = 50
SIZE = 10_000_000
# Work that a request leaves behind it, such as writing to the store, can stall a stream too.
AFTERMATH_SECONDS = 0.25


def _huge_text():
    return f"{prose(SIZE // 1000) * 1000} {FRESH}"


def _rows():
    text = prose(160)
    return [{"id": number, "key": f"{number}-{FRESH}", "note": text} for number in range(SIZE // 220)]


def _small_messages():
    text = prose(440)
    said = [{"role": ("assistant", "user")[n % 2], "content": f"{n} {text}"} for n in range(20_000)]
    return scripts.turn(messages=scripts.opening() + said)


def _gzipped():
    script = _small_messages()
    script.steps[0].headers["Content-Encoding"] = "gzip"
    return script


SHAPES = {
    "nothing large (the floor)": scripts.turn,
    "one huge message": lambda: scripts.turn(messages=scripts.opening(_huge_text())),
    "20,000 small messages": _small_messages,
    "20,000 small messages, gzipped": _gzipped,
    "15,000 tool calls": lambda: scripts.turn(messages=scripts.opening() + scripts.rounds(15_000, 330)),
    "10,000 tools": lambda: scripts.turn(tools=scripts.tools(10_000, fresh=True)),
    "a declared write's JSON body": lambda: scripts.write(scripts.TICKET | {"tags": _rows()}),
    "a model's reply": lambda: scripts.turn(Say(_huge_text())),
    "a declared read's JSON reply": lambda: scripts.read(reply=dump({"rows": _rows()})),
}


def longest_gap(proxy, script):
    """In milliseconds. The request is made before the stream begins, and its reply checked after it ends."""
    [step], nonce, arrivals = script.steps, driver.new_nonce(), []
    body = driver.fill(step.body, nonce)
    step = replace(step, body=gzip.compress(body, 1) if "Content-Encoding" in step.headers else body)
    paced = replace(scripts.turn(stream=True).steps[0], route="paced", name="ticks")

    async def listen(stream, until):
        while not until():
            if b"data:" in await stream.read():
                arrivals.append(time.perf_counter())

    async def send(connection, traced):
        reply = await connection.exchange(replace(step, headers=step.headers | traced), nonce)
        await asyncio.sleep(AFTERMATH_SECONDS)
        return reply

    async def both(traced):
        with closing(driver.Connection(proxy)) as stream, closing(driver.Connection(proxy)) as connection:
            await stream.send(paced, driver.new_nonce())
            await listen(stream, lambda: arrivals)
            sending = asyncio.create_task(send(connection, traced))
            await listen(stream, sending.done)
            return await sending

    with proof.audited(proxy, script.proof) as traced:
        driver.require_reply(step, nonce, driver.drive(proxy, both(traced)))
    return max(later - earlier for earlier, later in pairwise(arrivals)) * 1000


def run(folder, upstream, chains, options):
    table.heading("Longest gap in a 4 ms stream beside 10 MB, milliseconds", "median", "worst")
    # The stream has an upstream of its own, which the large bodies cannot hold up.
    with scripted(folder / "pacer") as pacer:
        for name, chain in chains.items():
            shapes = {
                label: shape for about, shape in SHAPES.items() if options.rows in (label := f"{name}: gap, {about}")
            }
            if not shapes:
                continue
            policy = chain(upstream.urls)
            policy["routes"].append(policy["routes"][0] | {"name": "paced", "upstream": pacer.origin})
            with sidecar(policy, folder / f"stalls {name}", env=policies.ENV) as proxy:
                for script in scripts.turn(), scripts.read(), scripts.write():
                    driver.check(proxy, upstream.teach(script))
                for label, shape in shapes.items():
                    script = upstream.teach(shape())
                    gaps = [longest_gap(proxy, script) for _ in range(options.rounds)]
                    yield table.row(label, [median(gaps), max(gaps)], median(gaps), MAX_GAP_MS)
