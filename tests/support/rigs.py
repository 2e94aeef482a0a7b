"""One wrapping plugin in front of a scripted upstream, on a clock that the test moves."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from reach_sidecar.api import Refusal, Result, Tool
from reach_sidecar.net.failures import cut_off, not_connected
from reach_sidecar.testing import a_result, a_rig

READ = Tool("look", "service", "read")
WRITE = Tool("make", "service", "write")

# Each makes a result as the engine would for that ending.
ENDINGS = {
    "ok": lambda: a_result({"ok": True}),
    "declined": lambda: a_result({}, 422, refused=True),
    "500": lambda: a_result({}, 500, retryable=True),
    "429": lambda: a_result({}, 429, refused=True, retryable=True),
    "timeout": lambda: Result.refusing(
        Refusal("timeout", "No answer.", retry_after=1), None, "unknown", retryable=True
    ),
    "reset": cut_off,
    "no connection": lambda: not_connected(ConnectionRefusedError()),
    "our refusal": lambda: Result.refusing(Refusal("rate_limited", "Not sent.", retry_after=1), "another"),
}


class Channel:
    """`times` has the moment of each attempt that went upstream, where it lasts `latency` seconds."""

    def __init__(self):
        self.times, self.latency = [], 0
        self.play("ok")

    def play(self, *endings):
        """Each is a key of `ENDINGS` or a result. The last is repeated."""
        self._endings = list(endings)

    async def upstream(self, call):
        self.times.append(self.clock.monotonic())
        ending = self._endings.pop(0) if len(self._endings) > 1 else self._endings[0]
        await self.clock.sleep(self.latency)
        return ENDINGS[ending]() if isinstance(ending, str) else replace(ending, headers=ending.headers.copy())

    async def advance(self, seconds):
        """In steps, since the loop's own timers fire only where the clock stops."""
        for _ in range(8):
            await self.clock.advance(seconds / 8)
        await self.clock.advance(0)

    def start(self, arguments=None, **fields):
        return asyncio.create_task(self.rig.chain.send(self.rig.call(arguments, **fields)))

    async def send(self, arguments=None, **fields):
        """Move the clock on, in steps of 10 ms, until the call has ended."""
        call = self.start(arguments, **fields)
        await self.clock.advance(0)
        for _ in range(10_000):
            if call.done():
                break
            await self.clock.advance(0.01)
        return call.result()


@asynccontextmanager
async def a_channel(plugin, tool=READ, *, route=None, **settings):
    """The settings are the route's, and the tool adds none. The test fails if the plugin crashed."""
    channel, name, chosen = Channel(), plugin.__name__.lower(), plugin.Settings(**settings)
    options = {"send": channel.upstream, "tool": tool} | ({"route": route} if route else {})
    async with a_rig({name: plugin()}, {name: chosen}, **options) as rig:
        channel.rig, channel.clock = rig, rig.clock
        rig.services.engine = SimpleNamespace(
            report=rig.events.append, settings=lambda kind: [], route_settings=lambda route, kind: chosen
        )
        # aiolimiter and asyncio.timeout keep the loop's time, so that has to follow the clock too.
        with patch.object(asyncio.get_running_loop(), "time", rig.clock.monotonic):
            yield channel
    assert [event.reason for event in rig.events if event.event == "plugin"] == []
