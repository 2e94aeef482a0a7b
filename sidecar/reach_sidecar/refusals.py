"""Refusal codes, their fixed sentences, and the one body that carries them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from reach_sidecar import jsontext

Language = Literal["en", "zh"]


class Meaning(NamedTuple):
    status: int
    en: str
    zh: str


CODES = {
    "invalid_arguments": Meaning(
        422,
        "I couldn't do that because some details were missing or not valid.",
        "部分信息缺失或无效，操作未执行。",
    ),
    "idempotency_conflict": Meaning(
        422,
        "That request conflicts with an earlier one, so it was not sent.",
        "该请求与之前的请求冲突，因此未发送。",
    ),
    "forbidden": Meaning(403, "I'm not permitted to do that.", "我没有执行该操作的权限。"),
    "denied": Meaning(403, "That action was declined, so it was not carried out.", "该操作已被拒绝，未执行。"),
    "unmatched": Meaning(403, "I'm not permitted to reach that service.", "我没有访问该服务的权限。"),
    "pending_confirm": Meaning(
        428,
        "That action needs confirmation and has not been carried out yet.",
        "该操作需要确认，目前尚未执行。",
    ),
    "possible_duplicate": Meaning(
        409,
        "That may already have been done, so it was not sent again.",
        "该操作可能已经执行，因此没有再次发送。",
    ),
    "too_large": Meaning(413, "That was too large to process.", "内容过大，无法处理。"),
    "rate_limited": Meaning(
        429,
        "That service is receiving too many requests. Please try again shortly.",
        "该服务当前请求过多，请稍后再试。",
    ),
    "budget_exceeded": Meaning(
        429,
        "I've reached the limit for this conversation and have to stop here.",
        "本次对话已达到使用上限，我只能到此为止。",
    ),
    "unavailable": Meaning(
        503,
        "That service is unavailable at the moment, so nothing was sent.",
        "该服务暂时不可用，请求未发送。",
    ),
    "timeout": Meaning(504, "That service did not answer in time.", "该服务未能及时响应。"),
    "outcome_unknown": Meaning(
        504,
        "The request was sent, but I can't tell whether it went through. Please check before trying again.",
        "请求已发出，但无法确认是否成功。请先核实，再决定是否重试。",
    ),
    "tool_failed": Meaning(424, "That service reported an error.", "该服务返回了错误。"),
    "upstream_failed": Meaning(502, "I couldn't get an answer from that service.", "未能从该服务获得响应。"),
}


class Refusal(msgspec.Struct, frozen=True):
    """`message` is for the model and may quote values. `reason` goes to the audit and must not.

    `retry_after` is given only when waiting helps. `say` is for the end user, in place of the code's sentence.
    """

    code: str
    message: str
    reason: str | None = None
    data: Any = None
    retry_after: float | None = None
    say: str | None = None

    def __post_init__(self) -> None:
        if self.code not in CODES:
            raise ValueError(f"{self.code!r} is not a refusal code; use one of {', '.join(CODES)}")


def success(data: Any) -> dict[str, Any]:
    return {"status": "success", "data": data, "error": None}


class Wording:
    """How one policy words its refusals."""

    def __init__(self, language: Language = "en", say: Mapping[str, str] | None = None) -> None:
        self.language = language
        self._sentences = {code: str(getattr(meaning, language)) for code, meaning in CODES.items()} | dict(say or {})

    def say(self, refusal: Refusal) -> str:
        return refusal.say or self._sentences[refusal.code]

    def for_model(self, refusal: Refusal, audit_id: str) -> str:
        return jsontext.dumps(self.envelope(refusal, audit_id)).decode()

    def envelope(self, refusal: Refusal, audit_id: str) -> dict[str, Any]:
        return {
            "status": "pending_confirm" if refusal.code == "pending_confirm" else "error",
            "data": refusal.data,
            "error": {"code": refusal.code, "id": audit_id, "message": refusal.message, "say": self.say(refusal)},
        }
