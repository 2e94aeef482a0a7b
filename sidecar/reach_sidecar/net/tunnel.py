"""Carries bytes both ways, untouched."""

import asyncio
import socket
import time

from reach_sidecar.messages import Broken
from reach_sidecar.net.wire import Wire

QUIET_SECONDS = 1.0


class Tunnel:
    def __init__(self) -> None:
        self._last = 0.0
        self._awaiting_answer = False

    @property
    def busy(self) -> bool:
        """We cannot see requests in it, but a connection that is only being kept alive is quiet and owes nothing."""
        return self._awaiting_answer or time.monotonic() - self._last < QUIET_SECONDS

    async def splice(self, agent_socket: socket.socket, server: Wire) -> None:
        _, agent = await asyncio.get_running_loop().connect_accepted_socket(Wire, agent_socket)
        try:
            await asyncio.gather(self._copy(agent, server, True), self._copy(server, agent, False))
        finally:
            agent.close()

    async def _copy(self, source: Wire, sink: Wire, from_agent: bool) -> None:
        try:
            while data := await source.read():
                self._last, self._awaiting_answer = time.monotonic(), from_agent
                await sink.write(data)
            if sink.transport.can_write_eof() and not (source.transport.is_closing() or sink.transport.is_closing()):
                sink.transport.write_eof()
            else:
                sink.close()
        except Broken:
            source.reset()
            sink.reset()
