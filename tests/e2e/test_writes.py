"""Which writes are repeats, over HTTP and MCP. An answer's `brief` is the sidecar's code and the shop's receipt."""

import pytest

from reach_sidecar.testing import Say
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.writes import HANG_UP, NOTE, PROTOCOLS, Hold, bench_for, session, unique

FIRST, SECOND, THIRD, REPLAYED = (None, 1), (None, 2), (None, 3), ("replayed", 1)
TOOLS = {
    "once": {"plugins": {"idempotency": {"scope": "session"}}},
    "toggle": {"plugins": {"idempotency": {"repeatable": True}}},
    "stamped": {"plugins": {"idempotency": {"ignore": ["sent_at", "meta.nonce"]}}},
    "unguarded": {"plugins": {"idempotency": False}},
    "watched": {"plugins": {"idempotency": {"mode": "shadow"}}},
    "send_email": {"route": None},
    "ring_bell": {"route": None, "plugins": {"idempotency": {"repeatable": True}}},
}

every_dialect = pytest.mark.parametrize("dialect", ["chat", "responses", "chained", "anthropic"])


@pytest.fixture(scope="module", params=PROTOCOLS)
def shared(request):
    with bench_for(request.param, TOOLS) as bench:
        yield bench


def key(text=None):
    return {"Idempotency-Key": text or unique()}


# With a key


def test_the_same_key_gets_the_first_result(bench):
    headers = key()
    first, again = bench.call("refund", headers), bench.call("refund", headers)
    assert (first.brief, again.brief, len(bench.shop.writes)) == (FIRST, REPLAYED, 1)
    assert (again.reply.status, again.data) == (first.reply.status, first.data)


def test_a_key_is_the_same_quoted_and_bare_and_is_forwarded_as_it_came(bench):
    text = unique()
    assert [bench.call("refund", key(each)).brief for each in (f'"{text}"', text)] == [FIRST, REPLAYED]
    assert bench.shop.writes[0].headers["Idempotency-Key"] == f'"{text}"'


def test_a_key_used_again_with_other_arguments_is_a_conflict(bench):
    headers = key()
    bench.call("refund", headers, amount=5)
    conflict = bench.call("refund", headers, amount=500)
    assert (conflict.data["error"]["code"], len(bench.shop.writes)) == ("idempotency_conflict", 1)
    assert conflict.reply.status == {"http": 422, "mcp": 200}[bench.protocol]
    assert bench.call("refund", headers, amount=5).brief == REPLAYED


def test_a_key_holds_whatever_came_between(bench):
    headers = key() | session()
    bench.call("refund", headers)
    bench.call("add_note", headers | key())
    assert bench.call("refund", headers).brief == REPLAYED


def test_one_actors_key_does_not_fetch_anothers_result(bench):
    headers = key()
    assert [bench.call("refund", headers | {"Reach-Actor": who}).brief for who in ("ada", "bob")] == [FIRST, SECOND]


def test_a_new_key_does_not_hide_a_linked_repeat(bench):
    bench.conversation().ask(bench.use())
    assert [bench.call("refund", key()).brief for _ in range(2)] == [FIRST, REPLAYED]


def test_a_new_key_does_not_hide_a_repeat_in_a_session(bench):
    headers = session()
    assert [bench.call("refund", headers | key()).brief for _ in range(2)] == [FIRST, REPLAYED]


def test_a_key_that_was_answered_with_a_replay_goes_on_getting_it(bench):
    headers, second = session(), key()
    bench.call("refund", headers | key())
    bench.call("refund", headers | second)
    bench.call("add_note", headers)
    assert bench.call("refund", headers | second).brief == REPLAYED


def test_new_keys_with_nothing_else_known_are_new_writes(bench):
    assert [bench.call("refund", key()).brief for _ in range(2)] == [FIRST, SECOND]


# Linked to a model call


@every_dialect
def test_a_request_with_no_new_model_call_behind_it_is_a_repeat(bench, dialect):
    bench.conversation(dialect).ask(bench.use())
    assert [bench.call().brief for _ in range(3)] == [FIRST, REPLAYED, REPLAYED]
    assert len(bench.shop.writes) == 1


@every_dialect
def test_the_model_asking_again_with_nothing_between_is_a_repeat(bench, dialect):
    chat = bench.conversation(dialect).ask(bench.use())
    chat.results([bench.call()], bench.use())
    assert (bench.call().brief, len(bench.shop.writes)) == (REPLAYED, 1)


