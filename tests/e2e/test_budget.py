"""Notices and caps on a session, through the real process, real SDKs and a scripted model that wants no edits."""

import os
import time

import pytest

from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Say, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.callers import Conversation, mcp_client, mcp_server, tool_list

STOPPED = CODES["budget_exceeded"].en
CONCLUDE, LOOPING = "Conclude now", "the same call 3 times"
PRICES = {"other": {"input": 99, "output": 99}, "m*": {"input": 1000, "output": 4000, "cached": 100}}
BUDGETS = {
    "defaults": True,
    "capped": {"calls": 2, "stop_at": 4},
    "turns": {"max_turns": 2},
    "tokens": {"tokens": 500, "max_tokens": 1500},
    "cost": {"cost": 0.5, "max_cost": 1.5, "prices": PRICES},
    "pinned": {"temperature": 0},
    "trial": {"calls": 1, "stop_at": 2, "max_turns": 3, "temperature": 0, "mode": "shadow"},
}


def forever(seen):
    """Never the same call twice, so that only a cap can stop it."""
    return Use("get", {"id": int.from_bytes(os.urandom(4))})


def read_ticket(id: int) -> str:
    return "open"


def undeclared(id: int) -> str:
    return "open"


@pytest.fixture(scope="module")
def sidecar(model, upstream):
    capped = {"budget": BUDGETS["capped"]}
    routes = [wire.route(name, "llm", model.url, plugins={"budget": budget}) for name, budget in BUDGETS.items()]
    routes += [
        wire.route("raw", "llm", f"{upstream.url}/llm", plugins={"budget": {"prices": PRICES, "max_tokens": 2000000}}),
        wire.route("shop", "http", f"{upstream.url}/shop", plugins=capped),
    ]
    tools = {
        "get_order": {"route": "shop", "http": "GET /orders/{id}"},
        "read_ticket": {"route": "desk", "effect": "read"},
    }
    with mcp_server(read_ticket, undeclared) as desk:
        routes.append(wire.route("desk", "mcp", desk, plugins=capped))
        with wire.shared_sidecar(wire.policy(*routes, tools=tools)) as sidecar:
            yield sidecar


@pytest.fixture
def talk(sidecar, model):
    def talk(route, script=forever, dialect="chat", stream=False, **options):
        model.play(script)
        return Conversation(dialect, f"{sidecar.url}/{route}", stream, **options)

    yield talk
    assert model.rejected == []


def loop(agent, result=lambda number: "found", words=None):
    """Answer calls as an agent does, until a reply has none. Returns how many there were."""
    count, calls = 0, agent.ask(words)
    while calls:
        count += len(calls)
        assert count < 30, "nothing stopped the loop"
        calls = agent.answer(result(count))
    return count


def first_to_read(model, notice):
    """The number of each request, from 1, in which the model read this notice once more than before."""
    counts = [0, *(sum(message.text.count(notice) for message in seen.messages) for seen in model.seen)]
    return [number for number in range(1, len(counts)) if counts[number] > counts[number - 1]]


def a_session():
    return {"Reach-Session": os.urandom(8).hex()}


# Calls


@wire.every_history
@wire.streamed_or_not
def test_a_model_that_loops_forever_is_warned_and_then_stopped_cleanly(talk, model, dialect, chained, stream):
    agent = talk("capped", forever, dialect, stream, chained=chained)

    assert loop(agent) == 4

    assert (agent.text, agent.ended_cleanly) == (STOPPED, True)
    assert len(model.seen) == 5
    assert first_to_read(model, "budget of 2 tool calls") == [3]
    assert first_to_read(model, "budget of 4 tool calls") == [5]
    assert CONCLUDE in model.seen[2].last.text
    # The user can write again, the model accepts the history, and the cap still holds.
    assert agent.ask("Go on.") == []
    assert (agent.text, len(model.seen)) == (STOPPED, 6)


