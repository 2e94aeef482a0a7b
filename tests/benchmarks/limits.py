"""Input past each stated limit, and just within it: `python -m tests.benchmarks.limits [WORD...]`.

Each case meets a new sidecar. It must end as stated within a second, with a peak RSS under 256 MiB, and the sidecar
must then still serve. Words choose the cases by name. Linux only: the peak comes from /proc.
"""

import gzip
import http.client
import json
import re
import resource
import sys
import time
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import brotli
from aiohttp import web

from reach_sidecar import limits
from reach_sidecar.limits import MIB
from reach_sidecar.testing import Server, Sidecar
from tests.benchmarks.processes import cpu_seconds

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SECONDS, PEAK_MIB = 1.0, 256
# A case that runs away is ended here, before it harms the machine.
GIVE_UP_SECONDS, GIVE_UP_BYTES = 6, 1024 * MIB
JSON, EVENTS = {"Content-Type": "application/json"}, {"Content-Type": "text/event-stream"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
POLICY = """
version: 1
routes:
  - {name: model, kind: llm, upstream: "URL"}
  - {name: shop, upstream: "URL"}
  - {name: mcp, kind: mcp, upstream: "URL/mcp"}
tools:
  act: {effect: read}
  find: {route: mcp, effect: read}
  put: {route: shop, http: POST /put, effect: write, parameters: {type: object}}
  count:
    route: shop
    http: POST /count
    effect: read
    parameters: {type: object, properties: {items: {type: array, items: {type: integer}}}}
  sum:
    route: shop
    http: POST /sum
    effect: write
    plugins: {confirm: {max_items: null, when: "args.items.map(i, i.n).exists(n, n > 100)"}}
"""
PACKERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": partial(brotli.compress, quality=4, lgwin=24),
    "zstd": zstd.compress,
}


@dataclass
class Exchange:
    """A request, and what the upstream answers if it gets it."""

    path: str
    body: bytes = b"{}"
    headers: dict = field(default_factory=lambda: JSON)
    reply: bytes = b"{}"
    reply_headers: dict = field(default_factory=lambda: JSON)

    def outcome(self, sidecar):
        with closing(http.client.HTTPConnection(sidecar.url.removeprefix("http://"), timeout=GIVE_UP_SECONDS)) as line:
            with suppress(ConnectionError):  # A refusal may come before the request is all sent.
                line.request("POST", self.path, self.body, self.headers)
            reply = line.getresponse()
            try:
                body = reply.read()
            except (http.client.IncompleteRead, ConnectionError):
                return "broken off"
        if code := reply.headers.get("Reach-Code"):
            return code
        return f"HTTP {reply.status}" if reply.status != 200 else "passed" if body == self.reply else "replaced"


@dataclass
class Edit:
    """More text for the policy. Its time includes the wait until the change is noticed."""

    text: str

    def outcome(self, sidecar):
        return "accepted" if sidecar.reload(sidecar.policy_file.read_text() + self.text) else "rejected"


def padded(size):
    return b'{"a":"%b"}' % (b"x" * (size - 8))


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


def listing(item, count):
    return b'{"items":[%b]}' % b",".join([item] * count)


def packed(names, data):
    for name in names.split(", "):
        data = PACKERS[name](data)
    return data


def put(body, headers=JSON, path="/shop/put"):
    return Exchange(path, body, headers)


def coded(names, data, path="/shop/put"):
    return put(packed(names, data), JSON | {"Content-Encoding": names}, path)


def turn(schema=b"{}", arguments=b"{}", content=b'"hi"'):
    """The model calls `act` with these arguments, as often as it is asked."""
    schema = schema if isinstance(schema, bytes) else json.dumps(schema).encode()
    text = arguments.decode() if isinstance(arguments, bytes) else json.dumps(arguments)
    call = {"id": "c", "type": "function", "function": {"name": "act", "arguments": text}}
    reply = {"id": "r", "choices": [{"index": 0, "message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    tools = b'[{"type":"function","function":{"name":"act","parameters":%b}}]' % schema
    body = b'{"messages":[{"role":"user","content":%b}],"tools":%b}' % (content, tools)
    return Exchange("/model/chat/completions", body, JSON, json.dumps(reply).encode())


def answered(reply, kind=JSON, names=None):
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}], "stream": kind is EVENTS}).encode()
    reply, kind = (packed(names, reply), kind | {"Content-Encoding": names}) if names else (reply, kind)
    return Exchange("/model/chat/completions", body, JSON, reply, kind)


