"""What is held, how it is approved or declined, and what the model, the user and the operator learn."""

import base64
import hmac
import json
import subprocess
import sys
from urllib.error import HTTPError

import pytest

from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Say, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.confirming import LARGE, declare, every_place, every_way, over_the_wire, session, staffed

KEY = b"a key that signs webhooks"
SECRETS = {"plain": KEY.decode(), "whsec": "whsec_" + base64.b64encode(KEY).decode()}


@pytest.fixture(scope="module")
def hook():
    with wire.Upstream() as hook:
        yield hook


@pytest.fixture(scope="module")
def shared(hook):
    tools = declare("refund", LARGE) | declare("bulk", True) | declare("typo", {"when": "args.amuont > 100"})
    for risk in ("money", "irreversible", "external"):
        tools |= declare(risk, risk=[risk])
    for name, secret in (SECRETS | {"mangled": "whsec_abcde"}).items():
        tools |= declare(name, LARGE | {"webhook": {"url": f"{hook.url}/held", "secret": secret}})
    tools |= declare("chat_only", LARGE | {"approvers": ["chat"], "question": "Shall I do {summary}?"})
    tools |= declare("shadowed", LARGE | {"mode": "shadow"})
    tools["gentle_http"] = declare("gentle", LARGE, refusal_status=200)["gentle_http"]
    with staffed(tools) as desk:
        yield desk


# What is held


@every_place
def test_a_call_under_the_limit_is_not_held(desk):
    small = desk.use(amount=100)
    assert desk.chat().open(small) == [small]
    assert desk.run(small) == {"receipt": 1}


@every_place
@pytest.mark.parametrize("risk", ["money", "irreversible", "external"])
def test_a_risk_is_enough_to_hold_a_call_for_an_operator(desk, risk):
    chat = desk.chat()
    approval = chat.hold(desk.use(risk, amount=1))

    assert chat.text == f"{CODES['pending_confirm'].en} (#{approval})"
    assert desk.waiting()[approval]["reason"] == f"risk: {risk}"
    assert chat.user("confirm", desk.use(risk, amount=1)) == []


@every_place
@pytest.mark.parametrize("shape", [lambda ids: ids, lambda ids: [{"ids": ids}]], ids=["flat", "nested"])
def test_eleven_items_are_held_and_ten_are_not(desk, shape):
    ten, eleven = (desk.use("bulk", items=shape(list(range(count)))) for count in (10, 11))

    assert desk.chat().open(ten) == [ten]
    approval = desk.chat().hold(eleven)
    assert desk.waiting()[approval]["reason"] == "more than 10 items"


@every_place
def test_an_error_in_the_condition_holds_the_models_call(desk):
    approval = desk.chat().hold(desk.use("typo", amount=1))
    assert desk.waiting()[approval]["reason"].startswith("it cannot be checked")


@over_the_wire
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("refund", {}), ("money", {}), ("bulk", {"ids": [0] * 11}), ("typo", {}), ("refund", {"amount": "500"})],
    ids=["when", "risk", "items", "an error in when", "a type that when cannot compare"],
)
def test_a_request_with_no_model_behind_it_is_held_too(desk, tool, arguments):
    assert desk.hold(desk.use(tool, **arguments), session()) in desk.waiting()
    assert desk.runs == 0


def test_a_held_http_request_gets_428_and_is_told_not_to_retry(desk):
    reply = desk.send(desk.use())

    assert (*reply.refusal, reply.headers["x-should-retry"]) == (428, "pending_confirm", "false")
    assert reply.json()["data"]["summary"] == f'refund_http (order: "{desk.order}", amount: 500)'
    assert reply.json()["error"]["say"] == CODES["pending_confirm"].en


@pytest.mark.parametrize("place", ["mcp"])
def test_a_held_mcp_call_gets_an_error_result(desk):
    reply = desk.send(desk.use())
    assert (reply.status, reply.json()["result"]["isError"]) == (200, True)


def test_refusal_status_200_changes_the_status_and_nothing_else(desk):
    reply = desk.send(desk.use("gentle"))
    assert (*reply.refusal, reply.json()["status"], desk.runs) == (200, "pending_confirm", "pending_confirm", 0)

    desk.decide("approve", reply.json()["data"]["id"])
    assert desk.run(desk.use("gentle")) == {"receipt": 1}


@every_place
def test_asking_twice_makes_one_approval(desk):
    chat = desk.chat()
    approval = chat.hold(desk.use())
    assert chat.hold(desk.use()) == approval


def test_the_question_shows_no_line_break_or_reordering_that_the_model_wrote(desk):
    chat = desk.chat()
    chat.hold(Use("refund_http", {"payee": "x\n\u202e" + "y" * 3000, "amount": 500}))
    assert chat.text.isprintable()
    assert "amount: 500" in chat.text


@every_place
def test_shadow_mode_reports_a_hold_and_lets_the_call_run(desk):
    use, before = desk.use("shadowed"), desk.waiting()

    assert desk.chat().open(use) == [use]
    assert desk.run(use) == {"receipt": 1}
    assert desk.sidecar.audit(tool_name=use.tool, event="verdict", status="held", plugin="confirm", shadow=True)
    assert desk.waiting() == before


