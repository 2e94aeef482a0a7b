"""The default chain beside plugin-less mitmproxy, each repeating one request."""

from contextlib import ExitStack
from statistics import median

from . import load, table
from .processes import program, rss_mib
from .proxies import PROXIES
from .upstreams import upstreams
from .workloads import MAX_READY_SECONDS, MAX_RSS_MIB, WORKLOADS

WARM_UP_SECONDS = 0.5


def ready_seconds(name, urls, folder, rounds):
    """Each start is a first start, with an empty state folder."""
    times = []
    for number in range(rounds):
        with PROXIES[name](urls, folder / f"{name}-{number}") as proxy:
            times.append(proxy.ready_seconds)
    return median(times)


def measure(wrk, proxies, workload, options):
    for proxy in proxies.values():
        load.check(proxy, workload)
        load.cpu_per_request(wrk, proxy, workload, WARM_UP_SECONDS)
    seconds = options.seconds or workload.seconds
    return table.in_turns(
        lambda name: load.cpu_per_request(wrk, proxies[name], workload, seconds), proxies, options.rounds
    )


def run(folder, options):
    nginx, wrk = program("nginx"), program("wrk")
    names = [options.only] if options.only else list(PROXIES)
    with ExitStack() as stack:
        urls = stack.enter_context(upstreams(nginx, folder))
        ready = {name: ready_seconds(name, urls, folder, options.rounds) for name in names}
        proxies = {name: stack.enter_context(PROXIES[name](urls, folder / name)) for name in names}
        table.heading("CPU microseconds per request", *PROXIES, "share")
        rss = dict.fromkeys(names, 0.0)
        for label in options.workloads:
            workload = WORKLOADS[label]
            runs = measure(wrk, proxies, workload, options)
            rss = {name: max(rss[name], rss_mib(proxies[name].pid)) for name in names}
            yield table.compared(f"{label:<6}{workload.about}", runs, target=workload.target)
    for label, figures, target in [
        ("Most resident memory after a workload, MiB", rss, MAX_RSS_MIB),
        ("Seconds until ready", ready, MAX_READY_SECONDS),
    ]:
        yield table.row(label, [*map(figures.get, PROXIES), None], figures.get("reach"), target)
