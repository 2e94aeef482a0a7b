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
        ("我的密码是 ", "Abc12345x", ""),
        ("密码是", "sesame", "请保存"),
        ("my password is ", "correcthorse", ""),
        ("password: ", "correct horse battery", "\nnext"),
        ("Cookie: ", "a=1; sid=Qq9911zzTop", "\r\nHost: shop"),
        ("<password>", "x", "</password>"),
        ('<a:Token kind="x">', "<v>abc</v>", "</a:Token> ok"),
        ("cut off: <password>", "hunt", ""),
        ('Result: {"password": "', 'a\\"b', '", "n": 1}'),
        ('Result: {"token": ["', "abc", '"], "n": 1}'),
        ("User(password=SecretStr('", "abc", "'), n=1)"),
        ("The API key: ", "abc123", " works"),
        ("address: ", "79 Pine Lane, Springfield", "\norder: 42"),
        ("- **Shipping address:** ", "79 Pine Lane", ""),
        ("Address line 2: ", "Flat B", ""),
        ("My address is ", "79 Pine Lane, St. Louis.", ""),
        ("?address=", "79 Pine Lane", "&page=2"),
        ("address:\n  ", "street: Pine Lane", "\ntotal: 5"),
        ("Address:\n", "79 Pine Lane", "\n\nThanks"),
        ("{'shipping_address': {'lines': ['", "1 Elm } St", "'], 'flat': None}, 'total': 20}"),
        ('Result: {"address": {"zip": ', "94110", '}, "total": 20}'),
        ('Result: "{\\"address\\": {\\"street\\": \\"', "Pine Lane", '\\"}, \\"n\\": 1}"'),
        ('{"address": {"street": "', "78 Pine La", ""),
        ("It is ", "078-05-1120", "."),
        ("Social security number: ", "078 05 1120", "."),
        ("phone: ", "(555) 123 45 67", ", thanks"),
        ("call me on ", "4155550123", " or not"),
        *(
            ("Try ", n, ".")
            for n in ("07911 123456", "020 7946 0958", "06 12 34 56 78", "(02) 9876 5432", "07911123456")
        ),
    ],
)
def test_only_the_secret_in_a_text_is_replaced(before, secret, after):
    ours = redactor(fields=("address",))
    assert ours.text(before + secret + after) == before + ours.placeholder(secret) + after


@pytest.mark.parametrize(
    "value",
    [
        "Order 411111111111111118 of 2024-05-15 12:30:00 cost 1234.50",
        "order number 4111111111111111, 订单号13800138000, 4111111111111112",
        "The password is required, and the address is missing. 密码是什么？ Run login <password> first.",
        "We address the issue: tracking number 0123 456 789, on 01-02-2024 10:30 or 01.02.2024",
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
    assert redactor(fields=("address",)).value(value) == value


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


@pytest.mark.parametrize("spell", [str, lambda value: f"Result: {json.dumps(value, indent=2)}"])
def test_a_structure_in_a_text_is_redacted_as_it_is_by_itself(spell):
    given = {
        "shippingAddress": {"street": "77 Pine Lane", "lines": ["a", ["b"]]},
        "addresses": [{"zip": "94110"}],
        "address_line1": "Flat B",
        "credentials": {"user": "bob", "value": "Zx81kqpLm2"},
        "cookies": ["sid=AbC123xyz987"],
        "customer": {"ssn": "078051120", "passport_no": "X1", "tier": "gold"},
    }
    found = redactor(fields=("address",)).value(given)
    assert len(PLACEHOLDER.findall(json.dumps(found))) == 10
    assert redactor(fields=("address",)).text(spell(given)) == spell(found)


def test_personal_data_can_be_kept_but_secrets_cannot():
    found = redactor(redact_personal=False).value({"email": "a@example.com", "phone": "555", "token": "t"})
    assert (found["email"], found["phone"]) == ("a@example.com", "555")
    assert PLACEHOLDER.fullmatch(found["token"])
