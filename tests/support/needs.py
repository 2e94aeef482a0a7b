"""What a test needs from outside the repository."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"


def program(name):
    """The path of a program. Without it the test skips, or fails under CI."""
    found = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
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
