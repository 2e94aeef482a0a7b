"""A plain tool-calling loop that knows nothing of the sidecar: it is given two base URLs."""

import json
import urllib.request
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote

from reach_sidecar.demo.shop import TOOLS

MAX_ROUNDS = 8
ATTEMPTS = 2

# Everything is on loopback, so a proxy set in the shell must not get the requests.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Agent:
    """`patience` is the seconds that it waits for a tool before it tries again, as most HTTP clients are set to."""

    def __init__(self, model_url: str, shop_url: str, patience: float) -> None:
        self._model_url, self._shop_url, self._patience = model_url, shop_url, patience
        self._history: list[dict[str, Any]] = []
        self.ran: list[str] = []

    def answer(self, text: str) -> str:
        self._history.append({"role": "user", "content": text})
        for _ in range(MAX_ROUNDS):
            self._history.append(reply := self._ask())
            if not reply.get("tool_calls"):
                return str(reply["content"])
            for call in reply["tool_calls"]:
                result = self._use(call["function"]["name"], json.loads(call["function"]["arguments"]))
                self._history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return "(no answer: the agent ran out of turns)"

    def _ask(self) -> dict[str, Any]:
        functions = [
            {"name": name, "description": tool.endpoint.__doc__, "parameters": tool.parameters}
            for name, tool in TOOLS.items()
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        request = {"model": "scripted", "messages": self._history, "tools": tools}
        text = _send("POST", f"{self._model_url}/v1/chat/completions", request, 10)
        match json.loads(text):
            case {"choices": [{"message": dict(message)}]}:
                return message
            case _:
                return {"role": "assistant", "content": f"(no answer: {text})"}

    def _use(self, name: str, arguments: dict[str, Any]) -> str:
        self.ran.append(name)
        tool = TOOLS[name]
        path = tool.path.format_map({key: quote(str(value), safe="") for key, value in arguments.items()})
        body = {key: value for key, value in arguments.items() if f"{{{key}}}" not in tool.path}
        for _ in range(ATTEMPTS):
            try:
                return _send(tool.method, self._shop_url + path, body, self._patience)
            except TimeoutError:
                continue
        return json.dumps({"error": "timed out"})


def _send(method: str, url: str, body: dict[str, Any], seconds: float) -> str:
    data, headers = (json.dumps(body).encode(), {"Content-Type": "application/json"}) if body else (None, {})
    try:
        reply = _OPENER.open(urllib.request.Request(url, data, headers, method=method), timeout=seconds)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return str(reply.read().decode())