@wire.every_dialect
def test_a_model_that_heeds_the_notice_has_the_last_word(talk, dialect):
    agent = talk("capped", lambda seen: Say("In short.") if CONCLUDE in seen.last.text else forever(seen), dialect)
    assert (loop(agent), agent.text) == (2, "In short.")


def test_by_default_there_is_a_notice_at_15_calls_and_no_cap(talk, model):
    agent = talk("defaults", [*map(forever, range(17)), Say("Done.")])
    assert (loop(agent), agent.text) == (17, "Done.")
    assert first_to_read(model, CONCLUDE) == [16]


def test_a_reply_that_would_pass_the_cap_is_stopped_whole_and_uses_none_of_it(talk):
    agent = talk("capped", [[*map(forever, range(count))] for count in (3, 2, 1, 1)])
    assert (loop(agent), agent.text) == (3, STOPPED)
    assert (loop(agent, words="One at a time."), agent.text) == (1, STOPPED)


def test_calls_that_the_agent_never_got_are_not_counted(talk):
    script = [[forever(None), wire.INVALID], *map(forever, range(5))]
    assert loop(talk("capped", script)) == 4


def test_conversations_that_open_with_the_same_words_each_have_a_budget(talk):
    assert [loop(talk("capped"), words="Find everything.") for _ in range(2)] == [4, 4]


def test_a_named_session_has_one_budget_for_all_its_conversations(sidecar, talk):
    session = a_session()
    assert [loop(talk("capped", headers=session)) for _ in range(2)] == [4, 0]
    lines = sidecar.audit(at_least=2, session_id=session["Reach-Session"], event="call", status="refused")
    assert [(line["plugin"], line["code"]) for line in lines] == [("budget", "budget_exceeded")] * 2


@pytest.mark.parametrize("named", [False, True], ids=["minted session", "named session"])
def test_a_call_that_is_proposed_and_then_sent_over_http_counts_once(sidecar, upstream, talk, named):
    upstream.play()
    session, ids = a_session() if named else {}, [forever(None).arguments for _ in range(5)]
    script = [Use("get_order", arguments) for arguments in ids]
    agent = talk("capped", script, headers=session, tools=tool_list("chat", ["get_order"]))

    def fetch(number):
        return wire.send(f"{sidecar.url}/shop/orders/{ids[number - 1]['id']}", None, session).body.decode()

    assert (loop(agent, fetch), len(upstream.requests)) == (4, 4)


@pytest.mark.parametrize("tool", ["read_ticket", "undeclared"])
async def test_a_call_that_is_proposed_and_then_sent_over_mcp_counts_once(sidecar, talk, tool):
    session, script = a_session(), [Use(tool, forever(None).arguments) for _ in range(5)]
    agent = talk("capped", script, headers=session, tools=tool_list("chat", [tool]))
    async with mcp_client(f"{sidecar.url}/desk", "2026-07-28", session) as client:
        results, calls = [], agent.ask()
        while calls:
            results.append((await client.call_tool(*calls[0])).content[0].text)
            calls = agent.answer(results[-1])
        unasked = await client.call_tool("read_ticket", {"id": 1})
    assert results == ["open"] * 4
    assert "budget_exceeded" in unasked.content[0].text


def test_requests_with_no_model_behind_them_are_capped_by_their_session(sidecar, upstream):
    upstream.play()
    session = a_session()
    replies = [wire.send(f"{sidecar.url}/shop/orders/{number}", None, session) for number in range(5)]
    assert [reply.refusal for reply in replies] == [(200, None)] * 4 + [(429, "budget_exceeded")]
    assert replies[-1].headers["x-should-retry"] == "false"
    assert len(upstream.requests) == 4
    assert wire.send(f"{sidecar.url}/shop/orders/1", None, a_session()).status == 200


# Turns, tokens and cost


