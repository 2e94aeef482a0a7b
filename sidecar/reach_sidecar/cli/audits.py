"""What the commands that read audit files share."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import click

from reach_sidecar.cli.client import printable

files_argument = click.argument("files", nargs=-1, metavar="[FILE]...")


def default_file(state: Path) -> Path:
    return Path(os.environ.get("REACH_AUDIT") or state / "audit.jsonl")


@contextmanager
def opened(names: Sequence[str], *, rereading: bool = False) -> Iterator[dict[str, BufferedReader]]:
    """Each file once, however often it is named. `-` is standard input."""
    from reach_sidecar.reports.lines import AuditError

    try:
        with ExitStack() as stack:
            files = {}
            for name in {os.path.realpath(name): name for name in names}.values():
                file: Any = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
                if rereading and not file.seekable():
                    copy = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(file, copy)
                    file = copy
                files["standard input" if name == "-" else name] = BufferedReader(file)
            yield files
    except OSError as error:
        hint = "name the audit files, or - for standard input"
        raise click.ClickException(f"cannot read {error.filename or 'the audit'}: {error.strerror}; {hint}") from None
    except AuditError as error:
        raise click.ClickException(printable(str(error))) from None


@contextmanager
def progress() -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        yield lambda lines: None
        return
    from rich.console import Console

    with Console(stderr=True).status("Reading") as status:
        yield lambda lines: status.renderable.update(text=f"{lines:,} lines read")
