"""How a turn's replies come in and the final one goes out: whole, or as a stream."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.calls import Receipt
from reach_sidecar.gateway.events import Events
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.messages import Broken, Headers, Result
from reach_sidecar.net.exchange import Exchange
from reach_sidecar.protocols import encodings, sse
from reach_sidecar.protocols.dialect import ModelRequest, Reply
from reach_sidecar.protocols.splicing import Stream
from reach_sidecar.protocols.values import summed
from reach_sidecar.turns import Usage

# After a finish reason: how long calls wait for the stream's true end, and how long its last events may take.
GRACE_SECONDS = 0.25
TRAILER_SECONDS = 5.0
HEARTBEAT_SECONDS = 2.0


class Outlet(ABC):
    # True once the agent has seen part of a reply that was then rejected.
    merged = False
    # The last round's usage, if it came only after the reply was judged.
    late_usage: Usage | None = None

    @abstractmethod
    async def receive(self, result: Result, rejected: Reply | None) -> Reply | None:
        """Read a reply up to where it can be judged. Raises `Broken` and `Unreadable`.

        None if the model was asked again to no avail, and the rejected reply can still be delivered.
        """

    @abstractmethod
    def prepare(self, reply: Reply, invented: str | None = None) -> tuple[str, str]:
        """Settle on the final reply, and return the text and the id that the agent will have for it.

        `invented` is the `Reach-Code` of a reply that the sidecar wrote.
        """

    @abstractmethod
    async def deliver(self, receipts: list[Receipt]) -> Reply | None:
        """Send it, and settle the receipts of its calls once they are out.

        Returns the reply anew if more calls came after it was judged: prepare and deliver again.
        """

    @abstractmethod
    def close(self) -> None: ...


class WholeOutlet(Outlet):
    def __init__(self, exchange: Exchange, request: ModelRequest) -> None:
        self._exchange, self._request = exchange, request
        self._earlier_usage: Any = None

    async def receive(self, result: Result, rejected: Reply | None) -> Reply | None:
        try:
            if result.rest and not await result.read():
                raise TooLarge("the reply")
            document = jsontext.loads(encodings.decoded(result.headers, result.body))
            if not isinstance(document, dict):
                raise Unreadable("it is not a JSON object")
        except (Broken, Unreadable):
            if rejected:
                return None
            raise
        if rejected:
            self._earlier_usage = summed(self._earlier_usage, rejected.document.get("usage"))
        self._result = result
        return self._request.read_reply(document)

    def prepare(self, reply: Reply, invented: str | None = None) -> tuple[str, str]:
        reply.add_usage(self._earlier_usage)
        if invented:
            self._result = Result(headers=Headers({"Content-Type": "application/json", "Reach-Code": invented}))
        if invented or reply.changed:
            headers = encodings.for_new_body(self._result.headers)
            self._result = replace(self._result, headers=headers, body=jsontext.dumps(reply.document))
        return "" if reply.calls else reply.text(), reply.id

    async def deliver(self, receipts: list[Receipt]) -> None:
        await self._exchange.send(self._result)
        for receipt in receipts:
            receipt.settle(True)

    def close(self) -> None:
        pass


class StreamOutlet(Outlet):
    def __init__(self, exchange: Exchange, stream: Stream) -> None:
        self._exchange, self._stream = exchange, stream
        self._events: Events | None = None
        self._result = Result()
        self._last = b""
        self._heartbeat: asyncio.Task[None] | None = None

    async def receive(self, result: Result, rejected: Reply | None) -> Reply:
        events, stream = Events(result), self._stream
        self._result.close()
        self._events, self._result = events, result
        if rejected:
            self.merged = True
            await self._write(stream.next_round(rejected))
        else:
            events.headers.popall("Content-Length", None)
            self._exchange.start(result, events.headers)
        await self._pump(GRACE_SECONDS)
        reply = stream.reply()
        if stream.held and (stream.failed or not (stream.finished or stream.ended or reply.calls_are_whole)):
            # Half a call is never released. The agent gets the error, or else a stream that is broken.
            if stream.failed:
                await self._exchange.finish(stream.errors())
            raise Broken
        return reply

    async def _pump(self, patience: float) -> None:
        """Relay until the stream ends or, once the model is done, until nothing has come for `patience`."""
        stream, events, write = self._stream, self._events, self._exchange.write
        quiet_since = 0.0
        while events and not stream.ended:
            if stream.finished:
                # Comments are not progress.
                quiet_since = quiet_since or monotonic()
                try:
                    async with asyncio.timeout(quiet_since + patience - monotonic()):
                        batch = await events.read()
                except TimeoutError:
                    return
                if any(map(sse.data_of, batch)):
                    quiet_since = 0
            else:
                batch = await events.read()
            if not batch:
                self._events = None
                return
            out = stream.take(batch[0]) if len(batch) == 1 else b"".join([stream.take(event) for event in batch])
            if out:
                await write(out)
            if stream.held and self._heartbeat is None:
                self._heartbeat = asyncio.create_task(self._keep_alive())

    async def _write(self, data: bytes) -> None:
        if data:
            await self._exchange.write(data)

    async def _keep_alive(self) -> None:
        """While calls are held, or the model is asked again, the agent's read timeout is running."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if self._stream.held or self.merged:
                    await self._exchange.write(sse.HEARTBEAT)

    def prepare(self, reply: Reply, invented: str | None = None) -> tuple[str, str]:
        if invented:
            self._result = Result(headers=Headers({"Content-Type": "text/event-stream", "Reach-Code": invented}))
        self._last = self._stream.play(reply) if invented else self._stream.release(reply)
        return "".join(self._stream.shown), self._stream.id

    async def deliver(self, receipts: list[Receipt]) -> Reply | None:
        exchange, stream = self._exchange, self._stream
        if not exchange.started:
            exchange.start(self._result, self._result.headers)
        await self._write(self._last)
        for receipt in receipts:
            receipt.settle(True)
        if self._events and not stream.ended:
            await self._pump(TRAILER_SECONDS)
            self.late_usage = (reply := stream.reply()).usage()
            if stream.held:
                return reply
        await exchange.finish(await self._leftovers() if self._events and stream.ended else b"")
        return None

    async def _leftovers(self) -> bytes:
        """What follows the last event, so that the bytes are whole and the connection can be used again."""
        parts = []
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                while self._events and not self._stream.held and (batch := await self._events.read()):
                    parts += [self._stream.take(event) for event in batch]
        return b"".join(parts)

    def close(self) -> None:
        self._result.close()
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None  # Its traceback leads back here, and would keep the whole reply until a collection.
