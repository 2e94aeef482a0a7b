"""What trimming keeps and saves on recorded conversations. Run as `python -m tests.benchmarks.trimming`.

A value is *needed* if a call used it and only an earlier tool result held it, and *lost* if a plain cut at the limit
hides it. The halves are alternate conversations; the first was looked at while the plugin was written.
"""

import json
import time
from collections import Counter

from reach_plugins.trim import marks, reading
from reach_plugins.trim.account import TOOL_BYTES
from reach_plugins.trim.shaping import DEFAULT_CHARS, Shape, trim
from tests.support.trajectories import conversations

SHORTEST_VALUE = 3


def leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def used_by(message):
    for call in message.get("tool_calls") or []:
        try:
            yield from (
                leaf for leaf in leaves(json.loads(call["function"]["arguments"])) if len(leaf) >= SHORTEST_VALUE
            )
        except ValueError:
            continue


def size(value):
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def measure(conversation, shape):
    """A needed value that is out of view costs one more round, and a page that stays in the prompt from then on."""
    counts, used = Counter(), set()
    said, plain, shown, results = "", "", "", []
    whole = size(conversation["tools"])
    trimmed = whole + TOOL_BYTES
    for message in conversation["messages"]:
        text = message["content"] or ""
        if message["role"] == "assistant":
            for value in dict.fromkeys(value for value in used_by(message) if value not in used):
                used.add(value)
                source = next((result for result in reversed(results) if value in result), None)
                if source is None or value in said:
                    continue
                counts["lost by a plain cut"] += value not in plain
                counts["of those, in view"] += value not in plain and value in shown
                counts["hidden, though a plain cut shows it"] += value in plain and value not in shown
                if value not in shown:
                    page = reading.read(
                        source, reading.Query(marks.ref_of(source), find=value[:200], length=reading.PAGE)
                    )
                    counts["extra rounds"] += 1
                    counts["bytes trimmed"] += trimmed
                    shown, trimmed = shown + page, trimmed + size(page)
            counts["bytes whole"] += whole
            counts["bytes trimmed"] += trimmed
        cut = trim(text, shape) if message["role"] == "tool" else text
        whole, trimmed = whole + size(message), trimmed + size(message) - size(text) + size(cut)
        if message["role"] == "tool":
            counts["results over the limit"] += len(text) > DEFAULT_CHARS
            results.append(text)
            plain, shown = f"{plain}\n{text[:DEFAULT_CHARS]}", f"{shown}\n{cut}"
        elif message["role"] != "assistant":
            said += f"\n{text}"
    return counts


def total(recordings, shape):
    counts = Counter()
    for conversation in recordings:
        counts.update(measure(conversation, shape))
    return counts


def saved(counts):
    return f"{1 - counts['bytes trimmed'] / counts['bytes whole']:.1%}"


def main():
    everything = conversations()
    for name, half in ("first half", everything[::2]), ("second half", everything[1::2]):
        counts = total(half, Shape())
        print(f"{name}, {len(half)} conversations")
        for what, count in counts.items():
            print(f"  {what}: {count}")
        print(f"  net bytes saved: {saved(counts)}; with compact: {saved(total(half, Shape(compact=True)))}")
        live = [each for each in half if each["source"] == "livemcpbench"]
        print(f"  net bytes saved on live MCP servers alone: {saved(total(live, Shape()))}")
    for count in (100, 10_000, 100_000):
        text = json.dumps([{"id": f"order-{at}", "total": at / 4, "note": "on its way " * 5} for at in range(count)])
        started = time.process_time()
        trim(text, Shape())
        print(f"{len(text):,} characters of JSON: {(time.process_time() - started) * 1000:.0f} ms of CPU")


if __name__ == "__main__":
    main()
