"""The default chain on each path, with ever-new conversations and ids.

Each table changes one thing from the first: base URL, Chat Completions, SQLite.
"""

from contextlib import ExitStack, contextmanager

from tests.support import trajectories, wire
from tests.support.valkey import ValkeyServer

from . import driver, policies, proof, scripts, table, ways
from .payloads import FRESH, dump
from .processes import LOAD_CPU, pinned
from .proxies import mitmproxy, sidecar
from .scripts import Script, Step
from .upstreams import scripted

SECONDS = 0.5
TURNS, READ, DOOR = "two turns, chat, whole", "HTTP read", "HTTP door to a read"
RECORDED = "recorded conversations"


def workloads():
    dialects = {
        f"two turns, {dialect}, {'streamed' if stream else 'whole'}": scripts.conversation(dialect, stream)
        for dialect in wire.PATHS
        for stream in (False, True)
    }
    return dialects | {
        READ: scripts.read(),
        "HTTP write with a key": scripts.write(**{"Idempotency-Key": FRESH}),
        "a turn and its linked HTTP write": scripts.linked("create_ticket", scripts.write()),
        "MCP read": scripts.mcp_read(),
        "MCP write": scripts.mcp_write(),
        "a turn and its linked MCP write": scripts.linked("create_issue", scripts.mcp_write()),
        DOOR: scripts.door(),
    }


@contextmanager
def by_base_url(folder):
    with (
        scripted(folder / "upstream") as upstream,
        sidecar(policies.default(upstream.urls), folder / "reach") as ours,
        mitmproxy(upstream.urls, folder / "mitmproxy") as theirs,
    ):
        yield upstream, {"reach": ours, "mitmproxy": theirs}


@contextmanager
def on_valkey(folder):
    """Valkey shares the load's core, and its own CPU is not counted."""
    with ExitStack() as stack:
        with pinned(LOAD_CPU):
            store = stack.enter_context(ValkeyServer())
        upstream = stack.enter_context(scripted(folder / "upstream"))
        policy = policies.default(upstream.urls)
        yield upstream, {"reach": stack.enter_context(sidecar(policy, folder / "valkey", args=["--store", store.url]))}


def recorded(conversation):
    """A step for each reply, with the recorded history before it. The first user message makes each play new."""
    messages, steps = [dict(message) for message in conversation["messages"]], []
    next(message for message in messages if message["role"] == "user")["content"] += f" {FRESH}"
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            request = {"model": conversation["model"], "tools": conversation["tools"], "messages": messages[:position]}
            reply = trajectories._as_completion(message, f"chatcmpl-{position}-{FRESH}")
            steps.append(Step("model", wire.PATHS["chat"], dump(request), reply))
    return Script(steps, proof.TURN * len(steps))


def replay(folder, options):
    """Each round has its own share of the conversations, so that every turn is sent once."""
    found = trajectories.conversations()
    with by_base_url(folder) as (upstream, proxies):
        taught = [upstream.teach(recorded(each)) for each in found]
        for proxy in proxies.values():
            driver.check(proxy, taught[0])
        shares = {name: (taught[at :: options.rounds] for at in range(options.rounds)) for name in proxies}

        def measure(name):
            plays = [(script.steps, driver.new_nonce()) for script in next(shares[name])]
            return driver.cpu_per_request(proxies[name], plays, taught[0].steps[0])

        runs = table.in_turns(measure, proxies, options.rounds)
    sizes = [len(step.body) for script in taught for step in script.steps]
    table.heading(f"{RECORDED}: CPU microseconds per turn", "reach", "mitmproxy", "share")
    return table.compared(
        f"{len(taught)}, with {len(sizes):,} turns of {sum(sizes) / len(sizes) / 1000:.0f} kB on average", runs
    )


def run(folder, options):
    everything = workloads()
    stored = [TURNS, READ, *(label for label in everything if "write" in label)]
    for title, setting, labels in [
        ("base URL", by_base_url, everything),
        ("proxy with TLS", ways.by_proxy, [TURNS, READ]),
        ("transparent with TLS", ways.transparent, [TURNS, READ]),
        ("Valkey", on_valkey, stored),
    ]:
        if not (labels := [label for label in labels if options.rows in f"{title} {label}"]):
            continue
        table.heading(f"{title}: CPU microseconds per request", "reach", "mitmproxy", "share")
        with table.skippable(title), setting(folder) as (upstream, proxies):
            for label in labels:
                script = upstream.teach(everything[label])
                entries = {name: (proxies[name], script) for name in (["reach"] if label == DOOR else proxies)}
                yield table.compared(label, driver.contest(entries, options, SECONDS))
    if options.rows in RECORDED:
        with table.skippable(RECORDED):
            yield replay(folder, options)
