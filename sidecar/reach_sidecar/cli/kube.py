import click


@click.command()
def inject() -> None:
    """Add the sidecar to workloads."""


@click.command()
def injector() -> None:
    """Run the admission webhook."""
