"""Peak memory with many model streams open at once."""

import asyncio
import re
import ssl
import tempfile
from contextlib import closing
from itertools import cycle
from urllib.parse import urlsplit

import trustme

from reach_sidecar.messages import Broken
from reach_sidecar.net.dialling import dial
from reach_sidecar.testing.script import Say
from tests.support import wire

from . import ends
from .gauges import memory_mib, sockets

MAX_MIB = 200
GAP_SECONDS = 0.05
PATIENCE_SECONDS = 120
MARK = "conversation-00000"
# Ten messages of 2 kB.
_WORDS = "The agent reads the order, checks its status and writes to the customer in the café. " * 23
_HISTORY = [{"role": ("assistant", "user")[n % 2 or not n], "content": f"{MARK} {n}: {_WORDS}"} for n in range(10)]
QUESTIONS = {dialect: wire.encode(wire.question(dialect, True, _HISTORY)) for dialect in wire.PATHS}
EVENTS = {dialect: wire.events(dialect, Say(f"{MARK} {_WORDS[:400]}"), wire.VALID) for dialect in wire.PATHS}


def _own(template, number):
    return template.replace(MARK.encode(), b"conversation-%05d" % number)


async def measure(count, secure, ca_file, server_tls):
    """No stream goes past its middle until the agent has had the start of every one."""
    all_open, opened = asyncio.Event(), []

    async def answer(head, body, writer):
        dialect, number = re.search(rb"X-Stream: (\w+) (\d+)", head).groups()
        dialect, number = dialect.decode(), int(number)
        if body != _own(QUESTIONS[dialect], number):
            raise ConnectionAbortedError
        writer.write(ends.SSE_HEAD)
        for at, event in enumerate(EVENTS[dialect]):
            if at == len(EVENTS[dialect]) // 2:
                await all_open.wait()
            if writer.is_closing():
                return
            writer.write(ends.frame(_own(event, number)))
            await asyncio.sleep(GAP_SECONDS)
        writer.write(ends.LAST_FRAME)

    async def stream(number, dialect):
        question, header = _own(QUESTIONS[dialect], number), f"X-Stream: {dialect} {number}\r\n"
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                with closing(await dial(server.hostname, server.port, trust, proxy)) as connection:
                    await ends.ask(connection, prefix + wire.PATHS[dialect], question, header, server.netloc)
                    first = await connection.read()
                    opened.append(number)
                    if len(opened) == count:
                        held.append(sockets(pid))
                        all_open.set()
                    return first + await ends.rest(connection) == b"".join(_own(e, number) for e in EVENTS[dialect])
        except (OSError, Broken):
            return False

    async with ends.upstream(answer, server_tls if secure else None) as url:
        route = wire.route("model", "llm", url, **({"ca_file": ca_file} if secure else {}))
        with ends.sidecar(wire.policy(route)) as sidecar:
            pid, held = sidecar.process.pid, [0]
            idle = memory_mib(pid)
            server, prefix, proxy = (
                (urlsplit(url), "", sidecar.url) if secure else (urlsplit(sidecar.url), "/model", None)
            )
            trust = ssl.create_default_context(cafile=sidecar.ca_file) if secure else None
            right = sum(await asyncio.gather(*map(stream, range(count), cycle(wire.PATHS))))
            return right, held[-1], idle, memory_mib(pid, peak=True)


async def run(count):
    ca, tls, missed = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    print(f"{count:,} streams in three dialects, each with a history of {len(QUESTIONS['chat']) // 1000} kB")
    print(f"{'Way in':<22}{'Right':>8}{'Sockets':>9}{'Idle MiB':>10}{'Peak MiB':>10}")
    with tempfile.NamedTemporaryFile() as ca_file:
        ca.cert_pem.write_to_path(ca_file.name)
        for way, secure in {"base URL": False, "proxy, TLS both sides": True}.items():
            right, held, idle, peak = await measure(count, secure, ca_file.name, tls)
            print(f"{way:<22}{right:>8}{held:>9}{idle:>10.0f}{peak:>10.0f}", flush=True)
            if right < count:
                missed.append(f"{way}: {count - right} streams were broken or wrong")
            if peak >= MAX_MIB:
                missed.append(f"{way}: {peak:.0f} MiB is not under {MAX_MIB}")
    return missed
