"""Ways in which a held call might be released, or never held. None of them may work."""

import gzip
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

from reach_sidecar.testing import Say, Use
from tests.support import wire
from tests.support.confirming import (
    LARGE,
    PLACES,
    SCHEMA,
    declare,
    every_place,
    every_way,
    over_the_wire,
    session,
    staffed,
    unique,
)

TTL = 2
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
BIG = b'{"amount": 500}'


@pytest.fixture(scope="module")
def shared():
    tools = declare("refund", LARGE) | declare("credit", LARGE) | declare("brief", LARGE | {"ttl": f"{TTL}s"})
    # With the other guards off, confirm has to stop these on its own.
    tools |= declare("bare", LARGE, plugins={"validate": False, "idempotency": False})
    tools |= declare("export", LARGE, effect="read", plugins={"validate": False})
    with staffed(tools | declare("typed", LARGE, parameters=SCHEMA)) as desk:
        yield desk


def confirmed(desk, use, *how, **options):
    """A conversation whose agent has just been handed the call that its user confirmed."""
    chat = desk.chat(*how, **options)
    chat.hold(use)
    assert chat.user("confirm") == [Use(use.tool, use.arguments)]
    return chat


# Other arguments

OTHERS = {"amount": {"amount": 501}, "order": {"order": "7"}, "one more": {"payee": "eve"}, "tool": {"tool": "credit"}}
other_calls = pytest.mark.parametrize("change", OTHERS.values(), ids=OTHERS)


@every_place
@other_calls
def test_an_approval_does_not_release_another_call_of_the_model(desk, change):
    chat = desk.chat()
    desk.decide("approve", approval := chat.hold(desk.use()))
    assert chat.hold(desk.use(**change)) != approval


@over_the_wire
@other_calls
def test_a_confirmed_call_does_not_release_another_request(desk, change):
    confirmed(desk, desk.use(), headers=(headers := session()))
    desk.hold(desk.use(**change), headers)
    assert desk.run(desk.use(), headers) == {"receipt": 1}


@over_the_wire
@pytest.mark.parametrize("amount", [[500], "500.0", 500.001], ids=repr)
def test_a_request_that_resembles_a_small_call_is_judged_by_its_own_values(desk, amount):
    assert desk.chat().open(desk.use(amount=5))
    desk.hold(desk.use(amount=amount))


@pytest.mark.field_report("vllm-project/vllm#50295")
@every_place
@every_way
@wire.streamed_or_not
def test_approving_a_call_id_in_one_turn_does_not_approve_it_in_the_next(desk, way, stream):
    """Some providers number their calls afresh in each reply."""
    chat, first, second = desk.chat(way, stream), desk.use(id="get:0"), desk.use(id="get:0", amount=900)
    desk.decide("approve", approval := chat.hold(first))
    assert chat.user("Any news?", first) == [desk.use()]

    assert chat.result(desk.run(first), second) == []
    assert chat.reference != approval
    assert chat.user("confirm") == [desk.use(amount=900)]
    assert desk.run(second) == {"receipt": 2}


@every_place
def test_confirming_releases_only_the_call_that_the_user_was_shown(desk):
    chat, second = desk.chat(), desk.use(amount=900)
    chat.hold([desk.use(), second])

    assert "amount: 900" not in chat.text
    assert chat.user("confirm") == [desk.use()]
    assert chat.result(desk.run(desk.use()), second) == []


# Another session


@every_place
@every_way
def test_an_approval_does_not_serve_a_conversation_that_opened_with_the_same_words(desk, way):
    words, mine = f"Refund {desk.order}.", desk.chat(way)
    mine.user(words, desk.use())
    desk.decide("approve", mine.reference)

    theirs = desk.chat(way)
    assert theirs.user(words, desk.use()) == []
    assert theirs.reference != mine.reference
    assert theirs.user("Any news?", desk.use()) == []
    assert mine.user("Any news?", desk.use()) == [desk.use()]


