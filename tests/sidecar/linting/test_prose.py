import random

import pytest

from reach_sidecar.linting import prose
from reach_sidecar.linting.likeness import look_alikes


@pytest.mark.parametrize(
    ("text", "when", "when_not"),
    [
        ("Gets an order.", False, False),
        ("Lists the names used for monitoring. Fails if the file cannot be read.", False, False),
        ("Use it when the user gives an id.", True, False),
        ("Use this tool to look up an order.", True, False),
        ("Use for recent events; not for arithmetic.", True, True),
        ("Do not use it when the order has shipped.", False, True),
        ("Don’t call this for refunds.", False, True),
        ("Call it after get_order, but never call it for gifts.", True, True),
        ("When the user asks for a refund, call this. For exchanges, use swap_item.", True, True),
        ("When to use: lost parcels.\nWhen not to use: late ones.", True, True),
        ("Use only when the order is paid.", True, True),
        ("查询订单。", False, False),
        ("用于查询订单，识别用户类别。", False, False),
        ("当用户询问订单状态时使用。", True, False),
        ("不要用于退款。", False, True),
        ("不要在订单已发货时使用。", False, True),
        ("适用于已付款的订单，不适用于礼品卡。", True, True),
        ("用户给出订单号时调用；退款请改用refund。", True, True),
    ],
)
def test_when_to_use_and_when_not(text, when, when_not):
    assert (prose.says_when(text), prose.says_when_not(text)) == (when, when_not)


@pytest.mark.parametrize(
    "text",
    [
        "Gets an order. If it fails, retry.",
        "Retry up to 3 times on error.",
        "On a timeout please try again.",
        "If the call fails try again later.",
        "It is safe to retry.",
        "Keep trying until it works.",
        "If you get an error, call this tool again.",
        "If it does not respond, retry the request.",
        "Do not give up, retry until it succeeds.",
        "Failed calls should be retried.",
        "You should automatically retry on 503.",
        "查询订单。如果失败，请重试。",
        "失败时重试三次。",
        "超时后可以再试一次",
        "服务不可用时请稍后重试。",
        "如果出错，重新调用本工具。",
        "失败时请自动重试。",
    ],
)
def test_an_order_to_retry_is_found(text):
    assert prose.retry_order("get_order", text).rstrip(".") in text


@pytest.mark.parametrize(
    "text",
    [
        "Do not retry.",
        "If it fails, don't try again.",
        "Never retry on failure; tell the user.",
        "Do not cancel or retry it.",
        "It must not be retried.",
        "Retries are automatic.",
        "Retry a failed payment.",
        "The server will wait and retry.",
        "If it fails, tell the user to try again later.",
        "Returns the retry count.",
        "Call it again with the cursor for the next page.",
        "If nothing is found, try again with a broader query.",
        "失败时不要重试。",
        "请勿重试，直接告知用户。",
        "系统会自动重试失败的请求。",
        "失败时请告诉用户稍后重试。",
        "返回失败后的重试次数。",
        "重试失败的任务。",
    ],
)
def test_other_talk_of_retries_is_no_order(text):
    assert prose.retry_order("get_order", text) is None


def test_a_tool_about_retries_may_say_what_it_does_and_no_more():
    assert prose.retry_order("retry_request", "Retry the request with this id.") is None
    assert prose.retry_order("retry_request", "Retry the request. On error, try again.") == "On error, try again"


@pytest.mark.parametrize(
    ("says", "yes", "no"),
    [
        (prose.says_what_returns, "Returns id and status.", "Starts the return of an item."),
        (prose.says_what_returns, "The result has a list of ids.", "Gets match results."),
        (prose.says_what_returns, "返回订单号和状态。", "预测比赛结果。"),
        (prose.has_example, "A city, e.g. Paris", "The user's city, or the order's"),
        (prose.has_example, "城市，如北京", "城市，如果已知"),
    ],
)
def test_return_values_and_examples(says, yes, no):
    assert (says(yes), says(no)) == (True, False)


def test_look_alikes_in_both_languages():
    texts = ["Gets the status of an order.", "查询订单的物流状态", "Cancels an order.", "", ""]
    assert list(look_alikes([*texts, "Get the order status", "查询订单物流状态。", "查询订单的金额"])) == [
        (5, 0),
        (6, 1),
    ]


def test_look_alikes_are_those_that_comparing_every_pair_finds():
    rng = random.Random(0)
    sets = [set(rng.sample(range(16), rng.randint(3, 12))) for _ in range(120)]
    alike = [i for i, a in enumerate(sets) if any(len(a & b) >= 0.8 * len(a | b) for b in sets[:i])]
    assert len(alike) > 5
    assert [index for index, _ in look_alikes([" ".join(map(str, words)) for words in sets])] == alike
