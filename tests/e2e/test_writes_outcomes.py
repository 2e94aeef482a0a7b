"""Writes that fail, time out or are cut short, and the operator's part in settling them."""

import json
import socket
import stat
import subprocess
import sys
from urllib.error import HTTPError

import pytest

from reach_sidecar.testing import Say
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.writes import HANG_UP, NOTE, PROTOCOLS, Hold, bench_for, session, unique

FIRST, SECOND, REPLAYED = (None, 1), (None, 2), ("replayed", 1)
SNAPSHOT = {"audit": {"before_after": {"tool": "get_order", "fields": ["status"]}}}
RULES = {
    "http": {"refused": "body.fault == 'declined'", "unknown": "body.fault == 'lost'"},
    "mcp": {
        "refused": "body.structuredContent.fault == 'declined'",
        "unknown": "body.structuredContent.fault == 'lost'",
    },
}


@pytest.fixture(scope="module")
def closed_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture(scope="module", params=PROTOCOLS)
def shared(request, closed_port):
    tools = {
        "hasty": {"timeout": "300ms"},
        "promised": {"sla": "60ms"},
        "ruled": {"outcome": RULES[request.param]},
        "unretried": {"plugins": {"retry": False}},
        "unreachable": {"route": "down", "plugins": {"retry": False}},
        "charge": {"route": "keyed"},
        "charge_once": {"route": "keyed", "plugins": {"retry": False}},
        "cancel": {"plugins": SNAPSHOT},
    }
    routes = {"down": {"upstream": f"http://127.0.0.1:{closed_port}"}, "keyed": {"honours_idempotency_key": True}}
    with bench_for(request.param, tools, routes) as bench:
        yield bench


@pytest.fixture(params=PROTOCOLS)
def own(request):
    """A sidecar that the test may stop."""
    with bench_for(request.param, plugins={"idempotency": {"lease": "500ms"}}) as bench:
        yield bench


def settle(bench, write, outcome):
    bench.sidecar.admin(f"/api/writes/{write}/settle", {"outcome": outcome, "by": "olga"})


def reach_writes(bench, *words):
    where = ["--state", str(bench.sidecar.state), "--admin", bench.sidecar.admin_url.removeprefix("http://")]
    command = [sys.executable, "-m", "reach_sidecar", "writes", *words, *where]
    return subprocess.run(command, capture_output=True, text=True, timeout=wire.PATIENCE)


def refused_with(request):
    with pytest.raises(HTTPError) as refusal:
        request()
    with refusal.value:
        return refusal.value.code


# Timeouts


@pytest.mark.parametrize("tool", ["hasty", "promised"], ids=["timeout", "five times the sla"])
def test_a_write_that_outlasts_its_timeout_is_unknown_until_the_retry_gets_its_true_result(bench, tool):
    headers = session(bench.order)
    bench.shop.play(hold := Hold())
    late = bench.call(tool, headers)
    assert (late.code, late.reply.status) == ("outcome_unknown", {"http": 504, "mcp": 200}[bench.protocol])
    assert "0.3 s" in late.data["error"]["message"]
    hold.set()
    assert bench.sidecar.audit(session_id=bench.order, event="late", status="ok")
    assert (bench.call(tool, headers).brief, len(bench.shop.writes)) == (REPLAYED, 1)


def test_a_waiting_repeat_times_out_too_and_is_not_sent(bench):
    headers = session()
    bench.shop.play(hold := Hold())
    assert [bench.call("hasty", headers).code for _ in range(2)] == ["outcome_unknown"] * 2
    hold.reached()
    assert len(bench.shop.writes) == 1
    hold.set()


def test_a_late_answer_leaves_nothing_to_settle(bench):
    before, headers = bench.unknown(), session()
    bench.shop.play(hold := Hold())
    bench.call("hasty", headers)
    hold.set()
    assert eventually(lambda: bench.call("hasty", headers).brief == REPLAYED)
    assert bench.unknown() <= before


def test_a_late_refusal_frees_the_claim(bench):
    headers = session(bench.order)
    bench.shop.play(hold := Hold(then=400))
    assert bench.call("hasty", headers).code == "outcome_unknown"
    hold.set()
    assert bench.sidecar.audit(session_id=bench.order, event="late")
    assert bench.call("hasty", headers).brief == SECOND


def test_after_an_unknown_outcome_the_user_saying_try_again_gets_the_true_result(bench):
    chat = bench.conversation().ask(bench.use("hasty"))
    bench.shop.play(hold := Hold())
    chat.results([bench.call("hasty")], Say("I cannot tell whether that went through."))
    hold.set()
    chat.user("Try again.", bench.use("hasty"))
    assert (bench.call("hasty").brief, len(bench.shop.writes)) == (REPLAYED, 1)


