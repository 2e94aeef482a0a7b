"""Commands that talk to a running sidecar's admin API."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from reach_sidecar.cli import options
from reach_sidecar.cli.options import F


def _admin_flags(command: F) -> F:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return options.state(options.admin()(as_json(command)))


def _flags() -> dict[str, Any]:
    """A flag counts before the subcommand's name as well as after it."""
    context = click.get_current_context()
    inherited = {
        name: value
        for name, value in (context.parent.params if context.parent else {}).items()
        if context.get_parameter_source(name) != click.core.ParameterSource.COMMANDLINE
    }
    return context.params | inherited


def _ask(path: str, body: dict[str, Any] | None = None) -> Any:
    flags = _flags()
    (host, port), file = flags["admin"], Path(flags["state"]) / "admin.token"
    try:
        token = os.environ.get("REACH_ADMIN_TOKEN") or file.read_text()
    except OSError as error:
        raise click.ClickException(f"cannot read {file}: {error.strerror}; give --state or REACH_ADMIN_TOKEN") from None
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}{path}"
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {token.strip()}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=15) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        message = f"HTTP {error.code}; is {host}:{port} the admin port?"
        with suppress(ValueError, LookupError):
            message = "the admin token was not accepted" if error.code == 401 else str(json.load(error)["error"])
        raise click.ClickException(message) from None
    except OSError:
        raise click.ClickException(f"no sidecar answers at {host}:{port}; give its --admin address") from None


def _show(rows: list[dict[str, Any]], columns: Sequence[str], when_empty: str) -> None:
    if _flags()["as_json"]:
        return click.echo(json.dumps(rows, indent=2))
    for row in rows:
        click.secho(row["id"], bold=True)
        for column in columns:
            if (value := row.get(column)) is not None:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                # A model wrote some of this, so no control character may reach the terminal.
                click.echo(f"  {column:<10}{''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)}")
    return None if rows else click.echo(when_empty)


def _decide(path: str, item: str, action: str, body: dict[str, Any]) -> None:
    row = _ask(f"{path}/{quote(item, safe='')}/{action}", body | {"by": _flags()["by"]})
    click.echo(json.dumps(row, indent=2) if _flags()["as_json"] else f"{row['id']}: {row['state']}")


_by = click.option(
    "--by",
    default=lambda: os.environ.get("USER") or f"uid {os.getuid()}",
    help="Who decides, for the audit.  [default: your login]",
)


@click.group(invoke_without_command=True)
@_admin_flags
def writes(**_: Any) -> None:
    """List the writes whose outcome is unknown. Each blocks its own repeats until it is settled or expires."""
    if not click.get_current_context().invoked_subcommand:
        columns = ["tool", "route", "time", "reason", "session", "actor"]
        _show(_ask("/api/writes?state=unknown"), columns, "No write has an unknown outcome.")


@writes.command()
@click.argument("write_id", metavar="ID")
@click.option("--done/--not-done", default=None, help="Whether the downstream shows that it took effect.")
@_by
@_admin_flags
def settle(write_id: str, done: bool | None, **_: Any) -> None:
    """Say how an unknown write ended. After --not-done, a repeat is sent."""
    if done is None:
        raise click.UsageError("give --done or --not-done")
    _decide("/api/writes", write_id, "settle", {"outcome": "done" if done else "not_done"})


@click.group(invoke_without_command=True)
@_admin_flags
def approvals(**_: Any) -> None:
    """List the calls that wait for a person's word."""
    if not click.get_current_context().invoked_subcommand:
        columns = ["tool", "arguments", "reason", "actor", "session", "approvers", "time", "expires"]
        _show(_ask("/api/approvals"), columns, "No call is waiting.")


def _decision(name: str, text: str) -> None:
    @approvals.command(name, help=text)
    @click.argument("approval_id", metavar="ID")
    @_by
    @_admin_flags
    def decide(approval_id: str, **_: Any) -> None:
        _decide("/api/approvals", approval_id.removeprefix("#"), name, {})


_decision("approve", "Let a held call run, once.")
_decision("deny", "Decline a held call.")