def test_a_read_between_does_not_make_a_repeat_deliberate(bench):
    chat = bench.conversation().ask(bench.use())
    chat.results([bench.call()], bench.use("get_order"))
    chat.results([bench.call("get_order")], bench.use())
    assert bench.call().brief == REPLAYED


@every_dialect
def test_the_same_call_after_a_user_message_is_a_new_write(bench, dialect):
    chat = bench.conversation(dialect).ask(bench.use())
    chat.results([bench.call()], Say("Done."))
    chat.user("Once more, please.", bench.use())
    assert [bench.call().brief for _ in range(2)] == [SECOND, ("replayed", 2)]


@every_dialect
def test_the_same_words_said_again_are_a_new_user_message(bench, dialect):
    chat, words, got = bench.conversation(dialect), f"Another {unique()}.", []
    for _ in range(3):
        chat.user(words, bench.use())
        got.append(bench.call())
        chat.results(got[-1:], Say("Done."))
    assert [answer.brief for answer in got] == [FIRST, SECOND, THIRD]


def test_the_same_call_after_another_write_is_a_new_write(bench):
    chat = bench.conversation().ask(bench.use())
    chat.results([bench.call()], bench.use("add_note"))
    chat.results([bench.call("add_note")], bench.use())
    assert bench.call().brief == THIRD


def test_a_late_retry_is_a_repeat_though_another_write_came_between(bench):
    bench.conversation().ask([bench.use(), bench.use("add_note")])
    assert [bench.call(tool).brief for tool in ("refund", "add_note", "refund")] == [FIRST, SECOND, REPLAYED]


def test_a_write_whose_outcome_never_arrived_is_repeated_even_after_a_user_message(bench):
    chat = bench.conversation().ask(bench.use())
    bench.abandon().set()
    chat.results(["timed out"], Say("That failed."))
    chat.user("Try again.", bench.use())
    again = bench.call()
    assert again.brief == REPLAYED
    chat.results([again], Say("Done."))
    chat.user("And now a second one.", bench.use())
    assert bench.call().brief == SECOND


def test_a_write_whose_outcome_never_arrived_is_repeated_even_after_another_write(bench):
    chat = bench.conversation().ask(bench.use())
    bench.abandon().set()
    chat.results(["timed out"], bench.use("add_note"))
    chat.results([bench.call("add_note")], bench.use())
    assert bench.call().brief == REPLAYED


def test_identical_calls_in_one_reply_are_distinct(bench):
    bench.conversation().ask([bench.use(), bench.use()])
    assert [bench.call().code for _ in range(3)] == [None, None, "replayed"]
    assert len(bench.shop.writes) == 2


def test_identical_calls_in_one_reply_run_side_by_side(bench):
    bench.conversation().ask([bench.use(), bench.use()])
    bench.shop.play(hold := Hold())
    first = bench.begin()
    hold.reached()
    assert bench.call().brief == SECOND
    hold.set()
    assert first.answer().brief == FIRST


@pytest.mark.parametrize("dialect", ["chat", "chained"])
def test_a_reply_that_is_generated_again_does_not_write_again(bench, dialect):
    chat = bench.conversation(dialect).ask(Say("Shall I?"))
    chat.user("Yes.", bench.use())
    bench.call()
    chat.regenerate(bench.use())
    assert bench.call().brief == REPLAYED


@pytest.mark.field_report("vllm-project/vllm#50295")
def test_a_call_id_that_comes_again_with_other_values_is_another_write(bench):
    chat = bench.conversation().ask(bench.use(id="refund:0", amount=1))
    chat.results([bench.call(amount=1)], bench.use(id="refund:0", amount=2))
    assert bench.call(amount=2).brief == SECOND


def test_a_call_id_that_comes_again_after_a_user_message_is_another_write(bench):
    chat = bench.conversation().ask(bench.use(id="refund:0"))
    chat.results([bench.call()], Say("Done."))
    chat.user("Once more, please.", bench.use(id="refund:0"))
    assert bench.call().brief == SECOND


# Two conversations that look alike

same_id_or_not = pytest.mark.parametrize("call_id", [None, "call_0"], ids=["own ids", "one fixed id"])


@same_id_or_not
def test_two_conversations_that_open_alike_at_once_write_once_each(bench, call_id):
    words = f"Refund {bench.order}."
    for _ in range(2):
        bench.conversation().user(words, bench.use(id=call_id))
    assert [bench.call().brief for _ in range(2)] == [FIRST, SECOND]


