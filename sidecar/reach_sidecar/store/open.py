from pathlib import Path

from reach_sidecar.store.base import Store, StoreError
from reach_sidecar.store.sqlite import SqliteStore


async def open_store(url: str | None, state: Path, limit: int = 0) -> Store:
    if not url:
        return SqliteStore(state / "store.db", limit=limit)
    if url.startswith("sqlite:///"):
        return SqliteStore(Path(url.removeprefix("sqlite:///")), limit=limit)
    if not url.startswith(("redis://", "rediss://", "valkey://", "valkeys://", "unix://")):
        raise StoreError("--store must begin with redis://, rediss://, valkey://, valkeys://, unix:// or sqlite:///")
    try:
        from reach_sidecar.store.valkey import ValkeyStore
    except ImportError:
        raise StoreError("this store needs the valkey extra: install agent-reach-sidecar[valkey]") from None
    return await ValkeyStore(url).opened()
