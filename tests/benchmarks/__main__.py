"""Measure the sidecar beside plugin-less mitmproxy, on loopback. Exits 1 if a target is missed."""

import argparse
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from . import load
from .processes import program, rss_mib
from .proxies import PROXIES
from .upstreams import upstreams
from .workloads import MAX_READY_SECONDS, MAX_RSS_MIB, WORKLOADS

WARM_UP_SECONDS = 0.5


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-r", "--rounds", type=int, default=3, help="each figure is the median of this many (3)")
    parser.add_argument("-d", "--seconds", type=float, help="length of a round (2, or 5 for paced streams)")
    parser.add_argument("--only", choices=PROXIES, help="measure one proxy; CPU targets are then not checked")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def ready_seconds(name, urls, folder, rounds):
    """Each start is a first start, with an empty state folder."""
    times = []
    for number in range(rounds):
        with PROXIES[name](urls, folder / f"{name}-{number}") as proxy:
            times.append(proxy.ready_seconds)
    return median(times)


def measure(wrk, proxies, workload, options):
    """A machine's speed drifts from minute to minute, so the proxies take turns, and turns at going first."""
    for proxy in proxies.values():
        load.check(proxy, workload)
        load.cpu_per_request(wrk, proxy, workload, WARM_UP_SECONDS)
    runs = {name: [] for name in proxies}
    for number in range(options.rounds):
        for name in sorted(proxies, reverse=bool(number % 2)):
            runs[name].append(load.cpu_per_request(wrk, proxies[name], workload, options.seconds or workload.seconds))
    return runs


def row(label, figures, digits, judged=None, target=None, share=None):
    """Print one line of the table and say whether it met its target."""
    checked = judged is not None and target is not None
    met = not checked or judged <= target
    cells = [f"{figures[name]:,.{digits}f}" if name in figures else "-" for name in PROXIES]
    cells += ["" if share is None else f"{share:.2f}", f"{target:.3g}" if checked else ""]
    verdict = ("ok" if met else "MISSED") if checked else ""
    print(f"{label:<44}{''.join(f'{cell:>11}' for cell in cells)}  {verdict}".rstrip(), flush=True)
    return met


def main():
    options = parse_options()
    nginx, wrk = program("nginx"), program("wrk")
    names = [options.only] if options.only else list(PROXIES)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-bench-")))
        urls = stack.enter_context(upstreams(nginx, folder))
        ready = {name: ready_seconds(name, urls, folder, options.rounds) for name in names}
        proxies = {name: stack.enter_context(PROXIES[name](urls, folder / name)) for name in names}

        print(f"{'CPU microseconds per request':<44}" + "".join(f"{h:>11}" for h in [*PROXIES, "share", "target"]))
        met, rss = [], dict.fromkeys(names, 0.0)
        for label in options.workloads:
            workload = WORKLOADS[label]
            runs = measure(wrk, proxies, workload, options)
            rss = {name: max(rss[name], rss_mib(proxies[name].pid)) for name in names}
            pairs = [] if options.only else zip(runs["reach"], runs["mitmproxy"], strict=True)
            share = median(ours / theirs for ours, theirs in pairs) if pairs else None
            cpu = {name: median(runs[name]) for name in names}
            met.append(row(f"  {label:<6}{workload.about}", cpu, 0, share, workload.target, share))
        met.append(row("Most resident memory after a workload, MiB", rss, 0, rss.get("reach"), MAX_RSS_MIB))
        met.append(row("Seconds until ready", ready, 2, ready.get("reach"), MAX_READY_SECONDS))
    return 0 if all(met) else 1


if __name__ == "__main__":
    # Unwind on SIGTERM too, so that no server outlives the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
