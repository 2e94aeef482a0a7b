"""docs/writing-a-plugin.md stays in step with the code."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

from reach_sidecar import api, hookspecs
from reach_sidecar.catalogue import HOOKS, Catalogue
from reach_sidecar.policy.load import load
from tests.support.needs import ROOT

TUTORIAL = ROOT / "docs" / "tutorial"
GUIDE = (ROOT / "docs" / "writing-a-plugin.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", GUIDE)


def rows(heading):
    return re.findall(r"(?m)^\| `(.+?)` \|", GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0])


@pytest.fixture
def blocklist(monkeypatch):
    monkeypatch.syspath_prepend(TUTORIAL)
    return import_module("reach_blocklist").Blocklist()


def test_the_tutorial_is_the_package_verbatim_and_is_under_30_lines():
    code = (TUTORIAL / "reach_blocklist.py").read_text("utf-8")
    assert blocks("python")[0] == code
    assert blocks("toml")[0] in (TUTORIAL / "pyproject.toml").read_text("utf-8")
    assert len(code.splitlines()) < 30


def test_every_hook_is_listed_with_its_arguments():
    arguments = {hook: inspect.signature(getattr(hookspecs, hook)).parameters for hook in HOOKS}
    assert rows("Hooks") == [f"{hook}({', '.join(names)})" for hook, names in arguments.items()]


@pytest.mark.parametrize(("heading", "kinds"), [("Verdicts", api.Verdict), ("Edits", api.Edit)])
def test_every_verdict_and_edit_is_listed(heading, kinds):
    assert {row.partition("(")[0] for row in rows(heading)} - {"None"} == {kind.__name__ for kind in get_args(kinds)}


def test_the_listed_ranks_are_those_of_the_plugins():
    catalogue, listed = Catalogue.installed(), re.findall(r"(?m)^\| `(\w+)` \| (\d+) \|$", GUIDE)
    assert listed
    for name, rank in listed:
        assert int(rank) in catalogue[name].ranks.values(), name


def test_the_guides_policy_loads(blocklist):
    load(blocks("yaml")[0].encode(), Path("policy.yaml"), Catalogue.of({"blocklist": blocklist}))


async def test_the_guides_test_passes(blocklist):
    exec(blocks("python")[1], names := {})
    await names["test_a_listed_word_is_refused"]()
