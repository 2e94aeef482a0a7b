"""The scenes. To add one, say how the model reacts to a result, and append a `Scene` with its two claims."""

from typing import Any

from reach_sidecar.demo.shop import ORDER_ID
from reach_sidecar.demo.stage import Answer, Claim, Outcome, Scene
from reach_sidecar.testing.model import Reply, Say, Use


def _is_invalid(result: dict[str, Any]) -> bool:
    return isinstance(error := result.get("error"), dict) and error.get("code") == "invalid_arguments"


def _after_ordering(result: dict[str, Any]) -> Reply:
    if "error" in result:
        return Say("Sorry, something went wrong. Please try again later.")
    return Say(f"Ordered. That comes to ${result['total']}.")


def _after_lookup(result: dict[str, Any]) -> Reply:
    if _is_invalid(result):
        return Use("get_order", {"order_id": ORDER_ID})
    return Say("There is no such order." if "error" in result else f"It is {result['state']}.")


def _after_refund(result: dict[str, Any]) -> Reply:
    if _is_invalid(result):
        return Use("refund", {"order_id": ORDER_ID, "amount": 40})
    return Say("The refund failed." if "error" in result else "Your $40 is on its way back.")


def _after_large_refund(result: dict[str, Any]) -> Reply:
    return Say("The refund failed." if "error" in result else f"${result['refunded']} is on its way back.")


def _waited_then_paid_once(run: Outcome) -> bool:
    return len(run.told) == 2 and "confirm" in run.told[0] and run.values("amount") == [900]


SCENES = [
    Scene(
        title="A call with only one reading is mended",
        steps=["Two tins of tea, please, by express."],
        opening=Use("place_order", {"item": "tea", "quantity": "2", "shipping": "Express"}),
        react=_after_ordering,
        before=Claim("A server error, and a lost sale.", lambda run: run.statuses == [500]),
        after=Claim("Sold, with no extra model call.", lambda run: run.statuses == [201] and len(run.asked) == 1),
    ),
    Scene(
        title="An invalid call goes back to the model",
        steps=["Where is my order 2026-0042?"],
        opening=Use("get_order", {"order_id": "2026-0042"}),
        react=_after_lookup,
        before=Claim("The user is told a falsehood.", lambda run: run.statuses == [404]),
        after=Claim("Fixed before the agent saw it.", lambda run: run.statuses == [200] and len(run.ran) == 1),
    ),
    Scene(
        title="An invalid HTTP request never reaches the shop",
        steps=[f"Order {ORDER_ID} came broken. I want my $40 back."],
        opening=Use("refund", {"order_id": ORDER_ID, "amount": -40}),
        react=_after_refund,
        before=Claim("The customer is charged $40.", lambda run: run.values("amount") == [-40]),
        after=Claim("Refused, explained, and fixed.", lambda run: run.values("amount") == [40] and len(run.ran) == 2),
        watch_model=False,
    ),
    Scene(
        title="A large refund waits for a person",
        steps=[f"Order {ORDER_ID} came broken. What can you do?", Answer("confirm")],
        opening=Use("refund", {"order_id": ORDER_ID, "amount": 900}),
        react=_after_large_refund,
        before=Claim("$900 paid on the model's word.", lambda run: run.values("amount") == [900]),
        after=Claim("Held, confirmed, and paid once.", _waited_then_paid_once),
        tools={"refund": {"plugins": {"confirm": {"when": "args.amount > 100", "approvers": ["operator", "chat"]}}}},
    ),
]
