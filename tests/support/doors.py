"""A service for the sidecar's own tools to call, and each way of having the sidecar call it."""

import json
from collections import defaultdict
from contextlib import contextmanager

from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Server, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.writes import HANG_UP, Hold, unique

TAKES_ID = {"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}}}


class Service(Server):
    """Answers `/<tool>/<id>`. Tests share it, so each has ids of its own."""

    def __init__(self):
        super().__init__(self._serve)
        self._planned = defaultdict(list)

    def plan(self, tool, id, *answers):
        """Each answer is for one request: a status, a body, a response, `HANG_UP`, a `Hold`, or None for the usual."""
        self._planned[f"/{tool}/{id}"] += answers

    def hold(self, tool, id, then=None):
        self.plan(tool, id, hold := Hold(then))
        return hold

    def got(self, id, tool=None):
        return [each for each in self.requests if _named(each) == (tool or _named(each)[0], id)]

    def called(self, id):
        return [_named(each)[0] for each in self.got(id)]

    async def _serve(self, request):
        planned, (tool, id) = self._planned[request.raw.path], _named(request)
        usual = {"tool": tool, "id": id, "nth": len(self.got(id, tool))}
        answer = planned.pop(0) if planned else None
        answer = await answer.passed() if isinstance(answer, Hold) else answer
        if answer == HANG_UP:
            request.raw.transport.abort()
        if isinstance(answer, int):
            return web.json_response({"fault": answer}, status=answer)
        return answer if isinstance(answer, web.Response) else web.json_response(usual if answer is None else answer)


def _named(request):
    tool, _, id = request.raw.path[1:].partition("/")
    return tool, id


def tool(name, method="GET", kind="http", **more):
    """A tool with doors, whose request `Service` takes."""
    endpoint = f"{method} /{name}/{{id}}"
    how = {"rest": {"http": endpoint}} if kind == "rest" else {"http": endpoint}
    return {"route": "api", "description": f"About {name}.", "parameters": TAKES_ID, **how, **more}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def code(envelope):
    return envelope["error"] and envelope["error"]["code"]


def success(data):
    return {"status": "success", "data": data, "error": None}


class Doors:
    """Each way in takes a tool, its arguments and headers, and returns the envelope."""

    def __init__(self, sidecar, service=None, model=None):
        self.sidecar, self.service, self.model = sidecar, service, model

    def post(self, path, body, headers=None, **options):
        return wire.send(f"{self.sidecar.url}/_reach/{path}", body, wire.JSON | (headers or {}), **options)

    def begin(self, name, arguments, headers=None):
        """Returns the connection, for `wire.read_reply`."""
        connection = wire.connect(self.sidecar.url)
        wire.write_request(
            connection, "POST", f"/_reach/tools/{name}", {"Host": "localhost"} | (headers or {}), arguments
        )
        return connection

    def http(self, name, arguments, headers=None):
        return self.post(f"tools/{name}", arguments, headers).json()

    def events(self, name, arguments, headers=None):
        reply = self.post(f"tools/{name}", arguments, {"Accept": "text/event-stream"} | (headers or {}))
        return wire.payloads(reply.body)[-1]

    def mcp(self, name, arguments, headers=None):
        result = self.post("mcp", rpc("tools/call", name=name, arguments=arguments), headers).json()["result"]
        envelope = json.loads(result["content"][0]["text"])
        assert result["isError"] == (envelope["status"] != "success")
        return envelope

    def step(self, name, arguments, headers=None):
        """As the only step of a workflow that `with_steps` has made."""
        envelope = self.http(f"via_{name}", arguments, headers)
        return envelope if envelope["error"] else success(envelope["data"]["only"])

    def offer(self, name, arguments, headers=None, route="model"):
        """As a scripted model's call. A refusal that ends the turn is what the model reads on the next."""
        self.model.play(lambda _: Say("Done.") if self.model.seen else Use(name, arguments))
        url, history = f"{self.sidecar.url}/{route}/v1/chat/completions", []
        while len(self.model.seen) < 2:
            history.append({"role": "user", "content": f"Please see to {unique()}."})
            reply = wire.send(url, {"model": "scripted", "messages": history}, wire.JSON | (headers or {}))
            assert reply.status == 200, reply.body
            history.append(reply.json()["choices"][0]["message"])
            assert not history[-1].get("tool_calls")
        [told] = [json.loads(message.text) for message in self.model.seen[-1].messages if message.role == "tool"]
        return told if "error" in told else success(told)

    def decide(self, id, step="approve"):
        """As the operator, on the one held call that has this argument."""
        [held] = [each for each in json.loads(self.sidecar.admin("/api/approvals")) if each["arguments"]["id"] == id]
        self.sidecar.admin(f"/api/approvals/{held['id']}/{step}", {})
        return held

    def settle(self, envelope, outcome):
        """As the operator, on the unknown step of the run that this refusal is about."""
        [line] = self.sidecar.audit(event="result", id=envelope["error"]["id"])
        lines = self.sidecar.audit(event="verdict", status="repeat", trace_id=line["trace_id"])
        [write] = {each["details"]["first_id"] for each in lines}
        assert eventually(lambda: write in self.sidecar.admin("/api/writes?state=unknown"))
        self.sidecar.admin(f"/api/writes/{write}/settle", {"outcome": outcome})


def with_steps(tools):
    via = {"plugins": {"scopes": False}}
    return tools | {f"via_{name}": via | {"steps": {"only": {"tool": name, "args": "args"}}} for name in tools}


@contextmanager
def doors_for(policy, **options):
    """`policy` takes the URLs of the service and the scripted model."""
    with (
        Service() as service,
        ScriptedModel([]) as model,
        wire.shared_sidecar(policy(service.url, model.url), **options) as sidecar,
    ):
        yield Doors(sidecar, service, model)
