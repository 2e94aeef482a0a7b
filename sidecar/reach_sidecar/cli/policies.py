import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from reach_sidecar.catalogue import Catalogue


def _catalogue() -> "Catalogue":
    from reach_sidecar.catalogue import Catalogue, PluginError

    try:
        return Catalogue.installed()
    except PluginError as error:
        raise click.ClickException(str(error)) from None


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
def check(files: tuple[Path, ...]) -> None:
    """Check policy files. Exits 1 with file:line and the mend for each fault."""
    from reach_sidecar.policy.load import load, read_file
    from reach_sidecar.policy.source import PolicyError

    catalogue, sound = _catalogue(), True
    for file in files:
        try:
            policy = load(read_file(file), file, catalogue)
        except PolicyError as error:
            sound = False
            click.echo(error)
        else:
            for warning in policy.warnings:
                click.echo(f"{file}:{warning.line}: warning: {warning.message}")
            click.echo(f"{file}: ok (routes: {len(policy.routes)}, tools: {len(policy.tools)})")
    raise SystemExit(0 if sound else 1)


@click.command()
def schema() -> None:
    """Print the policy's JSON Schema for an editor, with every installed plugin."""
    from reach_sidecar.policy.schema import policy_schema

    click.echo(json.dumps(policy_schema(_catalogue()), indent=2))