@same_id_or_not
def test_two_conversations_that_open_alike_in_turn_write_once_each(bench, call_id):
    for expected in (FIRST, SECOND):
        chat = bench.conversation().user(f"Refund {bench.order}.", bench.use(id=call_id))
        answer = bench.call()
        assert answer.brief == expected
        chat.results([answer], Say("Done."))


@same_id_or_not
def test_two_conversations_with_the_same_first_exchange_write_once_each(bench, call_id):
    chats = [bench.conversation().user(f"Hello, {bench.order}.", Say("Hello.")) for _ in range(2)]
    for chat, expected in zip(chats, (FIRST, SECOND), strict=True):
        chat.user("A refund, please.", bench.use(id=call_id))
        assert bench.call().brief == expected


def test_a_retry_that_could_be_either_conversations_is_not_sent_and_gets_neithers_result(bench):
    for _ in range(2):
        bench.conversation().ask(bench.use())
    bench.call(), bench.call()
    assert (bench.call().brief, len(bench.shop.writes)) == (("possible_duplicate", None), 2)


# The model is told


@every_dialect
def test_the_model_is_told_of_a_repeat_in_that_result_and_the_same_on_later_turns(bench, dialect):
    bench.model.strict = True
    chat = bench.conversation(dialect).ask(bench.use())
    chat.results([bench.call()], [bench.use("get_order"), bench.use()])
    chat.results([bench.call("get_order"), bench.call()], Say("Done."))
    first, read, repeat = told = bench.told()
    assert NOTE not in first + read
    assert repeat.startswith(first)
    assert repeat.removeprefix(first).strip().startswith(NOTE)
    chat.user("Thank you.", Say("You are welcome."))
    chat.user("Goodbye.", Say("Goodbye."))
    assert bench.told() == told


@every_dialect
def test_among_several_results_a_note_follows_its_own_or_names_its_call(bench, dialect):
    chat = bench.conversation(dialect).ask(bench.use())
    chat.results([bench.call()], [bench.use(id="call_again"), bench.use("add_note")])
    chat.results([bench.call(), bench.call("add_note")], Say("Done."))
    _, repeat, other = bench.told()
    assert NOTE in repeat or any(name in other.partition(NOTE)[2] for name in ("call_again", "refund"))


def test_a_note_goes_to_one_result_though_call_ids_repeat(bench):
    bench.model.strict = True
    chat = bench.conversation().ask(bench.use(id="call_0"))
    chat.results([bench.call()], bench.use(id="call_0"))
    chat.results([bench.call()], bench.use("add_note", id="call_0"))
    chat.results([bench.call("add_note")], Say("Done."))
    assert [NOTE in text for text in bench.told()] == [False, True, False]


def test_the_model_learns_of_an_unknown_outcome_that_the_framework_hid(bench):
    if bench.protocol == "mcp":
        pytest.skip("an MCP refusal is a result, which frameworks pass on")
    chat = bench.conversation().ask(bench.use())
    bench.lose()
    chat.results(["An error occurred while running the tool."], Say("Let me check."))
    assert "outcome_unknown" in bench.told()[0].partition(NOTE)[2]


# A tool that runs inside the agent


@every_dialect
def test_a_repeat_of_a_write_inside_the_agent_is_stopped_and_the_model_told_why(bench, dialect):
    bench.model.strict = True
    chat = bench.conversation(dialect).ask(bench.use("send_email"))
    assert len(chat.calls) == 1
    chat.results(["sent"], bench.use("send_email"), Say("It is sent."))
    assert chat.calls == []
    assert "already" in bench.told()[-1]
    chat.user("Send it once more.", bench.use("send_email"))
    assert len(chat.calls) == 1


def test_a_model_that_insists_never_gets_its_repeat_to_the_agent(bench):
    chat = bench.conversation().ask(bench.use("send_email"))
    chat.results(["sent"], *[bench.use("send_email")] * 10)
    assert chat.calls == []
    assert chat.text


def test_inside_the_agent_twins_other_values_and_calls_after_another_write_all_run(bench):
    email = bench.use("send_email")
    chat = bench.conversation().ask([email, email])
    chat.results(["sent", "sent"], bench.use("send_email", to="bob"))
    chat.results(["sent"], email)
    assert len(chat.calls) == 1


def test_a_write_over_the_wire_counts_as_coming_between_two_inside_the_agent(bench):
    chat = bench.conversation().ask(bench.use("send_email"))
    chat.results(["sent"], bench.use())
    chat.results([bench.call()], bench.use("send_email"))
    assert len(chat.calls) == 1


