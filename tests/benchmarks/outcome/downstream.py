"""The stand-in service: it gives the recorded results, suffers the faults, and counts what it commits."""

import asyncio

from aiohttp import web

from tests.benchmarks.outcome.faults import BUSY, DOWN, DOWN_AFTER, RETRY_AFTER, SLOW


class Downstream:
    """Commits a write as often as it is sent, unless it `honours_keys` and is given an `Idempotency-Key`."""

    def __init__(self, faults, slow_commit, honours_keys):
        self._faults, self._slow_commit, self._honours_keys = faults, slow_commit, honours_keys
        self._keys = set()

    async def answer(self, call, key):
        call.requests += 1
        fault = self._faults.of_request(call, call.requests)
        call.faults += [fault] if fault else []
        if fault == BUSY:
            return web.json_response({"error": "too many requests"}, status=429, headers={"Retry-After": RETRY_AFTER})
        if call.commits and fault != DOWN and key not in self._keys:
            call.committed += 1
            if key and self._honours_keys:
                self._keys.add(key)
        if fault in (DOWN, DOWN_AFTER):
            return web.json_response({"error": "service unavailable"}, status=503)
        if fault == SLOW:
            await asyncio.sleep(self._slow_commit)
        return web.json_response(text=call.result, status=call.status)
