"""Agents to hand work to, and a caller that hands it over."""

import json

import openai
from aiohttp import web

from reach_sidecar.testing import Server
from tests.support import wire

NOTES = {"type": "function", "function": {"name": "notes", "parameters": {"type": "object"}}}


class Agent(Server):
    """Serves Chat Completions, and knows nothing of hand-offs: it passes on no header.

    It asks the model at `model_url`, behind a prompt of its own, and has one tool, whose result is `notes`.
    With `rewording`, the model gets that in place of what the agent was sent.
    """

    def __init__(self, prompt="Work well.", notes="Nothing.", usage=None):
        super().__init__(self._respond)
        self.prompt, self.notes, self.usage = prompt, notes, usage
        self.model_url = self.rewording = None

    async def _respond(self, request):
        task = [{"role": "user", "content": self.rewording}] if self.rewording else request.json()["messages"]
        messages = [{"role": "system", "content": self.prompt}, *task]
        async with openai.AsyncOpenAI(base_url=f"{self.model_url}/v1", api_key="agent-key", max_retries=0) as client:
            while True:
                reply = await client.chat.completions.create(model="scripted", messages=messages, tools=[NOTES])
                messages.append((message := reply.choices[0].message).to_dict())
                if not message.tool_calls:
                    break
                messages += [{"role": "tool", "tool_call_id": c.id, "content": self.notes} for c in message.tool_calls]
        return web.json_response(reply.to_dict() | {"usage": self.usage, "history": messages})


def completion(content, finish_reason="stop", usage=None, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}}
    return {"choices": [choice | {"finish_reason": finish_reason}], "usage": usage}


def tokens(read, written=0):
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def hand(sidecar, tool, message="Tides", headers=None, **named):
    """Call a tool at the door. `session`, `actor` and `carry` become their `Reach-` headers."""
    headers = {f"Reach-{name.title()}": value for name, value in named.items()} | (headers or {})
    arguments = {"input_summary": message} if isinstance(message, str) else message
    return wire.send(f"{sidecar.url}/_reach/tools/{tool}", json.dumps(arguments).encode(), headers)


def ask(sidecar, text, route="openai", **headers):
    """What an agent with no tools is answered."""
    with openai.OpenAI(base_url=f"{sidecar.url}/{route}/v1", api_key="unused", max_retries=0) as client:
        messages = [{"role": "user", "content": text}]
        headers = {f"Reach-{name.title()}": value for name, value in headers.items()}
        reply = client.chat.completions.create(model="scripted", messages=messages, extra_headers=headers)
    return reply.choices[0].message.content