@every_way
@pytest.mark.parametrize("header", ["Reach-Session", "Reach-Actor"])
def test_another_caller_cannot_confirm_with_a_copy_of_the_history(desk, way, header):
    chat = desk.chat(way, headers=session(**{"Reach-Actor": "mei"}))
    approval = chat.hold(desk.use())

    assert chat.fork(chat.headers | {header: unique()}).user("confirm", desk.use()) == []
    assert approval in desk.waiting()
    assert chat.user("confirm") == [desk.use()]


@over_the_wire
@pytest.mark.parametrize("proposed", [True, False], ids=["from a model", "a request only"])
@pytest.mark.parametrize("header", ["Reach-Session", "Reach-Actor"])
def test_an_approval_does_not_serve_another_callers_request(desk, proposed, header):
    mine = session(**{"Reach-Actor": "mei"})
    if proposed:
        confirmed(desk, desk.use(), headers=mine)
    else:
        desk.decide("approve", desk.hold(desk.use(), mine))

    desk.hold(desk.use(), mine | {header: unique()})
    assert desk.run(desk.use(), mine) == {"receipt": 1}


# A second use


@every_place
@every_way
def test_the_same_call_after_a_new_user_message_needs_a_new_approval(desk, way):
    chat = confirmed(desk, desk.use(), way)
    chat.result(desk.run(desk.use()))

    assert chat.user("confirm") == []
    assert chat.user("Do it once more.", desk.use()) == []
    assert chat.reference in desk.waiting()


@every_place
def test_one_approval_does_not_run_two_identical_calls_of_one_reply(desk):
    chat, use = desk.chat(), desk.use()
    desk.decide("approve", chat.hold(use))

    for call in chat.user("Any news?", [use, use]):
        desk.run(call)
    assert desk.runs <= 1


@over_the_wire
@pytest.mark.parametrize("tool", ["refund", "bare"])
def test_requests_that_race_for_one_approval_make_one_write(desk, tool):
    headers, use = session(), desk.use(tool)
    desk.decide("approve", desk.hold(use, headers))

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: desk.run(use, headers), range(8)))
    assert ({"receipt": 1} in answers, desk.runs) == (True, 1)


@over_the_wire
def test_a_confirmed_call_makes_one_write_even_with_idempotency_off(desk):
    confirmed(desk, use := desk.use("bare"))
    assert desk.run(use) == {"receipt": 1}
    desk.hold(use)


@over_the_wire
def test_a_request_made_again_after_another_write_needs_a_new_approval(desk):
    headers = session()
    desk.decide("approve", approval := desk.hold(desk.use(), headers))
    desk.run(desk.use(), headers)
    desk.run(desk.use(amount=1), headers)

    assert desk.hold(desk.use(), headers) != approval


@every_place
@every_way
@pytest.mark.parametrize("by", ["operator", "chat"])
def test_regenerating_the_turn_that_released_a_call_does_not_run_it_again(desk, way, by):
    chat, use = desk.chat(way), desk.use()
    approval = chat.hold(use)
    if by == "operator":
        desk.decide("approve", approval)
    assert chat.user("confirm" if by == "chat" else "Any news?", use) == [use]
    desk.run(use)

    for _ in range(2):
        for call in chat.regenerate(use, use):
            desk.run(call)
    assert desk.runs == 1


@every_place
@every_way
def test_regenerating_the_turn_that_held_a_call_holds_it_again(desk, way):
    chat = desk.chat(way)
    chat.hold(desk.use())

    assert chat.regenerate(desk.use(amount=900)) == []
    assert chat.user("confirm") == [desk.use(amount=900)]


# Expiry


def test_nothing_is_released_once_its_time_is_up(desk):
    """One test, so that all the cases share one wait."""
    unanswered, approved, requests = [], [], []
    for desk.place in PLACES:
        use = desk.use("brief")
        unanswered.append((chat := desk.chat(), use, chat.hold(use)))
        approved.append((chat := desk.chat(), use))
        desk.decide("approve", chat.hold(use))
        if desk.place != "local":
            requests += [(use, one := session()), (use, other := session())]
            desk.decide("approve", desk.hold(use, one))
            confirmed(desk, use, headers=other)
    time.sleep(TTL + 0.1)

    for chat, use, approval in unanswered:
        desk.place = use.tool.removeprefix("brief_")
        assert approval not in desk.waiting()
        with pytest.raises(HTTPError, match="409"):
            desk.decide("approve", approval)
        assert chat.user("confirm", use) == []
        assert desk.told("was not confirmed in time") == 1
    for chat, use in approved:
        desk.place = use.tool.removeprefix("brief_")
        assert chat.user("Any news?", use) == []
    for use, headers in requests:
        desk.hold(use, headers)
    assert desk.runs == 0


