"""An agent that speaks Chat Completions."""

import re
from typing import Any

from reach_plugins.handoff.message import Message, answered, parts_in, unusable
from reach_sidecar.api import USED_HEADER, Result, write_numbers

FORMAT = (
    "You are handed work as JSON. input_summary is the task, result is what there is so far, and open_questions is "
    "what is still to be settled. Reply with only a JSON object with the same three keys: input_summary (the task "
    "in a sentence), result (your whole answer, as text) and open_questions (a list of texts, which may be empty)."
)
# Servers with no parser for a model's reasoning leave it at the start of the text.
_REASONING = re.compile(r"\A\s*<(think|thinking|reasoning)>.*?(</\1>\s*|\Z)", re.DOTALL)
_UNFINISHED = {"length": "it was cut off at its token limit", "content_filter": "a content filter stopped it"}


def path_below(upstream: str) -> str:
    return "/chat/completions" if re.search(r"[^/]/v\d+$", upstream) else "/v1/chat/completions"


def request(model: str, instructions: str, text: str) -> dict[str, Any]:
    system = f"{instructions.strip()}\n\n{FORMAT}".lstrip()
    return {"model": model, "messages": [{"role": "system", "content": system}, {"role": "user", "content": text}]}


def read(reply: Result, sent: Message, max_chars: int) -> Result:
    body = reply.value()
    result = _answer(body, reply.headers.get("Reach-Code"), sent, max_chars)
    match body:
        case {"usage": {"prompt_tokens": int(read), "completion_tokens": int(written)}} if _sane(read, written):
            result.headers[USED_HEADER] = write_numbers({"tokens": read + written, "output_tokens": written})
        case {"usage": {"total_tokens": int(total)}} if _sane(total):
            result.headers[USED_HEADER] = write_numbers({"tokens": total})
    return result


def _sane(*counts: int) -> bool:
    return any(counts) and all(0 <= count < 10**12 for count in counts)


def _answer(body: Any, code: str | None, sent: Message, max_chars: int) -> Result:
    # Another sidecar puts a fixed sentence in the model's place.
    if code == "budget_exceeded":
        return unusable("its sidecar stopped it at a cap", code)
    if code not in (None, "answered"):
        return unusable("its sidecar refused the request")
    match body:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            text, ending = _REASONING.sub("", _words(message.get("content"))), str(choice.get("finish_reason"))
        case _:
            return unusable("it is not a chat completion")
    if ending in _UNFINISHED:
        return unusable(_UNFINISHED[ending])
    if message.get("refusal"):
        return unusable("it declines the work")
    # Words before a call that nobody will run, such as "Let me look", are no answer.
    if (ending == "tool_calls" and not parts_in(text)) or (message.get("tool_calls") and not text.strip()):
        return unusable("it asks for a tool call, and a hand-off runs none")
    return answered(text, sent, max_chars)


def _words(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_words(p.get("text")) for p in content if isinstance(p, dict) and p.get("type") == "text")
    return content if isinstance(content, str) else ""
