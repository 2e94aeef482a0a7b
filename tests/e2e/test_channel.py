"""Retries, timeouts, the breaker, the rate limit and the cache, through the real process, for HTTP and MCP."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.channel import Service, either_protocol

QUICK = {"retry": {"backoff": "1ms"}}
TOUCHY = {"retry": False, "breaker": {"window": 4, "open_for": "1h"}}
CACHED = {"look": {"plugins": {"cache": True}}}


@pytest.fixture
def kind():
    return "http"


@pytest.fixture
def shop(running, kind):
    return running(Service(kind))


@pytest.fixture
def gate():
    yield (gate := wire.Gate())
    gate.set()


@pytest.fixture
def meanwhile(running):
    return running(ThreadPoolExecutor(16)).submit


def fail(shop, sidecar, times, tool="look"):
    shop.play(500)
    answers = [shop.call(sidecar, tool, n=n) for n in range(times)]
    shop.play(200)
    return answers


# Retries


@either_protocol
def test_a_read_gets_three_attempts_at_trouble_and_one_at_a_business_error(shop, reach):
    sidecar = reach(shop.policy(QUICK))
    for number, (answers, attempts, ok) in enumerate(
        [((503, "reset", 200), 3, True), ((429, 200), 2, True), ((500,), 3, False), (("declined", 200), 1, False)]
    ):
        shop.play(*answers)
        before, answer = shop.sent(), shop.call(sidecar, "look", n=number)
        assert (shop.sent() - before, answer.ok) == (attempts, ok), answers
        # Good or bad, the agent gets the service's own last word.
        assert (answer.serial, answer.code) == (shop.sent(), None)
    assert [line["attempt"] for line in sidecar.audit(event="result", at_least=4)] == [3, 2, 3, 1]


@either_protocol
def test_a_write_that_may_have_arrived_is_not_resent(shop, reach):
    sidecar = reach(shop.policy(QUICK))
    shop.play(503, "reset", 200)
    assert shop.call(sidecar, "make", {"Idempotency-Key": "a"}, n=1).reply.status == 503
    assert shop.call(sidecar, "make", {"Idempotency-Key": "b"}, n=2).code == "outcome_unknown"
    assert shop.sent() == 2


def test_a_write_is_resent_with_its_key_where_the_route_honours_keys(shop, reach):
    sidecar = reach(shop.policy(QUICK, honours_idempotency_key=True))
    shop.play(503, "reset", 200)
    assert shop.call(sidecar, "make", {"Idempotency-Key": "a"}, n=1).ok
    assert [arrival.headers["Idempotency-Key"] for arrival in shop.arrivals] == ["a"] * 3
    assert [line["attempt"] for line in sidecar.audit(status="sending", at_least=3)] == [1, 2, 3]


@either_protocol
def test_what_was_never_sent_is_tried_again_even_if_it_is_a_write_or_undeclared(shop, reach):
    # Bound but not listening, so connections are refused and no one else can take the port.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        shop.url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        sidecar = reach(shop.policy(QUICK))
        assert [shop.call(sidecar, tool).code for tool in ("make", "other")] == ["upstream_failed"] * 2
    assert [line["attempt"] for line in sidecar.audit(event="result", at_least=2)] == [3, 3]


def test_retry_after_is_waited_out_or_left_to_the_agent_if_it_is_long(shop, reach):
    sidecar = reach(shop.policy(QUICK))
    shop.play((429, {"Retry-After": "1"}), 200, (429, {"Retry-After": "3600"}))
    assert shop.call(sidecar, "look", n=1).ok
    assert shop.arrivals[1].at - shop.arrivals[0].at > 0.99
    reply = shop.call(sidecar, "look", n=2).reply
    assert (reply.status, reply.headers["Retry-After"], shop.sent()) == (429, "3600", 3)


@either_protocol
def test_an_agents_immediate_repeats_do_not_multiply_with_our_retries(shop, reach):
    sidecar = reach(shop.policy(QUICK))
    shop.play(503)
    assert not any(shop.call(sidecar, "look", n=1).ok for _ in range(3))
    assert 3 <= shop.sent() <= 3 + 2


@pytest.mark.parametrize("route", ["llm", "http"])
def test_the_openai_sdks_retries_do_not_multiply_with_ours(shop, reach, route):
    from openai import InternalServerError, OpenAI

    tools = {"embed": {"route": "openai", "http": "POST /v1/embeddings", "effect": "read"}} if route == "http" else {}
    sidecar = reach(wire.policy(wire.route("openai", route, shop.url, plugins=QUICK), tools=tools))
    shop.play((503, {"retry-after-ms": "1"}))
    with OpenAI(base_url=f"{sidecar.url}/openai/v1", api_key="unused") as client, pytest.raises(InternalServerError):
        if route == "llm":
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello."}])
        else:
            client.embeddings.create(model="m", input="Hello.")
    assert shop.sent() == 3 if route == "llm" else 3 <= shop.sent() <= 3 + 2


# Timeouts


@either_protocol
def test_a_call_times_out_at_five_times_its_sla(shop, reach, gate):
    sidecar = reach(shop.policy({"retry": False}, sla="40ms"))
    shop.play(gate)
    began = time.monotonic()
    read, write = shop.call(sidecar, "look"), shop.call(sidecar, "make")
    assert time.monotonic() - began > 0.39
    assert (read.code, write.code) == ("timeout", "outcome_unknown")
    assert all("0.2 s" in answer.body["error"]["message"] for answer in (read, write))


@either_protocol
def test_a_read_that_times_out_is_tried_again(shop, reach, gate):
    sidecar = reach(shop.policy(QUICK, sla="100ms"))
    shop.play(gate, 200)
    assert shop.call(sidecar, "look").serial > 1


def test_a_tools_own_timeout_overrides_its_routes_sla(shop, reach, gate, meanwhile):
    sidecar = reach(shop.policy({"retry": False}, {"ping": {"timeout": "1m"}}, sla="20ms"))
    shop.play(gate)
    patient = meanwhile(shop.call, sidecar, "ping")
    assert eventually(shop.sent)
    assert shop.call(sidecar, "look").code == "timeout"
    gate.set()
    assert patient.result().ok


# The breaker


@either_protocol
def test_a_failing_route_is_broken_off_and_a_write_comes_back_as_a_form(shop, reach):
    sidecar = reach(shop.policy(TOUCHY))
    fail(shop, sidecar, 4)
    before = shop.sent()
    read, write = shop.call(sidecar, "ping"), shop.call(sidecar, "make", title="Printer jammed", priority=2)
    assert (read.code, write.code, shop.sent()) == ("unavailable", "unavailable", before)
    assert not (read.body["data"] or {}).get("form")
    assert all(word in json.dumps(write.body["data"]["form"]) for word in ("title", "Printer jammed", "priority"))
    if shop.kind == "http":
        assert (read.reply.status, int(read.reply.headers["Retry-After"]) > 3000) == (503, True)


@either_protocol
def test_a_write_that_the_breaker_refused_goes_through_once_it_has_closed(shop, reach):
    sidecar = reach(shop.policy(TOUCHY | {"breaker": {"window": 4, "open_for": "1s"}}))
    fail(shop, sidecar, 4)
    assert shop.call(sidecar, "make", {"Reach-Session": "s"}).code == "unavailable"
    assert eventually(lambda: shop.call(sidecar, "make", {"Reach-Session": "s"}).ok)
    assert shop.call(sidecar, "look").ok
    assert shop.sent("make") == 1


@either_protocol
def test_business_errors_and_our_own_refusals_never_open_the_breaker(shop, reach):
    strict = {"parameters": {"type": "object", "required": ["id"]}}
    slack = {"outcome": {"refused": "body.serial > 0"}}
    sidecar = reach(shop.policy(TOUCHY, {"ping": strict, "make": slack if shop.kind == "http" else {}}))
    for answer in ("declined", 400, 401, 403, 404, 409, 200):
        shop.play(answer)
        for n in range(5):
            assert shop.call(sidecar, "make", answer=answer, n=n).code is None
        assert [shop.call(sidecar, "look").code for _ in range(5)] == [None] * 5
    assert {shop.call(sidecar, "ping").code for _ in range(8)} == {"invalid_arguments"}
    assert shop.call(sidecar, "look").ok


@either_protocol
def test_timeouts_open_the_breaker(shop, reach, gate):
    sidecar = reach(shop.policy(TOUCHY, sla="10ms"))
    shop.play(gate)
    codes = [shop.call(sidecar, "look", n=n).code for n in range(5)]
    assert (codes[:2], codes[-1]) == (["timeout"] * 2, "unavailable")


def test_a_tool_with_a_breaker_of_its_own_does_not_take_the_route_down(shop, reach):
    sidecar = reach(shop.policy(TOUCHY, {"look": {"plugins": {"breaker": {"scope": "tool"}}}}))
    fail(shop, sidecar, 4)
    assert (shop.call(sidecar, "look").code, shop.call(sidecar, "ping").ok) == ("unavailable", True)


@either_protocol
def test_failed_probes_open_the_breaker_with_no_traffic_and_a_good_one_closes_it(shop, reach):
    shop.play(500)
    probe = {"tool": "ping", "args": {"deep": "no"}, "every": "50ms", "failures": 3}
    sidecar = reach(shop.policy({"retry": False, "breaker": {"open_for": "300ms", "probe": probe}}))
    assert eventually(lambda: shop.sent("ping") >= 3)
    # Far too few calls to fill the window, so only the probes can have opened it.
    assert any(time.sleep(0.05) or shop.call(sidecar, "look").code == "unavailable" for _ in range(5))
    shop.play(200)
    assert eventually(lambda: shop.call(sidecar, "look").ok)


@either_protocol
def test_manual_mode_turns_writes_into_forms_until_it_is_lifted(shop, reach):
    sidecar = reach(shop.policy({"breaker": {"manual": True}}))
    answer = shop.call(sidecar, "make", {"Reach-Session": "s"}, title="Printer jammed")
    assert (answer.code, shop.sent()) == ("unavailable", 0)
    assert "Printer jammed" in json.dumps(answer.body["data"]["form"])
    assert sidecar.reload(shop.policy())
    assert shop.call(sidecar, "make", {"Reach-Session": "s"}, title="Printer jammed").ok


# The rate limit


@either_protocol
def test_seventy_percent_of_the_quota_is_used_by_all_of_a_routes_tools_together(shop, reach):
    sidecar = reach(shop.policy({"ratelimit": {"quota": "10/h", "wait": "10ms"}, "breaker": {"window": 4}}))
    answers = [shop.call(sidecar, ("look", "make")[n % 2], n=n) for n in range(20)]
    assert shop.sent() == 7
    assert [answer.code for answer in answers] == [None] * shop.sent() + ["rate_limited"] * (20 - shop.sent())
    if shop.kind == "http":
        assert (answers[-1].reply.status, int(answers[-1].reply.headers["Retry-After"]) > 1) == (429, True)


def test_a_tools_own_quota_holds_besides_its_routes(shop, reach):
    own = {"look": {"plugins": {"ratelimit": {"quota": "3/h"}}}}
    sidecar = reach(shop.policy({"ratelimit": {"quota": "10/h", "wait": "10ms"}}, own))
    for tool in ("look", "ping"):
        for _ in range(8):
            shop.call(sidecar, tool)
    assert (shop.sent("look"), shop.sent()) == (2, 7)


@either_protocol
def test_calls_beyond_the_concurrency_are_refused_until_one_ends(shop, reach, gate, meanwhile):
    sidecar = reach(shop.policy({"ratelimit": {"concurrency": 2, "wait": "50ms"}}))
    shop.play(gate)
    held = [meanwhile(shop.call, sidecar, "look", n=n) for n in range(2)]
    assert eventually(lambda: shop.sent() == 2)
    assert (shop.call(sidecar, "make", {"Reach-Session": "s"}).code, shop.sent()) == ("rate_limited", 2)
    gate.set()
    assert all(call.result().ok for call in held)
    assert shop.call(sidecar, "make", {"Reach-Session": "s"}).serial == 3


def test_a_write_still_open_after_its_timeout_keeps_its_place(shop, reach, gate):
    plugins = {"ratelimit": {"concurrency": 1, "wait": "50ms"}}
    sidecar = reach(shop.policy(plugins, {"make": {"timeout": "50ms"}}))
    shop.play(gate, 200)
    assert shop.call(sidecar, "make").code == "outcome_unknown"
    assert eventually(shop.sent)
    assert shop.call(sidecar, "look").code == "rate_limited"
    gate.set()
    assert eventually(lambda: shop.call(sidecar, "look").ok)


# The cache


@either_protocol
def test_nothing_is_cached_until_the_policy_asks(shop, reach):
    sidecar = reach(shop.policy(tools=CACHED))
    assert [shop.call(sidecar, "ping").serial for _ in range(2)] == [1, 2]
    first, second = shop.call(sidecar, "look", n=1), shop.call(sidecar, "look", n=1)
    assert (first.code, second.code, second.serial) == (None, "cached", first.serial)
    assert shop.call(sidecar, "look", n=2).code is None


@either_protocol
def test_one_caller_never_gets_anothers_cached_result(shop, reach):
    sidecar = reach(shop.policy(tools=CACHED))
    names = ("Reach-Actor", "Authorization", "Cookie", "X-Api-Key", "X-Tenant", "Mcp-Session-Id")
    callers = [{}, *({name: value} for name in names for value in "ab")]
    for _ in range(2):
        assert [shop.call(sidecar, "look", headers).serial for headers in callers] == [*range(1, len(callers) + 1)]


@either_protocol
def test_errors_are_not_cached(shop, reach):
    sidecar = reach(shop.policy({"retry": False}, CACHED))
    shop.play(500, "declined", 404, 200)
    assert [shop.call(sidecar, "look").serial for _ in range(5)] == [1, 2, 3, 4, 4]


@either_protocol
def test_any_write_on_the_route_clears_the_cache(shop, reach):
    sidecar = reach(shop.policy(tools=CACHED))
    for number, (tool, answer) in enumerate([("make", 200), ("make", 500), ("other", 200), ("make", "reset")]):
        shop.call(sidecar, "look")
        assert shop.call(sidecar, "look").code == "cached"
        shop.play(answer, 200)
        shop.call(sidecar, tool, {"Reach-Actor": "another"}, n=number)
        assert shop.call(sidecar, "look").code is None, (tool, answer)
    assert shop.call(sidecar, "look").code is None, "a write that was cut off may commit yet"


@either_protocol
def test_a_read_that_a_write_overtook_is_not_kept(shop, reach, gate, meanwhile):
    sidecar = reach(shop.policy(tools=CACHED))
    shop.play(gate, 200)
    stale = meanwhile(shop.call, sidecar, "look")
    assert eventually(shop.sent)
    assert shop.call(sidecar, "make").ok
    gate.set()
    assert (stale.result().serial, shop.call(sidecar, "look").serial) == (1, 3)


def test_a_write_that_lands_after_its_timeout_clears_the_cache_then(shop, reach, gate):
    sidecar = reach(shop.policy(tools=CACHED | {"make": {"timeout": "50ms"}}))
    shop.play(gate, 200)
    assert shop.call(sidecar, "make").code == "outcome_unknown"
    assert eventually(shop.sent)
    before = shop.call(sidecar, "look").serial
    gate.set()
    assert sidecar.audit(event="late")
    assert shop.call(sidecar, "look").serial > before


@either_protocol
def test_concurrent_misses_share_one_request(shop, reach, gate, meanwhile):
    sidecar = reach(shop.policy(tools=CACHED))
    shop.play(gate, 200)
    calls = [meanwhile(shop.call, sidecar, "look") for _ in range(8)]
    assert eventually(shop.sent)
    # A call made after the others is answered, so they have had their chance to be sent.
    assert shop.call(sidecar, "ping").ok
    gate.set()
    assert ({call.result().serial for call in calls}, shop.sent("look")) == ({1}, 1)


def test_a_write_through_one_replica_clears_anothers_cache(shop, reach, valkey):
    reader, writer = (reach(shop.policy(tools=CACHED), args=["--store", valkey.url]) for _ in range(2))
    for number in range(10):
        shop.call(reader, "look")
        assert shop.call(reader, "look").code == "cached"
        written = shop.call(writer, "make", n=number)
        assert shop.call(reader, "look").serial > written.serial
    with valkey.stopped():
        assert shop.call(reader, "look").ok


# All of them together


@either_protocol
def test_an_undeclared_request_is_never_merged_cached_broken_off_or_resent(shop, reach):
    sidecar = reach(shop.policy(TOUCHY | QUICK | {"cache": True}))
    same = {"Idempotency-Key": "a", "Reach-Session": "s"}
    assert [shop.call(sidecar, tool, same).serial for tool in ("other", "other", "get", "get")] == [1, 2, 3, 4]
    shop.play(500, "reset", 429, 500)
    for _ in range(8):
        assert shop.call(sidecar, "other", same).code in (None, "upstream_failed")
    assert shop.sent("other") == 2 + 8
    fail(shop, sidecar, 4)
    assert shop.call(sidecar, "look").code == "unavailable"
    assert all(shop.call(sidecar, tool).ok for tool in ("other", "get"))


def test_an_undeclared_get_may_be_resent(shop, reach):
    sidecar = reach(shop.policy(QUICK))
    shop.play(503, 200)
    assert (shop.call(sidecar, "get").ok, shop.sent()) == (True, 2)


@either_protocol
def test_shadow_mode_changes_nothing_and_reports_what_each_plugin_would_do(shop, reach):
    plugins = TOUCHY | QUICK | {"ratelimit": {"quota": "3/h"}}
    sidecar = reach(shop.policy(plugins, CACHED, mode="shadow"))
    answers = [shop.call(sidecar, "look") for _ in range(2)] + fail(shop, sidecar, 6) + [shop.call(sidecar, "make")]
    assert [(answer.serial, answer.code) for answer in answers] == [(n, None) for n in range(1, 10)]
    assert [name for name in (*plugins, "cache") if not sidecar.audit(plugin=name, shadow=True)] == []


def test_a_reload_keeps_an_open_breaker_and_a_spent_quota(shop, reach):
    tools = {"ping": {"plugins": {"breaker": False, "ratelimit": {"quota": "3/h", "wait": "10ms"}}}}
    sidecar = reach(shop.policy(TOUCHY, tools))
    fail(shop, sidecar, 4)
    assert [shop.call(sidecar, "ping").code for _ in range(3)] == [None, None, "rate_limited"]
    assert sidecar.reload(shop.policy(TOUCHY, tools, sla="1m"))
    assert [shop.call(sidecar, tool).code for tool in ("look", "ping")] == ["unavailable", "rate_limited"]
