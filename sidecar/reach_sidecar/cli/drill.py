import json
import signal
import sys
import time
from typing import Any

import click

from reach_sidecar.cli.client import admin_flags, ask, printable
from reach_sidecar.cli.operating import by

_COLUMNS = {
    "calls": "Calls",
    "struck": "Sends\nstruck",
    "agent_retries": "Agent's\nretries",
    "sidecar_retries": "Sidecar's\nretries",
    "duplicates": "Duplicate\nwrites",
    "duplicates_stopped": "Duplicates\nstopped",
}


def _seconds(text: str) -> float:
    from reach_sidecar.settings import Duration

    return 0 if text in ("0", "0s") else float(Duration.parse(text))


@click.command()
@click.argument("route")
@click.argument("fault", type=click.Choice(["slow", "failing", "dead"]))
@click.option("--for", "seconds", default="60s", show_default=True, type=_seconds, metavar="TIME", help="At most 1h.")
@click.option("--watch", default="10s", show_default=True, type=_seconds, metavar="TIME", help="To watch on after it.")
@click.option("--tool", metavar="NAME", help="Strike only this declared tool.")
@click.option("--share", default=1.0, show_default=True, type=click.FloatRange(0, 1, min_open=True), help="Of sends.")
@click.option("--delay", default="10s", show_default=True, type=_seconds, metavar="TIME", help="For slow.")
@click.option("--status", default=503, show_default=True, type=click.IntRange(400, 599), help="For failing.")
@by
@admin_flags
def drill(as_json: bool, admin: object, state: object, **plan: Any) -> None:
    """Make a route slow, failing or dead for a while, and report what the agent did.

    It strikes a running sidecar's real traffic. With slow, writes are still made, and only their answers are late.
    Exits 1 if a write reached the service twice.
    """
    # Also in a script's background job, which begins with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    report = ask("/api/drills", plan)
    path = f"/api/drills/{report['id']}"
    try:
        _follow(path, plan)
    except KeyboardInterrupt:
        ask(f"{path}/stop", {})
    while (report := ask(path))["state"] != "ended":
        time.sleep(0.05)
    report["breaker_open"] = any(each["open"] and each["route"] == plan["route"] for each in ask("/api/breakers"))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _show(report)
    raise SystemExit(any(row["duplicates"] for row in report["tools"].values()))


def _follow(path: str, plan: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.progress import Progress

    began = time.monotonic()
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        bar = progress.add_task("", total=plan["seconds"] + plan["watch"])
        while (report := ask(path))["state"] != "ended":
            calls = sum(row["calls"] for row in report["tools"].values())
            progress.update(bar, completed=time.monotonic() - began, description=f"{report['state']}: {calls} calls")
            time.sleep(0.25)


def _show(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    plan, console = report["plan"], Console(markup=False, highlight=False, emoji=False)
    console.print(f"Route {plan['route']} was {plan['fault']} for up to {plan['seconds']:g} s.")
    if not report["tools"]:
        return console.print("No request came for it. Run the drill while the agent is at work.")
    table = Table(
        Column("Tool", overflow="fold"), *(Column(title, justify="right") for title in _COLUMNS.values()), box=None
    )
    for name, row in report["tools"].items():
        table.add_row(printable(name), *(str(row[key]) for key in _COLUMNS))
    console.print("", table, "", "The agent got:", sep="\n")
    for name, row in report["tools"].items():
        console.print(f"  {printable(name)}: " + ", ".join(f"{n} {code}" for code, n in row["outcomes"].items()))
    console.print("\nIts users were told:" if report["told"] else "\nNo reply to a user followed.")
    for told in report["told"]:
        console.print(f"  {told['session']}{' (inferred)' * told['inferred']}: {printable(told['text'])}")
    if report["more_told"]:
        console.print(f"  and {report['more_told']} more")
    if report["breaker_open"]:
        console.print("\nThe route's breaker is still open, and refuses calls until its test call succeeds.")
    if report["settled"]:
        console.print(f"\nUnknown writes that never left, now settled as not done: {report['settled']}.")
    return None
