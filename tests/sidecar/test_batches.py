import random
from itertools import combinations

import pytest

from reach_sidecar.api import OfferTool, ToolSpec
from reach_sidecar.gateway.serving import MAX_PARALLEL, batches


def offer(name, after=""):
    """A capital letter may run beside others."""
    return OfferTool(ToolSpec(name), parallel=name.isupper(), after=tuple(after))


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([], []),
        ([offer("a"), offer("a"), offer("b")], [[0], [1], [2]]),
        ([offer("A"), offer("B"), offer("c"), offer("A"), offer("A")], [[0, 1], [2], [3, 4]]),
        ([offer("B", "A"), offer("A"), offer("C"), offer("A")], [[1, 2, 3], [0]]),
        ([offer("b", "z"), offer("a")], [[0], [1]]),
        ([offer("a", "b"), offer("b", "a")], [[0], [1]]),
        ([offer("A")] * (MAX_PARALLEL + 1), [[*range(MAX_PARALLEL)], [MAX_PARALLEL]]),
    ],
)
def test_calls_run_in_these_batches(calls, expected):
    assert batches(calls) == expected


def test_any_reply_is_run_whole_and_within_its_rules():
    rng = random.Random(7)
    for _ in range(2000):
        names = rng.sample("abcDEFG", 7)
        tools = [offer(name, [other for other in names[:at] if rng.random() < 0.2]) for at, name in enumerate(names)]
        calls = rng.choices(tools, k=rng.randrange(25))
        found = batches(calls)
        when = {at: number for number, batch in enumerate(found) for at in batch}
        assert sorted(at for batch in found for at in batch) == [*range(len(calls))]
        assert all(len(batch) == 1 or all(calls[at].parallel for at in batch) for batch in found)
        for (early, first), (late, second) in combinations(enumerate(calls), 2):
            if second.tool.name in first.after:
                assert when[late] < when[early]
            elif first.tool.name in second.after:
                assert when[early] < when[late]
            elif not first.after:
                assert when[early] <= when[late]
