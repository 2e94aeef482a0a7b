"""Outcomes, side by side. Only the titles and claims are written in advance."""

import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from reach_sidecar.demo.stage import Claim, Outcome, Scene


def opening() -> RenderableType:
    return Text.assemble(
        ("Agent-Reach\n", "bold"),
        "One agent and one toy shop, run twice: on their own, then through a real\n"
        "sidecar. The model is scripted; all that is shown is recorded as it happens.\n",
    )


def comparison(number: int, scene: Scene, before: Outcome, after: Outcome) -> RenderableType:
    table = Table(box=box.ROUNDED, border_style="dim", expand=True, show_lines=True)
    table.add_column(style="dim", width=5)
    table.add_column("Without the sidecar", ratio=1, overflow="fold")
    table.add_column("With the sidecar", ratio=1, overflow="fold")
    for label, describe in _ROWS.items():
        table.add_row(label, *(Text("\n").join(describe(run) or [Text("nothing", "dim")]) for run in (before, after)))
    table.add_row("", _verdict(scene.before, before, "red"), _verdict(scene.after, after, "green"))
    heading = [Text(f"{number}. {scene.title}", "bold cyan")]
    if not scene.watch_model:
        heading.append(Text("Here the sidecar sees only the shop's traffic, not the model's.", "dim"))
    heading += [Text.assemble(("User: ", "dim"), step) for step in scene.steps if isinstance(step, str)]
    return Group(*heading, table, "")


def closing(scenes: int, failed: list[int]) -> RenderableType:
    if failed:
        return Text(f"Not as claimed: scene {', '.join(map(str, failed))}.", "bold red")
    return Text.assemble(
        (f"All {scenes} scenes came out as claimed.\n", "bold green"),
        "Try it on your own agent: ",
        ("reach exec -- python agent.py", "bold"),
    )


def _fields(values: Mapping[str, Any] | str) -> str:
    if isinstance(values, str):
        return f"\n  {values}"
    return "".join(f"\n  {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def _asked(run: Outcome) -> list[Text]:
    return [Text.assemble((use.tool, "bold"), _fields(use.arguments)) for use in run.asked]


def _received(run: Outcome) -> list[Text]:
    lines = []
    for visit in run.shop:
        lines.append(Text.assemble((visit.request, "bold"), _fields(visit.body)))
        if visit.status:
            lines.append(
                Text(f"→ {visit.status} {HTTPStatus(visit.status).phrase}", "red" if visit.status > 399 else "")
            )
    return lines


def _told(run: Outcome) -> list[Text]:
    return [Text(f"“{answer}”", "italic") for answer in run.told]


def _audited(run: Outcome) -> list[Text]:
    return [
        Text.assemble(f"{line['tool_name']}: ", (line["status"], "yellow" if line["plugin"] else ""))
        for line in run.audit
        if line["tool_name"]
    ]


_ROWS: dict[str, Callable[[Outcome], list[Text]]] = {
    "Model asked": _asked,
    "Shop got": _received,
    "User told": _told,
    "Audit": _audited,
}


def _verdict(claim: Claim, run: Outcome, colour: str) -> Text:
    if claim.holds(run):
        return Text(claim.text, f"bold {colour}")
    return Text(f"DID NOT HAPPEN: {claim.text}", "bold white on red")
