"""Ten times the size, and what a 10 MB request does to other streams."""

from contextlib import ExitStack
from functools import partial

from reach_sidecar.testing import Say

from . import driver, policies, proof, scripts, stalls, table
from .payloads import FRESH
from .proxies import sidecar
from .scripts import Script
from .upstreams import scripted

# About ten: a cost that is all linear measures a little over or under.
MAX_RATIO = 12
SECONDS = 0.3
# A large request takes so long that 32 at once would outlast a round many times over.
CONNECTIONS = 4
CHAINS = {"default": policies.default, "all on": policies.all_on}
SESSIONS = 1000


def history(policy, count):
    """A conversation that is met with this history, and then goes on for three turns."""
    messages, steps = [*scripts.opening(), *scripts.rounds(count // 2, 300)], []
    for number in range(4):
        reply = Say(f"Answer {number} {FRESH}")
        steps += scripts.turn(reply, messages=messages).steps
        messages = [*messages, {"role": "assistant", "content": reply.text}, {"role": "user", "content": "Go on."}]
    return Script(steps, proof.TURN * len(steps))


def tools(policy, count, fresh=False):
    return scripts.turn(tools=scripts.tools(count, fresh))


def routes(policy, count):
    """The others come first, on the same host."""
    api = next(route for route in policy["routes"] if route["name"] == "api")
    others = [api | {"name": f"api{number}", "upstream": f"{api['upstream']}{number}"} for number in range(count)]
    policy["routes"] = others + policy["routes"]
    return scripts.read()


def declared(policy, count, script):
    """The others come first, on the same route."""
    others = {f"get_{n}": {"route": "api", "http": f"GET /v1/{{shop}}/things{n}/{{id}}"} for n in range(count)}
    policy["tools"] = others | policy["tools"]
    return script()


# Each takes a policy, which it may add to, and a size, and gives the script.
GROWTHS = {
    "messages of history": (history, 100),
    "tools": (tools, 50),
    "tools, ever new": (partial(tools, fresh=True), 50),
    "routes, T": (routes, 100),
    "declared tools, S": (partial(declared, script=scripts.turn), 100),
    "declared tools, T": (partial(declared, script=scripts.read), 100),
}


def grown(stack, upstream, folder, chain, grow, size):
    policy = chain(upstream.urls)
    script = upstream.teach(grow(policy, size))
    return stack.enter_context(sidecar(policy, folder, env=policies.ENV)), script


def sessions(entries, options):
    """The second turns of conversations that are spread evenly over so many open ones."""
    waiting = {}
    for size, (proxy, script) in entries.items():
        driver.check(proxy, script)
        nonces = [driver.new_nonce() for _ in range(size)]
        driver.play(proxy, [(script.steps[:1], nonce) for nonce in nonces])
        sample = nonces[:: size // SESSIONS]
        waiting[size] = iter([sample[at :: options.rounds] for at in range(options.rounds)])

    def measure(size):
        proxy, script = entries[size]
        return driver.cpu_per_request(
            proxy, [(script.steps[1:], nonce) for nonce in next(waiting[size])], script.steps[0]
        )

    return table.in_turns(measure, entries, options.rounds)


def run(folder, options):
    growths = GROWTHS | {"open sessions": (lambda *_: scripts.conversation(), SESSIONS)}
    contest = partial(driver.contest, seconds=SECONDS, connections=CONNECTIONS)
    with scripted(folder / "upstream") as upstream:
        table.heading("CPU microseconds per request", "ten times", "once", "ratio")
        for name, chain in CHAINS.items():
            for about, (grow, size) in growths.items():
                if options.rows not in (label := f"{name}: {size:,} {about}"):
                    continue
                with ExitStack() as stack:
                    entries = {
                        each: grown(stack, upstream, folder / f"{label} {each}", chain, grow, each)
                        for each in (size, size * 10)
                    }
                    runs = (contest if about in GROWTHS else sessions)(entries, options)
                yield table.compared(label, runs, size * 10, size, MAX_RATIO)
        yield from stalls.run(folder, upstream, CHAINS, options)