# What frees a claim


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422, 429])
def test_a_plain_refusal_frees_the_claim(bench, status):
    headers = session()
    bench.shop.play(status)
    assert bench.call("unretried", headers).reply.status == status
    assert [bench.call("unretried", headers).brief for _ in range(2)] == [SECOND, ("replayed", 2)]


@pytest.mark.parametrize("step", [408, 409, 499, 500, 502, 503, 504, HANG_UP])
def test_an_answer_that_can_follow_a_commit_does_not(bench, step):
    headers = session()
    bench.shop.play(step)
    first, again = bench.call("refund", headers), bench.call("refund", headers)
    assert first.code == "outcome_unknown" if step == HANG_UP else first.data == {"fault": step}
    assert again.code in ("replayed", "outcome_unknown")
    assert (again.data.get("receipt"), len(bench.shop.writes)) == (None, 1)


def test_a_write_that_was_never_sent_frees_the_claim(bench):
    before, headers = bench.unknown(), session(bench.order)
    first, again = bench.call("unreachable", headers), bench.call("unreachable", headers)
    assert first.code == again.code
    assert first.code in ("unavailable", "upstream_failed")
    assert len(bench.sidecar.audit(at_least=2, session_id=bench.order, event="attempt")) == 2
    assert bench.unknown() <= before


def test_a_refusal_that_the_policy_reads_inside_a_200_frees_the_claim(bench):
    headers = session()
    bench.shop.play({"fault": "declined"})
    assert bench.call("ruled", headers).data == {"fault": "declined"}
    assert bench.call("ruled", headers).brief == SECOND


def test_an_error_inside_a_200_that_no_rule_reads_does_not(bench):
    headers = session()
    bench.shop.play({"fault": "declined"})
    bench.call("refund", headers), bench.call("refund", headers)
    assert len(bench.shop.writes) == 1


def test_an_answer_that_the_policy_calls_unknown_is_listed_and_blocks(bench):
    before, headers = bench.unknown(), session()
    bench.shop.play({"fault": "lost"})
    bench.call("ruled", headers)
    assert (bench.call("ruled", headers).code, len(bench.shop.writes)) == ("outcome_unknown", 1)
    assert len(bench.unknown() - before) == 1


def test_a_key_whose_write_was_refused_can_be_used_again(bench):
    headers = {"Idempotency-Key": unique()}
    bench.shop.play(400)
    bench.call("refund", headers)
    assert bench.call("refund", headers).brief == SECOND


def test_a_linked_write_that_was_refused_is_sent_when_the_model_asks_again(bench):
    chat = bench.conversation().ask(bench.use())
    bench.shop.play(400)
    chat.results([bench.call()], bench.use())
    assert bench.call().brief == SECOND


def test_of_the_repeats_waiting_on_a_write_that_is_refused_at_most_one_is_sent(bench):
    headers = session()
    bench.shop.play(hold := Hold(then=400))
    pending = [bench.begin("refund", headers) for _ in range(5)]
    hold.reached()
    bench.catch_up()
    hold.set()
    assert {each.answer().data.get("receipt") for each in pending} <= {None, 2}
    assert len(bench.shop.writes) <= 2


# A downstream that honours keys


@pytest.mark.parametrize("step", [503, HANG_UP])
def test_where_keys_are_honoured_a_failed_write_is_retried_under_its_key(bench, step):
    bench.shop.play(step)
    assert bench.call("charge", {"Idempotency-Key": bench.order}).brief == SECOND
    assert [write.headers["Idempotency-Key"] for write in bench.shop.writes] == [bench.order] * 2


def test_where_keys_are_honoured_no_resend_goes_without_one(bench):
    bench.shop.play(503)
    bench.call("charge", session())
    keys = [write.headers.get("Idempotency-Key") for write in bench.shop.writes]
    assert len(keys) == 1 or (keys[0] and len(set(keys)) == 1)


def test_where_keys_are_honoured_a_repeat_of_an_unknown_write_is_resent_under_the_first_key(bench):
    """The client makes a key per call, and the downstream would take a new key for a new charge."""
    headers = session()
    bench.shop.play(HANG_UP)
    assert bench.call("charge_once", headers | {"Idempotency-Key": bench.order}).code == "outcome_unknown"
    assert bench.call("charge_once", headers | {"Idempotency-Key": unique()}).data.get("receipt") == 2
    assert [write.headers["Idempotency-Key"] for write in bench.shop.writes] == [bench.order] * 2


