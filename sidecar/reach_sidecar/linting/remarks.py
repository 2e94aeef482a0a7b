"""A finding with its place."""

from typing import NamedTuple

from reach_sidecar.findings import Finding
from reach_sidecar.policy.source import Fault
from reach_sidecar.refusals import Language


class Spot(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Remark(NamedTuple):
    spot: Spot
    # A tool's name, or a route's.
    name: str
    finding: Finding

    def message(self, language: Language) -> str:
        return self.finding.zh if language == "zh" else self.finding.en

    def as_line(self, language: Language) -> str:
        """A recording's names and words are anyone's, and must not break the line or move the cursor."""
        line = f"{self.spot}: {self.finding.rule}: {self.name}: {self.message(language)}"
        return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)

    def as_json(self, language: Language) -> dict[str, object]:
        return self.spot._asdict() | {"rule": self.finding.rule, "tool": self.name, "message": self.message(language)}


def of_faults(file: str, faults: list[Fault]) -> list[Remark]:
    """What `reach check` finds, in the same shape."""
    return [Remark(Spot(file, fault.line), "", Finding("check", fault.message, fault.message)) for fault in faults]
