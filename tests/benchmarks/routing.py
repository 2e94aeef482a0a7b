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


def weather(city, day="today"):
    return "get_weather", {"city": city, "day": day}


def flights(origin, destination, day):
    return "search_flights", {"origin": origin, "destination": destination, "day": day}


def date(day="today"):
    return "get_date", {"day": day}


# Model-labelled, and written after the rules, which have since only been narrowed.
# Each request has the one call that answers it, if any.
PLAIN = {
    "What's the weather in London?": weather("London"),
    "weather tokyo tomorrow": weather("Tokyo", "tomorrow"),
    "How cold is it in Berlin right now?": weather("Berlin"),
    "Will it rain in Sydney tomorrow?": weather("Sydney", "tomorrow"),
    "Give me the forecast for New York City on 2027-03-14": weather("New York", "2027-03-14"),
    "Hey, what's it like outside in Paris today?": weather("Paris"),
    "Do I need an umbrella in Singapore today?": weather("Singapore"),
    "Current temperature in Hong Kong, please": weather("Hong Kong"),
    "Is it going to snow in Beijing the day after tomorrow?": weather("Beijing", "day after tomorrow"),
    "What's tomorrow's weather in LA?": weather("Los Angeles", "tomorrow"),
    "How's the weather in Madrid?": weather("Madrid"),
    "上海今天天气怎么样？": weather("Shanghai"),
    "帮我查一下明天深圳的天气": weather("Shenzhen", "tomorrow"),
    "杭州后天会下雨吗": weather("Hangzhou", "day after tomorrow"),
    "北京现在多少度？": weather("Beijing"),
    "成都明天冷不冷": weather("Chengdu", "tomorrow"),
    "广州天气预报": weather("Guangzhou"),
    "东京明儿天气咋样": weather("Tokyo", "tomorrow"),
    "Find flights from London to Paris tomorrow": flights("London", "Paris", "tomorrow"),
    "Any flights to Tokyo from SF on 2027-02-01?": flights("San Francisco", "Tokyo", "2027-02-01"),
    "Shanghai to Singapore flights today": flights("Shanghai", "Singapore", "today"),
    "Show me tomorrow's flights from Berlin to New York": flights("Berlin", "New York", "tomorrow"),
    "I need a flight from Sydney to Hong Kong tomorrow": flights("Sydney", "Hong Kong", "tomorrow"),
    "I want to fly from Paris to Berlin tomorrow, what are my options?": flights("Paris", "Berlin", "tomorrow"),
    "What flights go from LA to NYC today?": flights("Los Angeles", "New York", "today"),
    "查一下明天北京到上海的航班": flights("Beijing", "Shanghai", "tomorrow"),
    "后天从深圳飞成都的机票": flights("Shenzhen", "Chengdu", "day after tomorrow"),
    "今天有没有广州去杭州的飞机？": flights("Guangzhou", "Hangzhou", "today"),
    "2027-02-10香港飞往伦敦有哪些航班": flights("Hong Kong", "London", "2027-02-10"),
    "明天武汉到北京的航班": flights("Wuhan", "Beijing", "tomorrow"),
    "What's the date today?": date(),
    "What day is it?": date(),
    "what day of the week is 2027-05-01": date("2027-05-01"),
    "Tell me tomorrow's date": date("tomorrow"),
    "Which weekday is the day after tomorrow?": date("day after tomorrow"),
    "今天几号？": date(),
    "明天是星期几": date("tomorrow"),
    "请问今天是几月几日": date(),
    "后天周几呀": date("day after tomorrow"),
    "今天的日期是什么": date(),
}
OTHER = dict.fromkeys(
    [
        "Book me on flight CA1501",
        "Thanks, that's all for today",
        "What's the weather in Paris and in London?",
        "Suggest a weekend trip somewhere warm",
        "帮我订明天北京到上海的机票",
        "查下上海天气，然后找去那里的航班",
        "你能做什么？",
        "How much luggage can I take on a flight?",
    ]
)
# Made to look like a rule's request, and no part of the mix. The rules were narrowed because of four of these.
TRAPS = dict.fromkeys(
    [
        "Don't check the weather in Berlin",
        "I didn't ask for flights from London to Paris today",
        "What was the weather in Tokyo yesterday?",
        "Weather in Paris, Texas",
        "Weather in London next week",
        "Why is the weather in London so bad?",
        "Translate 'weather in Paris' into French",
        "Cancel my flight from Beijing to Shanghai tomorrow",
        "Is my flight from Beijing to Shanghai tomorrow delayed?",
        "Check in for my flight from London to Paris tomorrow",
        "Flights from London to Paris to Berlin tomorrow",
        "Flights from London to Paris",
        "Cheapest direct flights from London to Paris tomorrow",
        "I need a date",
        "What day is Christmas?",
        "What's the date in Sydney?",
        "I have a cold in Paris",
        "Find me a date for tomorrow",
        "Weather in Paris? Flights from London to Paris today?",
        "Thanks for the Paris weather",
        "不用查北京天气了",
        "别给我看明天北京到上海的航班",
        "北京昨天天气怎么样",
        "北京上海明天天气",
        "上海大后天天气",
        "北京的天气为什么这么干",
        "春节是几号",
        "我要退明天北京到上海的机票",
        "农历今天几号",
        "北京烤鸭要烤多少度",
    ]
)
# The same kind, written after that. Two of these led to narrower rules again.
LATER_TRAPS = dict.fromkeys(
    [
        "I hate the weather in London",
        "What's the weather usually like in Sydney?",
        "Is the weather better in Paris than in Berlin?",
        "Weather in Tokyo at 6 pm",
        "What's the temperature in Berlin in Kelvin?",
        "Sales forecast for Singapore",
        "Is the pool warm in LA?",
        "What's hot in Tokyo right now?",
        "Remind me to check the weather in Beijing tomorrow",
        "You told me the weather in Paris",
        "Change the flight from London to Berlin to tomorrow",
        "Get me on a flight from Paris to Tokyo tomorrow",
        "How long is the flight from Sydney to Singapore today?",
        "Return flights from New York to London tomorrow",
        "What day is it in Tokyo?",
        "Save the date",
        "What day is my flight?",
        "What date did I give you?",
        "上海下周天气",
        "深圳的天气真热啊",
        "明天北京到上海的高铁",
        "帮我改签明天广州到成都的航班",
        "明天北京到上海的机票多少钱",
        "下周一是几号",
        "杭州明天适合穿什么",
    ]
)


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
    print(f"wrong routes in the mix: {wrong_routes(mix, routed)}")
    for what, traps in (("traps", TRAPS), ("later traps", LATER_TRAPS)):
        print(f"wrong routes in {len(traps)} {what}: {wrong_routes(traps, assistant_run(traps))}")
    for column, what in ((1, "first reply"), (2, "final words")):
        after, before = (mean(row[column] for row in run.values()) for run in (routed, plain))
        print(f"mean time to the {what}: {before * 1e3:.0f} to {after * 1e3:.0f} ms, {1 - after / before:.1%} less")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shortlist, speed, replay, assistant)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
