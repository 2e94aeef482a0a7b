"""Reads an MCP server's answer up to the response, passing on at once what comes before it."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reach_sidecar.calls import Call
from reach_sidecar.gateway.context import json_or_none
from reach_sidecar.gateway.events import Events
from reach_sidecar.gateway.execution import refusal_for
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.messages import Broken, Headers, Result
from reach_sidecar.net.exchange import Exchange
from reach_sidecar.net.failures import cut_off
from reach_sidecar.protocols import encodings, mcp, sse
from reach_sidecar.protocols.values import Json, mapping

END_SECONDS = 0.02


class ResponseReader:
    """The chain gets the response as plain JSON. If it comes back the same, the agent gets the original bytes."""

    def __init__(self, request_id: Any, exchange: Exchange | None) -> None:
        self.request_id = request_id
        self._exchange = exchange
        self.response: bytes | None = None
        self.event, self.headers = b"", Headers()
        self.ended_cleanly = False

    def detach(self) -> None:
        """The agent has its answer. A write that is still open upstream has nobody left to inform."""
        self._exchange = None

    async def pass_on(self, result: Result, exchange: Exchange) -> None:
        """Give the agent the response as the server wrote it."""
        if exchange.started:
            return await exchange.finish(self.event)
        return await exchange.send(replace(result, headers=self.headers, body=self.event))

    async def __call__(self, call: Call, result: Result) -> Result:
        self.ended_cleanly = False
        try:
            if result.is_event_stream and result.status == 200:
                data, event, headers = await self._from_stream(result)
            elif await result.read():
                data, event, headers = encodings.decoded(result.headers, result.body), result.body, result.headers
            else:
                raise TooLarge("the result")
        except Broken:
            if not self.ended_cleanly:
                raise
            return replace(cut_off(), retryable=False)
        except Unreadable as error:
            return Result.refusing(
                refusal_for(error, "The call ran, but its result", "upstream_failed"), None, "unknown"
            )
        finally:
            result.close()
        self.response, self.event, self.headers = data, event, headers
        result.body, result.headers = data, encodings.for_new_body(headers)
        result.headers["Content-Type"] = "application/json"
        _classify(result, mapping(json_or_none(data)))
        return result

    async def _from_stream(self, result: Result) -> tuple[bytes, bytes, Headers]:
        events = Events(result)
        if result.rest:
            await self._relay(result, events, b"")
        while batch := await events.read():
            for at, event in enumerate(batch):
                data = sse.data_of(event)
                if data and mcp.answers(sse.json_of(data), self.request_id):
                    rest = batch[at:]
                    # The stream's end usually follows at once, and then its connection can be used again.
                    with suppress(TimeoutError, Broken):
                        async with asyncio.timeout(END_SECONDS):
                            rest += await events.read()
                    return data, b"".join(rest), events.headers
                # Progress, or a question that the server waits to have answered.
                await self._relay(result, events, event)
        self.ended_cleanly = self._exchange is not None and self._exchange.started
        raise Broken

    async def _relay(self, result: Result, events: Events, event: bytes) -> None:
        if exchange := self._exchange:
            with suppress(ConnectionError):
                if not exchange.started:
                    exchange.start(result, encodings.for_new_body(events.headers))
                if event:
                    await exchange.write(event)


def _classify(result: Result, response: Json) -> None:
    if "error" in response:
        # Malformed, no such method, bad parameters: the tool never ran. Any other error may have followed a commit.
        result.failed = True
        result.refused |= mapping(response["error"]).get("code") in (-32700, -32600, -32601, -32602)
        result.in_doubt = not result.refused
    elif mcp.is_unfinished(response):
        result.refused = True
    elif mapping(response.get("result")).get("isError"):
        result.failed = True
