"""Measure the router, on loopback: python -m tests.benchmarks.routing [shortlist] [speed] [replay] [assistant]"""

import asyncio
import json
import random
import re
import sys
import time
import zlib
from collections import Counter, defaultdict
from statistics import mean, median, quantiles

import yaml

from reach_plugins.router import Router, hiding
from reach_plugins.router.settings import Routing
from reach_plugins.router.toolsets import Toolset
from reach_sidecar.api import Message, ToolSpec
from reach_sidecar.testing import Say, ScriptedModel, Sidecar, Use, a_rig, a_turn
from reach_sidecar.testing.builders import MODEL
from tests.benchmarks.phrasings import DEVELOPMENT, OTHER, PLAIN, TRAPS
from tests.support import trajectories, wire
from tests.support.needs import ROOT, records

DEFAULTS = Routing()
MODEL_SECONDS = 0.5


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def catalogue():
    return {entry["id"]: entry["tool"] for entry in records("routing/catalogue.jsonl.gz")}


def specs(tools):
    functions = [tool["function"] for tool in tools]
    return {f["name"]: ToolSpec(f["name"], f.get("description") or "", f.get("parameters")) for f in functions}


def turn_of(messages, tools):
    turn = a_turn(*(Message(m["role"], m["content"]) for m in messages), lookup=lambda _: (None, {Routing: DEFAULTS}))
    turn.tools = tools
    return turn


def gauge(sidecar, unit):
    return sum(map(float, re.findall(rf"(?m)^reach_router_saved_{unit}{{.*}} (\S+)", sidecar.admin("/metrics"))))


# The shortlist


def shortlists(every=1):
    """Counts by pool and half. The thresholds were chosen on the `development` half alone."""
    tools_by_id, counts = catalogue(), defaultdict(Counter)
    for case in [case for case in records("routing/cases.jsonl.gz") if case["expected"]][::every]:
        tools = [tools_by_id[each] for each in case["tools"]]
        turn = turn_of(case["messages"], specs(tools))
        plan = hiding.plan(turn, DEFAULTS, Toolset(turn), None)
        own = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in plan.offers]
        sent = [tool for tool in tools if tool["function"]["name"] not in plan.unlisted]
        sent += [{"type": "function", "function": function} for function in own]
        for half in ("held out" if zlib.crc32(case["id"].encode()) % 2 else "development", "all"):
            counts[case["pool"], half].update(
                cases=1,
                listed=set(case["expected"]).isdisjoint(plan.unlisted),
                abstained=not plan.unlisted,
                before=len(compact(tools)),
                after=len(compact(sent)),
            )
    return counts


def shortlist():
    for (pool, half), n in sorted(shortlists().items()):
        print(
            f"{pool:6}{half:12}{n['cases']:4} cases, every needed tool listed {n['listed'] / n['cases']:.1%}, "
            f"bytes saved {1 - n['after'] / n['before']:.1%}, kept all {n['abstained'] / n['cases']:.0%}"
        )


async def _speed(count):
    cases = records("routing/cases.jsonl.gz")
    tools = dict(random.Random(0).sample(list(specs(catalogue().values()).items()), count))
    async with a_rig({"router": Router()}, route=MODEL) as rig:
        started, stall = time.perf_counter(), 0
        indexing = asyncio.create_task(rig.chain.edit_request(turn_of(cases[0]["messages"], tools)))
        while not indexing.done():
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            stall = max(stall, time.perf_counter() - before - 0.001)
        indexed, times = time.perf_counter() - started, []
        for turn in (turn_of(case["messages"], tools) for case in cases):
            before = time.perf_counter()
            await rig.chain.edit_request(turn)
            times.append(time.perf_counter() - before)
    print(
        f"{count} tools: indexed in {indexed * 1e3:.0f} ms, the loop waiting at most {stall * 1e3:.1f} ms at a time; "
        f"then a first turn takes {median(times) * 1e3:.2f} ms, p99 {quantiles(times, n=100)[98] * 1e3:.2f} ms"
    )


