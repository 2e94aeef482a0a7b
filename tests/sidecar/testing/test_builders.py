import asyncio

from reach_sidecar.testing import ManualClock, a_result, a_rig


async def test_sleepers_wake_in_order_each_at_its_own_time():
    clock, woken = ManualClock(), []

    async def naps(*lengths):
        for seconds in lengths:
            await clock.sleep(seconds)
            woken.append(clock.monotonic())

    tasks = [asyncio.create_task(naps(*lengths)) for lengths in ([3], [1, 1, 9], [4])]
    await clock.advance(3.5)
    assert (woken, clock.monotonic()) == ([1, 2, 3], 3.5)
    tasks.pop().cancel()
    await clock.advance(60)
    assert woken == [1, 2, 3, 11]
    await asyncio.gather(*tasks)


async def test_the_rigs_store_keeps_the_rigs_time():
    async with a_rig({}) as rig:
        await rig.services.store.update(lambda rows: rows.put("key", 1, 10))
        await rig.clock.advance(9)
        assert await rig.services.store.get("key", int) == 1
        await rig.clock.advance(2)
        assert await rig.services.store.get("key", int) is None


async def test_the_given_send_stands_for_the_upstream():
    async def send(call):
        return a_result(call.arguments, 404)

    async with a_rig({}, send=send) as rig:
        result = await rig.chain.send(call := rig.call({"id": 1}))
    assert (result.body, result.failed, rig.sent) == (b'{"id":1}', True, [call])
