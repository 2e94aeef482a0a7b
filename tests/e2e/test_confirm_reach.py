"""An approval reaches exactly as far as what its approver saw, and what was approved can be run."""

import pytest

from reach_sidecar.testing import Use
from tests.support.confirming import LARGE, declare, staffed


@pytest.fixture(scope="module")
def shared():
    tools = declare("refund", LARGE) | declare("mail", {"when": "true"})
    tools |= declare("wipe", {"when": "true", "approvers": ["chat"]})
    with staffed(tools, identity={"roles": {"header": "X-Roles"}}) as desk:
        yield desk


def test_confirm_does_not_release_a_call_that_was_hidden_behind_another(desk):
    chat = desk.chat()
    chat.hold([desk.use("mail"), desk.use("wipe")])
    assert "wipe" not in chat.text
    assert chat.user("confirm") == []


def test_a_call_too_long_to_show_goes_to_an_operator(desk):
    chat = desk.chat()
    approval = chat.hold(desk.use("wipe", payee="test " * 1000 + "prod"))
    assert chat.user("confirm") == []
    assert desk.decide("approve", approval)["state"] == "approved"


def test_a_long_call_that_the_user_is_asked_about_is_shown_whole(desk):
    chat = desk.chat()
    chat.hold(desk.use("wipe", payee="test " * 500 + "prod"))
    assert "test prod" in chat.text


def test_identical_calls_of_one_reply_each_have_an_approval(desk):
    chat, twins = desk.chat(), [desk.use(), desk.use()]
    chat.hold(twins)
    for approval in [key for key, held in desk.waiting().items() if held["arguments"]["order"] == desk.order]:
        desk.decide("approve", approval)
    assert [desk.run(call) for call in chat.user("Go on.", twins)] == [{"receipt": 1}, {"receipt": 2}]


@pytest.mark.parametrize("given", [{}, {"payee": ""}], ids=["left out", "empty"])
def test_a_value_that_the_tools_code_fills_in_needs_one_more_approval(desk, given):
    chat, use = desk.chat(), desk.use("wipe", **given)
    filled = Use(use.tool, use.arguments | {"payee": "someone"})
    chat.hold(use)
    assert chat.user("confirm")
    desk.decide("approve", desk.hold(filled))
    assert chat.result("held", use)
    assert desk.run(filled) == {"receipt": 1}


def test_the_model_is_not_urged_to_repeat_a_confirmed_call_that_the_shop_rejected(desk):
    chat = desk.chat()
    chat.hold(desk.use())
    desk.shop.statuses.append(400)
    chat.result(desk.run(*chat.user("confirm")))
    assert not desk.told("has been approved")


def test_a_request_with_other_roles_does_not_spend_the_approval(desk):
    chat = desk.chat(headers={"X-Roles": "boss"})
    chat.hold(desk.use())
    [call] = chat.user("confirm")
    assert desk.hold(call, {"X-Roles": "guest"})
    assert desk.run(call, {"X-Roles": "boss"}) == {"receipt": 1}
