"""The replayed model. It knows of a call's fate only what the request's history says."""

import hashlib
from dataclasses import dataclass
from itertools import takewhile

from tests.benchmarks.outcome.agent import TOOL_FAILED
from tests.benchmarks.outcome.task import Call, operation


@dataclass
class Proposal:
    call: Call
    id: str
    arguments: str
    retries: int

    def entry(self):
        return {"id": self.id, "type": "function", "function": self.call.function | {"arguments": self.arguments}}


class ReplayedModel:
    """Gives the recorded replies in order, with two departures.

    Told that a call was malformed, it gives the recorded one. Told of any other failure, whatever the words, it makes
    the call again under a new id, up to `retries` times, and then goes on with the recording.
    """

    def __init__(self, task, faults, retries):
        self._task, self._faults, self._retries = task, faults, retries
        self._next, self._open = 0, []

    def user_says(self):
        """The recorded messages that come before the next reply, or None at the end."""
        return self._task.steps[self._next].said if self._next < len(self._task.steps) else None

    def reply(self, messages):
        self._task.turns += 1
        self._open = list(self._again(messages))
        if self._open:
            return {"role": "assistant", "content": None, "tool_calls": [each.entry() for each in self._open]}
        step = self._task.steps[self._next]
        self._next += 1
        if not step.calls:
            return step.reply
        entries = zip(step.calls, step.reply["tool_calls"], strict=True)
        self._open = [self._first(call, entry["id"]) for call, entry in entries]
        return step.reply | {"tool_calls": [each.entry() for each in self._open]}

    def _first(self, call, call_id):
        self._task.asked_for[operation(**call.function)] = call
        fault, arguments = self._faults.of_proposal(call)
        call.faults += [fault] if fault else []
        return Proposal(call, call_id, arguments, self._retries)

    def _again(self, messages):
        latest = takewhile(lambda message: message["role"] == "tool", reversed(messages))
        results = [message["content"] for message in latest][::-1]
        if not results:
            return  # There were no calls, or a sidecar gave the agent a text in their place.
        malformed = any(each.arguments != each.call.function["arguments"] for each in self._open)
        for proposal, result in zip(self._open, results, strict=True):
            call = proposal.call
            # A sidecar also holds back the calls that stand beside a malformed one.
            never_ran = malformed and not result.startswith(TOOL_FAILED)
            if call.result in result:
                call.results_seen += 1
            elif never_ran or proposal.retries:
                new_id = hashlib.sha256(f"{self._task.id} {self._task.turns} {proposal.id}".encode()).hexdigest()
                retries = proposal.retries if never_ran else proposal.retries - 1
                yield Proposal(call, f"call_{new_id[:24]}", call.function["arguments"], retries)