def event(size, held=False):
    piece = b'"tool_calls":[{"index":0,"function":{"arguments":"%b"}}]' if held else b'"content":"%b"'
    return b'data: {"choices":[{"index":0,"delta":{%b}}]}\n\n' % (piece % (b"x" * size))


def fields(count):
    return "&".join(f"f{at}=1" for at in range(count)).encode()


def parts(count):
    part = b'--b\r\nContent-Disposition: form-data; name="f%d"\r\n\r\n1\r\n'
    return b"".join(part % at for at in range(count)) + b"--b--"


def of_text(pattern, text):
    return turn({"properties": {"a": {"pattern": pattern}}}, {"a": text})


def doubling(keyword, levels, kind="string"):
    """Each definition refers twice to the next."""
    steps = {f"d{at}": {keyword: [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(levels)}
    return {
        "$ref": "#/$defs/d0",
        "$defs": steps | {f"d{levels}": {"type": kind}},
    }


def recurring(keyword):
    return {"type": "object", keyword: [{"properties": {"a": {"$ref": "#"}}, "maxProperties": n} for n in (1, 2)]}


def aliases(levels, each=10):
    lines = [f"x-{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * each)}]" for at in range(levels)]
    return Edit("\n".join(["x-0: &a0 x", *lines]))


def mcp(arguments):
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"find","arguments":%b}}' % arguments
    return Exchange("/mcp", call, JSON, b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}')