def speed():
    for count in (100, 1000):
        asyncio.run(_speed(count))


# Recorded conversations


class Replay:
    """One recording with its tools padded to 100. The model is scripted to find a hidden tool the slowest way: it
    lists the names, asks for the definition, and only then makes the recorded call."""

    def __init__(self, conversation, spare):
        self.conversation, self.counts, self.previous = conversation, Counter(), None
        own = {tool["function"]["name"]: tool for tool in conversation["tools"]}
        rng = random.Random(",".join(own))
        others = [tool for name, tool in spare.items() if name not in own]
        self.tools = rng.sample([*own.values(), *rng.sample(others, 100 - len(own))], 100)
        self.offered = set(own)
        self.positions = [at for at, message in enumerate(conversation["messages"]) if message["role"] == "assistant"]

    def turn(self, position, sidecar, upstream):
        messages = self.conversation["messages"]
        self.message = messages[position]
        sent = compact({"model": "m", "tools": self.tools, "messages": messages[:position]})
        upstream.play(self._answer)
        headers = wire.JSON | {"Reach-Session": self.conversation["id"]}
        got = wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", sent, headers).json()["choices"][0]["message"]
        wanted = self._calls(self.message)
        self.counts.update(turns=1, calls=len(wanted), lost=self._calls(got) != wanted, before=len(sent))

    @staticmethod
    def _calls(message):
        functions = [call["function"] for call in message.get("tool_calls") or []]
        return [(function["name"], json.loads(function["arguments"] or "{}")) for function in functions]

    def _answer(self, request):
        body = request.json()
        if before := self.previous:
            grown = body["messages"][: len(before["messages"])] == before["messages"]
            self.counts["changed"] += not (grown and compact(body["tools"]) == compact(before["tools"]))
        self.previous = body
        self.counts.update(rounds=1, after=len(request.body))
        message = self._reply(body)
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if self._calls(message) else "stop"}
        wire.whole({"id": "r", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})(request)

    def _reply(self, body):
        hidden = self.offered - {tool["function"]["name"] for tool in body["tools"]}
        if not (needed := hidden & {name for name, _ in self._calls(self.message)}):
            return self.message

        def call(call_id, name, arguments):
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}

        made = [each for message in body["messages"] for each in self._calls(message)]
        defined = {name for tool, arguments in made if tool == "reach_describe_tools" for name in arguments["names"]}
        if unknown := sorted(needed - defined):
            step = ("reach_describe_tools", {"names": unknown})
            step = step if ("reach_list_tools", {}) in made else ("reach_list_tools", {})
            return {"role": "assistant", "content": None, "tool_calls": [call(f"look{len(made)}", *step)]}
        calls = [
            call(each["id"], "reach_call_tool", {"name": name, "arguments": arguments}) if name in hidden else each
            for each, (name, arguments) in zip(self.message["tool_calls"], self._calls(self.message), strict=True)
        ]
        self.counts["redirected"] += sum(each["function"]["name"] == "reach_call_tool" for each in calls)
        return self.message | {"tool_calls": calls}


