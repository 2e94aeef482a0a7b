"""Writes under timeouts, resets, `kill -9`, policy reloads and store outages.

The long form, which prints its figures: TEST_WRITES=10000 pytest -s tests/e2e/test_fault_run.py
TEST_SEED chooses another run.
"""

import os

import pytest

from tests.support.faults import ROWS, FaultRun

WRITES = int(os.environ.get("TEST_WRITES", 500))
SEED = int(os.environ.get("TEST_SEED", 1))


@pytest.mark.timeout(180 + WRITES // 10)
@pytest.mark.parametrize("store", ["sqlite", "valkey"])
async def test_a_write_happens_once_and_on_record_whatever_fails(store, request, tmp_path):
    valkey = request.getfixturevalue("valkey") if store == "valkey" else None
    run = await FaultRun(tmp_path, valkey, seed=SEED, writes=WRITES).run()
    print(f"\n{store}, {run.summary()}")

    findings = run.findings()
    for promise, stories in findings.items():
        print(f"{len(stories)} {promise}:", *stories[:5], sep="\n")
    assert {promise: len(stories) for promise, stories in findings.items()} == {}
    assert not run.crashes, run.crashes[0]

    # Refusing everything would keep every promise above, and so would a run in which nothing was repeated.
    assert all(run.share_done(row) > 0.6 for row in ROWS)
    assert run.share_linked() > 0.6
    assert all(run.replies[seen] for seen in ("gave up", "broken", "replayed", "possible_duplicate", "outcome_unknown"))
