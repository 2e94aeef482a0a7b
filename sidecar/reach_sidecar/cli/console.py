"""`reach console`: the way into a running sidecar's console."""

import json
import os
from pathlib import Path
from urllib.parse import quote

import click

from reach_sidecar.cli.client import admin_flags, ask


@click.command()
@admin_flags
def console(admin: tuple[str, int], state: Path, as_json: bool) -> None:
    """Print a link to the console. It holds the admin token, so keep it to yourself."""
    ask("/api/breakers")  # A link that would not work is better explained here than in the browser.
    token = os.environ.get("REACH_ADMIN_TOKEN") or (state / "admin.token").read_text()
    host, port = admin
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    # A browser sends no fragment, so the token reaches no log on the way.
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/console/#token={quote(token.strip(), safe='')}"
    click.echo(json.dumps({"url": url}) if as_json else url)
