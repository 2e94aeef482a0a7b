"""Time the sidecar's own tools on loopback: steps side by side, and each door. Exits 1 if the target is missed."""

import argparse
import asyncio
import http.client
import signal
import sys
import time
from contextlib import ExitStack, closing
from statistics import median

from aiohttp import web

from reach_sidecar.testing import Say, Server, Sidecar, Use
from tests.support import wire

from .processes import LOAD_CPU, PROXY_CPU, pinned
from .writes import row

STEP_SECONDS, MAX_RUN_MS = 0.2, 300
ROWS = {"small": 2, "large": 1000}
RESULTS = {
    size: wire.encode(
        {"rows": [{"id": n, "name": f"item {n}", "price": n / 4, "note": "x" * rows} for n in range(rows)]}
    )
    for size, rows in ROWS.items()
}
REPLIES = {size: wire.encode(wire.completion("chat", Use(f"get_{size}"))) for size in ROWS}
ANSWER = wire.encode(wire.completion("chat", Say("Done.")))


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.tools", description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=20, help="each figure is the median of this many (20)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


async def upstream(request):
    """The API, and a scripted model that calls the tool for the size that it is named after."""
    name = request.raw.path.rpartition("/")[2]
    if name == "completions":
        asked = None if b'"tool_call_id"' in request.body else request.json()["model"]
        body = REPLIES.get(asked, ANSWER)
    elif not (body := RESULTS.get(name)):
        body = await asyncio.sleep(STEP_SECONDS, b'{"done":true}')
    return web.Response(body=body, content_type="application/json")


def policy(url):
    tools = {"read": {"route": "api", "http": "GET /slow"}, "write": {"route": "api", "http": "POST /slow"}}
    tools |= {f"three_{name}s": {"steps": {step: {"tool": name} for step in "abc"}} for name in ("read", "write")}
    for size in ROWS:
        door = {"route": "api", "description": "Rows.", "parameters": {"type": "object"}}
        mapped = "body.rows.map(row, {'id': row.id, 'name': row.name})"
        tools[f"get_{size}"] = door | {"http": f"GET /{size}", "offer": True}
        tools[f"rest_{size}"] = door | {"rest": {"http": f"GET /{size}", "data": {"rows": mapped}}}
        tools[f"step_{size}"] = {"steps": {"only": {"tool": f"get_{size}"}}}
    return wire.policy(wire.route("api", "http", url), wire.route("model", "llm", url), tools=tools)


class Client:
    """One connection, kept open."""

    def __init__(self, url):
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=wire.PATIENCE)
        self.close = self._connection.close

    def ms(self, path, body, expected):
        body = None if body is None else wire.encode(body)
        started = time.perf_counter()
        self._connection.request("GET" if body is None else "POST", path, body, wire.JSON)
        reply = self._connection.getresponse()
        text = reply.read()
        elapsed = time.perf_counter() - started
        if reply.status != 200 or expected not in text:
            raise RuntimeError(f"{path} did not give the upstream's answer: {text[:200]!r}")
        return 1000 * elapsed


def side_by_side(client, rounds):
    print(f"{f'three independent {STEP_SECONDS * 1000:g} ms steps':<63}{'target':>9}")
    met = []
    for kind in ("reads", "writes"):
        times = [client.ms(f"/_reach/tools/three_{kind}", {}, b'"c":{"done":true}') for _ in range(rounds)]
        row(f"p50 ms, {kind}", median(times), 1)
        met.append(row(f"slowest ms, {kind}", max(times), 1, MAX_RUN_MS, max(times) < MAX_RUN_MS))
    return all(met)


def doors(client, direct, size, rounds):
    last = f"item {ROWS[size] - 1}".encode()
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": f"get_{size}"}}
    question = {"model": size, "messages": [{"role": "user", "content": "Rows?"}]}
    answered = question | {"messages": [{"role": "tool", "tool_call_id": "c", "content": RESULTS[size].decode()}]}

    def fetch():
        return direct.ms(f"/{size}", None, last)

    def own_loop():
        path = wire.PATHS["chat"]
        return direct.ms(path, question, b"tool_calls") + fetch() + direct.ms(path, answered, b"Done.")

    # Each way through the sidecar, and the same work without it.
    ways = {
        "the agent's own request": (lambda: client.ms(f"/api/{size}", None, last), fetch),
        "the HTTP door": (lambda: client.ms(f"/_reach/tools/get_{size}", {}, last), fetch),
        "the MCP door": (lambda: client.ms("/_reach/mcp", call, last), fetch),
        "rest, with every row mapped": (lambda: client.ms(f"/_reach/tools/rest_{size}", {}, last), fetch),
        "a workflow of one step": (lambda: client.ms(f"/_reach/tools/step_{size}", {}, last), fetch),
        "offer, for a turn of one round": (
            lambda: client.ms(f"/model{wire.PATHS['chat']}", question, b"Done."),
            own_loop,
        ),
    }
    print(f"a result of {len(RESULTS[size]):,} bytes")
    for label, (through, without) in ways.items():
        through()
        row(f"p50 ms added by {label}", median(through() - without() for _ in range(rounds)), 2)


def main():
    rounds = parse_options().rounds
    with ExitStack() as stack:
        with pinned(LOAD_CPU):
            url = stack.enter_context(Server(upstream)).url
        with pinned(PROXY_CPU):
            sidecar = stack.enter_context(Sidecar(policy(url)))
        stack.enter_context(pinned(LOAD_CPU))
        client, direct = (stack.enter_context(closing(Client(each))) for each in (sidecar.url, url))
        met = side_by_side(client, rounds)
        for size, many in {"small": 10 * rounds, "large": rounds}.items():
            doors(client, direct, size, many)
    return 0 if met else 1


if __name__ == "__main__":
    # Unwind on SIGTERM too, so that no server outlives the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
