"""The store for many replicas: Valkey or Redis, with optimistic transactions."""

import asyncio
import math
import random
import re
from collections.abc import Sequence
from itertools import count
from typing import Any, Self

import valkey.asyncio as valkey
from valkey.exceptions import ValkeyError

from reach_sidecar.store.base import FORMAT, TIMEOUT_SECONDS, Job, Store, StoreError, run_jobs

PREFIX = "reach:"
# The first ARGV[1] keys were read, and must still hold what was read ("" for nothing). The others are written.
# On a conflict the script returns what the keys hold now, so the next try needs no round trip of its own.
_COMMIT = """
local read = tonumber(ARGV[1])
for i = 1, read do
  if (redis.call('GET', KEYS[i]) or '') ~= ARGV[1 + i] then return redis.call('MGET', unpack(KEYS, 1, read)) end
end
for i = read + 1, #KEYS do
  local at = 2 * i - read
  if ARGV[at] == '' then redis.call('DEL', KEYS[i]) else redis.call('SET', KEYS[i], ARGV[at], 'PX', ARGV[at + 1]) end
end
return false
"""


class ValkeyStore(Store):
    shared = True

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            self._client: Any = valkey.Valkey.from_url(url, socket_connect_timeout=1, socket_timeout=TIMEOUT_SECONDS)
        except ValueError:
            raise StoreError("the store's URL is not valid; write it as redis://host:6379/0") from None
        self._script = self._client.register_script(_COMMIT)
        self._format: int | None = None

    async def opened(self) -> Self:
        """A store that is down does not stop the sidecar from starting, but one from a later release does."""
        try:
            await self.update(lambda rows: None)
        except StoreError:
            if self._format:
                await self.close()
                raise
        return self

    async def _commit(self, jobs: Sequence[Job]) -> None:
        try:
            if self._format is None:
                await self._client.set(PREFIX + "format", FORMAT, nx=True)
                self._format = int(await self._client.get(PREFIX + "format"))
            if self._format > FORMAT:
                raise StoreError(f"the store has format {self._format}, but this release reads only up to {FORMAT}")
            await self._transact(jobs)
        except (ValkeyError, OSError) as error:
            raise StoreError(str(error)) from None

    async def _transact(self, jobs: Sequence[Job]) -> None:
        known: dict[str, bytes | None] = {}
        missing = {key for job in jobs for key in job.keys}

        def read(key: str) -> bytes | None:
            # A key that was not foreseen reads as absent. It is then fetched, and the changes run again.
            if key not in known:
                missing.add(key)
            return known.get(key)

        for tries in count():
            if missing:
                known |= zip(missing, await self._client.mget([PREFIX + key for key in missing]), strict=True)
                missing.clear()
            writes = run_jobs(jobs, read)
            if missing:
                continue
            if not writes and not tries:
                return
            values: list[Any] = [len(known), *(value or b"" for value in known.values())]
            for row in writes.values():
                values += (row[0], max(1, math.ceil(row[1] * 1000))) if row else (b"", 0)
            now = await self._script([PREFIX + key for key in (*known, *writes)], values)
            if not now:
                return
            known = dict(zip(known, now, strict=True))
            if tries > 3:
                await asyncio.sleep(random.uniform(0, 0.002))

    async def _peek(self, keys: Sequence[str]) -> list[bytes | None]:
        try:
            return list(await self._client.mget([PREFIX + key for key in keys]))
        except (ValkeyError, OSError) as error:
            raise StoreError(str(error)) from None

    async def _scan(self, prefix: str, limit: int) -> list[bytes]:
        pattern = re.sub(r"([\\*?\[\]])", r"\\\1", PREFIX + prefix) + "*"
        try:
            keys = list({key async for key in self._client.scan_iter(pattern, count=5000)})[:limit]
            return [value for value in await self._client.mget(keys) if value] if keys else []
        except (ValkeyError, OSError) as error:
            raise StoreError(str(error)) from None

    async def close(self) -> None:
        await super().close()
        await self._client.aclose()