def test_a_write_inside_the_agent_counts_as_coming_between_two_over_the_wire(bench):
    chat = bench.conversation().ask(bench.use())
    chat.results([bench.call()], bench.use("send_email"))
    chat.results(["sent"], bench.use())
    assert bench.call().brief == SECOND


def test_a_call_that_the_agent_was_given_is_not_given_again_when_the_reply_is_generated_again(bench):
    chat = bench.conversation(headers=session()).ask(bench.use("send_email"))
    assert chat.regenerate(bench.use("send_email")).calls == []


def test_a_repeatable_write_inside_the_agent_is_never_stopped(bench):
    chat = bench.conversation().ask(bench.use("ring_bell"))
    assert len(chat.results(["rung"], bench.use("ring_bell")).calls) == 1


# A session only


def test_the_same_write_in_a_session_is_a_repeat(bench):
    headers = session()
    first = bench.call("refund", headers)
    bench.call("get_order", headers)
    assert (first.brief, bench.call("refund", headers).brief) == (FIRST, REPLAYED)


def test_the_same_write_after_another_of_that_session_is_new(bench):
    headers = session()
    assert [bench.call(tool, headers).brief for tool in ("refund", "add_note", "refund")] == [FIRST, SECOND, THIRD]


def test_another_sessions_write_does_not_count_as_coming_between(bench):
    headers = session()
    bench.call("refund", headers)
    bench.call("add_note", session())
    assert bench.call("refund", headers).brief == REPLAYED


def test_another_session_actor_or_value_is_another_write(bench):
    one, two, three = (session() | {"Reach-Actor": "ada"} for _ in range(3))
    bench.call("refund", one), bench.call("refund", two), bench.call("refund", three)
    bench.call("refund", two | {"Reach-Actor": "bob"})
    bench.call("refund", three, amount=1)
    assert len(bench.shop.writes) == 5


def test_a_twin_that_may_be_an_unnamed_actors_is_not_sent_and_does_not_get_that_result(bench):
    headers = session()
    bench.call("refund", headers)
    assert bench.call("refund", headers | {"Reach-Actor": "bob"}).brief == ("possible_duplicate", None)


def test_a_rotated_token_and_reordered_fields_do_not_hide_a_repeat(bench):
    headers = session() | {"Reach-Actor": "ada"}
    bench.call("refund", headers | {"Authorization": "Bearer one"}, amount=5, reason="late")
    assert bench.call("refund", headers | {"Authorization": "Bearer two"}, reason="late", amount=5).brief == REPLAYED


def test_a_session_does_not_join_requests_to_no_declared_tool(bench):
    bench.tools["undeclared"], headers = bench.tools["refund"], session() | key()
    assert [bench.call("undeclared", headers).brief for _ in range(2)] == [FIRST, SECOND]


# Nothing known


def test_with_nothing_known_a_write_that_was_answered_may_be_made_again(bench):
    assert [bench.call().brief for _ in range(2)] == [FIRST, SECOND]


def test_with_nothing_known_two_callers_who_both_wait_are_two(bench):
    bench.shop.play(hold := Hold())
    first = bench.begin()
    hold.reached()
    second = bench.begin()
    bench.catch_up()
    hold.set()
    assert (first.answer().brief, second.answer().brief) == (FIRST, SECOND)


def test_a_transport_session_does_not_make_two_writes_one(bench):
    headers = {"Mcp-Session-Id": unique()}
    assert [bench.call("refund", headers).brief for _ in range(2)] == [FIRST, SECOND]


def test_with_nothing_known_a_twin_of_an_abandoned_write_is_a_possible_duplicate(bench):
    bench.abandon().set()
    for _ in range(2):
        twin = bench.call()
        assert (twin.data["error"]["code"], len(bench.shop.writes)) == ("possible_duplicate", 1)
        assert b"receipt" not in twin.reply.body
    if bench.protocol == "http":
        assert (twin.reply.status, twin.reply.headers["x-should-retry"]) == (409, "false")
    assert bench.call(amount=1).brief == SECOND


def test_with_nothing_known_a_twin_of_an_unknown_outcome_is_a_possible_duplicate(bench):
    bench.shop.play(HANG_UP)
    assert [bench.call().code for _ in range(2)] == ["outcome_unknown", "possible_duplicate"]
    assert len(bench.shop.writes) == 1


