"""A figure counts only if the sidecar did the work, which its audit shows."""

import json
from contextlib import contextmanager

from reach_sidecar.testing.process import eventually

TURN = ({"event": "turn", "status": "ok"},)
PROPOSAL = (*TURN, {"event": "call", "status": "passed"})


def result(tool, status="ok", **fields):
    return ({"event": "result", "status": status, "tool_name": tool, **fields},)


def require(holds, complaint):
    if not holds:
        raise RuntimeError(complaint)


@contextmanager
def audited(proxy, wanted):
    """The block must leave a line with each of these sets of fields and details, and no plugin may fail in it."""
    if not proxy.audit:
        yield
        return

    def lines():
        with proxy.audit.open("rb") as file:
            file.seek(start)
            return [line | (line["details"] or {}) for line in map(json.loads, file.read().split(b"\n")[:-1])]

    def missing():
        found = lines()
        return [fields for fields in wanted if not any(fields.items() <= line.items() for line in found)]

    start = proxy.audit.stat().st_size
    yield
    require(eventually(lambda: not missing(), 5), f"the audit lacks {missing()}; it ends with {lines()[-3:]}")
    failed = [line for line in lines() if line["event"] in ("plugin", "uninspected")]
    require(not failed, f"the sidecar left work undone: {failed[:1]}")
