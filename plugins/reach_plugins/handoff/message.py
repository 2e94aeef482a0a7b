"""The three-part message: all that crosses a hand-off, in either direction."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from reach_sidecar.api import Refusal, Result, Unreadable, jsontext

MAX_QUESTIONS = 100
_FENCE = re.compile(r"```[A-Za-z]*+(.*)```", re.DOTALL)


class Message(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    input_summary: Annotated[str, Meta(pattern=r"\S")]
    result: str = ""
    open_questions: list[str] = []

    def excess(self, max_chars: int) -> str | None:
        """Which part is too large, if any is."""
        if len(self.open_questions) > MAX_QUESTIONS:
            return f"open_questions has {len(self.open_questions)} items, and the limit is {MAX_QUESTIONS}"
        sizes = len(self.input_summary), len(self.result), sum(map(len, self.open_questions))
        over = [(part, size) for part, size in zip(PARTS, sizes, strict=True) if size > max_chars]
        return "{} has {} characters, and the limit is {}".format(*over[0], max_chars) if over else None

    @property
    def given(self) -> dict[str, Any]:
        return {part: value for part, value in msgspec.structs.asdict(self).items() if value}


PARTS = Message.__struct_fields__


def schema(max_chars: int) -> dict[str, Any]:
    text = {"type": "string", "maxLength": max_chars}
    task = "The task, with every fact that is needed for it. The other agent sees nothing of this conversation."
    questions = {"type": "array", "items": text, "maxItems": MAX_QUESTIONS}
    properties = {
        "input_summary": text | {"minLength": 1, "description": task},
        "result": text | {"description": "What has been found or done so far."},
        "open_questions": questions | {"description": "What is still to be settled."},
    }
    return {"type": "object", "properties": properties, "required": ["input_summary"], "additionalProperties": False}


def parts_in(answer: Any) -> dict[str, Any] | None:
    """An answer's parts, if it is a three-part message: as a value, or as JSON text that may be in a code fence."""
    if isinstance(answer, str):
        fenced = _FENCE.fullmatch(answer.strip())
        try:
            answer = jsontext.loads(fenced[1] if fenced else answer)
        except Unreadable:
            return None
    return answer if isinstance(answer, dict) and ("result" in answer or answer.keys() <= {*PARTS}) else None


def answered(answer: Any, sent: Message, max_chars: int) -> Result:
    """The result of a hand-off whose agent gave this answer."""
    parts = {"result": answer} if (found := parts_in(answer)) is None else found
    summary, result, questions = map(parts.get, PARTS)
    questions = filter(None, map(_text, questions if isinstance(questions, list) else [questions]))
    message = Message(_text(summary) or sent.input_summary, _text(result), list(questions))
    if not (message.result or message.open_questions):
        return unusable("it is empty")
    if excess := message.excess(max_chars):
        return unusable(f"its {excess}", "too_large")
    return Result.of(msgspec.structs.asdict(message))


def unusable(why: str, code: str = "tool_failed") -> Result:
    reason = f"the other agent's reply cannot be used: {why}"
    return failure(Refusal(code, f"The work was handed over, and may have been acted on, but {reason}.", reason))


def failure(refusal: Refusal) -> Result:
    result = Result.refusing(refusal, delivery="answered")
    # A repeat of a write gets the stored body, and no refusal.
    result.body = jsontext.dumps({"message": refusal.message})
    return result


def _text(value: Any) -> str:
    text = "" if value is None else jsontext.as_text(value)
    return text if text.strip() else ""
