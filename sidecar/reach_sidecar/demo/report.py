"""Outcomes, side by side. Only the titles and claims are written in advance."""

import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from reach_sidecar.demo import drill
from reach_sidecar.demo.stage import Answer, Outcome, Scene


def opening() -> RenderableType:
    return Text.assemble(
        ("Agent-Reach\n", "bold"),
        "One agent and one toy shop, run twice: on their own, then through a real\n"
        "sidecar. The model is scripted; all that is shown is recorded as it happens.\n",
    )


def comparison(number: int, scene: Scene, before: Outcome, after: Outcome) -> RenderableType:
    table = _two_columns(label_width=5, show_lines=True)
    for label, describe in _ROWS.items():
        table.add_row(label, *(Text("\n").join(describe(run) or [Text("nothing", "dim")]) for run in (before, after)))
    table.add_row(
        "",
        _verdict(scene.before.text, scene.before.holds(before), "red"),
        _verdict(scene.after.text, scene.after.holds(after), "green"),
    )
    heading = [Text(f"{number}. {scene.title}", "bold cyan")]
    if not scene.watch_model:
        heading.append(Text("Here the sidecar sees only the shop's traffic, not the model's.", "dim"))
    heading += [Text.assemble(("User: ", "dim"), step) for step in scene.steps if isinstance(step, str)]
    answers = [step.text for step in scene.steps if isinstance(step, Answer)]
    heading += [Text.assemble(("User, if asked: ", "dim"), answer) for answer in answers]
    return Group(*heading, table, "")


def drill_heading(number: int) -> RenderableType:
    return Group(Text(f"{number}. {drill.TITLE}", "bold cyan"), Text(drill.STORY, "dim"))


def drill_counts(before: drill.Tally, after: drill.Tally) -> RenderableType:
    table = _two_columns(label_width=22, show_lines=False)
    for label, count in _COUNTS.items():
        table.add_row(label, str(count(before)), str(count(after)))
    table.add_section()
    table.add_row(
        "",
        _verdict("Every retry is a ticket.", before.is_flooded, "red"),
        _verdict("One ticket each.", after.is_exact, "green"),
    )
    return Group(table, "")


def closing(scenes: int, failed: list[int]) -> RenderableType:
    if failed:
        return Text(f"Not as claimed: scene {', '.join(map(str, failed))}.", "bold red")
    return Text.assemble(
        (f"All {scenes} scenes came out as claimed.\n", "bold green"),
        "Try it on your own agent: ",
        ("reach exec -- python agent.py", "bold"),
    )


def _two_columns(label_width: int, show_lines: bool) -> Table:
    table = Table(box=box.ROUNDED, border_style="dim", expand=True, show_lines=show_lines)
    table.add_column(style="dim", width=label_width)
    table.add_column("Without the sidecar", ratio=1, overflow="fold")
    table.add_column("With the sidecar", ratio=1, overflow="fold")
    return table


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

_COUNTS: dict[str, Callable[[drill.Tally], int]] = {
    "Calls by the model": lambda run: run.model_calls,
    "Tickets opened": lambda run: run.tickets.total(),
    "Duplicates": lambda run: run.duplicates,
    "Lost": lambda run: run.lost,
    "Users told it worked": lambda run: run.confirmed,
}


def _verdict(claim: str, holds: bool, colour: str) -> Text:
    if holds:
        return Text(claim, f"bold {colour}")
    return Text(f"DID NOT HAPPEN: {claim}", "bold white on red")
