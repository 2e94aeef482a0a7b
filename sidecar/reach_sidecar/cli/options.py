"""Flags that several commands share. Each has a REACH_ variable."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, as in 127.0.0.1:17400")
    return host.strip("[]") or "127.0.0.1", int(port)


def flag(name: str, metavar: str, text: str, **more: Any) -> Callable[[F], F]:
    variable = f"REACH_{name.upper().replace('-', '_')}"
    return click.option(
        f"--{name}", envvar=variable, show_envvar=True, show_default=True, metavar=metavar, help=text, **more
    )


def state(command: F) -> F:
    text = "Private folder for the CA, the admin token and the store."
    return flag("state", "DIR", text, default=".reach", type=click.Path(file_okay=False, path_type=Path))(command)


def admin(default: str = "127.0.0.1:17401") -> Callable[[F], F]:
    return flag("admin", "HOST:PORT", "The admin port: health, metrics and the API.", default=default, type=address)
