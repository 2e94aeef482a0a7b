"""Commands that talk to a running sidecar's admin API."""

import json
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import click

from reach_sidecar.cli.client import admin_flags, ask, flags, printable


def _show(rows: list[dict[str, Any]], columns: Sequence[str], when_empty: str) -> None:
    if flags()["as_json"]:
        return click.echo(json.dumps(rows, indent=2))
    for row in rows:
        click.secho(row["id"], bold=True)
        for column in columns:
            if (value := row.get(column)) is not None:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                click.echo(f"  {column:<10}{printable(text)}")
    return None if rows else click.echo(when_empty)


def _decide(path: str, item: str, action: str, body: dict[str, Any]) -> None:
    row = ask(f"{path}/{quote(item, safe='')}/{action}", body | {"by": flags()["by"]})
    click.echo(json.dumps(row, indent=2) if flags()["as_json"] else f"{row['id']}: {row['state']}")


by = click.option(
    "--by",
    default=lambda: os.environ.get("USER") or f"uid {os.getuid()}",
    help="Who decides, for the audit.  [default: your login]",
)


@click.group(invoke_without_command=True)
@admin_flags
def writes(**_: Any) -> None:
    """List the writes whose outcome is unknown. Each blocks its own repeats until it is settled or expires."""
    if not click.get_current_context().invoked_subcommand:
        columns = ["tool", "route", "time", "reason", "session", "actor"]
        _show(ask("/api/writes?state=unknown"), columns, "No write has an unknown outcome.")


@writes.command()
@click.argument("write_id", metavar="ID")
@click.option("--done/--not-done", default=None, help="Whether the downstream shows that it took effect.")
@by
@admin_flags
def settle(write_id: str, done: bool | None, **_: Any) -> None:
    """Say how an unknown write ended. After --not-done, a repeat is sent."""
    if done is None:
        raise click.UsageError("give --done or --not-done")
    _decide("/api/writes", write_id, "settle", {"outcome": "done" if done else "not_done"})


@click.group(invoke_without_command=True)
@admin_flags
def approvals(**_: Any) -> None:
    """List the calls that wait for a person's word."""
    if not click.get_current_context().invoked_subcommand:
        columns = ["tool", "arguments", "reason", "actor", "session", "approvers", "time", "expires"]
        _show(ask("/api/approvals"), columns, "No call is waiting.")


def _decision(name: str, text: str) -> None:
    @approvals.command(name, help=text)
    @click.argument("approval_id", metavar="ID")
    @by
    @admin_flags
    def decide(approval_id: str, **_: Any) -> None:
        _decide("/api/approvals", approval_id.removeprefix("#"), name, {})


_decision("approve", "Let a held call run, once.")
_decision("deny", "Decline a held call.")
