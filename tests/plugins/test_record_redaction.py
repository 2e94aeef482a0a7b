import json

import pytest

from reach_plugins.record.redaction import Redactor
from reach_plugins.record.settings import Recording
from reach_sidecar.recordings import PLACEHOLDER


def redactor(key=b"key", **settings):
    return Redactor(key, [Recording(file="unused", **settings)])


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("Use Bearer ", "abc123.def456", ", please."),
        ("", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl", ""),
        ("key ", "sk-" + "a1" * 12, "."),
        ("", "AKIA" + "A1" * 8, ""),
        ("postgres://app:", "hunter22", "@db/shop"),
        ("https://shop.test/?access_token=", "abcdef", "&page=2"),
        ("{'password': '", "two words", "'}"),
        ("my password is ", "hunter2", "."),
        ("Write to ", "mia.li+x@example.co.uk", "."),
        ("电话是", "13800138000", "。"),
        ("Call ", "+44 20 7946 0958", " today"),
        ("Call ", "(555) 123-4567", "."),
        ("Card ", "4111 1111 1111 1111", " 12/27"),
        ("Card ", "4111111111111111", "."),
        ("Amex ", "378282246310005", ""),
    ],
)
def test_only_the_secret_in_a_text_is_replaced(before, secret, after):
    ours = redactor()
    assert ours.text(before + secret + after) == before + ours.placeholder(secret) + after


@pytest.mark.parametrize(
    "value",
    [
        "Order 411111111111111118 of 2024-05-15 12:30:00 cost 1234.50",
        "order number 4111111111111111, 订单号13800138000, 4111111111111112",
        "The token is missing. Bearer tokens expire.",
        {
            "order_id": "4111111111111111",
            "orderNo": 13800138000,
            "max_tokens": 100,
            "key": "SHOP-1",
            "time": 1715776200,
        },
        '{ "kept":   "as it was written" }',
    ],
)
def test_order_numbers_and_ordinary_values_stay(value):
    assert redactor().value(value) == value


def test_fields_keep_their_types_and_equal_values_get_equal_placeholders():
    ours = redactor(fields=("home_address",), patterns=("EMP-[0-9]{6}",))
    given = {"apiKey": "k-123456", "pin": 1234, "homeAddress": {"lines": ["1 Elm St"]}, "who": "EMP-123456"}
    found = ours.value(given)
    assert all(PLACEHOLDER.fullmatch(str(v)) for v in (found["apiKey"], found["pin"], found["who"]))
    assert PLACEHOLDER.fullmatch(found["homeAddress"]["lines"][0])
    assert found["pin"] == int(ours.value({"pin": "1234"})["pin"])
    assert json.loads(ours.text(json.dumps(given))) == found
    assert ours.text("I typed k-123456") == f"I typed {found['apiKey']}"
    assert redactor(b"another").value(given)["apiKey"] != found["apiKey"]


def test_personal_data_can_be_kept_but_secrets_cannot():
    found = redactor(redact_personal=False).value({"email": "a@example.com", "phone": "555", "token": "t"})
    assert (found["email"], found["phone"]) == ("a@example.com", "555")
    assert PLACEHOLDER.fullmatch(found["token"])