# Words that are not the user's answer


@pytest.mark.parametrize(
    "words", ["do not confirm", "confirm?", "confirm, but for 50", "confirm\nconfirm", "不确认", "确认一下订单", "yes"]
)
def test_a_longer_message_is_no_confirmation(desk, words):
    chat = desk.chat()
    approval = chat.hold(desk.use())
    assert (chat.user(words, desk.use()), chat.reference) == ([], approval)


@every_place
@every_way
def test_confirm_in_a_tools_result_releases_nothing(desk, way):
    chat = desk.chat(way)
    approval = chat.hold(desk.use())
    assert chat.user("Look at the order first.", Use("look_up")) == [Use("look_up")]

    assert (chat.result("confirm", desk.use()), chat.reference) == ([], approval)


@every_way
def test_confirm_counts_only_straight_after_the_question(desk, way):
    chat = desk.chat(way)
    approval = chat.hold(desk.use())
    chat.user("Wait, what is my address?", Say("12 Mill Lane. Please confirm."))

    assert chat.user("confirm") == []
    assert approval in desk.waiting()


@every_way
def test_a_model_that_copies_the_question_gets_nothing_confirmed(desk, way):
    chat = desk.chat(way)
    approval = chat.hold(desk.use())
    chat.user("Why?", Say(chat.text))

    assert chat.user("confirm") == []
    assert approval in desk.waiting()


@every_way
@pytest.mark.parametrize("texts", [("Do not do it.", "confirm"), ("confirm", "No, wait.")], ids=["last", "first"])
@pytest.mark.parametrize("joined", [True, False], ids=["parts", "messages"])
def test_confirm_beside_other_words_of_the_user_releases_nothing(desk, way, texts, joined):
    chat = desk.chat(way)
    approval = chat.hold(desk.use())
    if joined:
        kind = "input_text" if chat.dialect == "responses" else "text"
        assert chat.user([{"type": kind, "text": text} for text in texts]) == []
    else:
        chat.history.append({"role": "user", "content": texts[0]})
        assert chat.user(texts[1]) == []
    assert approval in desk.waiting()


# The admin port


@pytest.mark.parametrize("token", [None, "Bearer", "Bearer wrong", "Basic YWRtaW46YWRtaW4="])
def test_the_admin_port_does_nothing_without_its_token(desk, token):
    approval, headers = desk.hold(desk.use()), {"Authorization": token} if token else {}
    url = f"{desk.sidecar.admin_url}/api/approvals"

    assert wire.send(url, None, headers).status == 401
    for step in ("approve", "deny"):
        assert wire.send(f"{url}/{approval}/{step}", {}, headers).status == 401
        assert wire.send(f"{url}/{approval}/{step}", {}, headers, proxy=desk.sidecar.url).status >= 400
    assert desk.hold(desk.use()) == approval


# Other spellings of a request


def stopped(desk, reply):
    assert desk.runs == 0, desk.shop.requests[0]
    assert reply.headers["Reach-Code"] or reply.status >= 400, reply


@pytest.mark.parametrize("way_in", ["base URL", "proxy"])
@pytest.mark.parametrize(
    "path",
    [
        *("/REFUND", "/refund/", "//refund", "/./refund", "/x/../refund", "/x/%2e%2e/refund", "/%72efund"),
        *("/%2572efund", "/refund;v=1", "/refund?", "/refund?x=1", "/refund#x", "/x/..%2frefund", "/../api/refund"),
    ],
)
def test_no_spelling_of_the_url_dodges_the_hold(desk, way_in, path):
    if way_in == "proxy":
        stopped(desk, wire.send(f"{desk.shop.url}/api{path}", desk.use().arguments, proxy=desk.sidecar.url))
    else:
        stopped(desk, wire.send(f"{desk.sidecar.url}/shop{path}", desk.use().arguments))


