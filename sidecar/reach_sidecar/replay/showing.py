"""A replay's outcomes as a diff, as JSON and as JUnit XML."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec

from reach_sidecar.replay.running import Outcome


def printable(text: str) -> str:
    """A model's text must neither steer a terminal nor spoil the XML."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def lines_of(outcome: Outcome) -> Iterator[str]:
    for difference in outcome.differences:
        yield printable(f"  turn {difference.turn}: {difference.summary}")
        yield from (printable(f"    {line}") for line in difference.lines)
        yield from (printable(f"    because of {cause}") for cause in difference.causes)


def totals(outcomes: list[Outcome]) -> dict[str, int]:
    failed = sum(bool(outcome.differences) for outcome in outcomes)
    return {"passed": len(outcomes) - failed, "failed": failed, "calls": sum(outcome.calls for outcome in outcomes)}


def as_text(outcomes: list[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        if outcome.differences:
            yield from (printable(f"FAIL {outcome.name}"), *lines_of(outcome), "")
    yield "{passed} passed, {failed} failed (expected calls: {calls})".format(**totals(outcomes))


def as_json(outcomes: list[Outcome], warnings: list[str]) -> dict[str, Any]:
    return {**totals(outcomes), "warnings": warnings, "cases": msgspec.to_builtins(outcomes)}


def as_junit(outcomes: list[Outcome]) -> bytes:
    counts = {"tests": str(len(outcomes)), "failures": str(totals(outcomes)["failed"]), "errors": "0"}
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name="reach replay", time=f"{sum(o.seconds for o in outcomes):.3f}")
    for outcome in outcomes:
        case = SubElement(
            suite, "testcase", classname="replay", name=printable(outcome.name), time=str(outcome.seconds)
        )
        if outcome.differences:
            first = outcome.differences[0]
            failure = SubElement(case, "failure", type=first.kind, message=printable(first.summary))
            failure.text = "\n".join(lines_of(outcome))
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True))
