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


class Warnings(list[str]):
    def add(self, text: str) -> None:
        self.append(text)
        click.echo(f"Warning: {text}", err=True)


@click.command()
@click.argument("files", nargs=-1, required=True, type=FILE)
@options.flag("policy", "FILE", "The policy to run the cases against.", type=FILE)
@options.flag(
    "state",
    "DIR",
    "The recording sidecar's folder. Its hash key, or $REACH_HASH_KEY, finds redacted actors in the policy.",
    default=".reach",
    type=click.Path(file_okay=False, path_type=Path),
)
@click.option("--save", type=FILE, help="Write the recordings to this new case file, and run nothing.")
@click.option("--model-url", metavar="URL", help="Ask a live Chat Completions model, with $REACH_MODEL_KEY as its key.")
@click.option("--model", metavar="NAME", help="The live model's name.  [default: the recorded one]")
@click.option("--junit", type=FILE, help="Also write the outcome as JUnit XML.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def replay(
    files: tuple[Path, ...],
    policy: Path | None,
    state: Path,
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
    if not (save or policy):
        raise BadInput("give --policy FILE to run the cases, or --save FILE to write them")
    try:
        suite = _suite(files, warnings := Warnings())
        named = _name_actors(suite, policy, state) if policy else 0
        if save:
            if named:
                warnings.add(f"{save} names the actors that the policy names (cases: {named}).")
            _save(suite, save, as_json, warnings)
        elif policy:
            _run(suite, policy, _live(model_url, model), junit, as_json, warnings)
    except (PolicyError, RecordingError, ReplayError) as error:
        raise BadInput(str(error)) from None
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None


def _suite(files: tuple[Path, ...], warnings: Warnings) -> "Suite":
    from reach_sidecar.recordings import is_recording
    from reach_sidecar.replay import cases, gathering

    if len(files) == 1 and files[0].suffix != ".jsonl" and not is_recording(files[0]):
        if not (suite := cases.read(files[0])).cases:
            raise BadInput(f"{files[0]} has no cases")
        return suite
    suite, lost = gathering.gather(files)
    if lost:
        warnings.add(f"{lost} entries were lost while recording, so some cases may differ.")
    return suite


def _name_actors(suite: "Suite", policy: Path, state: Path) -> int:
    from reach_sidecar.replay import actors

    if not any(actors.is_redacted(case.actor) for case in suite.cases):
        return 0
    key, file = os.environ.get("REACH_HASH_KEY", "").strip(), state / "hash.key"
    key = key or (file.read_text().strip() if os.access(file, os.R_OK) else "")
    return actors.restore(suite, policy, key) if key else 0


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


def _save(suite: "Suite", path: Path, as_json: bool, warnings: Warnings) -> None:
    from reach_sidecar.replay.cases import written

    text = written(suite)
    # It holds conversations, and one that exists may hold someone's edits.
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    count = len(suite.cases)
    report = {"file": str(path), "cases": count, "warnings": warnings}
    click.echo(json.dumps(report) if as_json else f"{path}: written (cases: {count})")


def _run(
    suite: "Suite", policy: Path, live: "LiveModel | None", junit: Path | None, as_json: bool, warnings: Warnings
) -> None:
    import asyncio
    import logging

    from rich.console import Console
    from rich.progress import Progress

    from reach_sidecar.replay import actors, running, showing

    # Plugins log every webhook that a replay does not send. Only a crash is news.
    logging.getLogger("reach").addFilter(lambda record: record.exc_info is not None)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Replaying", total=len(suite.cases))
        work = running.run(suite, policy, catalogue_or_exit(), live, lambda: progress.advance(task), warnings.add)
        outcomes = asyncio.run(work)
    if any(o.differences and actors.is_redacted(case.actor) for case, o in zip(suite.cases, outcomes, strict=True)):
        warnings.add(
            "a case that differs has a redacted actor. If the policy names that actor, give the hash key of the "
            "sidecar that recorded it, with --state or REACH_HASH_KEY."
        )
    report = showing.as_json(outcomes, warnings)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(showing.as_text(outcomes)))
    if junit:
        junit.write_bytes(showing.as_junit(outcomes))
    raise SystemExit(1 if any(outcome.differences for outcome in outcomes) else 0)
