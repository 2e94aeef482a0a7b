"""`reach console`: the way into a running sidecar's console."""

import json
from urllib.parse import quote

import click

from reach_sidecar.cli.client import admin_flags, ask, base_url, token


@click.command()
@admin_flags
def console(as_json: bool, **_: object) -> None:
    """Print a link to the console. It holds the admin token, so keep it to yourself."""
    ask("/api/breakers")  # A link that would not work is better explained here than in the browser.
    # A browser sends no fragment, so the token reaches no log on the way.
    url = f"{base_url()}/console/#token={quote(token(), safe='')}"
    click.echo(json.dumps({"url": url}) if as_json else url)