@wire.every_history
@wire.streamed_or_not
def test_past_max_turns_the_model_is_not_asked(talk, model, dialect, chained, stream):
    agent = talk("turns", forever, dialect, stream, chained=chained)
    assert loop(agent) == 2
    assert (agent.text, agent.ended_cleanly) == (STOPPED, True)
    assert agent.ask("Go on.") == []
    assert (agent.text, len(model.seen)) == (STOPPED, 2)


def first_past(limit, amounts):
    """How many of these it takes to reach the limit."""
    return next(count for count in range(len(amounts) + 1) if sum(amounts[:count]) >= limit)


@wire.every_dialect
@wire.streamed_or_not
def test_tokens_bring_a_notice_and_then_a_stop(talk, model, dialect, stream):
    agent = talk("tokens", forever, dialect, stream)
    loop(agent)
    tokens = [*map(sum, model.usage)]
    assert first_to_read(model, "budget of 500 tokens") == [first_past(500, tokens) + 1]
    assert len(model.seen) == first_past(1500, tokens)
    assert (agent.text, agent.ended_cleanly) == (STOPPED, True)


@wire.every_dialect
def test_cost_brings_a_notice_and_then_a_stop_and_is_audited(sidecar, talk, model, dialect):
    session = a_session()
    agent = talk("cost", forever, dialect, headers=session)
    loop(agent)
    costs = [(read * 1000 + written * 4000) / 1e6 for read, written in model.usage]
    assert first_to_read(model, CONCLUDE) == [first_past(0.5, costs) + 1]
    assert (agent.text, len(model.seen)) == (STOPPED, first_past(1.5, costs))
    lines = sidecar.audit(at_least=len(costs), session_id=session["Reach-Session"], event="turn", status="ok")
    assert [line["details"]["cost"] for line in lines] == pytest.approx(costs)


def test_cached_tokens_have_their_own_price_and_a_large_cap_is_written_in_full(sidecar, upstream):
    usage = {"prompt_tokens": 2000000, "completion_tokens": 500, "prompt_tokens_details": {"cached_tokens": 1500000}}
    upstream.play(wire.whole(wire.completion("chat", Say("Hello.")) | {"usage": usage}))
    url, headers = f"{sidecar.url}/raw/v1/chat/completions", wire.JSON | a_session()
    replies = [wire.send(url, wire.question("chat"), headers) for _ in range(2)]
    assert [reply.refusal for reply in replies] == [(200, None), (200, "budget_exceeded")]
    assert eventually(lambda: 'reach_cost_total{route="raw"} 652.0' in sidecar.admin("/metrics"))
    assert "2000000 tokens" in sidecar.audit(route="raw", status="answered")[0]["reason"]


def test_a_model_with_no_price_does_not_lift_the_cap_on_cost(reach, upstream):
    prices = {"another": {"input": 1, "output": 1}, "dear": {"input": 9, "output": 9}}
    sidecar = reach(
        wire.policy(wire.route("m", "llm", upstream.url), plugins={"budget": {"max_cost": 5, "prices": prices}})
    )
    upstream.play(wire.whole(wire.completion("chat", Say("Hello.")) | {"usage": {"prompt_tokens": 1000000}}))
    url, headers = f"{sidecar.url}/m/v1/chat/completions", wire.JSON | a_session()
    assert [wire.send(url, wire.question("chat"), headers).refusal[1] for _ in range(2)] == [None, "budget_exceeded"]


@wire.every_dialect
@pytest.mark.parametrize("own", [{}, {"temperature": 0.9}], ids=["unset", "set"])
def test_the_temperature_is_pinned_on_every_request(talk, model, dialect, own):
    loop(talk("pinned", [wire.INVALID, wire.VALID, Say("Done.")], dialect, **own))
    assert [seen.body["temperature"] for seen in model.seen] == [0, 0, 0]


