import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reach_sidecar.cli import options
from reach_sidecar.cli.policies import catalogue_or_exit

if TYPE_CHECKING:
    from reach_sidecar.replay.cases import Suite
    from reach_sidecar.replay.live import LiveModel

FILE = click.Path(dir_okay=False, path_type=Path)


class BadInput(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("files", nargs=-1, required=True, type=FILE)
@options.flag("policy", "FILE", "The policy to run the cases against.", type=FILE)
@click.option("--save", type=FILE, help="Write the recordings to this new case file, and run nothing.")
@click.option("--model-url", metavar="URL", help="Ask a live Chat Completions model, with $REACH_MODEL_KEY as its key.")
@click.option("--model", metavar="NAME", help="The live model's name.  [default: the recorded one]")
@click.option("--junit", type=FILE, help="Also write the outcome as JUnit XML.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def replay(
    files: tuple[Path, ...],
    policy: Path | None,
    save: Path | None,
    model_url: str | None,
    model: str | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Run a case file, or recordings, against a policy, and compare the calls. No tool is really called.

    Exits 0 if nothing differs, 1 if something does, and 2 for bad input.
    """
    from reach_sidecar.policy.source import PolicyError
    from reach_sidecar.recordings import RecordingError
    from reach_sidecar.replay.cases import ReplayError

    if save and (model_url or model or junit):
        raise BadInput("--save runs nothing; save first, then run the case file")
    if junit and any(path and junit.resolve() == path.resolve() for path in (*files, policy)):
        raise BadInput(f"--junit would write over {junit}; choose another file")
    try:
        if save:
            _save(_suite(files), save, as_json)
        elif policy:
            _run(_suite(files), policy, _live(model_url, model), junit, as_json)
        else:
            raise BadInput("give --policy FILE to run the cases, or --save FILE to write them")
    except (PolicyError, RecordingError, ReplayError) as error:
        raise BadInput(str(error)) from None
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None


def _suite(files: tuple[Path, ...]) -> "Suite":
    from reach_sidecar.recordings import is_recording
    from reach_sidecar.replay import cases, gathering

    if len(files) == 1 and files[0].suffix != ".jsonl" and not is_recording(files[0]):
        if not (suite := cases.read(files[0])).cases:
            raise BadInput(f"{files[0]} has no cases")
        return suite
    suite, lost = gathering.gather(files)
    if lost:
        click.echo(f"Warning: {lost} entries were lost while recording, so some cases may differ.", err=True)
    return suite


def _live(url: str | None, name: str | None) -> "LiveModel | None":
    from reach_sidecar.policy.spec import Upstream
    from reach_sidecar.replay.live import LiveModel

    if name and not url:
        raise BadInput("--model names a live model; give its --model-url too")
    if not url:
        return None
    try:
        base = Upstream.parse(url)
    except ValueError:
        raise BadInput(
            "--model-url must be a base URL with no user or query, as in https://api.openai.com/v1"
        ) from None
    if not (key := os.environ.get("REACH_MODEL_KEY", "").strip()).isprintable():
        raise BadInput("REACH_MODEL_KEY holds a line break or another control character")
    return LiveModel(base.base + base.prefix, name, key)


def _save(suite: "Suite", path: Path, as_json: bool) -> None:
    from reach_sidecar.replay.cases import written

    text = written(suite)
    # It holds conversations, and one that exists may hold someone's edits.
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    count = len(suite.cases)
    click.echo(json.dumps({"file": str(path), "cases": count}) if as_json else f"{path}: written (cases: {count})")


def _run(suite: "Suite", policy: Path, live: "LiveModel | None", junit: Path | None, as_json: bool) -> None:
    import asyncio
    import logging

    from rich.console import Console
    from rich.progress import Progress

    from reach_sidecar.replay import running, showing

    # Plugins log every webhook that a replay does not send. Only a crash is news.
    logging.getLogger("reach").addFilter(lambda record: record.exc_info is not None)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Replaying", total=len(suite.cases))
        outcomes = asyncio.run(running.run(suite, policy, catalogue_or_exit(), live, lambda: progress.advance(task)))
    click.echo(json.dumps(showing.as_json(outcomes), indent=2) if as_json else "\n".join(showing.as_text(outcomes)))
    if junit:
        junit.write_bytes(showing.as_junit(outcomes))
    raise SystemExit(1 if any(outcome.differences for outcome in outcomes) else 0)
