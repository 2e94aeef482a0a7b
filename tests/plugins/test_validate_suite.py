"""Accept or reject, against the required tests of the JSON Schema Test Suite for draft 2020-12."""

from collections import Counter

import pytest

from reach_plugins.validate import Validate
from reach_sidecar.api import Mend, Refuse, jsontext
from reach_sidecar.testing import a_call
from tests.support import needs

# Nothing is ever fetched, so these schemas do not compile, and then every call passes: the model is not at fault.
REMOTE_REFERENCE, REMOTE_METASCHEMA = "refers to a schema on a server", "names a metaschema on a server"
EXCEPTIONS = {
    "strict-tree schema, guards against misspelled properties": REMOTE_REFERENCE,
    "tests for implementation dynamic anchor and reference link": REMOTE_REFERENCE,
    "$ref and $dynamicAnchor are independent of order - $defs first": REMOTE_REFERENCE,
    "$ref and $dynamicAnchor are independent of order - $ref first": REMOTE_REFERENCE,
    "$ref to $dynamicRef finds detached $dynamicAnchor": REMOTE_REFERENCE,
    "remote ref": REMOTE_REFERENCE,
    "fragment within remote ref": REMOTE_REFERENCE,
    "anchor within remote ref": REMOTE_REFERENCE,
    "ref within remote ref": REMOTE_REFERENCE,
    "base URI change": REMOTE_REFERENCE,
    "base URI change - change folder": REMOTE_REFERENCE,
    "base URI change - change folder in subschema": REMOTE_REFERENCE,
    "root ref in remote ref": REMOTE_REFERENCE,
    "remote ref with ref to defs": REMOTE_REFERENCE,
    "Location-independent identifier in remote ref": REMOTE_REFERENCE,
    "retrieved nested refs resolve relative to their URI not $id": REMOTE_REFERENCE,
    "remote HTTP ref with different $id": REMOTE_REFERENCE,
    "remote HTTP ref with different URN $id": REMOTE_REFERENCE,
    "remote HTTP ref with nested absolute ref": REMOTE_REFERENCE,
    "$ref to $ref finds detached $anchor": REMOTE_REFERENCE,
    "schema that uses custom metaschema with with no validation vocabulary": REMOTE_METASCHEMA,
    "ignore unrecognized optional vocabulary": REMOTE_METASCHEMA,
}
VALIDATE = Validate()


@pytest.fixture(scope="module")
def cases():
    return [(group, test) for group in needs.records("jsonschema/draft2020-12.jsonl.gz") for test in group["tests"]]


def judged(group, data, mend):
    call = a_call(stage="proposed", schema=group["schema"])
    call.arguments = jsontext.load_arguments(jsontext.dumps(data))
    return VALIDATE.judge(call, Validate.Settings(mend=mend))


def test_accept_or_reject_agrees_with_the_suite_but_for_the_listed_exceptions(cases):
    verdicts = [(group, test["valid"], judged(group, test["data"], mend=False) is None) for group, test in cases]

    assert {group["description"] for group, valid, accepted in verdicts if valid != accepted} == EXCEPTIONS.keys()
    outcomes = Counter((valid, accepted) for _, valid, accepted in verdicts)
    assert outcomes == {(True, True): 765, (False, False): 509, (False, True): 25}


def test_mending_leaves_what_is_valid_alone_and_gives_only_what_is_valid(cases):
    for group, test in cases:
        verdict = judged(group, test["data"], mend=True)
        if test["valid"]:
            assert verdict is None, test
        elif isinstance(verdict, Mend):
            assert verdict.reason, test
            assert judged(group, verdict.arguments, mend=False) is None, test
        else:
            assert isinstance(verdict, Refuse) or group["description"] in EXCEPTIONS, test
