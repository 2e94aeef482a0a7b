"""An audit line in plain words."""

from reach_sidecar import jsontext
from reach_sidecar.reports.story import Line

_TURNS = {
    "ok": "It got the model's reply",
    "replaced": "It got a fixed text in place of the model's calls",
    "answered": "The sidecar answered in the model's place",
    "error": "The request failed",
    "abandoned": "It left before the reply",
}
_CALLS = {
    "passed": "It passed every check and went to the agent",
    "mended": "It was mended and went to the agent",
    "reasked": "It was stopped, and the model was asked again",
    "not_run": "It was not run, because of another call in the same reply",
    "refused": "It was refused",
    "held": "It was held for a person",
    "served": "The sidecar carried it out and gave the model the result",
    "passed_invalid": "It was not valid, but went to the agent as it was",
}
_RESULTS = {
    "ok": "succeeded",
    "error": "failed",
    "unknown": "has an unknown outcome",
    "refused": "was refused",
    "held": "was held for a person",
    "replayed": "was not sent again, and got the first result",
    "cached": "was answered from the cache",
    "abandoned": "was dropped, because its caller left",
}
_VERDICTS = {
    "mended": "mended {tool}",
    "repeat": "kept {tool} from being sent twice",
    "passed_invalid": "let {tool} go, though it was not valid",
    "refused": "refused {tool}",
    "held": "held {tool} for a person",
    "cached": "answered {tool} from the cache",
}
_APPROVALS = {"spent": "used up by this call", "unannounced": "not announced, because the webhook failed"}


def sentence(line: Line) -> str:
    cause = ": ".join(filter(None, (None if line.code == line.status else line.code, line.reason)))
    text = _what(line) + (f" ({cause})." if cause else ".")
    if line.event in ("result", "late"):
        text += _link(line)
    if line.params and line.event in ("call", "result"):
        text += f" Listed arguments: {jsontext.dumps(line.params).decode()}."
    return text


def _what(line: Line) -> str:
    tool, status, detail = line.tool_name or "the request", line.status, line.detail
    by = f" by {detail('by')}" if detail("by") else ""
    who = f"In shadow, {line.plugin or 'the policy'} would have" if line.shadow else "The sidecar"
    match line.event:
        case "turn":
            tokens = f"{detail('input_tokens')} tokens in and {detail('output_tokens')} out"
            asked = f"The agent asked {detail('model') or 'the model'} on route {line.route}"
            return f"{asked}. {_TURNS.get(status, status)} ({_effort(line, 'round')}, {tokens})"
        case "call":
            asked = (
                f"In round {line.attempt} the model asked for {tool}" if line.attempt else f"A rule asked for {tool}"
            )
            return f"{asked}. {_CALLS.get(status, status)}"
        case "verdict":
            first = f", as a repeat of #{detail('first_id')}" if detail("first_id") else ""
            return f"{who} {_VERDICTS.get(status, 'judged {tool}').format(tool=tool)}{first}"
        case "attempt" if status == "sending":
            return f"Attempt {line.attempt} of {tool} was recorded, then sent on route {line.route}"
        case "attempt":
            return f"Attempt {line.attempt} of {tool} failed. {who} tried again"
        case "result" if line.shadow:
            return f"{who} refused {tool}"
        case "result" | "late":
            subject = f"Step {tool} of #{detail('parent_id')}" if detail("parent_id") else f"The request for {tool}"
            subject = subject if line.tool_name else f"A request on route {line.route}"
            subject = f"After its timeout, {tool}" if line.event == "late" else subject
            answer = f", with HTTP {detail('http_status')}" if line.attempt and not line.code else ""
            return f"{subject} {_RESULTS.get(status, status)}{answer}" + (
                f", after {_effort(line, 'attempt')}" if line.attempt else ""
            )
        case "approval":
            return f"Approval #{detail('approval_id') or line.id} for {tool} was {_APPROVALS.get(status, status)}" + (
                by if status in ("approved", "denied") else ""
            )
        case "write" if status == "settled":
            return f"The unknown write {tool} was settled as {detail('outcome')}{by}"
        case "write":
            return f"The unknown write {tool} {status} with nobody settling it"
        case "change":
            changed = (line.before_after or {}).get("changed")
            fields = "cannot be told" if changed is None else f"is: {', '.join(map(str, changed)) or 'nothing'}"
            return f"What {tool} changed {fields}"
        case "edit":
            return f"{who} made the edit {status}" + (f" for {tool}" if line.tool_name else "")
        case "plugin":
            return f"The plugin {line.plugin} failed"
        case "pairing":
            return f"The request's tool results do not pair with their calls: they are {status}"
        case "job" | "callback":
            return f"The {line.event} of {tool}: {status}"
    return f"{line.event.capitalize()}: {status}"


def _effort(line: Line, unit: str) -> str:
    return f"{line.attempt or 0} {unit}{'' if line.attempt == 1 else 's'} in {line.duration_ms or 0:,.0f} ms"


def _link(line: Line) -> str:
    kind, _, why = str(line.detail("link") or "").partition(": ")
    if not kind or line.event == "late":
        return ""
    if kind == "none":
        return f" It was not linked to a model's call: {why}."
    doubt = f", but not for certain: {why}" if why else ""
    return f" It was linked to the model's call #{line.detail('link_id')}{doubt}."
