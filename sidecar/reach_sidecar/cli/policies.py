import json
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from reach_sidecar.cli import options

if TYPE_CHECKING:
    from reach_sidecar.catalogue import Catalogue


def catalogue_or_exit() -> "Catalogue":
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

    catalogue, sound = catalogue_or_exit(), True
    for file in files:
        try:
            policy = load(read_file(file), file, catalogue)
        except PolicyError as error:
            sound = False
            click.echo(error)
        else:
            for warning in policy.warnings:
                click.echo(f"{file}:{warning.line}: warning: {warning.message}")
            click.echo(f"{file}: ok (routes: {len(policy.upstreams)}, tools: {len(policy.tools)})")
    raise SystemExit(0 if sound else 1)


@click.command()
def schema() -> None:
    """Print the policy's JSON Schema for an editor, with every installed plugin."""
    from reach_sidecar.policy.schema import policy_schema

    click.echo(json.dumps(policy_schema(catalogue_or_exit()), indent=2))


@click.command()
@options.flag("policy", "FILE", "The policy to try.", required=True, type=click.Path(path_type=Path))
@click.option("--tools", type=click.File("rb"), help="The agent's tools: a JSON list, or a request that holds one.")
@click.option("--route", "route_name", metavar="NAME", help="The model route.  [default: the first]")
@click.argument("text")
def route(policy: Path, tools: BinaryIO | None, route_name: str | None, text: str) -> None:
    """Show what plugins such as the router would do with a user's message, and why. Nothing is sent.

    With no --tools, the tools that the policy declares are on offer.
    """
    from reach_sidecar.limits import Unreadable
    from reach_sidecar.policy.explain import explain
    from reach_sidecar.policy.load import load, read_file
    from reach_sidecar.policy.source import PolicyError

    try:
        lines = explain(
            load(read_file(policy), policy, catalogue_or_exit()), route_name, text, tools.read() if tools else None
        )
    except PolicyError as error:
        raise SystemExit(str(error)) from None
    except Unreadable as error:
        raise click.ClickException(f"--tools cannot be used: {error}") from None
    except LookupError as error:
        raise click.ClickException(str(error)) from None
    click.echo("\n".join(lines) or "No plugin routes on this route, so the model gets the request as it is.")
