"""Taking figures in turns, and printing them beside their targets."""

from contextlib import contextmanager
from statistics import median

import pytest


def in_turns(measure, names, rounds):
    """A machine's speed drifts from minute to minute, so the contestants take turns, and turns at going first."""
    runs = {name: [] for name in names}
    for number in range(rounds):
        for name in sorted(names, reverse=bool(number % 2)):
            runs[name].append(measure(name))
    return runs


def ratio(ours, theirs):
    """Round by round, since neighbouring runs met the same machine."""
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def heading(title, *columns):
    print()
    _line(title, [*columns, "target"])


def row(label, figures, judged=None, target=None, *, at_least=False):
    """Print one line of the table and say whether it met its target."""
    checked = judged is not None and target is not None
    met = not checked or (judged >= target if at_least else judged <= target)
    cells = ["-" if figure is None else f"{figure:,.{0 if figure >= 30 else 2}f}" for figure in figures]
    _line(f"  {label}", [*cells, f"{target:.3g}" if checked else ""], ("ok" if met else "MISSED") if checked else "")
    return met


def compared(label, runs, ours="reach", theirs="mitmproxy", target=None):
    """A row of two contestants' medians and the share of one in the other."""
    share = ratio(runs[ours], runs[theirs]) if ours in runs and theirs in runs else None
    medians = [median(runs[name]) if name in runs else None for name in (ours, theirs)]
    return row(label, [*medians, share], share, target)


@contextmanager
def skippable(label):
    """What tests.support cannot find is a line in the table."""
    try:
        yield
    except pytest.skip.Exception as reason:
        print(f"  {label}: skipped, {reason}", flush=True)


def _line(label, cells, verdict=""):
    print(f"{label:<58}{''.join(f'{cell:>11}' for cell in cells)}  {verdict}".rstrip(), flush=True)
