"""`reach report`."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from reach_sidecar.cli import audits, options
from reach_sidecar.cli.client import printable


def moment(text: str) -> datetime:
    from reach_sidecar.settings import Duration

    with suppress(ValueError, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=Duration.parse(text))
    with suppress(ValueError):
        found = datetime.fromisoformat(text.strip().upper())
        return found if found.tzinfo else found.replace(tzinfo=UTC)
    raise ValueError(f"{text!r} is not a time; write 2026-03-01, 2026-03-01T14:30 (UTC), or an age such as 2h or 7d")


@click.command()
@audits.files_argument
@click.option("--since", type=moment, metavar="TIME", help="From this time (UTC unless it says), or age, as in 2h.")
@click.option("--until", type=moment, metavar="TIME", help="Up to this time.")
@click.option("--split", type=moment, metavar="TIME", help="Compare what came before this time with what came after.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.state
def report(
    files: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    split: datetime | None,
    as_json: bool,
    state: Path,
) -> None:
    """Sum up the audit: how each tool does, invalid calls, tasks, tokens and cost.

    A FILE may be gzipped, or - for standard input. With none, it reads audit.jsonl in the state folder.
    """
    import msgspec

    from reach_sidecar.reports import tables, tally
    from reach_sidecar.reports.lines import Reader

    times = [time for time in (since, split, until) if time]
    if times != sorted(set(times)):
        raise click.ClickException("the times must be in the order --since, --split, --until")
    counted = tally.Tally(since, until, split)
    with audits.opened(files or [str(audits.default_file(state))]) as sources, audits.progress() as progress:
        reader = Reader(tally.Line, progress)
        counted.add(reader.read(sources))
    found = {"lines": reader.lines, "skipped": reader.skipped, "periods": counted.summary()}
    click.echo(msgspec.json.format(msgspec.json.encode(found)) if as_json else "\n".join(tables.text(found, printable)))
