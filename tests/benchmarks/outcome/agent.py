"""A plain agent loop. It does not know whether a sidecar is there, and sends no session, actor or idempotency key."""

import asyncio
import json
from dataclasses import dataclass

import aiohttp

from tests.benchmarks.outcome.task import required
from tests.support import wire

TOOL_FAILED = "The tool failed: "
BACKOFF = 0.5


@dataclass(frozen=True)
class Habits:
    name: str
    attempts: int
    model_retries: int


HABITS = (
    # httpx and requests never retry, and by default LangGraph ends the run at a tool's exception.
    Habits("nobody retries", attempts=1, model_retries=0),
    # The OpenAI Agents SDK tells the model that the tool failed, and the model calls it again.
    Habits("model retries", attempts=1, model_retries=1),
    # Tool code on a generated client, with the rule of the openai and anthropic SDKs.
    Habits("both retry", attempts=3, model_retries=1),
)


class Agent:
    """Runs a reply's calls in order. Arguments that do not parse, or lack a required one, go back to the model."""

    def __init__(self, task, http, model_url, tools_url, attempts, timeout):
        self._task, self._http, self._model_url, self._tools_url = task, http, model_url, tools_url
        self._attempts, self._timeout = attempts, timeout

    async def converse(self, user_says):
        messages = []
        while (said := user_says()) is not None:
            messages += said
            while calls := (await self._ask(messages)).get("tool_calls"):
                for call in calls:
                    result = await self._run(**call["function"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def _ask(self, messages):
        request = {"model": "replayed", "tools": self._task.tools, "messages": messages}
        reply, body = await self._post(self._model_url + wire.PATHS["chat"], request, 600)
        reply.raise_for_status()
        messages.append(json.loads(body)["choices"][0]["message"])
        return messages[-1]

    async def _run(self, name, arguments):
        try:
            given = json.loads(arguments)
        except ValueError as error:
            return f"Invalid JSON: {error}"
        if not isinstance(given, dict):
            return "The arguments must be an object."
        if missing := [key for key in required(self._task.tools, name) if key not in given]:
            return f"Missing arguments: {missing}"
        for attempt in range(1, self._attempts + 1):
            pause = BACKOFF * 2 ** (attempt - 1)
            try:
                reply, body = await self._post(f"{self._tools_url}/{name}", given, self._timeout)
            except TimeoutError:
                failure = "timed out"
            else:
                if reply.ok:
                    return body.decode()
                failure, pause = f"HTTP {reply.status} {body.decode()}", float(reply.headers.get("Retry-After", pause))
                if reply.status < 500 and reply.status not in (408, 409, 429):
                    break
            if attempt < self._attempts:
                await asyncio.sleep(pause)
        return TOOL_FAILED + failure

    async def _post(self, url, value, timeout):
        # The stand-ins find the recording by this label. It means nothing to a sidecar.
        headers = wire.JSON | {"User-Agent": self._task.id}
        patience = aiohttp.ClientTimeout(sock_read=timeout)
        async with self._http.post(url, data=json.dumps(value).encode(), headers=headers, timeout=patience) as reply:
            body = await reply.read()
        self._task.note("agent", (reply.status, reply.reason), reply.raw_headers, body)
        return reply, body
