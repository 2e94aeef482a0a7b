"""What a test needs from outside the repository."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"


def program(name, *substitutes):
    """The path of a program, or of one that does as well. Without any the test skips, or fails under CI."""
    path = f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    found = next(filter(None, (shutil.which(each, path=path) for each in (name, *substitutes))), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def data(name):
    """The path of a public recording, which the repository does not carry."""
    if not (DATA / name).exists():
        pytest.skip(f"../shared/data/{name} is not here")
    return DATA / name


def records(name):
    return [json.loads(line) for line in gzip.decompress(data(name).read_bytes()).split(b"\n") if line]
