"""Whether memory, sockets and the store level off over many mixed requests."""

import asyncio
import os
import time
from collections import Counter
from itertools import count
from urllib.parse import urlsplit

from . import ends, traffic
from .gauges import memory_mib, sockets

AGENTS = 32
# The limit is reached before halfway, and leaves room for links, which are kept 10 minutes whatever the limit.
STORE_BYTES_A_REQUEST = 200
LEAST_STORE_MIB = 24
SAMPLE_SECONDS = 0.1
# How far a figure's peak in the last three tenths may be above its peak before them: a share, or an amount if more.
SHARE = 0.03
ALLOWED = {"RSS MiB": 2, "Sockets": AGENTS // 2, "Store MiB": 4}


def _sample(sidecar):
    store = sum(file.stat().st_size for file in sidecar.state.glob("*.db*")) / 2**20
    return memory_mib(sidecar.process.pid), sockets(sidecar.process.pid), store


def growing(tenths):
    for (name, allowed), peaks in zip(ALLOWED.items(), zip(*tenths, strict=True), strict=True):
        before, after = max(peaks[:7]), max(peaks[7:])
        if after - before > max(allowed, before * SHARE):
            yield f"{name} went from {before:.0f} to {after:.0f} in the last three tenths"


async def _watch(sidecar, tally, requests):
    """Print and return the peaks of each tenth."""
    print(f"{'Requests':>10}{'Seconds':>9}" + "".join(f"{name:>11}" for name in ALLOWED))
    began, tenths = time.monotonic(), []
    for tenth in range(1, 11):
        peaks = _sample(sidecar)
        while tally["requests"] < requests * tenth / 10:
            await asyncio.sleep(SAMPLE_SECONDS)
            peaks = tuple(map(max, peaks, _sample(sidecar)))
        tenths.append(peaks)
        figures = "".join(f"{peak:>11.0f}" for peak in peaks)
        print(f"{requests * tenth // 10:>10,}{time.monotonic() - began:>9.0f}{figures}", flush=True)
    return tenths


async def run(requests):
    tally, numbers = Counter(), count(1)

    async def work(agent):
        while tally["requests"] < requests:
            await agent.converse(next(numbers))
        agent.hang_up()

    async with ends.upstream(traffic.answer) as url:
        limit = max(LEAST_STORE_MIB, requests * STORE_BYTES_A_REQUEST >> 20)
        print(f"The store's limit is {limit} MiB, and write records are kept for {traffic.WRITE_TTL}")
        flags = ["--store-limit", str(limit), "--audit", os.devnull]
        with ends.sidecar(traffic.policy(url), *flags) as sidecar:
            address = urlsplit(sidecar.url)
            agents = [traffic.Agent((address.hostname, address.port), tally) for _ in range(AGENTS)]
            tenths, *_ = await asyncio.gather(_watch(sidecar, tally, requests), *map(work, agents))
            errors = [line for line in sidecar.log().splitlines() if " ERROR " in line]
    print(f"{tally.pop('requests'):,} requests in {next(numbers) - 1:,} conversations; {tally.total()} wrong replies")
    return [*growing(tenths), *(f"{what}, {times} times" for what, times in tally.items()), *errors[:5]]
