"""`reach lint`: what is valid in a policy and its tools, but makes an agent less safe or less reliable."""

from collections.abc import Collection
from pathlib import Path

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.linting import places, tools
from reach_sidecar.linting.recorded import Recorded
from reach_sidecar.linting.remarks import Remark, Spot
from reach_sidecar.linting.rules import RULES
from reach_sidecar.policy.compiled import Policy


def rule_names(catalogue: Catalogue) -> list[str]:
    return sorted({*RULES, *(rule for plugin in catalogue.values() for rule in plugin.lint_rules)})


def lint(policy: Policy, file: str, recording: Path | None = None, ignore: Collection[str] = ()) -> list[Remark]:
    """In the order of their lines, the policy's first. Raises `RecordingError`."""
    described = [
        tools.Described(name, Spot(file, entry.layer.node.line), file, entry) for name, entry in policy.tools.items()
    ]
    remarks = [*places.timeouts(policy, file), *places.of_plugins(policy, file), *tools.declared_crowding(described)]
    if recording:
        recorded = Recorded(recording, policy, file)
        shown = {tool.entry for tool in recorded.tools}
        described = [tool for tool in described if tool.entry not in shown] + recorded.tools
        remarks += recorded.remarks
    for rules in (tools.names, tools.descriptions, tools.parameters):
        remarks += rules(described)
    kept = {remark for remark in remarks if remark.finding.rule not in ignore}
    return sorted(kept, key=lambda remark: (remark.spot.file != file, remark))
