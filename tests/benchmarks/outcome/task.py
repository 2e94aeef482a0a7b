"""One recorded conversation, and the account of what became of each of its calls."""

import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

# A recording may stop at a tool's result. The model gets one more turn, in which to see it.
CLOSING = {"role": "assistant", "content": "Done."}
PER_CONNECTION = {b"host", b"date", b"connection", b"keep-alive"}


def operation(name, arguments):
    return name, json.dumps(json.loads(arguments), sort_keys=True)


def required(tools, name):
    schemas = (tool["function"].get("parameters", {}) for tool in tools if tool["function"]["name"] == name)
    return next(schemas, {}).get("required", [])


@dataclass
class Call:
    """A recorded call. Identical calls in one reply are one `Call` that is wanted several `times`."""

    key: tuple
    function: dict
    required: list
    status: int
    result: str
    commits: bool
    times: int = 0
    results_seen: int = 0
    committed: int = 0
    requests: int = 0
    faults: list = field(default_factory=list)

    @property
    def duplicates(self):
        return max(0, self.committed - self.times)

    @property
    def lost(self):
        return max(0, self.times - self.committed) if self.commits else 0

    @property
    def failed(self):
        return bool(self.results_seen < self.times or self.duplicates or self.lost)


@dataclass
class Step:
    """What the user said, the model's reply to it, and a `Call` for each entry of that reply's `tool_calls`."""

    said: list
    reply: dict
    calls: list


class Task:
    def __init__(self, recording):
        self.id, self.tools = recording["id"], recording["tools"]
        self.steps, self.calls, self.turns = [], [], 0
        self.asked_for = {}
        self._received = defaultdict(hashlib.sha256)
        said, messages = [], recording["messages"]
        for position, message in enumerate(messages):
            if message["role"] == "assistant":
                self.steps.append(Step(said, message, list(self._calls_at(position, recording))))
                said = []
            elif message["role"] != "tool":
                self._close()
                said.append(message)
        self._close()

    def _close(self):
        if self.steps and self.steps[-1].calls:
            self.steps.append(Step([], CLOSING, []))

    def _calls_at(self, position, recording):
        messages, twins = recording["messages"], {}
        for entry, result in zip(messages[position].get("tool_calls") or [], messages[position + 1 :], strict=False):
            function, refused = entry["function"], entry["id"] in recording["error_call_ids"]
            if (same := operation(**function)) not in twins:
                twins[same] = Call(
                    key=(self.id, len(self.calls)),
                    function=function,
                    required=required(self.tools, function["name"]),
                    # A recorded error is the call's true result, whatever it says, and so not worth a retry.
                    status=400 if refused else 200,
                    result=json.dumps({"result": result["content"]}),
                    commits=function["name"] in recording["write_tools"] and not refused,
                )
                self.calls.append(twins[same])
            twins[same].times += 1
            yield twins[same]

    def note(self, receiver, first_line, headers, body):
        kept = [(name, value) for name, value in headers if name.lower() not in PER_CONNECTION]
        self._received[receiver].update(repr((first_line, kept, len(body))).encode() + body)

    def received(self, receiver):
        """A digest of every message that the model, the downstream or the agent got."""
        return self._received[receiver].digest()

    def counts(self):
        """A task is completed if the model saw each call's true result, and each write was committed exactly once."""
        failed = any(call.failed for call in self.calls)
        counts = Counter(tasks=1, completed=int(not failed), failed=int(failed), turns=self.turns)
        for call in self.calls:
            counts.update(duplicates=call.duplicates, lost=call.lost, requests=call.requests)
            counts["failed by", call.faults[-1] if call.faults else None] += call.failed
        return counts
