"""What every store promises, tested on SQLite and on a real Valkey."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, closing

import msgspec
import pytest
from valkey import Valkey

from reach_sidecar.store import FORMAT, StoreError
from reach_sidecar.store.open import open_store


class Claim(msgspec.Struct):
    state: str
    body: bytes


@pytest.fixture(params=["sqlite", "valkey"])
def url(request):
    return request.getfixturevalue("valkey").url if request.param == "valkey" else None


@pytest.fixture
async def connect(url, tmp_path):
    async with AsyncExitStack() as stack:

        async def connect():
            store = await open_store(url, tmp_path)
            stack.push_async_callback(store.close)
            return store

        yield connect


@pytest.fixture
async def store(connect):
    return await connect()


def put(key, value, ttl=600):
    return lambda rows: rows.put(key, value, ttl)


def increment(rows):
    rows.put("n", count := (rows.get("n", int) or 0) + 1, 600)
    return count


@pytest.mark.parametrize("value", [Claim("sent", b"\0\xff"), b"", "", 0, False, {"确": [1.5]}], ids=repr)
async def test_a_value_comes_back_as_its_type(store, value):
    await store.update(put("键 key", value), durable=True)
    assert await store.get("键 key", type(value)) == value
    assert await store.get("other", type(value)) is None


async def test_transactions_run_in_the_order_given_whether_or_not_they_are_awaited(store):
    futures = [store.update(increment) for _ in range(600)]
    assert await store.get("n", int) == 600
    assert [future.result() for future in futures] == list(range(1, 601))


async def test_a_transaction_runs_even_if_its_caller_leaves(store):
    store.update(increment).cancel()
    assert await store.get("n", int) == 1


async def test_a_change_sees_its_own_writes_and_deletions(store):
    def change(rows):
        rows.put("new", rows.get("old", int), 600)
        rows.delete("old")
        return rows.get("old", int), rows.get("new", int)

    await store.update(put("old", 5))
    assert await store.update(change) == (None, 5)
    assert await store.peek(["old", "new"], int) == [None, 5]


async def test_a_change_that_raises_leaves_nothing_and_spares_its_neighbours(store):
    def fail(rows):
        rows.put("half", increment(rows), 600)
        raise LookupError

    first, failed, last = await asyncio.gather(*map(store.update, [increment, fail, increment]), return_exceptions=True)
    assert (first, type(failed), last) == (1, LookupError, 2)
    assert (await store.peek(["n", "half"], int), store.up) == ([2, None], True)


async def test_a_change_may_follow_keys_that_it_did_not_foresee(store):
    await asyncio.gather(store.update(put("a", "b")), store.update(put("b", "c")), store.update(put("c", "end")))
    assert await store.update(lambda rows: rows.get(rows.get(rows.get("a", str) or "", str) or "", str)) == "end"


async def test_a_value_that_has_expired_is_gone_from_every_view(store):
    await asyncio.gather(store.update(put("k:brief", 1, 0.001)), store.update(put("k:long", 2)))
    async with asyncio.timeout(10):
        while await store.get("k:brief", int):
            pass
    assert (await store.peek(["k:brief", "k:long"], int), await store.scan("k:", int)) == ([None, 2], [2])


async def test_a_scan_takes_its_prefix_literally_and_keeps_to_its_limit(store):
    keys = ["a*[%_:1", "a*[%_:确", "a*[%_", "ab[%_:1", "A*[%_:1"]
    await asyncio.gather(*(store.update(put(key, key)) for key in keys))
    assert sorted(await store.scan("a*[%_:", str)) == keys[:2]
    assert len(await store.scan("a", str, limit=3)) == 3
    assert await store.scan("nothing", str) == []


async def test_a_peek_answers_for_each_key_in_order(store):
    await store.update(put("a", 1))
    assert await store.peek(["absent", "a", "a"], int) == [None, 1, 1]
    assert await store.peek([], int) == []


async def test_closing_commits_what_is_waiting_for_the_next_start(url, tmp_path, connect):
    first = await open_store(url, tmp_path)
    first.update(put("kept", 1))
    await first.close()
    assert await (await connect()).get("kept", int) == 1


async def test_several_clients_never_lose_an_increment(connect):
    async def count(store):
        return [await store.update(increment) for _ in range(40)]

    counts = await asyncio.gather(*map(count, [await connect() for _ in range(4)]))
    assert sorted(n for own in counts for n in own) == list(range(1, 161))


async def test_no_client_sees_half_a_transaction(connect):
    def move(rows):
        rows.put("opposite", -increment(rows), 600)

    async def write(store):
        for _ in range(40):
            await store.update(move)

    async def read(store):
        return {await store.update(lambda r: (r.get("n", int) or 0) + (r.get("opposite", int) or 0)) for _ in range(80)}

    *_, sums = await asyncio.gather(write(await connect()), write(await connect()), read(await connect()))
    assert sums == {0}


async def test_a_store_from_a_later_release_is_refused(url, tmp_path):
    if url:
        with Valkey.from_url(url) as client:
            client.set("reach:format", FORMAT + 1)
    else:
        with closing(sqlite3.connect(tmp_path / "store.db")) as database:
            database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(StoreError, match=f"format {FORMAT + 1}, but this release reads only up to {FORMAT}"):
        await open_store(url, tmp_path)
