import itertools
import random

import pytest

from reach_sidecar.api import (
    Answer,
    DropTools,
    Hold,
    Mend,
    Notice,
    Refusal,
    Refuse,
    Rewrite,
    Settings,
    StoreError,
    hookimpl,
)
from reach_sidecar.testing import a_result, a_rig

NO = Refusal("forbidden", "Not you.", "a rule")
SHADOW = Settings(mode="shadow")


def plugin(kind="guard", rank=1, **hooks):
    return type("Plugin", (), {"kind": kind, "rank": rank} | {name: hookimpl(f) for name, f in hooks.items()})()


def giving(hook, value, **options):
    def give(self):
        if isinstance(value, Exception):
            raise value
        return value

    return plugin(**options, **{hook: give})


def told(rig):
    return [(event.event, event.status, event.plugin, event.shadow) for event in rig.events]


@pytest.mark.parametrize("seed", range(5))
async def test_plugins_run_by_rank_whatever_their_names_and_order(seed):
    trail, ranks = [], random.Random(seed).sample(range(100), 5)

    async def wrap(self, call, send):
        trail.append(self.rank)
        result = await send(call)
        trail.append(self.rank)
        return result

    plugins = {
        name: plugin(rank=rank, wrap=wrap, judge=lambda self: trail.append(self.rank))
        for name, rank in zip("caebd", ranks, strict=True)
    }
    async with a_rig(plugins) as rig:
        await rig.chain.judge(rig.call())
        await rig.chain.send(rig.call())
    assert trail == sorted(ranks) * 2 + sorted(ranks, reverse=True)


async def test_a_plugin_may_rank_each_hook_on_its_own():
    def both(rank):
        return plugin(rank=rank, judge=lambda self: Refuse(NO), edit_request=lambda self: [Answer("hi")])

    async with a_rig({"a": both({"judge": 1, "edit_request": 9}), "b": both(5)}) as rig:
        assert (await rig.chain.judge(rig.call())).plugin == "a"
        assert await rig.chain.edit_request(rig.turn("hello")) == [("b", Answer("hi"))]


async def test_a_hook_that_does_not_apply_is_left_out():
    guard = plugin(judge=lambda self: Refuse(NO), applies=lambda self, hook: hook != "judge")
    async with a_rig({"guard": guard}) as rig:
        assert rig.chain.judges == []


async def test_later_judges_see_what_earlier_ones_mended():
    async def judge(self, call):
        return Refuse(NO) if call.arguments == {"n": 5} else None

    plugins = {"mender": giving("judge", Mend({"n": 5}, "quotes")), "guard": plugin(rank=2, judge=judge)}
    async with a_rig(plugins) as rig:
        assert (await rig.chain.judge(rig.call({"n": "5"})))[:2] == (Refuse(NO), "guard")


async def test_a_refusal_that_may_end_in_a_pass_does_not_skip_later_guards():
    plugins = {"lenient": giving("judge", Refuse(NO, then="pass")), "stern": giving("judge", Hold(NO), rank=2)}
    async with a_rig(plugins) as rig:
        assert (await rig.chain.judge(rig.call()))[:2] == (Hold(NO), "stern")


@pytest.mark.parametrize(
    ("verdict", "status"), [(Refuse(NO), "refused"), (Hold(NO), "held"), (Mend({"n": 2}, "why"), "mended")]
)
async def test_a_verdict_in_shadow_is_reported_and_changes_nothing(verdict, status):
    async with a_rig({"p": giving("judge", verdict)}, {"p": SHADOW}) as rig:
        judgement = await rig.chain.judge(call := rig.call({"n": 1}))
    assert (judgement.stop, judgement.mended, call.arguments) == (None, None, {"n": 1})
    assert told(rig) == [("verdict", status, "p", True)]


async def test_edits_in_shadow_are_reported_and_not_made():
    editor = plugin(edit_request=lambda self: [Notice("n"), Answer("a")], edit_result=lambda self: Rewrite(b"new", "r"))
    async with a_rig({"p": editor}, {"p": SHADOW}) as rig:
        assert await rig.chain.edit_request(rig.turn("hello")) == []
        assert (await rig.chain.edit_result(rig.call(), a_result(b"old"))).body == b"old"
    assert told(rig) == [("edit", kind, "p", True) for kind in ("Notice", "Answer", "Rewrite")]


