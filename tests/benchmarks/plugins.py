"""Every plugin on, and every optional one off, with ever-new conversations."""

import json
from contextlib import ExitStack
from dataclasses import replace
from statistics import median, quantiles

from reach_sidecar.testing.process import eventually

from . import driver, policies, proof, scripts, table
from .proxies import Proxy, mitmproxy, sidecar
from .scripts import Script, Step
from .upstreams import scripted

MAX_SHARE = 1
MAX_ADDED_MS = {50: 1, 99: 3}
# Two sidecars with one policy differ by about this much from run to run.
MAX_OFF_RATIO = 1.1
SECONDS = 1


def busy_turn():
    """S gives the editing plugins little to change. Here each has something to cut, hide or put in order."""
    listed = scripts.tools(39)
    listed[0]["function"]["description"] = "The weather forecast for Paris or another city."
    listed.append({"type": "function", "function": {"name": "delete_account", "parameters": {"type": "object"}}})
    asked, first, second = scripts.rounds(1, 3500, at_once=2)
    messages = [*scripts.opening("What is the weather forecast for Paris?"), asked, second, first]
    return scripts.turn(tools=listed, messages=messages)


def require_all_at_work(proxy, upstream):
    """Each plugin must leave its mark on a request, in the process that is then measured."""
    busy = upstream.teach(busy_turn())
    outcome = {"event": "outcome", "status": "started"}
    driver.check(proxy, replace(busy, proof=(*busy.proof, outcome)))
    head, _, body = upstream.seen(busy.steps[0]).partition(b"\r\n\r\n")
    request = json.loads(body)
    names = [tool["function"]["name"] for tool in request["tools"]]
    results = [message for message in request["messages"] if message["role"] == "tool"]
    turns = [line for line in map(json.loads, proxy.audit.read_bytes().split(b"\n")[:-1]) if line["event"] == "turn"]
    marks = {
        "credentials": policies.SECRET.encode() in head,
        "router": "reach_list_tools" in names and len(names) < 20,
        "offer": "get_tides" in names,
        "trim": all("[cut" in result["content"] for result in results),
        "pairing": results[0]["tool_call_id"] < results[1]["tool_call_id"],
        "budget": turns[-1]["details"].get("cost"),
    }
    proof.require(all(marks.values()), f"not at work: {[name for name, mark in marks.items() if not mark]}")
    [read], [write] = scripts.read().steps, scripts.write(**{"Reach-Actor": "stranger"}).steps
    tides = replace(read, path="/v1/tides?city=Brest")
    for steps, lines in [
        ([read, read], proof.result("get_weather", "cached")),
        ([replace(read, path="/v1/weather?city=Atlantis", status=428)], proof.result("get_weather", "held")),
        ([replace(write, status=403)], proof.result("create_ticket", "refused", plugin="scopes")),
        ([tides, replace(tides, status=429)], proof.result("get_tides", "refused", plugin="ratelimit")),
    ]:
        driver.check(proxy, upstream.teach(Script(steps, lines)))


def cpu(proxies, upstream, options):
    small, read = scripts.turn(), scripts.read()
    rows = {
        "S, all on": ("on", small, MAX_SHARE),
        "T, all on, each a cache miss": ("on", read, MAX_SHARE),
        "T, all on, each a cache hit": ("on", scripts.read("Paris"), MAX_SHARE),
        "40 tools to shortlist, 2 results to trim and order": ("on", busy_turn(), None),
        "S, all on, with record and otel": ("observed", small, None),
        "T, all on, with record and otel": ("observed", read, None),
    }
    table.heading("CPU microseconds per request", "reach", "mitmproxy", "share")
    for label, (name, script, target) in rows.items():
        if options.rows in label:
            entries = {each: (proxies[each], upstream.teach(script)) for each in (name, "mitmproxy")}
            yield table.compared(label, driver.contest(entries, options, SECONDS), name, target=target)
    table.heading("CPU microseconds per request", "named off", "default", "ratio")
    for label, script in {"S, optional plugins named false": small, "T, optional plugins named false": read}.items():
        if options.rows in label:
            entries = {each: (proxies[each], upstream.teach(script)) for each in ("off", "default")}
            yield table.compared(label, driver.contest(entries, options, SECONDS), "off", "default", MAX_OFF_RATIO)


def latency(proxies, upstream, options):
    labels = {"default": "latency, default", "on": "latency, all on"}
    if not (labels := {name: label for name, label in labels.items() if options.rows in label}):
        return
    script = upstream.teach(scripts.turn())
    ways = {"direct": Proxy(0, upstream.urls)} | {name: proxies[name] for name in labels}

    def percentiles(name):
        times = driver.play(ways[name], driver.for_seconds(script.steps, options.seconds or 2 * SECONDS), connections=1)
        return quantiles(times, n=100)

    for proxy in ways.values():
        driver.check(proxy, script)
    runs = table.in_turns(percentiles, ways, options.rounds)
    table.heading("Milliseconds for S at one connection", "reach", "direct", "added")
    for name, label in labels.items():
        for percent, target in MAX_ADDED_MS.items():
            through, direct = (median(cuts[percent - 1] for cuts in runs[way]) * 1000 for way in (name, "direct"))
            yield table.row(f"p{percent} {label}", [through, direct, through - direct], through - direct, target)


def run(folder, options):
    with ExitStack() as stack:
        upstream = stack.enter_context(scripted(folder / "upstream"))
        urls, recording = upstream.urls, folder / "recording.jsonl"
        [traces] = upstream.teach(Script([Step("", "", b"", b"", name="traces")], ())).steps
        chosen = {
            "default": policies.default(urls),
            "off": policies.all_off(urls),
            "on": policies.all_on(urls),
            "observed": policies.observed(urls, recording, f"{upstream.origin}/v1/traces"),
        }
        proxies = {
            name: stack.enter_context(sidecar(policy, folder / name, env=policies.ENV))
            for name, policy in chosen.items()
        }
        proxies["mitmproxy"] = stack.enter_context(mitmproxy(urls, folder / "mitmproxy"))
        for name in "on", "observed":
            require_all_at_work(proxies[name], upstream)
        proof.require(eventually(lambda: upstream.seen(traces)), "otel sent no span")
        proof.require(eventually(lambda: b"get_weather" in recording.read_bytes()), "nothing was recorded")
        yield from cpu(proxies, upstream, options)
        yield from latency(proxies, upstream, options)