# Approving


@every_place
@every_way
@wire.streamed_or_not
def test_the_model_is_told_of_an_operators_approval_and_its_call_then_runs(desk, way, stream):
    chat, use = desk.chat(way, stream), desk.use()
    desk.decide("approve", chat.hold(use))

    assert chat.user("Any news?", use) == [use]
    assert "has been approved" in desk.model.seen[-1].last.text
    assert chat.result(desk.run(use), Say("Refunded.")) == []
    assert (chat.text, desk.runs) == ("Refunded.", 1)
    assert chat.user("Thanks.") == []
    assert desk.told("has been approved") == 1


@every_place
@every_way
@wire.streamed_or_not
def test_confirming_in_chat_releases_the_stored_call_without_asking_the_model(desk, way, stream):
    chat, use = desk.chat(way, stream), desk.use()
    approval = chat.hold(use)
    assert f'{use.tool} (order: "{desk.order}", amount: 500)' in chat.text

    assert chat.user("确认。") == [use]
    assert len(desk.model.seen) == 1
    assert chat.result(desk.run(use), Say("Refunded.")) == []
    assert (chat.text, desk.model.seen[-1].last.text) == ("Refunded.", '{"receipt": 1}')
    assert chat.user("Thanks.") == []
    assert approval not in desk.waiting()


@pytest.mark.parametrize("words", ["confirm", " Confirmed! ", "I CONFIRM.", "确认", "我确认！", "确认执行", "確認"])
def test_each_documented_word_confirms(desk, words):
    chat = desk.chat()
    chat.hold(desk.use())
    assert chat.user(words) == [desk.use()]


@over_the_wire
def test_a_held_request_runs_once_it_is_approved(desk):
    headers = session()
    desk.decide("approve", desk.hold(desk.use(), headers))
    assert desk.run(desk.use(), headers) == {"receipt": 1}


def test_an_operator_cannot_approve_what_only_the_user_may(desk):
    chat, use = desk.chat(), desk.use("chat_only")
    with pytest.raises(HTTPError, match="403"):
        desk.decide("approve", chat.hold(use))

    assert chat.text.startswith("Shall I do chat_only_http (")
    assert chat.user("confirm") == [use]


def test_the_tools_code_may_add_a_field_of_its_own_to_an_approved_call(desk):
    chat = desk.chat()
    chat.hold(desk.use())
    chat.user("confirm")
    assert desk.run(desk.use(source="agent")) == {"receipt": 1}


@over_the_wire
@pytest.mark.parametrize("proposed", [True, False], ids=["from a model", "a session only"])
def test_a_repeat_of_an_approved_write_gets_its_first_result_and_is_not_held(desk, proposed):
    chat, use, headers = desk.chat(), desk.use(), {} if proposed else session()
    desk.decide("approve", chat.hold(use) if proposed else desk.hold(use, headers))
    assert not proposed or chat.user("Any news?", use) == [use]
    before = desk.waiting()

    assert [desk.run(use, headers) for _ in range(3)] == [{"receipt": 1}] * 3
    assert (desk.runs, desk.waiting()) == (1, before)


@over_the_wire
def test_a_model_that_repeats_an_approved_write_at_once_gets_its_first_result(desk):
    chat, use = desk.chat(), desk.use()
    chat.hold(use)
    chat.user("confirm")

    assert chat.result(desk.run(use), use) == [use]
    assert (desk.run(use), desk.runs) == ({"receipt": 1}, 1)


@over_the_wire
@pytest.mark.parametrize("proposed", [True, False], ids=["from a model", "a session only"])
def test_an_approval_comes_back_when_nothing_was_done(desk, proposed):
    chat, use, headers = desk.chat(), desk.use(), {} if proposed else session()
    desk.decide("approve", chat.hold(use) if proposed else desk.hold(use, headers))
    assert not proposed or chat.user("Any news?", use) == [use]
    desk.shop.statuses.append(400)

    assert desk.send(use, headers).status == 400
    assert desk.run(use, headers) == {"receipt": 2}


def test_an_approval_stays_spent_when_the_outcome_is_unknown(desk):
    headers = session()
    desk.decide("approve", approval := desk.hold(desk.use(), headers))
    desk.shop.statuses.append(503)
    desk.send(desk.use(), headers)

    assert desk.send(desk.use(), headers).refusal == (504, "outcome_unknown")
    assert desk.runs == 1
    with pytest.raises(HTTPError) as refused:
        desk.decide("approve", approval)
    assert "spent" in refused.value.read().decode()


@every_place
def test_an_approval_is_not_lost_when_its_call_is_kept_back_with_a_held_sibling(desk):
    chat, use = desk.chat(), desk.use()
    desk.decide("approve", chat.hold(use))

    assert chat.user("Any news?", [use, desk.use(amount=900)]) == []
    assert chat.user("Only the first, then.", use) == [use]
    assert desk.run(use) == {"receipt": 1}


# Declining