BOMB, BODY, DEEP = 300 * MIB, limits.BODY_BYTES, limits.NESTING
BACKTRACKS, TRAP = r"^(a|a?)+\1(?=b)", "a" * 40 + "!"
# Name, stated outcome, and what makes the input.
CASES = [
    ("body, past", "too_large", lambda: put(padded(BODY + 1))),
    ("body, within", "passed", lambda: put(padded(BODY))),
    ("model request, past", "too_large", lambda: turn(content=b'"%b"' % (b"x" * BODY))),
    ("model request, within", "passed", lambda: turn(content=b'"%b"' % (b"x" * (BODY - 1000)))),
    ("model reply, past", "too_large", lambda: answered(padded(BODY + 1))),
    ("model reply, within", "passed", lambda: answered(padded(BODY))),
    ("event, past", "broken off", lambda: answered(event(BODY + MIB), EVENTS)),
    ("event, within", "passed", lambda: answered(event(BODY - 100), EVENTS)),
    ("stream of text, past", "broken off", lambda: answered(event(MIB) * 65, EVENTS)),
    ("stream of text, within", "passed", lambda: answered(event(MIB) * 63, EVENTS)),
    ("stream of a call, past", "broken off", lambda: answered(event(MIB, held=True) * 65, EVENTS)),
    *(
        case
        for names in [*PACKERS, "gzip, br, zstd"]
        for case in [
            (f"bomb in a request, {names}", "too_large", lambda n=names: coded(n, bytes(BOMB))),
            (f"bomb in a reply, {names}", "too_large", lambda n=names: answered(bytes(BOMB), JSON, n)),
            (f"bomb in a stream, {names}", "broken off", lambda n=names: answered(bytes(BOMB), EVENTS, n)),
            (f"compressed, within, {names}", "passed", lambda n=names: coded(n, padded(BODY))),
        ]
    ),
    (
        "bomb of empty members",
        "too_large",
        lambda: put(gzip.compress(gzip.compress(b"") * 5_000_000), JSON | {"Content-Encoding": "gzip, gzip"}),
    ),
    ("bomb of blank events", "broken off", lambda: answered(b"\n" * (BODY - 1), EVENTS, "gzip")),
    ("values in arguments, past", "too_large", lambda: put(listing(b"{}", 10_000_000))),
    ("values in arguments, within", "passed", lambda: put(listing(b"{}", 499_000))),
    ("values in a reply, past", "too_large", lambda: answered(listing(b"{}", 10_000_000))),
    ("values in a schema, past", "too_large", lambda: turn(listing(b"{}", 10_000_000))),
    ("values to mend, many", "invalid_arguments", lambda: put(listing(b'"x"', 400_000), path="/shop/count")),
    ("header, past", "HTTP 400", lambda: put(b"{}", JSON | {"X": "x" * MIB})),
    ("header, within", "passed", lambda: put(b"{}", JSON | {"X": "x" * 65_000})),
    ("headers, past", "HTTP 400", lambda: put(b"{}", JSON | {f"X{at}": "x" for at in range(300)})),
    ("headers, within", "passed", lambda: put(b"{}", JSON | {f"X{at}": "x" * 65_000 for at in range(100)})),
    ("URL, past", "HTTP 400", lambda: put(b"{}", path="/shop/put?a=" + "x" * MIB)),
    ("URL, within", "passed", lambda: put(b"{}", path="/shop/" + "%2e/;/" * 1000 + "put")),
    ("form, past", "invalid_arguments", lambda: put(fields(2_000_000), FORM)),
    ("form, within", "passed", lambda: put(fields(10_000), FORM)),
    ("form of escapes", "passed", lambda: put(b"a=" + b"%41" * (10 * MIB), FORM)),
    ("form of brackets", "invalid_arguments", lambda: put(b"a" + b"[]" * (15 * MIB) + b"=1", FORM)),
    (
        "form of deep fields",
        "invalid_arguments",
        lambda: put(fields(10_000).replace(b"=", b"[a]" * (DEEP - 1) + b"="), FORM),
    ),
    ("query, past", "invalid_arguments", lambda: put(b"{}", path="/shop/put?" + "a&" * 10_001)),
    ("multipart, past", "invalid_arguments", lambda: put(parts(400_000), MULTIPART)),
    ("multipart, within", "passed", lambda: put(parts(10_000), MULTIPART)),
    ("nested body, past", "invalid_arguments", lambda: put(nested(DEEP + 1))),
    ("nested body, far past", "invalid_arguments", lambda: put(nested(100_000))),
    ("nested body, within", "passed", lambda: put(nested(DEEP))),
    ("nested call, far past", "replaced", lambda: turn(arguments=nested(100_000))),
    ("nested call, within", "passed", lambda: turn(arguments=nested(DEEP))),
    ("nested MCP call, far past", "invalid_arguments", lambda: mcp(nested(100_000))),
    ("nested model request, far past", "invalid_arguments", lambda: turn(content=nested(100_000))),
    ("nested model reply, far past", "upstream_failed", lambda: answered(nested(100_000))),
    ("nested schema, past", "replaced", lambda: turn(nested(DEEP + 1))),
    ("nested schema, 900 deep", "replaced", lambda: turn(nested(900))),
    ("nested schema, within", "passed", lambda: turn(nested(DEEP).replace(b'"a"', b'"items"').replace(b"1", b"true"))),
    ("schema, past", "replaced", lambda: turn(padded(MIB + 1))),
    ("schema, within", "passed", lambda: turn({"properties": {f"p{n}": {"type": "string"} for n in range(36_000)}})),
    ("pattern, nested repeats", "replaced", lambda: of_text("^(a+)+$", "a" * 100_000 + "!")),
    ("pattern, backtracking", "replaced", lambda: of_text(BACKTRACKS, TRAP)),
    ("pattern, looking ahead", "replaced", lambda: of_text("(?=.*b)a", "a" * 90_000)),
    (
        "pattern, on many values",
        "replaced",
        lambda: turn({"additionalProperties": {"items": {"pattern": BACKTRACKS}}}, {"a": [TRAP] * 5000}),
    ),
    (
        "patternProperties, backtracking",
        "replaced",
        lambda: turn({"patternProperties": {BACKTRACKS: False}}, {f"{TRAP}{at}": 1 for at in range(5000)}),
    ),
    (
        "patterns, costly to compile",
        "replaced",
        lambda: turn({"properties": {f"p{n}": {"pattern": f"^.{{{4000 + n}}}$"} for n in range(2000)}}, {"p1": ""}),
    ),
    *(
        (f"$ref doubling, {keyword}", "replaced", lambda k=keyword: turn(doubling(k, 40)))
        for keyword in ("anyOf", "allOf", "oneOf")
    ),
    ("$ref doubling, within", "passed", lambda: turn(doubling("allOf", 40, "object"))),
    ("$ref to itself", "passed", lambda: turn({"$ref": "#"})),
    ("$ref recurring, anyOf", "replaced", lambda: turn(recurring("anyOf"), nested(100))),
    ("$ref recurring, oneOf", "replaced", lambda: turn(recurring("oneOf"), nested(100))),
    ("CEL map, past", "pending_confirm", lambda: put(listing(b'{"n":1}', 10_001), path="/shop/sum")),
    ("CEL map, within", "passed", lambda: put(listing(b'{"n":1}', 2000), path="/shop/sum")),
    ("policy, past", "rejected", lambda: Edit("#" * limits.POLICY_BYTES)),
    ("policy, within", "accepted", lambda: Edit("#" * (limits.POLICY_BYTES - 2000))),
    ("policy aliases, past", "rejected", lambda: aliases(12)),
    ("policy aliases, within", "accepted", lambda: aliases(5)),
    ("policy values, past", "rejected", lambda: Edit("x-a: [" + "1," * 7_000_000 + "]")),
    ("policy nesting, past", "rejected", lambda: Edit("x-a: " + "[" * MIB)),
    ("policy nesting, within", "accepted", lambda: Edit("x-a: " + "[" * (DEEP - 1) + "]" * (DEEP - 1))),
]