def test_elsewhere_a_key_does_not_make_a_resend_safe(bench):
    headers = {"Idempotency-Key": unique()}
    bench.shop.play(HANG_UP)
    assert [bench.call("refund", headers).code for _ in range(2)] == ["outcome_unknown"] * 2
    assert len(bench.shop.writes) == 1


# Unknown outcomes


def test_an_unknown_outcome_blocks_that_operation_and_no_other(bench):
    headers = session()
    bench.lose("refund", headers)
    assert bench.call("refund", headers).code == "outcome_unknown"
    assert bench.call("refund", headers, amount=1).brief == SECOND
    assert bench.call("refund", session()).brief == (None, 3)


def test_another_write_between_does_not_lift_the_block(bench):
    headers = session()
    bench.lose("refund", headers)
    bench.call("add_note", headers)
    assert (bench.call("refund", headers).code, len(bench.shop.writes)) == ("outcome_unknown", 2)


def test_a_write_settled_as_not_done_can_be_made_again(bench):
    headers = session()
    settle(bench, write := bench.lose("refund", headers), "not_done")
    assert write not in bench.unknown()
    assert [bench.call("refund", headers).brief for _ in range(2)] == [SECOND, ("replayed", 2)]


def test_settling_as_not_done_also_frees_a_write_of_which_nothing_was_known(bench):
    settle(bench, bench.lose(), "not_done")
    assert bench.call().brief == SECOND


def test_a_write_settled_as_done_is_not_made_again_and_is_no_longer_called_unknown(bench):
    headers = session()
    settle(bench, write := bench.lose("refund", headers), "done")
    assert write not in bench.unknown()
    assert bench.call("refund", headers).code in ("replayed", "possible_duplicate")
    assert len(bench.shop.writes) == 1


def test_settling_is_audited_with_who_did_it(bench):
    settle(bench, bench.lose("refund", session(bench.order)), "done")
    assert eventually(lambda: "olga" in json.dumps(bench.sidecar.audit(session_id=bench.order, tool_name="refund")), 3)


def test_a_write_is_settled_once_and_only_in_so_many_words(bench):
    write = bench.lose("refund", headers := session())
    assert refused_with(lambda: settle(bench, write, "perhaps")) in (400, 422)
    assert refused_with(lambda: settle(bench, "no-such-write", "done")) == 404
    settle(bench, write, "done")
    assert refused_with(lambda: settle(bench, write, "not_done")) in (404, 409)
    bench.call("refund", headers)
    assert len(bench.shop.writes) == 1


def test_the_agent_cannot_list_or_settle_without_the_token(bench):
    write, url = bench.lose(), f"{bench.sidecar.admin_url}/api/writes"
    assert wire.send(f"{url}?state=unknown").status == 401
    assert wire.send(f"{url}/{write}/settle", {"outcome": "not_done", "by": "agent"}).status == 401
    assert write in bench.unknown()


def test_the_command_lists_unknown_writes_for_people_and_for_programs(bench):
    write = bench.lose("refund", session())
    table, listed = reach_writes(bench), reach_writes(bench, "--json")
    assert (table.returncode, listed.returncode) == (0, 0), table.stderr + listed.stderr
    assert write in table.stdout
    assert "refund" in table.stdout
    assert write in [each["id"] for each in json.loads(listed.stdout)]


@pytest.mark.parametrize(("flag", "sent"), [("--done", 1), ("--not-done", 2)])
def test_the_command_settles_a_write(bench, flag, sent):
    write = bench.lose("refund", headers := session())
    done = reach_writes(bench, "settle", write, flag)
    assert done.returncode == 0, done.stderr
    bench.call("refund", headers)
    assert (write in bench.unknown(), len(bench.shop.writes)) == (False, sent)


def test_the_command_does_not_guess_an_outcome_or_a_write(bench):
    write = bench.lose()
    for words in ([write], ["no-such-write", "--done"]):
        failed = reach_writes(bench, "settle", *words)
        assert failed.returncode
        assert "Traceback" not in failed.stderr
    assert write in bench.unknown()


# The audit


def test_a_write_is_in_the_audit_before_the_shop_has_it(bench):
    bench.shop.play(hold := Hold())
    pending = bench.begin("refund", session(bench.order))
    hold.reached()
    assert bench.sidecar.audit(at_least=0, session_id=bench.order, event="attempt")
    hold.set()
    pending.answer()


