"""`reach explain`."""

import io
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import click

from reach_sidecar.cli import audits, client
from reach_sidecar.cli.client import printable


@click.command()
@click.argument("wanted", metavar="ID")
@audits.files_argument
@click.option("--policy", type=click.Path(path_type=Path), metavar="FILE", help="Quote the lines that decided.")
@client.admin_flags
def explain(wanted: str, files: tuple[str, ...], policy: Path | None, as_json: bool, state: Path, **_: Any) -> None:
    """Tell one call's story. ID is a call's, turn's, approval's or refusal's id, or the start of one.

    A FILE may be gzipped, or - for standard input. With none, it reads audit.jsonl in the state folder or, if there
    is no such file, asks the running sidecar for its latest lines.
    """
    import msgspec

    from reach_sidecar.reports import story
    from reach_sidecar.reports.lines import Reader
    from reach_sidecar.reports.sentences import sentence

    if not (prefix := wanted.strip().removeprefix("#").lower()):
        raise click.ClickException("the id is empty")
    quotes, default = _numbered(policy) if policy else {}, audits.default_file(state)
    names = files or ([str(default)] if default.exists() else [])
    with audits.opened(names, rereading=True) as opened, audits.progress() as progress:
        sources = opened or {"the sidecar's latest lines": _latest(default)}

        def read(reader: Reader[story.Line]) -> Iterator[story.Line]:
            for file in sources.values():
                file.seek(0)
            return reader.read(sources)

        def having(ids: Collection[str]) -> Iterator[story.Line]:
            return read(Reader(story.Line, words=[each.encode() for each in ids]))

        root = story.resolve(prefix, read(reader := Reader(story.Line, progress)))
        lines, whole = story.gather(root, having)
    steps = [
        {"time": line.at, "text": sentence(line), "policy": quotes.get(line.policy_line or 0), "line": line}
        for line in lines
    ]
    found = {"id": root, "whole": whole, "skipped": reader.skipped, "steps": steps}
    click.echo(msgspec.json.format(msgspec.json.encode(found)) if as_json else "\n".join(map(printable, _text(found))))


def _numbered(policy: Path) -> dict[int, str]:
    try:
        return dict(enumerate(map(str.strip, policy.read_text("utf-8-sig", "replace").split("\n")), 1))
    except OSError as error:
        raise click.ClickException(f"cannot read {policy}: {error.strerror}") from None


def _latest(missing: Path) -> io.BufferedReader:
    try:
        events = client.ask("/api/events?after=0")["events"]
    except click.ClickException as error:
        raise click.ClickException(f"there is no {missing}, and {error.message}, or name the audit files") from None
    return io.BufferedReader(io.BytesIO("\n".join(map(json.dumps, events)).encode()))


def _text(found: dict[str, Any]) -> Iterator[str]:
    lines, day = [step["line"] for step in found["steps"]], None
    whose = {
        name: ", ".join(dict.fromkeys(filter(None, (getattr(line, key) for line in lines))))
        for name, key in (("session", "session_id"), ("actor", "actor"), ("trace", "trace_id"))
    }
    yield "  ".join([f"#{found['id']}", *(f"{name} {value}" for name, value in whose.items() if value)])
    for step, line in zip(found["steps"], lines, strict=True):
        if day != (day := step["time"].date()):
            yield from ("", f"{day} (UTC)")
        lead = f"{step['time'].time().isoformat('milliseconds')}  #{(line.id or '')[:8]:8}  "
        yield lead + step["text"]
        if line.plugin or line.policy_line:
            place = f"policy line {line.policy_line}" if line.policy_line else "with its defaults"
            quote = f": {step['policy']}" if step["policy"] else ""
            yield " " * len(lead) + f"By {line.plugin or 'the sidecar'}, {place}{quote}"
    if not found["whole"]:
        yield from ("", "The story is too long to show whole.")
    if found["skipped"]:
        yield from ("", f"{found['skipped']:,} other or torn lines skipped.")