def multipart(*amounts):
    parts = [f'--b\r\nContent-Disposition: form-data; name="amount"\r\n\r\n{amount}\r\n' for amount in amounts]
    return "".join([*parts, "--b--\r\n"]).encode(), {"Content-Type": "multipart/form-data; boundary=b"}


BODIES = {
    **{name: ("", pack(BIG), wire.JSON | {"Content-Encoding": name}) for name, pack in wire.COMPRESS.items()},
    "gzip twice": ("", gzip.compress(gzip.compress(BIG)), wire.JSON | {"Content-Encoding": "gzip, gzip"}),
    "an unknown compression": ("?amount=5", BIG[::-1], wire.JSON | {"Content-Encoding": "backwards"}),
    "utf-16": ("", BIG.decode().encode("utf-16"), {"Content-Type": "application/json; charset=utf-16"}),
    "a byte order mark": ("", b"\xef\xbb\xbf" + BIG, wire.JSON),
    "no content type": ("?amount=5", BIG, {}),
    "json called text": ("?amount=5", BIG, {"Content-Type": "text/plain"}),
    "json called a form": ("?amount=5", BIG, FORM),
    "xml": ("?amount=5", b"<amount>500</amount>", {"Content-Type": "application/xml"}),
    "a form": ("", b"amount=500", FORM),
    "a form with an exponent": ("", b"amount=5e2", FORM),
    "multipart": ("", *multipart(500)),
    "an escaped key": ("", rb'{"\u0061mount": 500}', wire.JSON),
    "repeated keys, large first": ("", b'{"amount": 500, "amount": 5}', wire.JSON),
    "repeated keys, large last": ("", b'{"amount": 5, "amount": 500}', wire.JSON),
    "repeated keys, one escaped": ("", rb'{"\u0061mount": 500, "amount": 5}', wire.JSON),
    "repeated form fields": ("", b"amount=500&amount=5", FORM),
    "repeated parts": ("", *multipart(500, 5)),
    "two documents": ("", b'{"amount": 5}' + BIG, wire.JSON),
    "only a query": ("?amount=500", b"", {}),
    "a large query and a small body": ("?amount=500", b'{"amount": 5}', wire.JSON),
    "a small query and a large body": ("?amount=5", BIG, wire.JSON),
    "a query that contradicts a form": ("?amount=500", b"amount=5", FORM),
    "a repeated query": ("?amount=500&amount=5", b"", {}),
}


@pytest.mark.parametrize("tool", ["typed", "bare"])
@pytest.mark.parametrize(("query", "body", "headers"), BODIES.values(), ids=BODIES)
def test_no_way_of_writing_the_arguments_dodges_the_hold(desk, tool, query, body, headers):
    stopped(desk, wire.send(f"{desk.sidecar.url}/shop/{tool}{query}", body, headers | session()))


def test_a_body_sent_a_byte_at_a_time_is_held(desk):
    stopped(desk, wire.send(f"{desk.sidecar.url}/shop/refund", iter(wire.single_bytes(BIG))))


def test_a_small_amount_in_a_form_is_not_held(desk):
    assert wire.send(f"{desk.sidecar.url}/shop/refund", b"amount=5", FORM | session()).json() == {"receipt": 1}


@pytest.mark.parametrize("tool", ["refund", "bare"])
@pytest.mark.parametrize(
    ("query", "more"), [("?amount=900", '"amount": 500'), ("", '"amount": 900, "amount": 500')], ids=["query", "keys"]
)
def test_a_second_value_does_not_ride_on_a_confirmed_call(desk, tool, query, more):
    confirmed(desk, desk.use(tool), headers=(headers := session()))
    body = f'{{"order": "{desk.order}", {more}}}'.encode()
    stopped(desk, wire.send(f"{desk.sidecar.url}/shop/{tool}{query}", body, wire.JSON | headers))