def test_a_repeat_is_audited_as_replayed_and_as_no_attempt(bench):
    for _ in range(2):
        bench.call("refund", session(bench.order))
    first, again = bench.sidecar.audit(at_least=2, session_id=bench.order, event="result")
    assert (first["status"], again["status"], again["plugin"]) == ("ok", "replayed", "idempotency")
    assert first["params_hash"] == again["params_hash"]
    assert len(bench.sidecar.audit(session_id=bench.order, event="attempt")) == 1


def test_the_audit_has_the_listed_fields_from_before_and_after_a_write(bench):
    assert bench.call("cancel", session(bench.order)).brief == FIRST
    [change] = bench.sidecar.audit(session_id=bench.order, event="change")
    assert change["tool_name"] == "cancel"
    assert change["before_after"] == {
        "before": {"status": "paid"},
        "after": {"status": "refunded"},
        "changed": ["status"],
    }
    assert "Private Lane" not in bench.sidecar.audit_file.read_text()


def test_a_repeat_changes_nothing_so_nothing_is_read_for_it(bench):
    headers = session(bench.order)
    bench.call("cancel", headers)
    assert bench.sidecar.audit(session_id=bench.order, event="change")
    assert (bench.call("cancel", headers).brief, bench.shop.reads) == (REPLAYED, 2)


# Restarts


def test_results_links_and_notes_survive_a_restart(own):
    own.model.strict = True
    keyed, in_session = {"Idempotency-Key": unique()}, session()
    own.call("add_note", keyed, text="a"), own.call("add_note", in_session, text="b")
    chat = own.conversation().ask(own.use())
    chat.results([own.call()], own.use())
    chat.results([own.call()], own.use())
    own.sidecar.stop()
    own.sidecar.start()
    assert own.call("add_note", keyed, text="a").brief == REPLAYED
    assert own.call("add_note", in_session, text="b").brief == ("replayed", 2)
    again = own.call()
    assert again.brief == ("replayed", 3)
    chat.results([again], Say("Done."))
    assert [NOTE in text for text in own.told()] == [False, True, True]


def test_a_sidecar_that_is_told_to_stop_first_finishes_a_write_whose_caller_left(own):
    hold = own.abandon("refund", headers := session())
    own.sidecar.process.terminate()
    assert eventually(lambda: "stopping" in own.sidecar.log())
    hold.set()
    own.sidecar.process.wait(wire.PATIENCE)
    own.sidecar.start()
    assert own.call("refund", headers).brief == REPLAYED


def test_a_write_cut_short_by_a_kill_is_unknown_until_it_is_settled(own):
    done, cut = session(), session()
    own.call("add_note", done)
    own.catch_up()
    hold = own.abandon("refund", cut)
    own.sidecar.kill()
    hold.set()
    own.sidecar.start()
    assert own.call("add_note", done).brief == REPLAYED
    assert (own.call("refund", cut).code, len(own.shop.writes)) == ("outcome_unknown", 2)
    [write] = eventually(own.unknown)
    settle(own, write, "not_done")
    assert own.call("refund", cut).brief == (None, 3)


@pytest.mark.parametrize("linked", [True, False], ids=["linked", "nothing known"])
def test_a_bare_retry_after_a_kill_is_not_sent(own, linked):
    if linked:
        own.conversation().ask(own.use())
    own.shop.play(hold := Hold())
    with own.begin().connection:
        hold.reached()
        own.sidecar.kill()
    own.sidecar.start()
    assert own.call().code == ("outcome_unknown" if linked else "possible_duplicate")
    assert len(own.shop.writes) == 1


def test_a_write_that_runs_longer_than_its_lease_keeps_it(own):
    headers = session()
    own.shop.play(hold := Hold())
    first = own.begin("refund", headers)
    hold.reached()
    assert not eventually(own.unknown, 1.2)
    again = own.begin("refund", headers)
    own.catch_up()
    hold.set()
    assert (first.answer().brief, again.answer().brief) == (FIRST, REPLAYED)


def test_a_reload_forgets_no_write(own):
    hold = own.abandon("refund", headers := session())
    assert own.sidecar.reload(own.sidecar.policy_file.read_text() + "language: zh\n")
    again = own.begin("refund", headers)
    hold.set()
    assert again.answer().brief == REPLAYED


def test_stored_results_are_for_the_sidecars_user_alone(bench):
    token = unique()
    bench.call("refund", session() | {"Authorization": f"Bearer {token}"})
    bench.catch_up()
    files = [file for file in bench.sidecar.state.rglob("*") if file.is_file() and file.suffix not in (".crt", ".pem")]
    assert stat.S_IMODE(bench.sidecar.state.stat().st_mode) == 0o700
    assert [file.name for file in files if file.stat().st_mode & 0o077] == []
    assert [file.name for file in files if token.encode() in file.read_bytes()] == []
