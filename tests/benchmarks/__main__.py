"""Measure the sidecar's speed on this machine. Exits 1 if a target is missed."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from . import cpu, litellm, paths, plugins, scaling
from .proxies import PROXIES
from .table import skippable
from .workloads import WORKLOADS

PARTS = {"cpu": cpu, "plugins": plugins, "paths": paths, "scaling": scaling, "litellm": litellm}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (all)")
    parser.add_argument("-r", "--rounds", type=int, default=3, help="each figure is the median of this many (3)")
    parser.add_argument("-d", "--seconds", type=float, help="length of a round (from 0.3 to 5, by workload)")
    parser.add_argument("-k", "--rows", default="", metavar="TEXT", help="plugins, paths, scaling: rows with this text")
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="cpu: rows")
    parser.add_argument("--only", choices=PROXIES, help="cpu: measure one proxy; CPU targets are then not checked")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part called {unknown[0]}; choose from {', '.join(PARTS)}")
    if options.rounds < 1 or (options.seconds is not None and options.seconds <= 0):
        parser.error("--rounds must be at least 1, and --seconds more than 0")
    return options


def main():
    options, met = parse_options(), []
    for name in options.parts or PARTS:
        print(f"\n== {name}: {PARTS[name].__doc__.splitlines()[0]}", flush=True)
        with skippable(name), tempfile.TemporaryDirectory(prefix="reach-bench-") as folder:
            met += PARTS[name].run(Path(folder), options)
    return 0 if all(met) else 1


if __name__ == "__main__":
    # Unwind on SIGTERM too, so that no server outlives the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
