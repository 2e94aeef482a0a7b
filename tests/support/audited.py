"""A scripted afternoon through a real sidecar, for whatever reads its audit."""

import json
import uuid

from reach_sidecar.testing import Say, Use
from tests.support import wire
from tests.support.doors import tool

COUNTED = {"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}, "n": {"type": "integer"}}}


def policy(service, model):
    prices = {"m": {"input": 1000, "output": 2000}}
    return wire.policy(
        wire.route("model", "llm", model, plugins={"budget": {"prices": prices}}),
        wire.route("api", "http", service),
        tools={
            "get": tool("get"),
            "kept": tool("kept", plugins={"cache": True}),
            "tried": tool("tried", mode="shadow", parameters=COUNTED),
            "put": tool("put", "POST"),
            "slow": tool("slow", "POST", timeout="200ms"),
            "lost": tool("lost", "POST"),
            "pay": tool("pay", "POST", risk=["money"]),
        },
        plugins={"retry": {"backoff": "1ms"}},
    )


def ask(doors, *replies, session=None, text=None):
    """One turn, in which the scripted model gives these replies in order."""
    doors.model.play([*replies, Say("Done.")])
    names = {reply.tool for reply in replies if isinstance(reply, Use)}
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": text or uuid.uuid4().hex}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": COUNTED}} for name in names],
    }
    headers = wire.JSON | ({"Reach-Session": session} if session else {})
    assert wire.send(f"{doors.sidecar.url}/model/v1/chat/completions", body, headers).status == 200


def called(doors, name, times=1, session=None, **arguments):
    ask(doors, Use(name, arguments), session=session)
    return [doors.http(name, arguments) for _ in range(times)]


def afternoon(doors):
    service = doors.service
    called(doors, "get", id="fine")
    service.plan("get", "retried", 503)
    called(doors, "get", id="retried")
    service.plan("get", "missing", 404)
    called(doors, "get", id="missing")
    ask(doors, Use("get", {}), Use("get", {"id": "reasked"}), session="reasked")
    doors.http("get", {"id": "reasked"})
    ask(doors, Use("local", {"id": "mended", "n": "5"}))
    for _ in range(2):
        doors.http("kept", {"id": "twice"})
    called(doors, "tried", id="shadowed", n="many")
    called(doors, "put", 2, "repeated", id="repeated")
    hold = service.hold("slow", "late")
    called(doors, "slow", session="late", id="late")
    hold.set()
    doors.sidecar.audit(event="late")
    service.plan("lost", "lost", 500)
    called(doors, "lost", 2, "lost", id="lost")
    [write] = json.loads(doors.sidecar.admin("/api/writes?state=unknown"))
    doors.sidecar.admin(f"/api/writes/{write['id']}/settle", {"outcome": "done", "by": "ops"})
    ask(doors, Use("pay", {"id": "paid"}), session="paid")
    doors.decide("paid")
    called(doors, "pay", session="paid", id="paid")
    doors.sidecar.admin("/api/outcomes", {"session": "paid", "task_type": "payment", "completed": True})
    assert doors.sidecar.audit(event="outcome")
