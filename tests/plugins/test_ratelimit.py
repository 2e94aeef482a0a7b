import random

import pytest

from reach_plugins.ratelimit import RateLimit
from reach_sidecar.api import Rate
from tests.support.channel import busiest
from tests.support.rigs import a_channel


@pytest.mark.parametrize("seed", range(12))
async def test_no_window_holds_more_than_the_share_whatever_the_traffic(seed):
    chance = random.Random(seed)
    quota, share = Rate(chance.choice([2, 10, 60, 100]), chance.choice([1, 10, 60])), chance.choice([0.5, 0.7, 1])
    allowed, concurrency = int(quota.count * share + 1e-9), chance.choice([None, None, 3])
    settings = {"quota": quota, "share": share, "wait": chance.choice([0.01, 0.3, 2]) * quota.seconds}
    async with a_channel(RateLimit, **settings, concurrency=concurrency) as channel:
        calls = []
        for _ in range(30):
            # Bursts after a lull are where a token bucket lets twice its rate through.
            channel.latency = chance.choice([0, 0, 0.05, 0.9]) * quota.seconds
            calls += [channel.start() for _ in range(chance.choice([1, 3, allowed, 2 * allowed]))]
            await channel.advance(chance.choice([0, 0.01, 0.1, 0.5, 0.99, 3]) * quota.seconds)
            chance.choice(calls[-10:]).cancel()
        await channel.advance(10 * quota.seconds)
        assert all(call.done() for call in calls)
    assert {call.result().code for call in calls if not call.cancelled()} == {None, "rate_limited"}
    assert busiest(channel.times, quota.seconds * (1 - 1e-9)) <= allowed


async def test_a_steady_flood_gets_nearly_all_of_the_share():
    async with a_channel(RateLimit, quota=Rate(100, 1)) as channel:
        for _ in range(2000):
            channel.start()
            await channel.clock.advance(0.005)
        assert 0.85 * 700 <= len(channel.times) <= 700
        await channel.advance(60)


async def test_traffic_under_the_share_does_not_wait():
    async with a_channel(RateLimit, quota=Rate(60, 60)) as channel:
        for _ in range(20):
            calls = [channel.start() for _ in range(3)]
            await channel.advance(0)
            assert [call.result().code for call in calls] == [None] * 3
            await channel.advance(10)


async def test_a_call_waits_a_short_time_for_its_turn():
    async with a_channel(RateLimit, quota=Rate(2, 1), wait=2) as channel:
        assert [(await channel.send()).code for _ in range(2)] == [None, None]
    assert 1 <= channel.times[1] <= 2


@pytest.mark.parametrize(("quota", "allowed"), [(2, 1), (10, 7)])
async def test_a_refusal_says_when_to_come_back_and_uses_up_nothing(quota, allowed):
    async with a_channel(RateLimit, quota=Rate(quota, 60), wait=1) as channel:
        for _ in range(allowed):
            await channel.send()
        for _ in range(5):
            began, result = channel.clock.monotonic(), await channel.send()
            assert (result.code, result.delivery) == ("rate_limited", "not_sent")
            assert channel.clock.monotonic() - began < 1.02
        await channel.advance(result.refusal.retry_after)
        assert (await channel.send()).code is None


async def test_concurrency_lets_waiting_calls_in_as_places_come_free():
    async with a_channel(RateLimit, concurrency=2, wait=1.5) as channel:
        channel.latency = 1
        calls = [channel.start() for _ in range(5)]
        await channel.advance(4)
    assert channel.times == [0, 0, 1, 1]
    assert [call.result().code for call in calls] == [None] * 4 + ["rate_limited"]


async def test_callers_that_leave_give_their_places_back():
    async with a_channel(RateLimit, concurrency=1, wait=5) as channel:
        channel.latency = 1
        running, waiting = channel.start(), channel.start()
        await channel.advance(0.5)
        running.cancel()
        waiting.cancel()
        assert (await channel.send()).code is None
    assert channel.times == [0, 0.5]


async def test_in_shadow_it_neither_refuses_nor_delays():
    async with a_channel(RateLimit, quota=Rate(10, 60), concurrency=2, mode="shadow") as channel:
        channel.latency = 1
        calls = [channel.start() for _ in range(20)]
        await channel.advance(1)
    assert (channel.times, {call.result().code for call in calls}) == ([0] * 20, {None})
    assert {(event.code, event.shadow) for event in channel.rig.events} == {("rate_limited", True)}
