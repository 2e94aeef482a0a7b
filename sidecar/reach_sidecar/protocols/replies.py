"""A refusal as HTTP."""

import math
import re
from dataclasses import replace

from reach_sidecar import jsontext
from reach_sidecar.messages import USED_HEADER, Headers, Result
from reach_sidecar.refusals import Wording

REASON_CHARS = 200


def refusal_reply(result: Result, audit_id: str, wording: Wording, status: int | None = None) -> Result:
    refusal = result.refusal
    assert refusal is not None
    headers = Headers({"Content-Type": "application/json", "Reach-Code": refusal.code})
    if used := result.headers.get(USED_HEADER):
        headers[USED_HEADER] = used
    if refusal.retry_after is None:
        headers["x-should-retry"] = "false"
    else:
        headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after)))
    # Tool code often keeps the status line and drops the body.
    summary = re.sub(r"[^ -~]+", "?", " ".join(f"{refusal.code}: {refusal.message[: 2 * REASON_CHARS]}".split()))
    body = jsontext.dumps(wording.envelope(refusal, audit_id))
    return replace(
        result, status=status or result.status, reason=summary[:REASON_CHARS].strip(), headers=headers, body=body
    )
