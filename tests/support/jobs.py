"""An export service with long jobs, a policy for it, and the requests that a job tool's users make."""

import asyncio
import base64
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

from aiohttp import web

from reach_sidecar.testing import Server
from reach_sidecar.testing.process import eventually
from tests.support import wire

KEY = b"the service's signing key"
SECRET = "whsec_" + base64.b64encode(KEY).decode()
NOTIFY_KEY = b"the receiver's key"
DONE = {"state": "done", "url": "https://files.example/1.csv"}


@dataclass
class Export:
    """A test moves it along by setting `status`. Polls are first answered with the HTTP statuses in `errors`."""

    name: str = field(default_factory=lambda: uuid4().hex)
    status: dict = field(default_factory=lambda: {"state": "running", "percent": 0})
    errors: list = field(default_factory=list)
    # What the submit answers in place of the id, and the path whose answers are kept back.
    answer: tuple | None = None
    held: str | None = None
    submits: int = 0
    polls: list = field(default_factory=list)


class Exports(Server):
    def __init__(self):
        super().__init__(self._respond)
        self._exports, self.notifications, self.receiver_status = {}, [], 204

    def new(self, **fields):
        export = Export(**fields)
        return self._exports.setdefault(export.name, export)

    async def _respond(self, request):
        if request.raw.path == "/notify":
            self.notifications.append(request)
            return web.Response(status=self.receiver_status)
        kind, _, name = request.raw.path[1:].partition("/")
        export = self._exports[name or request.json()["month"]]
        if kind == "exports" and name:
            export.polls.append(request)
            status = export.errors.pop(0) if export.errors else 200
            return web.json_response({"job_id": name, **export.status}, status=status)
        export.submits += request.method == "POST"
        while export.held == kind:
            await asyncio.sleep(0.01)
        status, body = export.answer or (202, {"job_id": export.name})
        return web.json_response(body, status=status)

    def told_of(self, job_id):
        return [request for request in self.notifications if request.headers["webhook-id"] == job_id]

    def job(self, **settings):
        usual = {
            "submit": {"tool": "start"},
            "id": "data.job_id",
            "poll": {"tool": "status", "args": {"id": "job"}},
            "done": "data.state == 'done'",
            "failed": "data.state == 'failed'",
            "progress": "string(data.percent) + '%'",
            "result": "data.url",
            "every": "20ms",
            "max_every": "50ms",
            "wait": "1ms",
            "notify": {"url": f"{self.url}/notify", "secret": NOTIFY_KEY.decode()},
        }
        job = {key: value for key, value in (usual | settings).items() if value is not None}
        return {"description": "Exports a month.", "job": job}

    def policy(self, *routes, **tools):
        """`start` is a write, and `search` the same request as a read."""
        steps = {
            "start": {"route": "service", "http": "POST /exports"},
            "search": {"route": "service", "http": "POST /searches", "effect": "read"},
            "status": {"route": "service", "http": "GET /exports/{id}"},
        }
        service = wire.route("service", "http", self.url, plugins={"breaker": False})
        return wire.policy(service, *routes, tools=steps | tools)


@dataclass
class Answer:
    status: int
    body: dict

    @classmethod
    def of(cls, reply):
        return cls(reply.status, json.loads(reply.body))

    @property
    def data(self):
        return self.body["data"]

    @property
    def code(self):
        return self.body["error"]["code"]


def call(sidecar, tool, export, **who):
    url = f"{sidecar.url}/_reach/tools/{tool}"
    return Answer.of(wire.send(url, wire.encode({"month": export.name}), wire.JSON | _headers(who)))


def begin(sidecar, tool, export, **who):
    answer = call(sidecar, tool, export, **who)
    assert (answer.status, answer.data["state"]) == (202, "running"), answer
    return answer.data["job_id"]


@contextmanager
def calling(sidecar, tool, export, **who):
    """A call whose answer is still to come, once its submit has reached the service."""
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(call, sidecar, tool, export, **who)
        assert eventually(lambda: export.submits)
        yield answer


def fetch(sidecar, job_id, **who):
    return Answer.of(wire.send(f"{sidecar.url}/_reach/jobs/{job_id}", headers=_headers(who)))


def ended(sidecar, job_id, **who):
    assert eventually(lambda: fetch(sidecar, job_id, **who).status == 200, wire.PATIENCE)
    return fetch(sidecar, job_id, **who).data


def lines(sidecar, job_id, status, event="job"):
    return sidecar.audit(event=event, status=status, details={"job": job_id[:8]})


def _headers(who):
    return {"Idempotency-Key" if name == "key" else f"Reach-{name.title()}": value for name, value in who.items()}


def signed(body, *, key=KEY, age=0, message=None):
    """The headers of the Standard Webhooks specification, worked out apart from the sidecar's own code."""
    message, timestamp = message or uuid4().hex, str(int(time.time() - age))
    headers = {"webhook-id": message, "webhook-timestamp": timestamp}
    return headers | {"webhook-signature": signature(key, headers, body)}


def signature(key, headers, body):
    content = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    return "v1," + base64.b64encode(hmac.digest(key, content, "sha256")).decode()


def news_of(export, status=DONE):
    return wire.encode({"job_id": export.name, **status})


def call_back(sidecar, tool, body, headers=None):
    headers = signed(body) if headers is None else headers
    return Answer.of(wire.send(f"{sidecar.admin_url}/hooks/jobs/{tool}", body, wire.JSON | headers))