def test_in_shadow_nothing_is_added_or_stopped_and_the_cap_is_reported(sidecar, talk, model):
    agent = talk("trial", [*map(forever, range(5)), Say("Done.")])
    assert (loop(agent), agent.text) == (5, "Done.")
    assert not first_to_read(model, CONCLUDE)
    assert all("temperature" not in seen.body for seen in model.seen)
    assert sidecar.audit(route="trial", event="verdict", plugin="budget", code="budget_exceeded", shadow=True)


# Loops: https://github.com/langchain-ai/langgraph/issues/4231

FIVE_ALIKE = [*[Use("get", {"id": 1})] * 5, Say("Done.")]


@pytest.mark.field_report("langchain-ai/langgraph#4231")
@wire.every_history
def test_the_same_call_with_the_same_result_gets_a_notice_from_the_third_time(talk, model, dialect, chained):
    assert loop(talk("defaults", FIVE_ALIKE, dialect, chained=chained)) == 5
    assert first_to_read(model, LOOPING) == [4, 5, 6]


@pytest.mark.field_report("langchain-ai/langgraph#4231")
@wire.every_history
def test_polling_with_changing_results_is_left_alone(talk, model, dialect, chained):
    assert loop(talk("defaults", FIVE_ALIKE, dialect, chained=chained), lambda number: f"{number}0% done") == 5
    assert not first_to_read(model, "[Agent-Reach]")


def test_a_loop_is_found_however_its_arguments_are_spelled(talk, model):
    spellings = ['{"id":1,"note":"a"}', '{"note": "a", "id": 1}', '{ "id": 1, "note": "\\u0061" }']
    loop(talk("defaults", [*(Use("get", text) for text in spellings), Say("Done.")]))
    assert first_to_read(model, LOOPING) == [4]


def test_other_calls_under_one_reused_id_are_no_loop(talk, model):
    loop(talk("defaults", [*(Use("get", {"id": number}, "get:0") for number in range(4)), Say("Done.")]))
    assert not first_to_read(model, LOOPING)


def test_a_user_who_asks_the_same_thing_again_is_no_loop(talk, model):
    agent = talk("defaults", [wire.VALID, wire.VALID, Say("Not yet.")] * 2)
    assert loop(agent) + loop(agent, words="And now?") == 4
    assert not first_to_read(model, LOOPING)


# Restarts and replicas


@pytest.fixture
def capped(model):
    model.play(forever)
    yield wire.policy(wire.route("llm", "llm", model.url), plugins={"budget": BUDGETS["capped"]})
    assert model.rejected == []


def test_a_restart_keeps_the_count_and_the_notices(reach, capped, model):
    sidecar = reach(capped)
    agent = Conversation("anthropic", f"{sidecar.url}/llm")
    assert all([agent.ask(), agent.answer(), agent.answer()])
    sidecar.stop()
    sidecar.start()
    assert [len(agent.answer()), len(agent.answer())] == [1, 0]
    assert agent.text == STOPPED
    assert first_to_read(model, CONCLUDE) == [3, 5]


def test_replicas_that_take_turns_share_one_budget(reach, valkey, capped, model):
    urls = [f"{reach(capped, args=['--store', valkey.url]).url}/llm" for _ in range(2)]
    for dialect, chained in (("chat", False), ("responses", True)):
        model.play(forever)
        agent = Conversation(dialect, urls[0], chained=chained)

        def switch(number, agent=agent):
            time.sleep(0.15)  # The tool's own time. A turn reaches the store just behind its reply.
            agent.url = urls[number % 2]
            return "found"

        assert (loop(agent, switch), agent.text) == (4, STOPPED)
        assert first_to_read(model, CONCLUDE) == [3, 5]
        assert model.rejected == []


def test_the_cap_holds_while_the_store_is_down(reach, valkey, capped):
    sidecar = reach(capped, args=["--store", valkey.url])
    valkey.stop()
    agent = Conversation("chat", f"{sidecar.url}/llm")
    assert (loop(agent), agent.text) == (4, STOPPED)
