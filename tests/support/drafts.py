"""Runs `reach init`, and checks what it prints."""

import json
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web
from click.testing import CliRunner

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.cli import main
from reach_sidecar.policy import source
from reach_sidecar.policy.load import load


def run(*arguments, given=None):
    given = json.dumps(given) if isinstance(given, dict) else given
    return CliRunner().invoke(main, ["init", *map(str, arguments)], input=given, catch_exceptions=False)


def drafted(*arguments, given=None):
    """Fails unless the policy passes `reach check`."""
    done = run(*arguments, given=given)
    assert done.exit_code == 0, done.stderr
    load(done.stdout_bytes, Path("drafted.yaml"), Catalogue.installed())
    policy = source.read(done.stdout_bytes, []).plain()
    enforced = done.stdout.replace("\nmode: shadow\n", "\nmode: enforce\n")
    return SimpleNamespace(
        text=done.stdout, warnings=done.stderr, policy=policy, tools=policy.get("tools"), enforced=enforced
    )


async def accept(request):
    return web.json_response({})
