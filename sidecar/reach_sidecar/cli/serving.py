"""`reach run` and `reach exec`."""

import asyncio
import logging
import os
import resource
import signal
import urllib.request
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from reach_sidecar.cli import options
from reach_sidecar.cli.options import F, flag

if TYPE_CHECKING:
    from reach_sidecar.app import Running

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")


def _sidecar_flags(listen: str, admin: str, audit: str) -> Callable[[F], F]:
    file = click.Path(dir_okay=False, path_type=Path)
    flags = [
        flag("policy", "FILE", "With none, the well-known model hosts are routes.", type=file),
        flag("listen", "HOST:PORT", "The traffic port.", default=listen, type=options.address),
        options.admin(admin),
        options.state,
        flag("store", "URL", "redis://... for Valkey or Redis. With none, SQLite in the state folder."),
        flag(
            "store-limit",
            "MIB",
            "Past it, SQLite forgets the oldest conversations.",
            default=512,
            type=click.IntRange(1),
        ),
        flag("audit", "FILE", f"Where audit lines go. With none, {audit}.", type=file),
    ]

    def add(command: F) -> F:
        for one in reversed(flags):
            command = one(command)
        return command

    return add


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _serve(work: Coroutine[Any, Any, int], level: int) -> None:
    import uvloop

    from reach_sidecar.app import StartError
    from reach_sidecar.catalogue import PluginError
    from reach_sidecar.logs import LogHandler
    from reach_sidecar.policy.source import PolicyError
    from reach_sidecar.secrets import BlankingFormatter
    from reach_sidecar.store import StoreError

    handler = LogHandler(2)
    handler.setFormatter(BlankingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("reach").setLevel(level)
    try:
        raise SystemExit(uvloop.run(work))
    except PolicyError as error:
        raise SystemExit(str(error)) from None
    except (StartError, PluginError, StoreError) as error:
        raise click.ClickException(str(error)) from None


@click.command()
@_sidecar_flags("127.0.0.1:17400", "127.0.0.1:17401", "standard output")
@flag("grace", "SECONDS", "How long new requests are still taken after SIGTERM.", default=5.0, type=click.FloatRange(0))
@flag("drain", "SECONDS", "How long requests in progress then have to finish.", default=25.0, type=click.FloatRange(0))
@flag("publish", "DIR", "Where to put ca.crt and ca-bundle.crt for the agent.", type=click.Path(path_type=Path))
def run(**flags: Any) -> None:
    """Run the sidecar."""
    from reach_sidecar.app import Options, running

    async def until_signalled() -> int:
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        async with running(Options(**flags)) as sidecar:
            # The grace period is for an agent that got SIGTERM with us, not for a person at a terminal.
            if await signals.get() == signal.SIGINT:
                sidecar.grace = 0
        return 0

    _allow_many_sockets()
    _serve(until_signalled(), logging.INFO)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@_sidecar_flags("127.0.0.1:0", "127.0.0.1:0", "audit.jsonl in the state folder")
@click.argument("command", nargs=-1, required=True)
def exec_(command: tuple[str, ...], **flags: Any) -> None:
    """Run COMMAND behind a sidecar of its own, with the proxy and CA variables set. Exits as COMMAND does."""
    from reach_sidecar.app import Options, running

    async def until_it_exits() -> int:
        flags["audit"] = flags["audit"] or flags["state"] / "audit.jsonl"
        async with running(Options(**flags, default_proxy=_inherited_proxy())) as sidecar:
            try:
                child = await asyncio.create_subprocess_exec(
                    *command, env=_environment(sidecar), stdin=0, stdout=1, stderr=2
                )
            except OSError as error:
                click.echo(f"Error: cannot run {command[0]}: {error.strerror}", err=True)
                return 127
            _allow_many_sockets()  # Only now, so that the command keeps the limit that it was given.

            def forward(number: int) -> None:
                # A terminal sends Ctrl-C to the command itself.
                with suppress(ProcessLookupError):
                    if number != signal.SIGINT or not os.isatty(0):
                        child.send_signal(number)

            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, forward, number)
            code = await child.wait()
        return code if code >= 0 else 128 - code

    _serve(until_it_exits(), logging.WARNING)


def _inherited_proxy() -> Callable[[str], str | None]:
    """We take the place of the command's own proxy, so our traffic must go on through it."""
    proxies = urllib.request.getproxies_environment()

    def proxy_for(origin: str) -> str | None:
        url = urlsplit(origin)
        found = proxies.get(url.scheme)
        if not found or urllib.request.proxy_bypass(url.netloc):
            return None
        return found if "://" in found else f"http://{found}"

    return proxy_for


def _environment(sidecar: "Running") -> dict[str, str]:
    from reach_sidecar.net import trust
    from reach_sidecar.state import publish

    bundle = publish(sidecar.state.path / "ca-bundle.crt", trust.bundle(sidecar.ca_file))
    ours = ("REACH_ADMIN_TOKEN", "REACH_HASH_KEY", "REACH_STORE", "NO_PROXY", "no_proxy")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    # SDKs refuse to start with no key at all.
    environment |= dict.fromkeys(sidecar.secret_variables & environment.keys(), "held-by-agent-reach")
    environment |= dict.fromkeys(_PROXY_VARIABLES, f"http://{sidecar.address}")
    environment |= dict.fromkeys(trust.BUNDLE_VARIABLES, str(bundle.resolve()))
    return environment | {"NODE_USE_ENV_PROXY": "1", "REACH_URL": f"http://{sidecar.address}"}
