"""Measure memory with many streams open, or growth over many requests. Exits 1 if a target is missed."""

import argparse
import resource
import sys

import uvloop

from ..processes import LOAD_CPU, pinned
from . import soak, streams


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.endurance", description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("streams", help=streams.__doc__)
    command.add_argument("--streams", type=positive, default=1000, help="how many are open at once (1,000)")
    command.set_defaults(run=lambda options: streams.run(options.streams))
    command = commands.add_parser("soak", help=soak.__doc__)
    command.add_argument("--requests", type=positive, default=1_000_000, help="how many to send (1,000,000)")
    command.set_defaults(run=lambda options: soak.run(options.requests))
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with pinned(LOAD_CPU):
        missed = uvloop.run(options.run(options))
    for line in missed:
        print(f"Missed: {line}")
    return bool(missed)


sys.exit(main())
