"""What `reach check` says of a hand-off, and whose a delegate's conversation is."""

import json
from pathlib import Path

import pytest

from reach_sidecar.api import Caller, Message
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.conversation.expecting import Expected
from reach_sidecar.policy.load import load
from reach_sidecar.policy.source import PolicyError

CATALOGUE = Catalogue.installed()
ADA, BOB = Caller("a", "ada", "ta", (), (("depth", 1),)), Caller("b", "bob", "tb", (), (("depth", 2),))


def loaded(**tool):
    routes = [{"name": "agent", "upstream": "http://localhost:1"}]
    policy = {"version": 1, "routes": routes, "tools": {"ask": {"route": "agent", "handoff": {"model": "m"}} | tool}}
    return load(json.dumps(policy).encode(), Path("policy.yaml"), CATALOGUE).tools["ask"].tool


def test_a_handoff_is_a_write_with_a_closed_schema():
    tool = loaded()
    assert (tool.effect, tool.parameters["additionalProperties"]) == ("write", False)
    assert (tool.parameters["required"], len(tool.argument_names)) == (["input_summary"], 3)


@pytest.mark.parametrize(
    ("tool", "fault"),
    [
        ({"handoff": True}, "give either model"),
        ({"handoff": {"model": "m", "tool": "t"}}, "give either model"),
        ({"handoff": {"tool": "t", "instructions": "Be brief."}}, "a door takes no instructions"),
        ({"handoff": {"tool": "../mcp"}}, "tool must match"),
        ({"handoff": {"model": "m", "path": "chat"}}, "path must begin with /"),
        ({"handoff": {"model": "m", "path": "/{result}"}}, "path must begin with /"),
        ({"handoff": {"model": "m", "path": "/chat?version=1"}}, "path must begin with /"),
        ({"handoff": {"model": "m", "max_depth": 0}}, "max_depth must be >= 1"),
        ({"parameters": {"properties": {"input_summary": {}, "history": {}}}}, "take history out of parameters"),
        ({"offer": True}, "only a read"),
    ],
)
def test_a_faulty_handoff_is_told_with_its_mend(tool, fault):
    with pytest.raises(PolicyError, match=fault):
        loaded(**tool)


@pytest.mark.parametrize(
    ("said", "given", "found"),
    [
        (["Do this: first"], Caller(), ADA),
        (["first", "second", "Go on."], Caller(), BOB),
        (["other"], Caller(), Caller()),
        (["first"], Caller(actor="eve"), Caller(actor="eve")),
        (["first and second"], Caller(), Caller(carried=BOB.carried)),
        (["first"], Caller(carried=(("calls", 2),)), ADA.carrying(calls=2)),
    ],
)
def test_a_conversation_is_known_by_the_work_that_it_was_last_given(said, given, found):
    expected = Expected()
    with expected.during("first", ADA), expected.during("second", BOB):
        assert expected.caller([Message("user", text) for text in said], given) == found
    assert not expected