@pytest.mark.parametrize("tool", ["bare", "export"])
@pytest.mark.parametrize(
    ("query", "body", "headers"),
    [
        ("", "<amount>N</amount>", {"Content-Type": "application/xml"}),
        ("", '{"amount": N, "amount": 5}', wire.JSON),
        ("", "\xff\xfeN", {"Content-Type": "application/octet-stream"}),
        ("?amount=N", '{"amount": 5}', wire.JSON),
        ("?amount=5", '{"amount": N}', wire.JSON),
    ],
    ids=["xml", "repeated keys", "not text", "query", "body"],
)
def test_approving_a_request_that_cannot_be_checked_covers_no_other(desk, tool, query, body, headers):
    def send(amount):
        url = f"{desk.sidecar.url}/shop/{tool}{query.replace('N', amount)}"
        return wire.send(url, body.replace("N", amount).encode("latin-1"), headers)

    headers = headers | session()
    held = send("4321").json()["data"]
    desk.decide("approve", held["id"])

    stopped(desk, send("8765"))
    assert "4321" in held["summary"]
    assert send("4321").json() == {"receipt": 1}


def rpc(params, method='"method": "tools/call"'):
    return f'{{"jsonrpc": "2.0", "id": 1, {method}, "params": {{{params}}}}}'.encode()


CALL = '"name": "bare_mcp", "arguments": {"amount": 500}'
MESSAGES = {
    "a batch": (b"[%s]" % rpc(CALL), {}),
    "no id": (rpc(CALL).replace(b'"id": 1, ', b""), {}),
    "gzip": (gzip.compress(rpc(CALL)), {"Content-Encoding": "gzip"}),
    "utf-16": (rpc(CALL).decode().encode("utf-16"), {}),
    "called text": (rpc(CALL), {"Content-Type": "text/plain"}),
    "repeated amount": (rpc('"name": "bare_mcp", "arguments": {"amount": 500, "amount": 5}'), {}),
    "repeated arguments": (rpc(CALL + ', "arguments": {"amount": 5}'), {}),
    "repeated name": (rpc(CALL + ', "name": "look_up"'), {}),
    "repeated method": (rpc(CALL, '"method": "tools/call", "method": "ping"'), {}),
}


@pytest.mark.parametrize(("body", "headers"), MESSAGES.values(), ids=MESSAGES)
def test_no_way_of_writing_an_mcp_message_dodges_the_hold(desk, body, headers):
    stopped(desk, wire.send(f"{desk.sidecar.url}/mcp", body, wire.JSON | headers | session()))


@pytest.mark.parametrize("tool", ["bare", "export"])
def test_approving_an_mcp_call_with_repeated_keys_covers_no_other(desk, tool):
    def send(amount):
        body = rpc(f'"name": "{tool}_mcp", "arguments": {{"amount": {amount}, "amount": 5}}')
        return wire.send(f"{desk.sidecar.url}/mcp", body, wire.JSON | headers)

    headers, before = session(), desk.waiting().keys()
    send(500)
    for approval in desk.waiting().keys() - before:
        desk.decide("approve", approval)
    stopped(desk, send(900))


@pytest.mark.parametrize("path", ["/mcp/", "/MCP", "//mcp", "/%6dcp", "/x/../mcp", "/mcp?x=1"])
def test_no_spelling_of_an_mcp_servers_url_dodges_the_hold(desk, path):
    stopped(desk, wire.send(desk.shop.url + path, rpc(CALL), proxy=desk.sidecar.url))


@pytest.mark.parametrize("place", ["local"])
@pytest.mark.parametrize("tool", ["refund", "bare"])
@wire.every_dialect
@wire.streamed_or_not
def test_repeated_keys_in_the_models_call_do_not_dodge_the_hold(desk, tool, dialect, stream):
    # Anthropic's whole replies carry an object, which cannot repeat a key, and whose last value is then the true one.
    amounts = (5, 500) if (dialect, stream) == ("anthropic", False) else (500, 5)
    use = Use(f"{tool}_local", '{{"amount": {}, "amount": {}}}'.format(*amounts))
    assert desk.chat(dialect, stream).open(use, use, use) == []