def peak_mib(pid):
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) / 1024 if peak else float("inf")


def outcome_of(trial, sidecar):
    try:
        return trial.outcome(sidecar)
    except OSError as error:
        return type(error).__name__


def measure(trial):
    """The outcome, the seconds that it took by the clock and of the CPU, the peak RSS, and whether it still serves."""

    async def upstream(request):
        return web.Response(body=trial.reply, headers=trial.reply_headers)

    with Server(upstream) as server, Sidecar(POLICY.replace("URL", server.url)) as sidecar:
        pid = sidecar.process.pid
        resource.prlimit(pid, resource.RLIMIT_DATA, (GIVE_UP_BYTES, GIVE_UP_BYTES))
        started, cpu = time.perf_counter(), cpu_seconds(pid)
        outcome = outcome_of(trial, sidecar)
        figures = outcome, time.perf_counter() - started, cpu_seconds(pid) - cpu, peak_mib(pid)
        trial = put(b'{"after": 1}')
        serves = outcome != "TimeoutError" and outcome_of(trial, sidecar) == "passed"
        sidecar.kill()
        return *figures, serves


def main(words):
    missed = 0
    print(f"{'case':<38}{'outcome':<20}{'s':>6}{'CPU s':>7}{'MiB':>6}")
    for name, stated, make in CASES:
        if words and not any(word in name for word in words):
            continue
        outcome, seconds, cpu, peak, serves = measure(make())
        checks = {f"not {stated}": outcome != stated, "slow": seconds > SECONDS, "memory": peak > PEAK_MIB}
        faults = [fault for fault, found in (checks | {"no longer serves": not serves}).items() if found]
        missed += bool(faults)
        print(f"{name:<38}{outcome:<20}{seconds:6.2f}{cpu:7.2f}{peak:6.0f}  {', '.join(faults)}", flush=True)
    print(f"{missed} missed")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
