"""The README and docs/ stay in step with the code."""

import re
from pathlib import Path

import click
import pytest

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.cli import main
from reach_sidecar.policy.load import load
from reach_sidecar.policy.schema import policy_schema, section_schema
from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Sidecar
from tests.support.needs import ROOT

PAGES = {
    str(file.relative_to(ROOT)): file.read_text("utf-8")
    for file in [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
}
FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")
EXAMPLES = {
    f"{page}:{text.count(chr(10), 0, block.start()) + 1}": block[2]
    for page, text in PAGES.items()
    for block in FENCED.finditer(text)
    if block[1] == "yaml" and re.match(r"(#.*\n)*version:", block[2])
}
BUILT_IN = Catalogue.installed()


def prose(text):
    return FENCED.sub("", text)


def words_in_code(text):
    """Only what stands between backticks counts: most settings are also ordinary words."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose(text)))))


def section(title):
    bodies = [body for text in PAGES.values() for body in re.findall(rf"(?ms)^## {title}\n(.*?)(?=^## |\Z)", text)]
    assert bodies, f"no page has a section called {title}"
    return "".join(bodies)


def keys_of(schema):
    """Every key that a schema names, however deep."""
    if isinstance(schema, list):
        return {key for item in schema for key in keys_of(item)}
    if not isinstance(schema, dict):
        return set()
    named = schema.get("properties", {})
    return {*named, *keys_of([*named.values(), *map(schema.get, ("anyOf", "items", "additionalProperties"))])}


def commands(command=main, name="reach"):
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def anchors(text):
    titles = re.findall(r"(?m)^#+ (.+)$", prose(text))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture
def catalogue(monkeypatch):
    """The built-in plugins, and the one that the tutorial has its reader install."""
    monkeypatch.syspath_prepend(ROOT / "docs" / "tutorial")
    from reach_blocklist import Blocklist

    return Catalogue(BUILT_IN | Catalogue.of({"blocklist": Blocklist()}))


def test_there_are_examples_to_load():
    assert any(place.startswith("README.md") for place in EXAMPLES)
    assert any((ROOT / "policies").glob("*.yaml"))


@pytest.mark.parametrize("place", EXAMPLES)
def test_a_policy_in_the_docs_loads(catalogue, place):
    load(EXAMPLES[place].encode(), Path(place), catalogue)


@pytest.mark.parametrize("file", sorted((ROOT / "policies").rglob("*.y*ml")), ids=lambda file: file.name)
def test_an_example_policy_loads(file):
    load(file.read_bytes(), file, BUILT_IN)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_setting_is_in_its_plugins_section(name):
    settings = keys_of(section_schema(BUILT_IN[name].settings)) - {"mode"}
    assert settings - words_in_code(section(name)) == set()


def test_every_policy_key_is_on_the_policy_page():
    assert keys_of(policy_schema(BUILT_IN)) - words_in_code(PAGES["docs/policy.md"]) == set()


def test_the_refusal_codes_are_listed_with_their_statuses():
    listed = re.findall(r"(?m)^\| `(\w+)` \| (\d{3}) \|", section("Refusals"))
    assert {code: int(status) for code, status in listed} == {code: meaning.status for code, meaning in CODES.items()}


def test_the_listed_metrics_are_those_of_a_running_sidecar():
    with Sidecar(None) as sidecar:
        served = set(re.findall(r"(?m)^# TYPE (reach_\w+)", sidecar.admin("/metrics")))
    listed = set(re.findall(r"(?m)^\| `(reach_\w+)`", section("Metrics")))
    assert listed == {name for name in served if not name.endswith("_created")}


@pytest.mark.parametrize("name", dict(commands()))
def test_every_command_flag_and_variable_is_documented(name):
    command, family = dict(commands())[name], " ".join(name.split()[:2])
    assert re.search(rf"`{name}\b", section("Commands"))
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    names = {word for option in options for word in (*option.opts, *option.secondary_opts, option.envvar) if word}
    # A flag of the same name in another family of commands does not count, unless the table of shared flags has it.
    about = [line for text in PAGES.values() for line in text.splitlines() if family in line]
    assert names - set(re.findall(r"[\w-]+", " ".join([section("Commands"), *about]))) == set()


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_rank_table_has_every_plugin(name):
    unordered = {"lifespan", "wanted", "declare", "applies", "check", "lint"}
    ranks = {hook: str(rank) for hook, rank in BUILT_IN[name].ranks.items() if hook not in unordered}
    row = "".join(re.findall(rf"(?m)^\| `{name}` \| (.+) \|$", section("What a plugin declares")))
    assert ranks == (dict.fromkeys(ranks, row) if row.isdecimal() else dict(re.findall(r"`(\w+)` (\d+)", row)))


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(PAGES[page])):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target.read_text("utf-8"))
        ):
            broken.append(link)
    assert broken == []
