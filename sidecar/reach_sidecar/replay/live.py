"""A live model in place of the recorded one. It is the only server that a replay talks to."""

import asyncio
from dataclasses import dataclass, field

from reach_sidecar import jsontext
from reach_sidecar.gateway.execution import decompressed
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Broken, Request, Result
from reach_sidecar.net.upstream import Upstream
from reach_sidecar.protocols.values import Json
from reach_sidecar.replay import chat
from reach_sidecar.replay.cases import ReplayError
from reach_sidecar.replay.fence import gate

SECONDS = 300
PAUSES = (0, 1, 4)


@dataclass(frozen=True)
class LiveModel:
    url: str
    name: str | None
    key: str = field(repr=False)

    async def answer(self, body: Json, client: Upstream) -> Result:
        """Raises `ReplayError`."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        data = jsontext.dumps(body | {"model": self.name or body["model"]})
        request = Request.to("POST", self.url.rstrip("/") + "/chat/completions", headers, data)
        try:
            for pause in PAUSES:
                await asyncio.sleep(pause)
                with gate():
                    async with asyncio.timeout(SECONDS):
                        result = await decompressed(await client.send(request, None, None, "resend"))
                if result.refusal or (result.status != 429 and result.status < 500):
                    break
        except (TimeoutError, Broken, Unreadable):
            raise ReplayError("the live model's answer did not come whole") from None
        if result.refusal:
            raise ReplayError(f"the live model cannot be reached: {result.refusal.reason}; see --model-url")
        if result.status != 200 or chat.message_in(result.value()) is None:
            said = result.body.decode(errors="replace")
            said = said.replace(self.key, "[redacted]") if self.key else said
            hint = "; set REACH_MODEL_KEY" if result.status in (401, 403) else ""
            raise ReplayError(f"the live model gave no completion (HTTP {result.status}): {said[:300]!r}{hint}")
        return result
