"""Plays the operator's part. A recording has no decisions, but what next became of a held call shows each."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols.values import mapping
from reach_sidecar.replay import comparing
from reach_sidecar.replay.cases import Call, Request, Turn
from reach_sidecar.replay.stage import Stage
from reach_sidecar.services import AdminError

_STEPS = {"sent": "approve", "denied": "deny"}


class Operator:
    def __init__(self, stage: Stage) -> None:
        self._stand_in, self._admin = stage.stand_in, stage.services.admin
        # The approvals that wait, by their call, and the call that each held request was read as.
        self._held: dict[str, str] = {}
        self._read_as: dict[str, str] = {}

    async def remember(self, request: Request | None = None) -> None:
        """What has just been held was held in the recording too."""
        held = any(event.code == "pending_confirm" and event.tool for event in self._stand_in.events)
        if held and (listing := self._admin.get(("GET", "/api/approvals"))):
            for approval in jsontext.loads(jsontext.dumps(await listing({}))):
                self._held[_call(approval["tool"], approval["arguments"])] = approval["id"]
            if request and (seen := self._stand_in.calls):
                self._read_as[_request(request)] = _call(seen[0].name, seen[0].arguments)

    async def before_turn(self, turn: Turn) -> None:
        answered = (pair for each in turn.model for pair in zip(each.calls, each.results, strict=False))
        await self._decide("deny", (_call(c.tool, c.arguments) for c, result in answered if _is_denial(result)))
        await self._decide("approve", (_call(call.tool, call.arguments) for call in turn.expect))

    async def before_request(self, request: Request) -> None:
        if self._held and (step := _STEPS.get(request.expect)):
            # If this request was never held itself, the model's call of it may have been.
            given = request.query | mapping(request.body) if request.http else request.arguments
            await self._decide(step, [self._read_as.get(_request(request)) or _call(request.tool, given)])

    async def _decide(self, step: str, calls: Iterable[str]) -> None:
        for call in calls if self._held else ():
            if approval := self._held.pop(call, None):
                with suppress(AdminError):
                    await self._admin["POST", f"/api/approvals/{{id}}/{step}"]({"id": approval})


def _call(tool: str | None, arguments: Any) -> str:
    return comparing.shown(Call(tool=tool or "", arguments=arguments), {})


def _request(request: Request) -> str:
    return _call(request.tool, [request.route, request.http, request.query, request.body, request.arguments])


def _is_denial(result: str) -> bool:
    with suppress(Unreadable):
        return mapping(mapping(jsontext.loads(result.encode(errors="replace"))).get("error")).get("code") == "denied"
    return False
