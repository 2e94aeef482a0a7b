"""Recorded conversations, replayed as model traffic plus the HTTP requests that their tools would make.

The agent sends no header of ours. Run with `-s` to see the counts.
"""

import json
from collections import Counter

from tests.support import wire
from tests.support.needs import records


class Backend:
    """Answers with the recorded result and its version, which every write raises: an old version is a stale read."""

    def __init__(self, writes):
        self.writes, self.version, self.result, self.fails = writes, 0, "", False

    def __call__(self, request):
        self.version += request.target[1:] in self.writes and not self.fails
        # Not a 5xx, which the sidecar would retry and a recording cannot answer twice.
        status = "400 Bad Request" if self.fails else "200 OK"
        wire.whole({"version": self.version, "result": self.result}, status=status)(request)


class Writes:
    """Sorts a conversation's writes by the recording alone, with no help from the sidecar."""

    def __init__(self):
        self._last, self._between = {}, 0

    def user_spoke(self):
        self._between += 1

    def kind(self, call, position):
        operation = call["function"]["name"], json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True)
        last_id, last_position, between = self._last.get(operation, (None, None, None))
        if last_id is None:
            kind = "first writes"
        elif last_position == position:
            kind = "twins in one reply"
        elif between != self._between:
            kind = "deliberate repeats"
        else:
            kind = "framework replays" if last_id == call["id"] else "model repeats"
        self._between += 1
        self._last[operation] = call["id"], position, self._between
        return kind


def policy(conversations, writes, model, api):
    names = {tool["function"]["name"] for each in conversations for tool in each["tools"]}
    tools = {
        name: {"route": "api", "http": f"POST /{name}"}
        | ({"effect": "write"} if name in writes else {"effect": "read", "plugins": {"cache": True}})
        for name in sorted(names)
    }
    routes = wire.route("model", "llm", model.url), wire.route("api", "http", api.url)
    # A recorded model cannot be asked again, so its invalid calls have to go through.
    return wire.policy(*routes, tools=tools, plugins={"validate": False})


def replay(conversation, url, model, backend):
    """Yield, for each call, its kind, the sidecar's code for it, and whether its result was out of date."""
    messages, writes = conversation["messages"], Writes()
    for position, message in enumerate(messages):
        if message["role"] == "user":
            writes.user_spoke()
        if message["role"] != "assistant":
            continue
        calls = message.get("tool_calls") or []
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        model.play(wire.whole({"id": f"{conversation['id']}-{position}", "choices": [choice]}))
        request = {"model": conversation["model"], "tools": conversation["tools"], "messages": messages[:position]}
        assert wire.send(f"{url}/model{wire.PATHS['chat']}", request).json()["choices"] == [choice]
        for call in calls:
            name = call["function"]["name"]
            results = (each["content"] for each in messages[position:] if each.get("tool_call_id") == call["id"])
            backend.result, backend.fails = next(results, ""), call["id"] in conversation["error_call_ids"]
            version = backend.version
            reply = wire.send(f"{url}/api/{name}", call["function"]["arguments"].encode())
            code = reply.headers["Reach-Code"]
            if name in backend.writes:
                assert (backend.version > version) == (code is None and not backend.fails)
                yield writes.kind(call, position), code, False
            else:
                yield "reads", code, reply.json()["version"] != backend.version


def test_replays_are_merged_deliberate_repeats_are_sent_and_no_read_is_stale(reach, running):
    conversations = records("trajectories/trajectories.jsonl.gz")
    backend = Backend({name for each in conversations for name in each["write_tools"]})
    model, api = running(wire.Upstream()), running(wire.Upstream(backend))
    sidecar = reach(policy(conversations, backend.writes, model, api))
    counts, stale, wrong = Counter(), 0, []
    allowed = {"reads": (None, "cached"), "framework replays": ("replayed",), "model repeats": (None, "replayed")}
    for conversation in conversations:
        for kind, code, is_stale in replay(conversation, sidecar.url, model, backend):
            counts[kind, code or "sent"] += 1
            stale += is_stale
            if code not in allowed.get(kind, (None,)):
                wrong.append((conversation["id"], kind, code))
    lines = sidecar.audit(at_least=counts.total(), event="result", route="api")
    links = Counter(line["details"]["link"] for line in lines)
    linked = links["model call"] / counts.total()

    print(f"\n{len(conversations)} conversations, {counts.total()} calls, {stale} stale reads, {linked:.2%} linked")
    for label, count in [*((", ".join(pair), count) for pair, count in sorted(counts.items())), *links.items()]:
        print(f"{count:6} {label}")
    assert (wrong, stale) == ([], 0)
    assert linked >= 0.99
    assert counts["framework replays", "replayed"]
    assert counts["deliberate repeats", "sent"]
    assert counts["reads", "cached"]