def replays(every=1):
    """Counts by source. A third of the way through each conversation the sidecar restarts, and later `keep` changes."""
    spare = {tool["function"]["name"]: tool for tool in catalogue().values()}
    playing = [Replay(conversation, spare) for conversation in trajectories.conversations()[::every]]
    counted = Counter()

    def policy(router):
        # Some recorded calls are invalid, and the recording cannot be asked again.
        return wire.policy(wire.route("model", "llm", upstream.url), plugins={"router": router, "validate": False})

    def play(third):
        for each in playing:
            count = len(each.positions)
            for position in each.positions[count * third // 3 : count * (third + 1) // 3]:
                each.turn(position, sidecar, upstream)

    with wire.Upstream() as upstream, wire.shared_sidecar(policy(True)) as sidecar:
        play(0)
        counted.update(bytes=gauge(sidecar, "bytes"), calls=gauge(sidecar, "calls"))
        sidecar.stop()
        sidecar.start()
        play(1)
        assert sidecar.reload(policy({"keep": 3}))
        play(2)
        counted.update(bytes=gauge(sidecar, "bytes"), calls=gauge(sidecar, "calls"))
    counts = defaultdict(Counter)
    for each in playing:
        for source in (each.conversation["source"], "all"):
            shortened = bool(each.previous) and len(each.previous["tools"]) < 100
            counts[source].update(each.counts, conversations=1, shortlisted=shortened)
    return counts, counted


def replay():
    counts, counted = replays()
    for source, n in sorted(counts.items()):
        print(
            f"{source:20}{n['shortlisted']} of {n['conversations']} shortlisted, {n['turns']} turns, "
            f"{n['rounds'] - n['turns']} extra rounds, {n['calls']} calls, {n['redirected']} of hidden tools, "
            f"{n['lost']} lost, {n['changed']} prefixes changed, "
            f"net bytes saved {n['before'] - n['after']:,} ({1 - n['after'] / n['before']:.1%})"
        )
    print(f"the metrics say {counted['bytes']:,.0f} bytes and {counted['calls']:.0f} model calls")


# The assistant


def assistant_run(requests, latency=0, router=True):
    """For each request: the call made without the model, if any, and the seconds to the first and the last reply."""
    policy = yaml.safe_load((ROOT / "policies" / "assistant.yaml").read_text("utf-8"))
    tools = [
        {"type": "function", "function": {"name": name, "parameters": tool["parameters"]}}
        for name, tool in policy["tools"].items()
    ]

    def script(seen):
        call = seen.last.role == "user" and requests[seen.last.text]
        return Use(*call) if call else Say("Here you are.")

    with ScriptedModel(script, latency=latency) as model:
        policy["routes"][0]["upstream"] = model.url
        with Sidecar(policy if router else wire.policy(wire.route("openai", "llm", model.url))) as sidecar:
            url, outcomes = f"{sidecar.url}/openai{wire.PATHS['chat']}", {}
            for text in requests:
                body = {"model": "m", "tools": tools, "messages": [{"role": "user", "content": text}]}
                asked, started = len(model.seen), time.perf_counter()
                reply = wire.send(url, body)
                first, direct = time.perf_counter() - started, len(model.seen) == asked
                message = reply.json()["choices"][0]["message"]
                if calls := message.get("tool_calls"):
                    body["messages"] += [message, {"role": "tool", "tool_call_id": calls[0]["id"], "content": "ok"}]
                    assert wire.send(url, body).status == 200
                call = wire.calls_in("chat", False, reply.body)[0] if direct else None
                outcomes[text] = call, first, time.perf_counter() - started
    return outcomes


def wrong_routes(requests, outcomes):
    return [text for text, (call, *_) in outcomes.items() if call and call != requests[text]]


def assistant():
    mix = PLAIN | OTHER
    routed, plain = (assistant_run(mix, MODEL_SECONDS, router) for router in (True, False))
    count = sum(call is not None for call, *_ in routed.values())
    print(f"{len(PLAIN)} plain requests and {len(OTHER)} others, a scripted model of {MODEL_SECONDS} s, instant tools")
    print(f"routed without the model: {count} ({count / len(mix):.1%})")
    print(f"plain requests missed: {[text for text in PLAIN if not routed[text][0]]}")
    print(f"wrong routes in the mix: {wrong_routes(mix, routed)}")
    for what, requests in (("look-alikes", TRAPS), ("development requests", DEVELOPMENT)):
        print(f"wrong routes in {len(requests)} {what}: {wrong_routes(requests, assistant_run(requests))}")
    for column, what in ((1, "first reply"), (2, "final words")):
        after, before = (mean(row[column] for row in run.values()) for run in (routed, plain))
        print(f"mean time to the {what}: {before * 1e3:.0f} to {after * 1e3:.0f} ms, {1 - after / before:.1%} less")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shortlist, speed, replay, assistant)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
