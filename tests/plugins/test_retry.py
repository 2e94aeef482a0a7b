from itertools import pairwise

import pytest

from reach_plugins.retry import Retry
from reach_sidecar.api import Headers, Request, Route
from reach_sidecar.testing import a_result
from reach_sidecar.testing.builders import MODEL, SERVICE
from tests.support.rigs import ENDINGS, WRITE, a_channel

TROUBLE = {"500", "429", "timeout", "reset", "no connection"}
HONOURS_KEYS = Route("service", "http", SERVICE.upstream, honours_idempotency_key=True)


def waits(channel):
    return [later - earlier for earlier, later in pairwise(channel.times)]


def request(method, **headers):
    return Request.to(method, f"{SERVICE.upstream}/things", headers)


def busy(retry_after):
    return a_result(b"", 429, headers=Headers({"Retry-After": retry_after}), refused=True, retryable=True)


async def retried(*place, route=None, **fields):
    """The endings after which a call is sent again."""
    found = set()
    for ending in ENDINGS:
        async with a_channel(Retry, *place, route=route, backoff=0.01) as channel:
            channel.play(ending, "ok")
            await channel.send(**fields)
            found |= {ending} if len(channel.times) > 1 else set()
    return found


async def test_a_read_is_retried_on_trouble_and_on_nothing_else():
    assert await retried() == TROUBLE


async def test_a_write_is_retried_only_when_nothing_can_have_been_done():
    assert await retried(WRITE) == {"no connection", "429"}
    assert await retried(WRITE, request=request("POST", **{"Idempotency-Key": "a"})) == {"no connection", "429"}


async def test_a_route_that_honours_keys_makes_a_write_safe_to_resend_only_if_it_has_one():
    assert await retried(WRITE, route=HONOURS_KEYS, request=request("POST", **{"Idempotency-Key": "a"})) == TROUBLE
    assert await retried(WRITE, route=HONOURS_KEYS) == {"no connection", "429"}


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
async def test_an_undeclared_request_that_may_write_is_resent_only_if_it_was_never_sent(method):
    keyed = request(method, **{"Idempotency-Key": "a"})
    assert await retried(None, route=HONOURS_KEYS, name=None, request=keyed) == {"no connection"}


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_model_request_is_retried_only_on_connect_errors(method):
    assert await retried(None, route=MODEL, name=None, request=request(method)) == {"no connection"}


async def test_waits_are_half_a_second_then_one_with_jitter():
    firsts = set()
    for _ in range(10):
        async with a_channel(Retry) as channel:
            channel.play("500")
            assert (await channel.send()).status == 500
        first, second = waits(channel)
        assert (first, second) == pytest.approx((0.5, 1), rel=0.301)
        firsts.add(first)
    assert len(firsts) > 1


async def test_attempts_backoff_and_factor_are_the_policys():
    async with a_channel(Retry, attempts=4, backoff=0.1, factor=3, jitter=0) as channel:
        channel.play("500")
        await channel.send()
    assert waits(channel) == pytest.approx([0.1, 0.3, 0.9])


@pytest.mark.parametrize("retry_after", ["3", "Tue, 14 Nov 2023 22:13:23 GMT"])
async def test_retry_after_is_obeyed_in_seconds_or_as_a_date(retry_after):
    async with a_channel(Retry, max_wait=5) as channel:
        channel.play(busy(retry_after), "ok")
        assert (await channel.send()).status == 200
    assert 3 <= waits(channel)[0] <= 4


@pytest.mark.parametrize("retry_after", ["soon", "", "-1", "nan", "Tue, 99 Nov"])
async def test_a_retry_after_that_makes_no_sense_leaves_the_usual_wait(retry_after):
    async with a_channel(Retry, jitter=0) as channel:
        channel.play(busy(retry_after), "ok")
        await channel.send()
    assert waits(channel) == [0.5]


async def test_a_retry_after_beyond_max_wait_is_handed_on_at_once():
    async with a_channel(Retry, max_wait=5) as channel:
        channel.play(busy("6"), "ok")
        assert (await channel.send()).headers["Retry-After"] == "6"
        assert (channel.times, channel.clock.monotonic()) == ([0], 0)


async def test_an_outage_spends_the_budget_and_good_traffic_earns_it_back():
    async with a_channel(Retry, backoff=0.001) as channel:
        channel.play("500")
        for number in range(200):
            await channel.send({"n": number})
        assert 200 < len(channel.times) < 200 * 1.5
        channel.play("ok")
        for number in range(100):
            await channel.send({"good": number})
        await channel.advance(60)
        channel.play("500", "ok")
        assert (await channel.send()).status == 200


async def test_a_larger_budget_lets_every_call_of_an_outage_be_retried():
    async with a_channel(Retry, backoff=0.001, budget=2) as channel:
        channel.play("500")
        for number in range(200):
            await channel.send({"n": number})
        assert len(channel.times) == 200 * 3


async def test_a_caller_that_leaves_during_the_wait_causes_no_more_attempts():
    async with a_channel(Retry) as channel:
        channel.play("500")
        call = channel.start()
        await channel.advance(0.1)
        call.cancel()
        await channel.advance(60)
    assert channel.times == [0]


async def test_in_shadow_it_only_reports():
    async with a_channel(Retry, mode="shadow") as channel:
        channel.play("500", "ok")
        assert ((await channel.send()).status, channel.times) == (500, [0])
    assert [(event.plugin, event.shadow) for event in channel.rig.events] == [("retry", True)]