@every_place
@every_way
def test_the_model_is_told_once_of_a_denial_and_cannot_make_the_call_anyway(desk, way):
    chat, use = desk.chat(way), desk.use()
    desk.decide("deny", approval := chat.hold(use))

    assert chat.user("Any news?", use, use) == []
    assert chat.text == CODES["denied"].en
    assert chat.user("Oh well.") == []
    assert desk.told("The held call") == desk.told("was declined, and was not carried out") == 1
    assert approval not in desk.waiting()


@over_the_wire
def test_a_denied_request_is_refused_and_cannot_be_approved_afterwards(desk):
    headers = session()
    desk.decide("deny", approval := desk.hold(desk.use(), headers))

    with pytest.raises(HTTPError, match="409"):
        desk.decide("approve", approval)
    assert (desk.run(desk.use(), headers)["error"]["code"], desk.runs) == ("denied", 0)


@every_place
def test_the_user_cannot_overrule_a_denial(desk):
    chat = desk.chat()
    desk.decide("deny", chat.hold(desk.use()))
    assert chat.user("confirm", desk.use(), desk.use()) == []


@every_way
@pytest.mark.parametrize("words", ["cancel", "取消"])
def test_cancelling_drops_the_call_and_a_change_of_mind_is_asked_about_afresh(desk, way, words):
    chat = desk.chat(way)
    approval = chat.hold(desk.use())

    assert chat.user(words) == []
    assert "was declined" in desk.model.seen[-1].last.text
    assert approval not in desk.waiting()
    assert chat.user("confirm", desk.use()) == []
    assert chat.reference != approval
    assert chat.user("confirm") == [desk.use()]


# The operator's view


def reach_approvals(sidecar, *words):
    where = ["--state", sidecar.state, "--admin", sidecar.admin_url.removeprefix("http://")]
    command = [sys.executable, "-m", "reach_sidecar", "approvals", *words, *where]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def deciders(desk, headers):
    lines = desk.sidecar.audit(event="approval", session_id=headers["Reach-Session"], at_least=4)
    return [(line["status"], line["details"].get("by")) for line in lines]


def test_reach_approvals_lists_approves_and_denies(desk):
    headers = session()
    good, bad = desk.hold(desk.use(), headers), desk.hold(desk.use(amount=900), headers)

    listed = reach_approvals(desk.sidecar).stdout
    assert f'{good}\n  tool      refund_http\n  arguments {{"order": "{desk.order}", "amount": 500}}' in listed
    assert reach_approvals(desk.sidecar, "approve", f"#{good}", "--by", "dana").stdout == f"{good}: approved\n"
    assert json.loads(reach_approvals(desk.sidecar, "deny", bad, "--by", "eli", "--json").stdout)["state"] == "denied"
    assert deciders(desk, headers)[2:] == [("approved", "dana"), ("denied", "eli")]
    assert desk.run(desk.use(), headers) == {"receipt": 1}


def test_reach_approvals_fails_for_an_unknown_id(desk):
    done = reach_approvals(desk.sidecar, "approve", "nonesuch")
    assert (done.returncode, done.stderr) == (1, "Error: there is no such approval\n")


@pytest.mark.parametrize("by", ["dana", "admin token", "chat: mei"])
def test_the_audit_follows_an_approval_and_says_who_decided(desk, by):
    chat, use = desk.chat(headers=(headers := session(**{"Reach-Actor": "mei"}))), desk.use()
    approval = chat.hold(use)
    if not by.startswith("chat"):
        desk.decide("approve", approval, **({"by": by} if by == "dana" else {}))
    chat.user("confirm")
    desk.run(use)

    assert deciders(desk, headers) == [("requested", None), ("approved", by), ("released", by), ("spent", by)]
    assert desk.order not in desk.sidecar.audit_file.read_text() + desk.sidecar.log()


@pytest.mark.parametrize("secret", SECRETS)
def test_a_signed_webhook_announces_a_held_call_once(desk, hook, secret):
    hook.play()
    first, again, second = (desk.hold(desk.use(secret, amount=amount)) for amount in (500, 500, 900))
    assert eventually(lambda: sum("body" in vars(request) for request in hook.requests) >= 2)

    assert sorted(request.headers["webhook-id"] for request in hook.requests) == sorted({first, again, second})
    for request in hook.requests:
        approval, headers = request.headers["webhook-id"], request.headers
        signed = f"{approval}.{headers['webhook-timestamp']}.".encode() + request.body
        assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
        assert request.json() == {"type": "approval.pending", "data": desk.waiting()[approval]}


def test_a_webhook_that_fails_is_tried_again_and_the_call_stays_held(desk, hook):
    hook.play(wire.whole(status="503 Unavailable"), wire.whole())
    approval = desk.hold(desk.use("plain"))

    assert eventually(lambda: len(hook.requests) == 2)
    assert (desk.hold(desk.use("plain")), desk.runs) == (approval, 0)


def test_a_webhook_secret_that_is_not_base64_is_reported_and_the_call_stays_held(desk):
    approval = desk.hold(desk.use("mangled"))

    assert desk.sidecar.audit(event="approval", status="unannounced", id=approval)
    assert "whsec_ must be base64" in desk.sidecar.log()
    assert approval in desk.waiting()
