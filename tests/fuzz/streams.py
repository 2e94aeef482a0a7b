"""Stream assembly. Two bytes choose a scripted stream and a verdict, and the rest edits its events.

What the agent gets is put together by the provider's own SDK.
"""

import json
import warnings
from contextlib import suppress

from anthropic.lib.streaming._messages import accumulate_event
from openai import omit
from openai._models import construct_type
from openai._streaming import SSEDecoder
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols import models, sse
from reach_sidecar.protocols.values import mapping, string
from reach_sidecar.testing import Say, Use
from reach_sidecar.testing.dialects import Answer, Anthropic, Chat, Responses
from tests.fuzz.mutations import mutated

SCALARS = [None, 0, 1, 2, -1, True, 1.0, "", "0", "x", "pay", "{}", '{"n": 9}', "}", [], {}, {"n": 9}]
SCALARS += ["tool_use", "text", "function_call", "function", "custom", "message", "stop"]
KEYS = ["index", "id", "type", "name", "arguments", "input", "function", "custom", "output_index", "error", "message"]
WORDS = ["\0\0\0\0"]
REPLIES = [[Use("pay", {"n": 1})], [Say("Hi"), Use("pay", {"n": 123}), Use("get", {"m": 2})], [Say("Hi")]]


def chat_calls(events):
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(construct_type(type_=ChatCompletionChunk, value=event))
    for choice in state.current_completion_snapshot.choices:
        yield from ((call.function.name, call.function.arguments) for call in choice.message.tool_calls or ())


def anthropic_calls(events):
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    yield from ((block.name, json.dumps(block.input)) for block in message.content if block.type == "tool_use")


def responses_calls(events):
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        for told in state.handle_event(construct_type(type_=ResponseStreamEvent, value=event)):
            done = [told.item] if told.type == "response.output_item.done" else []
            items = told.response.output if told.type == "response.completed" else done
            yield from ((item.name, item.arguments) for item in items if item.type == "function_call")


def values_in(stream):
    events = SSEDecoder().iter_bytes(iter([stream]))
    return [json.loads(event.data) for event in events if event.data != "[DONE]"]


def scripted(writer, parts):
    answer = Answer(parts, None, 1, 1)
    return values_in("".join(writer.stream(writer.write({"store": False}, answer), answer)).encode())


DIALECTS = [(models.CHAT, Chat, chat_calls), (models.ANTHROPIC, Anthropic, anthropic_calls)]
DIALECTS += [(models.RESPONSES, Responses, responses_calls)]
SCRIPTS = [(ours, sdk, scripted(writer(), parts)) for ours, writer, sdk in DIALECTS for parts in REPLIES]
SEEDS = [
    bytes([at, verdict]) + edit for at in range(len(SCRIPTS)) for verdict in range(3) for edit in (b"", b"\0\1\3\0")
]


def runnable(calls):
    """An agent can do nothing with a call that has no name, or whose arguments are not an object."""
    found = set()
    for name, arguments in calls:
        with suppress(ValueError, TypeError):
            if name and isinstance(name, str) and isinstance(value := json.loads(arguments or "{}"), dict):
                found.add((name, json.dumps(value, sort_keys=True)))
    return found


def assembled(sdk, stream):
    calls = []
    # An SDK that raises gives its agent no more calls.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        calls.extend(sdk(values_in(stream)))
    return runnable(calls)


def check(data):
    if len(data) < 2:
        return
    (dialect, sdk, script), verdict = SCRIPTS[data[0] % len(SCRIPTS)], data[1] % 3
    values = mutated(script, data[2:], SCALARS, KEYS)
    if not isinstance(values, list):
        return
    stream, events, early = (
        dialect.stream(),
        [sse.event(value, string(mapping(value).get("type"))) for value in values],
        b"",
    )
    try:
        for event in events:
            early += stream.take(event)
        reply = stream.reply()
        reply.changed |= reply.ambiguous
    except Unreadable:
        reply = None
    assert not assembled(sdk, early), f"a call went out before it was judged: {early}"
    if reply is None:
        return
    if verdict == 1 and reply.calls:
        reply.set_call(0, None, {"mended": True})
    elif verdict == 2 and reply.calls:
        reply.replace_calls("No.")
    judged = runnable((call.name, call.arguments) for call in reply.calls)
    sent = early + stream.release(reply)
    assert reply.changed or sent == b"".join(events)
    # Anthropic's SDK completes cut-off JSON. Such a call was judged, as one whose arguments cannot be read.
    unread = {call.name for call in reply.calls if not runnable([(call.name, call.arguments)])}
    got = {call for call in assembled(sdk, sent) if call in judged or call[0] not in unread}
    assert got <= judged, f"judged {judged}, but the SDK has {got}: {sent}"
    if not data[2:]:
        assert got == judged
