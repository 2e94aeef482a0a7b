"""The package works away from the checkout, with nothing but the dependencies that it declares."""

import os
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.installing import uv


def wheel(folder):
    uv("build", "--out-dir", folder / "dist", needs.ROOT)
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    """What is committed, so a file that was never added is missed here."""
    needs.program("git")
    if not (needs.ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{needs.ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_from_an_installed_package(source, tmp_path):
    uv("venv", "--no-project", "--python", sys.executable, venv := tmp_path / "venv")
    uv("pip", "install", "--python", venv, source(tmp_path))
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}

    done = subprocess.run([venv / "bin" / "reach", "demo"], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, ""), done.stdout
