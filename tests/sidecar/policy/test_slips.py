"""Mistakes that would leave something unguarded while the policy looks sound."""

from pathlib import Path

import pytest

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.load import load
from reach_sidecar.policy.source import PolicyError


def loaded(tool, route='{name: shop, upstream: "https://shop.test/api"}'):
    text = f"version: 1\nroutes: [{route}]\ntools:\n  t: {tool}\n"
    return load(text.encode(), Path("p.yaml"), Catalogue.installed())


@pytest.mark.parametrize(
    ("tool", "mend"),
    [
        ("{route: shop, http: PSOT /x}", "PSOT is not a method"),
        ('{route: shop, http: "GET /orders/:id"}', "as {id}"),
        ("{parameters: {type: object, requird: [a]}}", "did you mean required?"),
        ("{parameters: {properties: {a: {maximun: 3}}}}", "did you mean maximum?"),
        ("{parameters: {order_id: {type: string}}}", "put the arguments under"),
    ],
)
def test_a_certain_slip_is_a_fault(tool, mend):
    with pytest.raises(PolicyError, match=r"p\.yaml:4: ") as error:
        loaded(tool)
    assert mend in str(error.value)


def test_a_likely_slip_is_a_warning():
    [repeated] = loaded("{route: shop, http: POST /api/refunds}").warnings
    [kindless] = loaded("{}", '{name: gpt, upstream: "https://api.openai.com"}').warnings
    assert (repeated.line, kindless.line) == (4, 2)
    assert "/api/api/refunds" in repeated.message
    assert "kind: llm" in kindless.message


def test_a_sound_schema_draws_no_complaint():
    schema = (
        "{type: object, additionalProperties: {type: string}, properties: {maximun: {description: x, examples: [1]}}}"
    )
    assert not loaded(f"{{route: shop, http: POST /apiary, parameters: {schema}}}").warnings
