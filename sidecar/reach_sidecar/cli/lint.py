import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reach_sidecar.cli.policies import catalogue_or_exit

if TYPE_CHECKING:
    from reach_sidecar.refusals import Language


@click.command()
@click.argument("file", metavar="POLICY", type=click.Path(path_type=Path))
@click.option("--recording", metavar="FILE", type=click.Path(path_type=Path), help="Also lint the tools it shows.")
@click.option("--ignore", metavar="RULE", multiple=True, help="Leave a rule out. Repeat it, or use commas.")
@click.option("--language", type=click.Choice(["en", "zh"]), help="Of the findings.  [default: the policy's]")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as a JSON list.")
def lint(
    file: Path, recording: Path | None, ignore: tuple[str, ...], language: "Language | None", as_json: bool
) -> None:
    """Find what makes tools hard for a model to use, or unsafe. Exits 1 with file:line, rule and mend for each."""
    from reach_sidecar import linting
    from reach_sidecar.linting.remarks import of_faults
    from reach_sidecar.policy.load import load, read_file
    from reach_sidecar.policy.source import PolicyError
    from reach_sidecar.policy.typed import suggest
    from reach_sidecar.recordings import RecordingError

    catalogue = catalogue_or_exit()
    ignored, rules = set(" ".join(ignore).replace(",", " ").split()), linting.rule_names(catalogue)
    if unknown := min(ignored.difference(rules), default=None):
        raise click.BadParameter(f"no rule is called {unknown}; {suggest(unknown, rules)}", param_hint="--ignore")
    try:
        policy = load(read_file(file), file, catalogue)
        remarks = linting.lint(policy, str(file), recording, ignored)
    except PolicyError as error:
        faults = [remark.as_json("en") for remark in of_faults(str(file), error.faults)]
        click.echo(json.dumps(faults, indent=2) if as_json else error)
        raise SystemExit(1) from None
    except RecordingError as error:
        raise click.BadParameter(str(error), param_hint="--recording") from None
    for warning in policy.warnings:
        click.echo(f"{file}:{warning.line}: warning: {warning.message}", err=True)
    language = language or policy.wording.language
    if as_json:
        click.echo(json.dumps([remark.as_json(language) for remark in remarks], indent=2))
    elif remarks:
        click.echo("\n".join(remark.as_line(language) for remark in remarks))
    else:
        click.echo(f"{file}: ok")
    raise SystemExit(1 if remarks else 0)