def test_a_slow_call_that_its_client_gives_up_on_and_sends_again_runs_once(bench):
    hold = bench.abandon()
    again = bench.begin()
    bench.catch_up()
    hold.set()
    assert (again.answer().code, len(bench.shop.writes)) == ("possible_duplicate", 1)


# Settings


def test_with_session_scope_a_twin_is_a_repeat_whatever_came_between(bench):
    chat = bench.conversation().ask(bench.use("once"))
    chat.results([bench.call("once")], bench.use("add_note"))
    chat.results([bench.call("add_note")], Say("Done."))
    chat.user("Once more, please.", bench.use("once"))
    assert bench.call("once").brief == REPLAYED


def test_with_session_scope_twins_in_one_reply_are_one(bench):
    bench.conversation().ask([bench.use("once"), bench.use("once")])
    assert [bench.call("once").brief for _ in range(2)] == [FIRST, REPLAYED]


def test_session_scope_ends_with_the_session(bench):
    headers = session()
    assert [bench.call(tool, headers).brief for tool in ("once", "add_note", "once")] == [FIRST, SECOND, REPLAYED]
    assert bench.call("once", session()).brief == THIRD


def test_a_repeatable_write_runs_for_every_model_call_but_not_for_a_retry(bench):
    chat = bench.conversation().ask(bench.use("toggle"))
    chat.results([bench.call("toggle")], bench.use("toggle"))
    assert [bench.call("toggle").brief for _ in range(2)] == [SECOND, ("replayed", 2)]


def test_ignored_fields_do_not_hide_a_repeat_and_are_still_sent(bench):
    headers = session()
    got = [
        bench.call("stamped", headers, sent_at=at, meta={"nonce": unique(), "desk": desk})
        for at, desk in [(1, "a"), (2, "a"), (3, "b")]
    ]
    assert [answer.brief for answer in got] == [FIRST, REPLAYED, SECOND]
    assert got[0].data["sent_at"] == 1


def test_an_ignored_field_that_the_model_fills_in_does_not_hide_its_repeat(bench):
    chat = bench.conversation().ask(bench.use("stamped", sent_at=1))
    chat.results([bench.call("stamped", sent_at=1)], bench.use("stamped", sent_at=2))
    assert bench.call("stamped", sent_at=2).brief == REPLAYED


def test_an_ignored_field_is_no_conflict_with_a_key(bench):
    headers = key()
    assert [bench.call("stamped", headers, sent_at=at).brief for at in (1, 2)] == [FIRST, REPLAYED]


def test_turned_off_every_request_is_sent(bench):
    headers = session() | key()
    assert [bench.call("unguarded", headers).brief for _ in range(2)] == [FIRST, SECOND]


def test_in_shadow_a_repeat_is_sent_and_reported(bench):
    headers = session(bench.order)
    assert [bench.call("watched", headers).brief for _ in range(2)] == [FIRST, SECOND]
    assert bench.sidecar.audit(session_id=bench.order, plugin="idempotency", shadow=True)


# Repeats of a write that is still running


@pytest.mark.parametrize("known", ["key", "session", "link"])
def test_repeats_wait_for_the_first_and_share_its_result(bench, known):
    headers = {"key": key(), "session": session(), "link": {}}[known]
    if known == "link":
        bench.conversation().ask(bench.use())
    bench.shop.play(hold := Hold())
    pending = [bench.begin("refund", headers) for _ in range(10)]
    hold.reached()
    bench.catch_up()
    hold.set()
    got = [each.answer().brief for each in pending]
    assert (got.count(FIRST), got.count(REPLAYED), len(bench.shop.writes)) == (1, 9, 1)


def test_a_write_outlives_its_caller_and_is_audited(bench):
    headers = session(bench.order)
    bench.abandon("refund", headers).set()
    assert bench.sidecar.audit(session_id=bench.order, event="result", status="ok")
    assert bench.call("refund", headers).brief == REPLAYED


def test_writes_that_150_clients_left_all_finish_and_none_is_made_twice(bench):
    sessions, hold = [session() for _ in range(150)], Hold()
    bench.shop.play(*[hold] * 150)
    pending = [bench.begin("refund", headers) for headers in sessions]
    assert eventually(lambda: len(bench.shop.writes) == 150, wire.PATIENCE)
    for each in pending:
        each.connection.close()
    bench.catch_up()
    hold.set()
    got = sorted(bench.call("refund", headers).brief for headers in sessions)
    assert got == [("replayed", receipt) for receipt in range(1, 151)]
