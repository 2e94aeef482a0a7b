"""How a command talks to a running sidecar's admin API."""

import json
import os
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from reach_sidecar.cli import options
from reach_sidecar.cli.options import F


def admin_flags(command: F) -> F:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return options.state(options.admin()(as_json(command)))


def flags() -> dict[str, Any]:
    """A flag counts before the subcommand's name as well as after it."""
    context = click.get_current_context()
    inherited = {
        name: value
        for name, value in (context.parent.params if context.parent else {}).items()
        if context.get_parameter_source(name) != click.core.ParameterSource.COMMANDLINE
    }
    return context.params | inherited


def token() -> str:
    file = Path(flags()["state"]) / "admin.token"
    try:
        return (os.environ.get("REACH_ADMIN_TOKEN") or file.read_text()).strip()
    except OSError as error:
        raise click.ClickException(f"cannot read {file}: {error.strerror}; give --state or REACH_ADMIN_TOKEN") from None


def base_url() -> str:
    host, port = flags()["admin"]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def ask(path: str, body: dict[str, Any] | None = None) -> Any:
    host, port = flags()["admin"]
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(base_url() + path, data, {"Authorization": f"Bearer {token()}"})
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


def printable(text: str) -> str:
    """A model may have written it, so no control character may reach the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
