"""Measure what deduplicating a write costs on SQLite, on loopback. Exits 1 if a target is missed."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from reach_sidecar.testing.process import Sidecar

from .load import CONNECTIONS
from .processes import LOAD_CPU, PROXY_CPU, pinned, program
from .upstreams import canned

MAX_ADDED_MS = 1
MIN_PER_SECOND = 1000
KINDS = ("keyed", "session")
PATH = "/tickets"
TICKET = b'{"id":"T-1042","status":"open","priority":2,"created":"2027-01-02T09:30:00Z"}'
SCHEMA = {
    "type": "object",
    "required": ["title"],
    "properties": {"title": {"type": "string"}, "priority": {"type": "integer"}, "tags": {"type": "array"}},
}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.writes", description=__doc__)
    parser.add_argument("-k", "--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("-r", "--rounds", type=int, default=3, help="each figure is the median of this many (3)")
    parser.add_argument("-d", "--seconds", type=int, default=2, help="length of a round (2)")
    parser.add_argument("--folder", type=Path, help="where the store is kept, to measure another disk")
    options = parser.parse_args()
    if min(options.rounds, options.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    return options


def policy(upstream, **plugins):
    tool = {"route": "api", "http": f"POST {PATH}", "effect": "write", "parameters": SCHEMA, "plugins": plugins}
    return {"version": 1, "routes": [{"name": "api", "upstream": upstream}], "tools": {"create_ticket": tool}}


def deduplicates(url, kind):
    """wrk looks only at the status, so see once what becomes of a repeat."""
    headers = {"Content-Type": "application/json", "Idempotency-Key" if kind == "keyed" else "Reach-Session": kind}
    request = urllib.request.Request(url, json.dumps({"title": kind}).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(2):
        with opener.open(request, timeout=20) as reply:
            if (body := reply.read()) != TICKET:
                raise RuntimeError(f"{url} did not give the upstream's answer: {body[:200]!r}")
    return reply.headers["Reach-Code"] == "replayed"


def load(wrk, url, kind, connections, seconds):
    command = [wrk, "-t1", f"-c{connections}", f"-d{seconds}s", "-s", Path(__file__).with_suffix(".lua"), url]
    with pinned(LOAD_CPU):
        output = subprocess.run([*command, "--", kind, os.urandom(6).hex()], capture_output=True, text=True).stdout
    figures = next((json.loads(line) for line in output.splitlines() if line.startswith("{")), None)
    if not figures or figures["bad"] or not figures["per_second"]:
        raise RuntimeError(f"requests to {url} were lost or refused:\n{output}")
    return figures


def measure(wrk, urls, kind, connections, options):
    """A machine's speed drifts from minute to minute, so the ways take turns, and turns at going first."""
    runs = {way: [] for way in urls}
    for number in range(options.rounds):
        for way in sorted(urls, reverse=bool(number % 2)):
            runs[way].append(load(wrk, urls[way], kind, connections, options.seconds))
    return lambda way, figure: median(run[figure] for run in runs[way])


def row(label, figure, digits, target=None, met=True):
    verdict = "" if target is None else f"{target:>9,}  {'ok' if met else 'MISSED'}"
    print(f"  {label:<52}{figure:>9,.{digits}f}{verdict}", flush=True)
    return met


def report(wrk, urls, kind, options):
    """Print the figures for one kind of write, and say whether they met their targets."""
    if not deduplicates(urls["on"], kind) or deduplicates(urls["off"], kind):
        raise RuntimeError("a repeat must be merged with idempotency on, and only then")
    through = {way: urls[way] for way in ("off", "on")}
    for url in through.values():
        load(wrk, url, kind, CONNECTIONS, 1)
    print(f"{kind + ' writes':<63}{'target':>9}")
    alone = measure(wrk, urls, kind, 1, options)
    for way, label in {"direct": "straight to the upstream", "off": "idempotency off", "on": "idempotency on"}.items():
        row(f"p50 ms at 1 connection, {label}", alone(way, "p50"), 3)
    row("p99 ms at 1 connection, idempotency on", alone("on", "p99"), 3)
    row("p50 ms added by idempotency alone", alone("on", "p50") - alone("off", "p50"), 3)
    added = alone("on", "p50") - alone("direct", "p50")
    quick = row("p50 ms added by the whole sidecar", added, 3, MAX_ADDED_MS, added <= MAX_ADDED_MS)
    crowded = measure(wrk, through, kind, CONNECTIONS, options)
    label, rate = f"writes a second at {CONNECTIONS} connections, idempotency", crowded("on", "per_second")
    row(f"{label} off", crowded("off", "per_second"), 0)
    return row(f"{label} on", rate, 0, MIN_PER_SECOND, rate >= MIN_PER_SECOND) and quick


def main():
    options = parse_options()
    nginx, wrk = program("nginx"), program("wrk")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-bench-", dir=options.folder)))
        upstream = stack.enter_context(canned(nginx, folder.absolute(), {"api": {PATH: TICKET}}))["api"]
        urls = {"direct": upstream + PATH}
        for way, plugins in {"off": {"idempotency": False}, "on": {}}.items():
            with pinned(PROXY_CPU):
                sidecar = stack.enter_context(Sidecar(policy(upstream, **plugins), folder=folder / way))
            urls[way] = f"{sidecar.url}/api{PATH}"
        met = [report(wrk, urls, kind, options) for kind in options.kinds]
    return 0 if all(met) else 1


if __name__ == "__main__":
    # Unwind on SIGTERM too, so that no server outlives the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
