"""The outcome benchmark counts what happened, on one small conversation with one fault at a time."""

import asyncio
import json

import pytest

from tests.benchmarks.outcome.agent import HABITS
from tests.benchmarks.outcome.faults import BROKEN, BUSY, DOWN, DOWN_AFTER, MENDABLE, RATES, SLOW, Faults, Timing
from tests.benchmarks.outcome.run import Setup, both_sides, changed, total
from tests.benchmarks.outcome.task import Task

NOBODY, MODEL, BOTH = HABITS
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


def exchange(*results):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps({"order": "A1"})}}
        for name, _ in results
    ]
    answers = [{"role": "tool", "tool_call_id": name, "content": text} for name, text in results]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *answers]


REFUND = {
    "id": "refund",
    "write_tools": ["refund"],
    "error_call_ids": ["track"],
    "tools": [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("look", "track", "refund")],
    "messages": [
        {"role": "user", "content": "Where is order A1?"},
        *exchange(("look", "paid"), ("track", "Error: no such parcel")),
        {"role": "assistant", "content": "It was never sent."},
        {"role": "user", "content": "Then refund it."},
        *exchange(("refund", "refunded")),
    ],
}


class Once(Faults):
    """The first try at one tool meets the fault."""

    def __init__(self, fault, tool):
        super().__init__(0, {fault: 1})
        self._tool = tool

    def of_request(self, call, attempt):
        return super().of_request(call, attempt) if (call.function["name"], attempt) == (self._tool, 1) else None

    def of_proposal(self, call):
        return super().of_proposal(call) if call.function["name"] == self._tool else (None, call.function["arguments"])


def play(habits, fault, tool="refund", **options):
    timing = Timing(timeout=1.5, sla=0.3, slow_commit=1.8) if fault == SLOW else Timing()
    return asyncio.run(both_sides(Setup([REFUND], habits, Once(fault, tool), timing, **options)))


def figures(tasks):
    counts = total(tasks)
    return counts["completed"], counts["duplicates"], counts["lost"], counts["requests"]


def test_without_faults_the_task_is_completed_and_no_byte_changes():
    sides = play(BOTH, None)
    assert [figures(side) for side in sides] == [(1, 0, 0, 3)] * 2
    assert changed(*sides) == {"model": 0, "downstream": 0, "agent": 0}


@pytest.mark.parametrize(
    ("habits", "fault", "without", "with_sidecar"),
    [
        (NOBODY, BUSY, (0, 0, 1, 3), (1, 0, 0, 4)),
        (MODEL, SLOW, (0, 1, 0, 4), (1, 0, 0, 3)),
        # The sidecar cannot tell these two apart, so it repeats neither.
        (MODEL, DOWN_AFTER, (0, 1, 0, 4), (0, 0, 0, 3)),
        (BOTH, DOWN, (1, 0, 0, 4), (0, 0, 1, 3)),
    ],
)
def test_a_fault_in_a_write_shows_in_the_figures(habits, fault, without, with_sidecar):
    sides = play(habits, fault)
    assert [figures(side) for side in sides] == [without, with_sidecar]
    assert changed(*sides)["agent"] == 1


def test_a_downstream_that_honours_keys_lets_the_sidecar_finish_an_unknown_write():
    sides = play(MODEL, DOWN_AFTER, honours_keys=True)
    assert [figures(side) for side in sides] == [(0, 1, 0, 4), (1, 0, 0, 4)]


@pytest.mark.parametrize(("fault", "turns_saved"), [(MENDABLE, 1), (BROKEN, 0)])
def test_both_sides_get_over_a_malformed_call(fault, turns_saved):
    sides = play(NOBODY, fault, "look")
    assert [figures(side) for side in sides] == [(1, 0, 0, 3)] * 2
    assert [total(side)["turns"] for side in sides] == [5, 5 - turns_saved]


def test_a_fault_depends_on_seed_call_and_attempt_but_not_on_the_order_of_requests():
    def drawn(seed, order):
        faults, call = Faults(seed, RATES), Task(REFUND).calls[-1]
        return {attempt: faults.of_request(call, attempt) for attempt in order(range(500))}

    assert drawn(1, list) == drawn(1, reversed) != drawn(2, list)
    assert set(drawn(1, list).values()) == {None, SLOW, DOWN, DOWN_AFTER, BUSY}
