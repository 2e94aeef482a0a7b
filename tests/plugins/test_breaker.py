import random
from collections import Counter

import pytest

from reach_plugins.breaker import Breaker
from tests.support.rigs import ENDINGS, WRITE, a_channel

TROUBLE = {"500", "429", "timeout", "reset", "no connection"}


async def play(channel, ending, times=1):
    """Whether the last of these calls was let through."""
    channel.play(ending)
    for _ in range(times):
        result = await channel.send()
    return result.plugin != "breaker"


async def test_half_of_the_last_twenty_is_not_enough_and_one_more_is():
    async with a_channel(Breaker) as channel:
        await play(channel, "ok", 20)
        assert await play(channel, "500", 11)
        result = await channel.send()
    assert (result.code, result.delivery, len(channel.times)) == ("unavailable", "not_sent", 31)
    assert result.refusal.retry_after == pytest.approx(30)


async def test_one_early_failure_does_not_open_it():
    async with a_channel(Breaker) as channel:
        assert await play(channel, "500", 2)


@pytest.mark.parametrize("ending", ENDINGS)
async def test_only_the_services_own_trouble_counts(ending):
    async with a_channel(Breaker) as channel:
        assert await play(channel, ending, 21) == (ending not in TROUBLE)


async def test_one_call_is_the_probe_and_the_rest_are_refused_until_it_ends():
    async with a_channel(Breaker) as channel:
        await play(channel, "500", 20)
        await channel.advance(30.1)
        channel.play("ok")
        channel.latency = 1
        calls = [channel.start() for _ in range(5)]
        await channel.advance(2)
        assert [call.result().code for call in calls] == [None, *["unavailable"] * 4]
        assert await play(channel, "ok")


async def test_a_probe_whose_caller_leaves_makes_way_for_another():
    async with a_channel(Breaker) as channel:
        await play(channel, "500", 20)
        await channel.advance(30.1)
        channel.latency = 1
        probe = channel.start()
        await channel.advance(0.5)
        probe.cancel()
        await channel.advance(30.1)
        assert await play(channel, "ok", 2)


async def test_a_slow_success_from_before_it_opened_does_not_close_it():
    async with a_channel(Breaker) as channel:
        channel.latency = 10
        straggler = channel.start()
        await channel.advance(0)
        channel.latency = 0
        await play(channel, "500", 20)
        await channel.advance(11)
        assert straggler.result().status == 200
        assert not await play(channel, "ok")


async def test_a_refused_write_holds_its_fields_as_a_form():
    async with a_channel(Breaker, WRITE, manual=True) as channel:
        result = await channel.send({"title": "打印机卡纸", "priority": 2})
    assert (result.code, result.delivery, channel.times) == ("unavailable", "not_sent", [])
    assert "打印机卡纸" in str(result.refusal.data["form"])
    # The reason goes to the audit, which holds no values.
    assert "打印机卡纸" not in result.refusal.reason


async def test_in_shadow_it_only_reports():
    async with a_channel(Breaker, mode="shadow") as channel:
        assert await play(channel, "500", 25)
    assert len(channel.times) == 25
    assert any(event.code == "unavailable" for event in channel.rig.events)
    assert all(event.shadow for event in channel.rig.events)


@pytest.mark.parametrize("seed", range(10))
async def test_any_history_moves_it_between_states_as_the_rules_say(seed):
    chance = random.Random(seed)
    window, threshold, open_for = chance.choice([4, 7, 20]), chance.choice([0.25, 0.5, 0.75]), 30
    recent, opened, seen = [], None, Counter()
    async with a_channel(Breaker, window=window, threshold=threshold) as channel:
        for step in range(600):
            if step % 50 == 0:
                sickness = chance.choice([0.1, 0.5, 0.95])
            await channel.clock.advance(chance.choice([0, 0, 0.7, 7.7]))
            ending = chance.choice(sorted(TROUBLE if chance.random() < sickness else ENDINGS.keys() - TROUBLE))
            now, bad = channel.clock.monotonic(), ending in TROUBLE
            state = "closed" if opened is None else "open" if now - opened < open_for else "probing"
            seen[state] += 1
            assert await play(channel, ending) == (state != "open"), (step, state, recent)
            if state == "open" or ending == "our refusal":
                continue
            recent = [*recent, bad][-window:] if state == "closed" else []
            tripped = sum(recent) > threshold * window if state == "closed" else bad
            opened = now if tripped else None
    assert len(seen) == 3
