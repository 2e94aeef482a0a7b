"""Tools made of steps: their order, their failures, and each write once however a run is cut short."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from reach_sidecar.testing import Say, Use
from tests.support import wire
from tests.support.callers import Conversation, mcp_server
from tests.support.doors import TAKES_ID, code, doors_for, success, tool
from tests.support.valkey import ValkeyServer
from tests.support.writes import HANG_UP, session, unique

CALLERS = {"session": session, "key": lambda: {"Idempotency-Key": unique()}, "neither": dict}
every_caller = pytest.mark.parametrize("caller", CALLERS)
# Reads before, between and after three writes, so that a run can be stopped at every point.
LONG = ["read0", "write1", "read1", "write2", "write3", "read3"]
WRITES = [name for name in LONG if name.startswith("write")]


def step(name, *after, **args):
    return {"tool": name, "args": {"id": "args.id", **args}, "after": list(after)}


def in_line(*names, suffix=""):
    return {name: step(name + suffix, *names[:at][-1:]) for at, name in enumerate(names)}


def policy(service, model, mcp=None, lease="6s"):
    tools = {name: tool(name) for name in ("get", "read0", "read1", "read3")}
    tools |= {name: tool(name, "POST") for name in ("put", "debit", "credit", *WRITES)}
    tools |= {f"{name}_keyed": tools[name] | {"route": "keyed"} for name in LONG}
    tools |= {"pay": tool("pay", "POST", risk=["money"]), "own": tool("own", "POST", route="named")}
    tools |= {"unguarded": tool("unguarded", "POST", plugins={"idempotency": False})}
    flows = {
        "example": {
            "first": {"tool": "get", "args": {"id": "args.id"}},
            "second": {"tool": "get", "args": {"id": "steps.first.next"}, "after": ["first"]},
        },
        "implied": {"second": step("get", id="steps.first.next"), "first": step("get")},
        "diamond": {"a": step("read0"), "b": step("write1"), "c": step("write2"), "d": step("write3", "a", "b", "c")},
        "uneven": {"slow": step("read0"), "quick": step("read1"), "next": step("get", "quick")},
        "twins": {"a": step("put"), "b": step("put")},
        "twins_in_line": {"a": step("put"), "b": step("put", "a")},
        "nested_twins": {"a": step("twins"), "b": step("twins")},
        "long": in_line(*LONG),
        "long_keyed": in_line(*LONG, suffix="_keyed"),
        "held": in_line("put", "pay", "write1"),
        "outer": in_line("write2", "held", "write3"),
        "owned": in_line("own", "put"),
        "loose": in_line("unguarded", "put"),
        "transfer": {
            "balance": step("get"),
            "debit": step("debit", amount="steps.balance.total"),
            "credit": step("credit", "debit", amount="steps.balance.total"),
        },
        "chained": {"made": step("put"), "used": step("write1", receipt="steps.made.nth")},
    }
    tools |= {name: {"steps": steps} for name, steps in flows.items()}
    tools["risky"] = {"steps": in_line("put", "write1"), "risk": ["money"]}
    tools["hurried"] = {"steps": in_line("put", "write1"), "timeout": "300ms"}
    tools["hurried_reads"] = {"steps": in_line("get", "read1"), "timeout": "300ms"}
    defaults = TAKES_ID | {"properties": {"id": {"type": "string"}, "n": {"default": 2}, "note": {}}}
    tools["filled"] = {"steps": {"a": step("put", n="args.n * 10", note="args.note")}, "parameters": defaults}
    routes = [
        wire.route("model", "llm", model),
        wire.route("api", "http", service),
        wire.route("keyed", "http", service, honours_idempotency_key=True),
        wire.route("named", "http", service, identity={"actor": {"header": "X-User"}}),
    ]
    if mcp:
        routes += [wire.route("mcp", "mcp", mcp)]
        tools["price"] = {"route": "mcp", "effect": "read"}
        tools["book"] = {"route": "mcp", "mcp": "make_booking", "effect": "write"}
        tools["trip"] = {
            "steps": {"price": step("price"), "book": step("book", total="steps.price.total"), **in_line("put")}
        }
        tools["trip"]["steps"]["put"]["after"] = ["book"]
    plugins = {"breaker": False, "retry": False, "idempotency": {"lease": lease}}
    return wire.policy(*routes, tools=tools, plugins=plugins)


@pytest.fixture(scope="module")
def doors():
    bookings = []

    def price(id: str) -> dict[str, int]:
        if id == "closed":
            raise ValueError("no such trip")
        return {"total": 40}

    def make_booking(id: str, total: int):
        bookings.append((id, total))
        return json.dumps({"booked": total})

    with mcp_server(price, make_booking) as url, doors_for(lambda *urls: policy(*urls, url)) as started:
        started.bookings = bookings
        yield started


@pytest.fixture
def id():
    return unique()


def writes(doors, id):
    return [each.raw.path.split("/")[1] for each in doors.service.got(id) if each.method == "POST"]


def answer(connection):
    with connection:
        return wire.read_reply(connection).json()


# Order


@pytest.mark.parametrize("name", ["example", "implied"])
def test_a_step_gets_the_data_of_the_one_before(doors, id, name):
    doors.service.plan("get", id, {"next": (other := unique())})
    data = {"first": {"next": other}, "second": {"tool": "get", "id": other, "nth": 1}}
    assert doors.http(name, {"id": id}) == success(data)


def test_independent_steps_run_side_by_side_and_the_last_waits_for_all(doors, id):
    holds = [doors.service.hold(name, id) for name in ("read0", "write1", "write2")]
    pending = doors.begin("diamond", {"id": id})
    for hold in holds:
        hold.reached()
    for hold in holds:
        doors.http("put", {"id": unique()})
        assert "write3" not in doors.service.called(id)
        hold.set()
    assert list(answer(pending)["data"]) == ["a", "b", "c", "d"]


def test_a_step_does_not_wait_for_one_that_it_does_not_need(doors, id):
    slow, last = doors.service.hold("read0", id), doors.service.hold("get", id)
    pending = doors.begin("uneven", {"id": id})
    last.reached()
    slow.set(), last.set()
    assert answer(pending)["status"] == "success"


def test_progress_comes_as_each_step_ends(doors, id):
    hold = doors.service.hold("write1", id)
    url, headers = f"{doors.sidecar.url}/_reach/tools/chained", {"Accept": "text/event-stream"}
    with wire.opened(url, {"id": id}, headers) as reply:
        first = wire.read_until(reply, b"made is done (1 of 2)")
        hold.set()
        *progress, result = wire.payloads(first + reply.read())
    assert [each["message"] for each in progress] == ["made is done (1 of 2)", "used is done (2 of 2)"]
    assert result["status"] == "success"


@pytest.mark.parametrize(
    ("given", "sent"), [({}, {"n": 20}), ({"n": 1, "note": "args.id"}, {"n": 10, "note": "args.id"})]
)
def test_defaults_are_filled_in_and_text_is_never_read_as_an_expression(doors, id, given, sent):
    doors.http("filled", {"id": id, **given})
    assert doors.service.got(id)[0].json() == sent


def test_mcp_tools_are_steps_like_any_other(doors, id):
    doors.service.plan("put", id, 400)
    assert doors.http("trip", {"id": id})["data"]["done"] == {"price": {"total": 40}, "book": {"booked": 40}}
    assert doors.http("trip", {"id": id})["status"] == "success"
    assert [each for each in doors.bookings if each[0] == id] == [(id, 40)]
    failed = doors.http("trip", {"id": "closed"})
    assert (code(failed), failed["data"]["not_run"]) == ("tool_failed", ["book", "put"])


# What is a repeat


@every_caller
@pytest.mark.parametrize(("name", "count"), [("twins", 2), ("twins_in_line", 2), ("nested_twins", 4)])
def test_identical_steps_all_run(doors, id, caller, name, count):
    assert doors.http(name, {"id": id}, CALLERS[caller]())["status"] == "success"
    assert writes(doors, id) == ["put"] * count


@pytest.mark.parametrize("caller", ["session", "key"])
@pytest.mark.parametrize("name", ["long", "nested_twins"])
def test_the_repeat_of_a_finished_run_gets_its_result(doors, id, caller, name):
    first, made = doors.http(name, {"id": id}, who := CALLERS[caller]()), doors.service.called(id)
    assert (doors.http(name, {"id": id}, who), doors.service.called(id)) == (first, made)


@every_caller
def test_two_deliberate_runs_both_run(doors, id, caller):
    who = CALLERS[caller]()
    doors.http("long", {"id": id}, who)
    who = CALLERS[caller]() if caller == "key" else who
    doors.http("put", {"id": unique()}, who if caller == "session" else {})
    assert doors.http("long", {"id": id}, who)["status"] == "success"
    assert writes(doors, id) == WRITES * 2


def test_a_model_that_asks_again_gets_the_first_run_until_the_user_has_spoken(doors, id):
    class Agent(Conversation):
        def _fetch(self, api, request, final):
            tools = [{"type": "function", "function": {"name": "long", "parameters": TAKES_ID}}]
            return super()._fetch(api, request | {"tools": tools}, final)

    doors.model.play([Use("long", {"id": id}), Use("long", {"id": id}), Say("Done."), Use("long", {"id": id})])
    agent, counts = Agent("chat", f"{doors.sidecar.url}/model"), []
    for turn in (agent.ask, agent.answer, agent.answer, agent.ask):
        for call in turn():
            doors.http(*call)
            counts.append(len(writes(doors, id)))
    assert counts == [3, 3, 6]


@pytest.mark.parametrize(("caller", "second"), [("neither", {}), ("session", {"other": 1})])
def test_runs_that_overlap_and_share_a_step_both_run_it(doors, id, caller, second):
    who, pending, holds = CALLERS[caller](), [], [doors.service.hold("write1", id) for _ in range(2)]
    for hold, more in zip(holds, ({}, second), strict=True):
        pending.append(doors.begin("long", {"id": id, **more}, who))
        hold.reached()
    for hold in holds:
        hold.set()
    assert [answer(each)["status"] for each in pending] == ["success"] * 2
    assert sorted(writes(doors, id)) == sorted(WRITES * 2)


@pytest.mark.parametrize("caller", ["session", "key"])
def test_a_repeat_waits_for_the_run_that_is_under_way(doors, id, caller):
    who, hold = CALLERS[caller](), doors.service.hold("write2", id)
    first = doors.begin("long", {"id": id}, who)
    hold.reached()
    second = doors.begin("long", {"id": id}, who)
    doors.http("put", {"id": unique()})
    hold.set()
    assert (answer(first), writes(doors, id)) == (answer(second), WRITES)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("held", {"Reach-Actor": "ann"}, {"Reach-Actor": "bob"}),
        ("held", {"Reach-Actor": "ann"}, {}),
        ("held", {}, {"Reach-Session": "later"}),
        ("held", {"Reach-Session": "one"}, {"Reach-Session": "two"}),
        ("owned", {"X-User": "ann"}, {"X-User": "bob"}),
    ],
)
def test_nobody_takes_up_anothers_run(doors, id, name, first, second):
    begins = "put" if name == "held" else "own"
    doors.service.plan(begins, id, {"private": True})
    doors.service.plan("put", id, *([400] if name == "owned" else []))
    assert "private" in json.dumps(doors.http(name, {"id": id}, first)["data"]["done"])
    assert "private" not in json.dumps(doors.http(name, {"id": id}, second))


# Failures


@every_caller
def test_a_failure_says_which_steps_ran_and_its_repeat_goes_on_from_there(doors, id, caller):
    doors.service.plan("write2", id, 422)
    failed = doors.http("long", {"id": id}, who := CALLERS[caller]())
    assert (code(failed), list(failed["data"]["done"]), failed["data"]["not_run"]) == (
        "tool_failed",
        LONG[:3],
        LONG[4:],
    )
    message = "The call failed: the service answered HTTP 422."
    assert failed["data"]["failed"] == {"write2": {"code": "tool_failed", "message": message, "data": {"fault": 422}}}
    assert "Steps done: read0, write1, read1. Steps not run: write3, read3." in failed["error"]["message"]
    assert doors.http("long", {"id": id}, who)["data"]["write1"] == failed["data"]["done"]["write1"]
    assert writes(doors, id) == ["write1", "write2", "write2", "write3"]


def test_a_run_that_was_taken_up_again_is_its_sessions_latest_write(doors, id):
    doors.service.plan("write2", id, 422)
    doors.http("long", {"id": id}, who := session())
    doors.http("put", {"id": unique()}, who)
    assert doors.http("long", {"id": id}, who) == doors.http("long", {"id": id}, who)
    assert writes(doors, id).count("write1") == 1


def test_a_step_that_was_turned_down_goes_again_under_a_new_key(doors, id):
    """A service that honours keys would give the same refusal for the same one."""
    doors.service.plan("write1", id, 402)
    assert [code(doors.http("long_keyed", {"id": id})) for _ in range(2)] == ["tool_failed", None]
    assert len({each.headers["Idempotency-Key"] for each in doors.service.got(id, "write1")}) == 2


def test_steps_under_way_end_before_a_failure_is_reported_and_no_other_begins(doors, id):
    doors.service.plan("read0", id, 404)
    doors.service.plan("write2", id, 503)
    hold = doors.service.hold("write1", id)
    pending = doors.begin("diamond", {"id": id}, who := session())
    assert len(doors.sidecar.audit(at_least=2, event="result", session_id=who["Reach-Session"])) == 2
    hold.set()
    failed = answer(pending)
    assert (code(failed), list(failed["data"]["done"]), failed["data"]["not_run"]) == ("outcome_unknown", ["b"], ["d"])
    assert {name: why["code"] for name, why in failed["data"]["failed"].items()} == {
        "a": "tool_failed",
        "c": "outcome_unknown",
    }
    assert doors.sidecar.audit(event="result", id=failed["error"]["id"])[0]["status"] == "unknown"
    unsettled = json.loads(doors.sidecar.admin("/api/writes?state=unknown"))
    assert [each["tool"] for each in unsettled if each["session"] == who["Reach-Session"]] == ["write2"]


def test_a_value_that_cannot_be_worked_out_fails_its_step(doors, id):
    failed = doors.http("example", {"id": id})
    assert (code(failed), list(failed["data"]["failed"])) == ("tool_failed", ["second"])
    assert "`steps.first.next` met a missing field" in failed["error"]["message"]


def test_a_value_from_a_step_stays_a_value(doors, id):
    doors.service.plan("get", id, {"next": f"../put/{id}"})
    assert (code(doors.http("example", {"id": id})), doors.service.called(id)) == ("invalid_arguments", ["get"])


@every_caller
@pytest.mark.parametrize("now", [{"total": 0}, 404], ids=["changed", "gone"])
def test_what_a_write_was_made_from_stands_for_the_rest_of_its_run(doors, id, caller, now):
    doors.service.plan("get", id, {"total": 70}, now)
    doors.service.plan("credit", id, 429)
    who = CALLERS[caller]()
    assert [code(doors.http("transfer", {"id": id}, who)) for _ in range(2)] == ["tool_failed", None]
    assert [each.json()["amount"] for each in doors.service.got(id)[1:] if each.body] == [70, 70, 70]


def test_a_read_that_no_write_was_made_from_is_made_anew(doors, id):
    doors.service.plan("get", id, {"total": 70}, {"total": 50})
    doors.service.plan("debit", id, 412)
    assert [code(doors.http("transfer", {"id": id})) for _ in range(2)] == ["tool_failed", None]
    assert [each.json()["amount"] for each in doors.service.got(id) if each.body] == [70, 50, 50]


def test_it_stands_even_if_the_repeat_of_an_unknown_write_is_turned_away(id):
    with doors_for(policy) as doors:
        doors.service.plan("get", id, {"total": 70}, {"total": 0})
        doors.service.plan("debit", id, HANG_UP)
        usual, stricter = (policy(doors.service.url, doors.model.url) for _ in range(2))
        stricter["tools"]["debit"]["plugins"] = {"scopes": True}
        for expected, following in (("outcome_unknown", stricter), ("forbidden", usual)):
            assert code(doors.http("transfer", {"id": id})) == expected
            assert doors.sidecar.reload(following)
        doors.settle(doors.http("transfer", {"id": id}), "done")
        assert code(doors.http("transfer", {"id": id})) is None
        assert [each.json()["amount"] for each in doors.service.got(id) if each.body] == [70, 70]


def test_a_finished_write_is_not_repeated_even_if_its_tool_has_no_idempotency(doors, id):
    doors.service.plan("put", id, 400)
    assert [code(doors.http("loose", {"id": id})) for _ in range(2)] == ["tool_failed", None]
    assert writes(doors, id) == ["unguarded", "put", "put"]


def test_a_step_that_needs_the_lost_answer_of_a_settled_write_says_so(doors, id):
    doors.service.plan("put", id, HANG_UP)
    doors.http("chained", {"id": id})
    doors.settle(doors.http("chained", {"id": id}), "done")
    failed = doors.http("chained", {"id": id})
    assert (failed["data"]["done"], list(failed["data"]["failed"])) == ({"made": None}, ["used"])
    assert writes(doors, id) == ["put"]


def test_a_run_that_outlasts_its_timeout_goes_on_and_its_repeat_gets_the_result(doors, id):
    hold = doors.service.hold("put", id)
    assert code(doors.http("hurried", {"id": id}, who := session())) == "outcome_unknown"
    hold.set()
    assert doors.sidecar.audit(event="late", session_id=who["Reach-Session"])
    assert (code(doors.http("hurried", {"id": id}, who)), writes(doors, id)) == (None, ["put", "write1"])


def test_a_run_of_reads_stops_at_its_timeout(doors, id):
    hold = doors.service.hold("get", id)
    assert code(doors.http("hurried_reads", {"id": id}, who := session())) == "timeout"
    hold.set()
    assert doors.sidecar.audit(status="abandoned", session_id=who["Reach-Session"])
    assert doors.service.called(id) == ["get"]


# Confirmation


@every_caller
@pytest.mark.parametrize(
    ("name", "done", "not_run", "made"),
    [
        ("held", ["put"], ["write1"], ["put", "pay", "write1"]),
        ("outer", ["write2"], ["write3"], ["write2", "put", "pay", "write1", "write3"]),
    ],
)
def test_a_held_step_is_approved_and_the_run_goes_on(doors, id, caller, name, done, not_run, made):
    who = CALLERS[caller]()
    held, again = (doors.http(name, {"id": id}, who) for _ in range(2))
    assert (held["status"], list(held["data"]["done"]), held["data"]["not_run"]) == ("pending_confirm", done, not_run)
    assert doors.decide(id)["id"] == held["data"]["id"] == again["data"]["id"]
    assert (code(doors.http(name, {"id": id}, who)), writes(doors, id)) == (None, made)


def test_a_declined_step_ends_the_run(doors, id):
    doors.http("held", {"id": id})
    doors.decide(id, "deny")
    assert (code(doors.http("held", {"id": id})), writes(doors, id)) == ("denied", ["put"])


@every_caller
def test_one_approval_of_a_workflow_covers_one_whole_run(doors, id, caller):
    doors.service.plan("write1", id, 400)
    assert (code(doors.http("risky", {"id": id}, who := CALLERS[caller]())), writes(doors, id)) == (
        "pending_confirm",
        [],
    )
    doors.decide(id)
    assert [code(doors.http("risky", {"id": id}, who)) for _ in range(2)] == ["tool_failed", None]
    assert code(doors.http("risky", {"id": id}, CALLERS[caller]())) == "pending_confirm"
    assert writes(doors, id) == ["put", "write1", "write1"]


def test_taking_up_a_run_that_nobody_approved_needs_approval(id):
    with doors_for(policy) as doors:
        doors.service.plan("write2", id, 400)
        doors.http("long", {"id": id})
        stricter = policy(doors.service.url, doors.model.url)
        stricter["tools"]["long"]["risk"] = ["money"]
        assert doors.sidecar.reload(stricter)
        assert code(doors.http("long", {"id": id})) == "pending_confirm"
        doors.decide(id)
        assert (code(doors.http("long", {"id": id})), writes(doors, id).count("write1")) == (None, 1)


# Crashes


def test_with_the_store_down_only_a_run_of_reads_goes(valkey, id):
    with doors_for(policy, args=["--store", valkey.url]) as doors:
        valkey.stop()
        assert [code(doors.http(name, {"id": id})) for name in ("long", "uneven")] == ["unavailable", None]
        assert writes(doors, id) == []


@pytest.fixture(scope="module", params=["sqlite", "valkey"])
def crashed(request):
    """A sidecar that was killed with a run waiting at each of its steps, for each kind of caller, and is back."""
    cases = [("long", point, None) for point in LONG if point not in WRITES]
    cases += [("long", point, outcome) for point in WRITES for outcome in ("done", "not_done")]
    cases += [("long_keyed", point, None) for point in WRITES] + [("transfer", "debit", None), ("outer", "put", None)]
    with ExitStack() as stack:
        args = ["--store", stack.enter_context(ValkeyServer()).url] if request.param == "valkey" else []
        doors = stack.enter_context(doors_for(lambda *urls: policy(*urls, lease="1s"), args=args))
        runs = {}
        for name, point, outcome in cases:
            for caller, headers in CALLERS.items():
                run = runs[name, point, outcome, caller] = SimpleNamespace(id=unique(), who=headers())
                run.repeat = lambda name=name, run=run: doors.http(name, {"id": run.id}, run.who)
                doors.service.plan("get", run.id, {"total": 70}, {"total": 0})
                run.hold = doors.service.hold(point, run.id)
                stack.enter_context(doors.begin(name, {"id": run.id}, run.who))
                run.hold.reached()
        doors.sidecar.kill()
        for run in runs.values():
            run.hold.set()
        doors.sidecar.start()
        yield doors, runs


@every_caller
@pytest.mark.parametrize("point", [name for name in LONG if name not in WRITES])
def test_a_run_killed_between_writes_and_repeated_makes_each_write_once(crashed, caller, point):
    doors, runs = crashed
    run = runs["long", point, None, caller]
    assert (list(run.repeat()["data"]), writes(doors, run.id)) == (LONG, WRITES)


@every_caller
@pytest.mark.parametrize("point", WRITES)
@pytest.mark.parametrize("outcome", ["done", "not_done"])
def test_a_write_killed_in_flight_is_unknown_until_it_is_settled(crashed, caller, point, outcome):
    doors, runs = crashed
    run, sent = runs["long", point, outcome, caller], WRITES[: WRITES.index(point) + 1]
    _, stopped = run.repeat(), run.repeat()
    assert (code(stopped), list(stopped["data"]["failed"]), writes(doors, run.id)) == ("outcome_unknown", [point], sent)
    assert list(stopped["data"]["done"]) == LONG[: LONG.index(point)]
    doors.settle(stopped, outcome)
    assert code(run.repeat()) is None
    assert writes(doors, run.id) == sorted(WRITES + [point] * (outcome == "not_done"))


@every_caller
@pytest.mark.parametrize("point", WRITES)
def test_where_keys_are_honoured_it_goes_again_under_its_first_key(crashed, caller, point):
    doors, runs = crashed
    run = runs["long_keyed", point, None, caller]
    assert (code(run.repeat()), writes(doors, run.id)) == (None, sorted([*WRITES, point]))
    keys = [{each.headers["Idempotency-Key"] for each in doors.service.got(run.id, name)} for name in WRITES]
    assert ([len(each) for each in keys], len(set.union(*keys))) == ([1, 1, 1], 3)


@every_caller
def test_what_a_write_in_flight_was_made_from_outlasts_the_crash(crashed, caller):
    doors, runs = crashed
    run = runs["transfer", "debit", None, caller]
    doors.settle(run.repeat(), "done")
    assert code(run.repeat()) is None
    assert [each.json()["amount"] for each in doors.service.got(run.id) if each.body] == [70, 70]


@every_caller
def test_a_nested_run_is_taken_up_too(crashed, caller):
    doors, runs = crashed
    run = runs["outer", "put", None, caller]
    doors.settle(run.repeat(), "done")
    assert code(run.repeat()) == "pending_confirm"
    doors.decide(run.id)
    assert (code(run.repeat()), writes(doors, run.id)) == (None, ["write2", "put", "pay", "write1", "write3"])


@every_caller
def test_a_write_that_met_a_conflict_is_tried_again_by_the_repeat(doors, id, caller):
    headers = CALLERS[caller]()
    doors.service.plan("write1", id, 409)
    assert code(doors.http("chained", {"id": id}, headers)) == "tool_failed"
    assert code(doors.http("chained", {"id": id}, headers)) is None
    assert doors.service.called(id) == ["put", "write1", "write1"]


def test_another_key_does_not_take_up_a_strangers_run(doors, id):
    first, second = CALLERS["key"](), CALLERS["key"]()
    doors.service.plan("write1", id, 400)
    assert code(doors.http("chained", {"id": id}, first)) == "tool_failed"
    assert code(doors.http("chained", {"id": id}, second)) == "possible_duplicate"
    assert code(doors.http("chained", {"id": id}, first)) is None
    assert doors.service.called(id) == ["put", "write1", "write1"]


def test_an_argument_that_a_step_reads_is_required_where_the_policy_gives_no_schema(doors):
    assert code(doors.http("chained", {})) == "invalid_arguments"


def test_a_step_is_not_given_a_trimmed_result(id):
    def trimmed(service, model):
        whole = policy(service, model)
        whole["tools"]["get"]["plugins"] = {"trim": {"max_chars": 300, "for_agent": True}}
        return whole

    with doors_for(trimmed) as doors:
        doors.service.plan("get", id, {"total": list(range(1000))})
        assert code(doors.http("transfer", {"id": id})) is None
        assert doors.service.got(id, "debit")[0].json() == {"amount": list(range(1000))}
