"""`reach inject` and `reach injector`."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import BinaryIO

import click

from reach_sidecar.cli import options
from reach_sidecar.cli.options import F

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _config_flags(command: F) -> F:
    command = click.option("--image", metavar="IMAGE", help="The sidecar's image, in place of the config's.")(command)
    return click.option("--config", type=_FILE, help="The image, and defaults for every pod.")(command)


@click.command()
@click.argument("file", type=click.File("rb"))
@_config_flags
def inject(file: BinaryIO, config: Path | None, image: str | None) -> None:
    """Print the manifests in FILE (- for standard input) with the sidecar added to every workload."""
    from reach_sidecar.kube import documents
    from reach_sidecar.kube.config import load_config
    from reach_sidecar.kube.manifest import InjectionError
    from reach_sidecar.kube.workloads import inject_all

    try:
        settings = load_config(config, image)
        found = documents.read(file.read(), getattr(file, "name", "-"))
        warnings = inject_all(found, settings)
    except InjectionError as error:
        raise click.ClickException(str(error)) from None
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.echo(documents.write(found), nl=False)


@click.command()
@_config_flags
@click.option("--listen", metavar="HOST:PORT", default="0.0.0.0:17443", show_default=True, type=options.address)
@click.option("--tls-cert", type=_FILE, required=True, help="Read again when it changes.")
@click.option("--tls-key", type=_FILE, required=True, help="The certificate's key.")
def injector(config: Path | None, image: str | None, listen: tuple[str, int], tls_cert: Path, tls_key: Path) -> None:
    """Run the admission webhook that adds the sidecar to labelled pods."""
    from reach_sidecar.kube.config import load_config
    from reach_sidecar.kube.manifest import InjectionError
    from reach_sidecar.kube.webhook import Certificate, serving

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(load_config(config, image), listen, Certificate(tls_cert, tls_key)):
            await stop.wait()

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    try:
        asyncio.run(until_signalled())
    except InjectionError as error:
        raise click.ClickException(str(error)) from None
