"""The plugin's hooks in a real chain: stored originals, and results on their way to the agent's code."""

import asyncio
import json
from pathlib import Path

import pytest

import reach_plugins.trim
from reach_plugins.trim import Trim, marks
from reach_plugins.trim.shaping import Shape
from reach_sidecar.api import Caller, Duration, Headers, Message, SetText, StoreError
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.load import load
from reach_sidecar.testing import a_result, a_rig

LONG = "A line of a long report, with half a pair: \ud800.\n" * 100
OWNER = Caller("session", "ann")


def rigged(**settings):
    return a_rig({"trim": Trim()}, {"trim": Shape(**settings)})


async def cuts(rig, text=LONG, **fields):
    turn = rig.turn(Message("tool", text, call_id="c"), tools={"get": {}}, caller=OWNER, **fields)
    turn.lookup = lambda name: (None, {Shape: Shape()})
    return [edit for _, edit in await rig.chain.edit_request(turn) if isinstance(edit, SetText)]


async def read(rig, caller=OWNER, **arguments):
    turn = rig.turn(caller=caller)
    call = rig.call({"ref": marks.ref_of(LONG)} | arguments, name=marks.TOOL, served=True, turn=turn)
    return await rig.chain.send(call)


async def test_a_stored_original_is_for_its_own_session_and_actor_until_it_expires():
    async with rigged(keep_for=Duration(60)) as rig:
        assert await cuts(rig, chained=True)
        assert (await read(rig)).body == LONG.encode(errors="backslashreplace")
        assert (await read(rig, Caller("another", "ann"))).refusal
        assert (await read(rig, Caller("session", "bob"))).refusal
        await rig.clock.advance(61)
        assert "call its tool again" in (await read(rig)).refusal.message


async def test_nothing_is_stored_when_the_agent_sends_the_history():
    async with rigged() as rig:
        assert await cuts(rig)
        assert await rig.services.store.scan("trim:", bytes) == []


async def test_a_result_that_cannot_be_stored_is_left_whole(monkeypatch):
    async def down(*_):
        raise StoreError("down")

    async with rigged() as rig:
        monkeypatch.setattr(rig.services.store, "update", down)
        assert await cuts(rig, chained=True) == []
        assert [event.status for event in rig.events] == ["failed"]
        assert (await read(rig)).code == "unavailable"
        assert await cuts(rig)


@pytest.mark.parametrize("arguments", [{"ref": None}, {"offset": -1}, {"length": "all"}, {"find": "x" * 999}])
async def test_bad_arguments_are_refused_by_name(arguments):
    async with rigged() as rig:
        assert next(iter(arguments)) in (await read(rig, **arguments)).refusal.message


@pytest.mark.parametrize(("text", "on_the_loop"), [(LONG, True), (LONG * 10, False)], ids=["small", "big"])
async def test_only_a_small_result_is_trimmed_on_the_event_loop(monkeypatch, text, on_the_loop):
    loops = []
    monkeypatch.setattr(reach_plugins.trim, "trim", lambda *_, **__: loops.append(asyncio._get_running_loop()) or "")
    async with rigged() as rig:
        await cuts(rig, text)
    assert [loop is not None for loop in loops] == [on_the_loop]


async def test_results_are_not_even_read_unless_they_are_trimmed_for_the_agent():
    async with rigged() as rig:
        assert rig.chain.result_editors == []


@pytest.mark.parametrize(
    ("kind", "body", "status"),
    [("application/xml", b"<a/> " * 999, 200), ("text/plain", b"\xff " * 2000, 200), ("text/plain", b"a " * 2000, 206)],
    ids=["another format", "not UTF-8", "a range"],
)
async def test_a_body_that_a_mark_would_break_reaches_the_agent_whole(kind, body, status):
    async with rigged(for_agent=True) as rig:
        result = a_result(body, status, headers=Headers({"Content-Type": kind}))
        assert await rig.chain.edit_result(rig.call(), result) is result


async def test_the_sidecars_own_calls_get_whole_results():
    async with rigged(for_agent=True) as rig:
        result = a_result(list(range(2000)))
        assert await rig.chain.edit_result(rig.call(own=True), result) is result


async def test_an_http_error_is_an_error_in_the_agents_envelope():
    async with rigged(for_agent=True, envelope=True) as rig:
        result = await rig.chain.edit_result(rig.call(), a_result({"detail": "gone"}, 404))
    assert json.loads(result.body) == {"status": "error", "data": None, "error": {"detail": "gone"}}


def test_for_agent_must_be_set_on_a_tool():
    with pytest.raises(Exception, match="set it on each tool"):
        load(b"version: 1\nplugins: {trim: {for_agent: true}}", Path("policy.yaml"), Catalogue.installed())
