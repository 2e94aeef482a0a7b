import asyncio

from reach_sidecar.store import sqlite
from reach_sidecar.store.sqlite import SqliteStore


async def test_past_its_limit_the_store_forgets_what_it_may_and_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(sqlite, "SWEEP_ROWS", 50)
    monkeypatch.setattr(sqlite, "SPARED_ROWS", 50)
    store = SqliteStore(tmp_path / "store.db", limit=1 << 20)
    store.expendable.add("turn:")
    for n in range(3000):
        keys = [f"turn:{n}", "turn:busy", *[f"write:{n}"] * (n % 10 == 0)]
        await store.update(lambda rows, keys=keys: [rows.put(key, b"x" * 1000, 1000) for key in keys])
    while len(await store.scan("turn:", bytes, 5000)) > 1000:
        await asyncio.sleep(0.01)
    assert len(await store.scan("write:", bytes)) == 300
    assert [bool(row) for row in await store.peek(["turn:0", "turn:2990", "turn:busy"], bytes)] == [False, True, True]
    await store.close()
