"""A figure counts only if the sidecar did the work, which its audit shows."""

import json
import os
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
    """Yields the headers by which the block's requests are found in the audit.

    They must leave a line with each `wanted` set of fields and details, keep to one session, and make no plugin fail.
    """
    if not proxy.audit:
        yield {}
        return
    start, trace = proxy.audit.stat().st_size, os.urandom(16).hex()
    yield {"traceparent": f"00-{trace}-{trace[:16]}-01"}

    def lines():
        with proxy.audit.open("rb") as file:
            file.seek(start)
            own = [json.loads(line) for line in file.read().split(b"\n")[:-1] if trace.encode() in line]
        return [line | (line["details"] or {}) for line in own]

    def missing():
        found = lines()
        for fields in wanted:
            if not (line := next((line for line in found if fields.items() <= line.items()), None)):
                return fields
            found.remove(line)
        return None

    require(eventually(lambda: not missing(), 5), f"the audit lacks {missing()}; it ends with {lines()[-3:]}")
    failed = [line for line in lines() if line["event"] in ("plugin", "uninspected")]
    require(not failed, f"the sidecar left work undone: {failed[:1]}")
    sessions = {line["session_id"] for line in lines() if line["event"] == "turn"}
    require(len(sessions) <= 1, "the turns of one conversation were taken for several")