async def test_a_tools_own_mode_decides_whether_it_is_dropped():
    async with a_rig({"p": giving("edit_request", [DropTools(("a", "b"))])}) as rig:
        turn = rig.turn("hello", lookup=lambda name: (None, {Settings: SHADOW} if name == "a" else {}))
        assert await rig.chain.edit_request(turn) == [("p", DropTools(("b",)))]


@pytest.mark.parametrize("fault", [RuntimeError("hunter2"), ["not what the hook returns"]], ids=["raises", "nonsense"])
@pytest.mark.parametrize(("kind", "mode"), [*itertools.product(["guard", "optimiser"], ["enforce", "shadow"])])
async def test_only_an_enforced_guard_fails_closed(kind, mode, fault):
    def fail(self):
        if isinstance(fault, Exception):
            raise fault
        return fault

    async def wrap(self):
        return fail(self)

    broken = plugin(kind, judge=fail, edit_request=fail, edit_result=fail, wrap=wrap)
    async with a_rig({"p": broken}, {"p": Settings(mode=mode)}) as rig:
        stop = (await rig.chain.judge(rig.call())).stop
        edits = await rig.chain.edit_request(rig.turn("hello"))
        sent = await rig.chain.send(rig.call())
        edited = await rig.chain.edit_result(rig.call(), a_result(b"body"))

    assert told(rig) == [("plugin", "failed", "p", mode == "shadow")] * 4
    assert "hunter2" not in repr((stop, edits, sent, edited, rig.events))
    if (kind, mode) == ("guard", "enforce"):
        assert (stop.refusal.code, stop.reasks, edits[0][1].refusal.code) == ("unavailable", 0, "unavailable")
        assert (sent.code, sent.delivery, rig.sent) == ("unavailable", "not_sent", [])
        assert (edited.code, edited.delivery, edited.body) == ("upstream_failed", "answered", b"")
    else:
        assert (stop, edits, sent.status, len(rig.sent), edited.body) == (None, [], 200, 1, b"body")


async def test_a_guard_whose_store_is_down_says_that_waiting_helps():
    async with a_rig({"p": giving("judge", StoreError("down"))}) as rig:
        assert (await rig.chain.judge(rig.call())).stop.refusal.retry_after == 1


@pytest.mark.parametrize("kinds", [*itertools.product(["guard", "optimiser"], repeat=2)], ids="-".join)
@pytest.mark.parametrize("moments", [*itertools.product(["before", "after", "never"], repeat=2)], ids="-".join)
async def test_a_crash_never_sends_twice_nor_hides_an_answer(kinds, moments):
    def crashing(rank):
        async def wrap(self, call, send):
            assert moments[rank] != "before"
            result = await send(call)
            assert moments[rank] != "after"
            return result

        return plugin(kinds[rank], rank, wrap=wrap)

    async with a_rig({"outer": crashing(0), "inner": crashing(1)}) as rig:
        result = await rig.chain.send(rig.call())
    stopped = ("guard", "before") in zip(kinds, moments, strict=True)
    assert (len(rig.sent), result.delivery) == ((0, "not_sent") if stopped else (1, "answered"))


async def test_a_crash_while_sending_is_an_unknown_outcome():
    async def send(call):
        raise RuntimeError

    async with a_rig({}, send=send) as rig:
        result = await rig.chain.send(rig.call())
    assert (result.code, result.delivery, len(rig.sent)) == ("outcome_unknown", "unknown", 1)


async def test_a_served_call_does_not_go_upstream():
    async with a_rig({"other": giving("serve", None), "owner": giving("serve", a_result(b"mine"), rank=2)}) as rig:
        result = await rig.chain.send(rig.call())
    assert (result.body, result.plugin, rig.sent) == (b"mine", "owner", [])


async def test_an_observer_that_crashes_does_not_deafen_the_others():
    heard = []
    listener = plugin(rank=2, observe=lambda self, event: heard.append(event.status))
    async with a_rig({"broken": giving("observe", RuntimeError()), "listener": listener}) as rig:
        rig.call().report("result", "ok")
    assert heard == ["ok"]
