import pytest

from reach_plugins.cache import Cache
from reach_sidecar.api import Caller, Headers, Request
from reach_sidecar.testing import a_result
from reach_sidecar.testing.builders import SERVICE
from tests.support.rigs import ENDINGS, WRITE, a_channel


def get(target="/look", **headers):
    return Request.to("GET", SERVICE.upstream + target, headers)


@pytest.mark.parametrize(("settings", "seconds"), [({}, 300), ({"ttl": 10}, 10)])
async def test_a_result_is_kept_for_its_ttl_however_often_it_is_read(settings, seconds):
    async with a_channel(Cache, **settings) as channel:
        first = await channel.send()
        await channel.advance(seconds - 1)
        copy = await channel.send()
        assert (copy.code, copy.status, copy.body, copy.headers) == ("cached", 200, first.body, first.headers)
        await channel.advance(2)
        assert (await channel.send()).code is None


@pytest.mark.parametrize("ending", [ending for ending in ENDINGS if ending != "ok"])
async def test_an_error_is_not_kept(ending):
    async with a_channel(Cache) as channel:
        channel.play(ending, "ok")
        await channel.send()
        assert not (await channel.send()).failed


async def test_a_failure_inside_a_200_is_not_kept():
    async with a_channel(Cache) as channel:
        channel.play(a_result({"ok": False}, failed=True), "ok")
        await channel.send()
        assert not (await channel.send()).failed


async def test_a_write_is_never_answered_from_the_cache():
    async with a_channel(Cache, WRITE) as channel:
        assert [(await channel.send()).code for _ in range(2)] == [None, None]


async def test_each_actor_has_a_cache_of_its_own_that_its_sessions_share():
    async with a_channel(Cache) as channel:
        callers = [Caller("1", "ann"), Caller("1", "bob"), Caller("1"), Caller("2", "ann", "trace")]
        assert [(await channel.send(caller=caller)).code for caller in callers] == [None, None, None, "cached"]


async def test_headers_that_differ_on_every_request_do_not_defeat_it():
    async with a_channel(Cache) as channel:
        for number in "12":
            await channel.send(request=get(traceparent=number, **{"X-Request-Id": number}))
    assert len(channel.times) == 1


async def test_requests_that_differ_outside_their_arguments_are_not_confused():
    async with a_channel(Cache) as channel:
        requests = [get(), get("/look?page=2"), get(Range="bytes=0-1"), get(**{"Accept-Encoding": "br"})]
        assert [(await channel.send(request=request)).code for request in requests] == [None] * 4


async def test_a_change_to_one_copy_does_not_show_in_the_next():
    async with a_channel(Cache) as channel:
        channel.play(a_result(b"kept", headers=Headers({"ETag": "1"})))
        for _ in range(3):
            result = await channel.send()
            assert (result.body, result.headers["ETag"]) == (b"kept", "1")
            result.body, result.headers["ETag"] = b"edited", "2"


async def test_those_who_share_a_miss_are_answered_though_its_first_caller_leaves():
    async with a_channel(Cache) as channel:
        channel.latency = 1
        first, *others = [channel.start() for _ in range(4)]
        await channel.advance(0.5)
        first.cancel()
        await channel.advance(5)
        assert [call.result().status for call in others] == [200] * 3
    assert len(channel.times) <= 2


async def test_those_who_share_a_miss_that_fails_do_not_queue_up_behind_one_another():
    async with a_channel(Cache) as channel:
        channel.play("timeout")
        channel.latency = 1
        calls = [channel.start() for _ in range(10)]
        await channel.advance(2.5)
        assert [call.done() and call.result().code for call in calls] == ["timeout"] * 10


async def test_in_shadow_it_only_reports():
    async with a_channel(Cache, mode="shadow") as channel:
        assert [(await channel.send()).code for _ in range(2)] == [None, None]
    assert (len(channel.times), [(event.plugin, event.shadow) for event in channel.rig.events]) == (
        2,
        [("cache", True)],
    )
