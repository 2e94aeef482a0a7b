"""Finds a rule under which a healthy service would open its breaker."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from reach_sidecar import api

# What a service that is well answers, in the usual shapes: success, plain refusals, and "not found" inside a 200.
_DONE = {"ok": True, "success": True, "isError": False, "status": "ok", "code": 0, "errcode": 0, "data": {"id": 1}}
_NOT_FOUND = {"ok": False, "success": False, "isError": True, "status": "error", "code": 404, "errcode": 404}
_ERROR = {"code": 404, "message": "not found"}
_HEALTHY: list[tuple[int, dict[str, Any]]] = [
    *((status, _DONE) for status in (200, 201, 202, 204)),
    *(
        (status, _NOT_FOUND | {"error": error, "errors": [_ERROR]})
        for status in (404, 400, 401, 402, 403, 405, 409, 410, 412, 422, 200)
        for error in ("not_found", _ERROR)
    ),
]


def findings(retryable: api.Expression) -> Iterator[api.Finding]:
    if answer := _miscounted(retryable):
        en, zh = ("a success", "成功的响应") if answer[1] is _DONE else ("a business error", "业务错误")
        yield api.Finding(
            "breaker-business-errors",
            f"outcome.retryable holds for {en} (HTTP {answer[0]}), which then counts toward opening the breaker; "
            "keep it to signs that the service is in trouble, and put business errors under outcome.refused",
            f"outcome.retryable 对{zh}（HTTP {answer[0]}）也成立，熔断器会把它计为故障；"
            "请只用它表示服务故障，业务错误写在 outcome.refused 中",
            about="outcome",
        )


def _miscounted(retryable: api.Expression) -> tuple[int, dict[str, Any]] | None:
    """An answer of a healthy service that the rule takes for trouble."""
    headers = {"content-type": "application/json"}
    for status, body in _HEALTHY:
        with suppress(api.ExpressionError):
            if retryable.holds({"status": status, "headers": headers, "body": body, "args": {}}):
                return status, body
    return None
