import json
import re
from pathlib import Path
from typing import BinaryIO

import click


def _headers(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    found = [re.fullmatch(r"([\w.-]+):\s*([ -~]*)", each.strip(), re.ASCII) for each in given]
    if not all(found):
        raise click.BadParameter("write it on one line, as 'Name: value'")
    return {header[1]: header[2] for header in found if header}


@click.command()
@click.option("--openapi", type=click.File("rb"), help="Swagger 2.0 or OpenAPI 3: JSON or YAML, gzipped or not, or -.")
@click.option("--upstream", metavar="URL", help="With --openapi: the API's address, in place of the document's.")
@click.option("--mcp", metavar="URL", help="An MCP server's endpoint. Its tools are listed, and none is called.")
@click.option("--header", "headers", metavar="'NAME: VALUE'", multiple=True, callback=_headers, help="With --mcp.")
@click.option("--from", "recording", type=click.Path(exists=True, path_type=Path), help="A shadow run's recording.")
@click.option("--json", "as_json", is_flag=True, help="Print the policy and the warnings as JSON, with no comments.")
def init(
    openapi: BinaryIO | None,
    upstream: str | None,
    mcp: str | None,
    headers: dict[str, str],
    recording: Path | None,
    as_json: bool,
) -> None:
    """Print a first policy, drafted from an OpenAPI document, an MCP server or a recording."""
    from reach_sidecar.drafting import yamltext
    from reach_sidecar.drafting.draft import DraftError

    if sum(source is not None for source in (openapi, mcp, recording)) != 1:
        raise click.UsageError("give one of --openapi, --mcp and --from")
    if (upstream and not openapi) or (headers and not mcp):
        raise click.UsageError("--upstream goes with --openapi, and --header with --mcp")
    try:
        if openapi:
            from reach_sidecar.drafting import documents
            from reach_sidecar.drafting.openapi import from_openapi

            draft = from_openapi(documents.read(openapi, getattr(openapi, "name", "<stdin>")), upstream)
        elif recording:
            from reach_sidecar.drafting.recorded import from_recording

            draft = from_recording(recording)
        else:
            from reach_sidecar.drafting.mcp import from_mcp

            draft = from_mcp(str(mcp), headers)
    except DraftError as error:
        raise click.ClickException(yamltext.printable(str(error))) from None
    for warning in draft.warnings:
        click.echo(f"warning: {yamltext.printable(warning)}", err=True)
    if as_json:
        policy = yamltext.without_comments(draft.document())
        click.echo(json.dumps({"policy": policy, "warnings": draft.warnings}, indent=2))
    else:
        click.echo(yamltext.dump(draft.document()).encode(), nl=False)
