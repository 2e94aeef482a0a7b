from ipaddress import IPv4Network, IPv6Network, ip_network

import click

from reach_sidecar.cli.options import flag


def _ports(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    if not all(part.isdecimal() and 0 < int(part) < 65536 for part in parts):
        raise ValueError(f"{text!r} is not a list of ports, as in 5432,6379")
    return tuple(map(int, parts))


def _ranges(text: str) -> tuple[IPv4Network | IPv6Network, ...]:
    return tuple(ip_network(part, strict=False) for part in text.replace(",", " ").split())


@click.command()
@flag("port", "PORT", "The sidecar's traffic port.", default=17400, type=click.IntRange(1, 65535))
@flag("uid", "UID", "The sidecar's user, whose traffic is left alone.", default=17400, type=click.IntRange(0))
@flag("exclude-ports", "PORTS", "Destination ports to leave alone, as in 5432,6379.", default="", type=_ports)
@flag("exclude-ranges", "CIDRS", "Destinations to leave alone, as in 10.0.0.0/8.", default="", type=_ranges)
@flag(
    "backend",
    "NAME",
    "auto, nftables or iptables.",
    default="auto",
    type=click.Choice(["auto", "nftables", "iptables"]),
)
def capture(
    port: int,
    uid: int,
    exclude_ports: tuple[int, ...],
    exclude_ranges: tuple[IPv4Network | IPv6Network, ...],
    backend: str,
) -> None:
    """Redirect all outgoing TCP of this network namespace to the sidecar. Meant for a pod's init step."""
    from reach_sidecar.net.capture import Capture, CaptureError

    try:
        used = Capture(port, uid, exclude_ports, exclude_ranges).install(backend)
    except CaptureError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Outgoing TCP now goes to port {port}, by {used}.")
