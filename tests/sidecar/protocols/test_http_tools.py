import gzip

import pytest

from reach_sidecar.endpoints import Endpoint
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Request
from reach_sidecar.protocols import http_tools
from reach_sidecar.protocols.http_tools import Location, Parts

JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
GZIP = JSON | {"Content-Encoding": "gzip"}
ORDER = Endpoint.parse("POST /orders/{id}")
LINKS = {"n": Location.parse("body.variables.count"), "shop": Location.parse("headers.X-Shop"), "unsent": None}


def parts(query="", body=b"", headers=JSON):
    found = Parts(Request.to("POST", f"https://shop.test/api/orders/7{query}", headers, body))
    found.path = {"id": "7"}
    return found


def rewritten(found, links=None, **changes):
    return found.rewritten(ORDER, "/api", links or {}, found.arguments(links or {})[0] | changes)


def test_arguments_are_the_path_the_query_and_the_body():
    assert parts("?dry=1", b'{"n": 2, "id": 7}').arguments({}) == ({"n": 2, "id": 7, "dry": "1"}, {"dry"})
    assert parts("", b"n=2", FORM).arguments({}) == ({"n": "2", "id": "7"}, {"n", "id"})
    assert parts("", b"[1]").arguments({})[0] == {"body": [1], "id": "7"}


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ('{"n": "é"}'.encode(), {}),
        ('{"n": "é"}'.encode(), FORM),
        (' {"n": "é"}'.encode(), {"Content-Type": "text/plain"}),
        ('{"n": "é"}'.encode("utf-8-sig"), JSON),
        ('{"n": "é"}'.encode("utf-16"), {"Content-Type": "Application/JSON; charset=UTF-16"}),
        (gzip.compress(b'{"\\u006e": "\\u00e9"}', mtime=0), GZIP),
        (b"n=%E9", {"Content-Type": FORM["Content-Type"] + "; charset=latin-1"}),
    ],
)
def test_a_request_says_the_same_however_its_body_is_spelled(body, headers):
    found = parts("", body, headers)
    assert (found.flaw, found.whole()) == (None, parts("", '{"n":"é"}'.encode()).whole())


@pytest.mark.parametrize(
    ("query", "body", "headers", "words"),
    [
        ("?id=8", b"", JSON, "given twice"),
        ("?n=1", b'{"n": 1000}', JSON, "given twice"),
        ("", b'{"n": 1, "n": 1000}', JSON, "given twice"),
        ("", b'{"n": "&n=1000&"}', FORM, "both as JSON and as a form"),
        ("", b"<n>1</n>", {"Content-Type": "text/xml"}, "neither JSON nor a form"),
        ("", b"{}", {"Content-Type": "application/json; charset=nonsense"}, "charset"),
        ("", b"{}", [*JSON.items(), *FORM.items()], "two Content-Type"),
        ("", b"{}", GZIP, "gzip|cut short"),
    ],
)
def test_a_request_that_a_server_might_read_otherwise_has_a_flaw(query, body, headers, words):
    found = parts(query, body, headers)
    found.arguments({})
    assert any(word in found.flaw for word in words.split("|"))


def test_requests_that_cannot_be_read_are_still_told_apart():
    assert parts("", b"<a/>").whole() != parts("", b"<b/>").whole()


def test_links_find_arguments_that_the_tool_moved():
    found = parts("", b'{"variables": {"count": 2}}', JSON | {"X-Shop": "north"})
    assert found.arguments(LINKS) == ({"id": "7", "n": 2, "shop": "north"}, {"id", "shop"})


def test_a_rewrite_leaves_every_part_that_it_does_not_change_byte_for_byte():
    found = parts("?b=%7e&size=s", b'{ "n" : "2" }')
    assert rewritten(found) == found.request
    for change, target, body in [
        ({"n": 2}, "/api/orders/7?b=%7e&size=s", b'{"n":2}'),
        ({"size": "S"}, "/api/orders/7?b=%7e&size=S", b'{ "n" : "2" }'),
        ({"id": "a/b"}, "/api/orders/a%2Fb?b=%7e&size=s", b'{ "n" : "2" }'),
        ({"new": True}, "/api/orders/7?b=%7e&size=s", b'{"n":"2","new":true}'),
    ]:
        request = rewritten(found, **change)
        assert (request.target, request.body) == (target, body)


def test_a_rewritten_form_is_a_form_and_a_rewritten_body_is_not_labelled_compressed():
    assert rewritten(parts("", b"size=s&n=1", FORM), size="S").body == b"size=S&n=1"
    request = rewritten(parts("", gzip.compress(b'{"n": "2"}'), GZIP), n=2)
    assert (request.body, dict(request.headers)) == (b'{"n":2}', JSON)


def test_a_body_in_another_charset_is_not_garbled_by_a_rewrite():
    with pytest.raises(Unreadable, match="not UTF-8"):
        rewritten(parts("", b'{"n": "\xe9", "m": "1"}', {"Content-Type": "application/json; charset=latin-1"}), m=1)


@pytest.mark.parametrize(("old", "new"), [(b"tags[]=a", b"tags%5B%5D=A"), (b"tags[0]=a", b"tags%5B0%5D=A")])
def test_a_rewritten_form_keeps_a_list_a_list(old, new):
    assert rewritten(parts("", old + b"&size=s", FORM), size="S").body == old + b"&size=S"
    assert rewritten(parts("", old + b"&size=s", FORM), tags=["A"]).body == new + b"&size=s"


def test_a_rewritten_query_keeps_the_spelling_of_the_fields_that_did_not_change():
    request = rewritten(parts("?tags[]=a&tags[]=b&size=s"), size="S")
    assert request.target == "/api/orders/7?tags[]=a&tags[]=b&size=S"


def test_a_rewrite_puts_linked_arguments_back_where_they_were():
    found = parts("", b'{"variables": {"count": "2"}}', JSON | {"X-Shop": "north"})
    request = rewritten(found, LINKS, n=2, shop="North")
    assert (request.body, request.headers["X-Shop"]) == (b'{"variables":{"count":2}}', "North")


def test_a_body_that_is_one_argument_is_rewritten_as_the_body():
    request = rewritten(parts("", b'["1"]'), body=[1])
    assert (request.target, request.body) == ("/api/orders/7", b"[1]")


@pytest.mark.parametrize("value", ["", ".", ".."])
def test_an_argument_cannot_climb_out_of_its_path(value):
    with pytest.raises(Unreadable, match="cannot stand in a path"):
        rewritten(parts(), id=value)


def test_a_call_of_the_sidecars_own_is_built_as_the_tool_would_build_it():
    places = http_tools.placed(ORDER, LINKS, {"id": 7, "n": 2, "shop": "x", "unsent": 1})
    request = http_tools.build(ORDER, Request.to("POST", "https://shop.test/api"), places)
    assert (request.target, request.body) == ("/api/orders/7", b'{"variables":{"count":2}}')
    assert dict(request.headers) == JSON | {"x-shop": "x"}
    search = Endpoint.parse("GET /orders")
    places = http_tools.placed(search, {}, {"q": "a b", "all": True})
    request = http_tools.build(search, Request.to("POST", "https://shop.test"), places)
    assert (request.target, request.body) == ("/orders?q=a%20b&all=true", b"")


@pytest.mark.parametrize(
    ("method", "query", "headers", "methods"),
    [
        ("POST", "", {"X-HTTP-Method-Override": "delete"}, ["POST", "DELETE"]),
        ("POST", "?a=1&_method=put", {}, ["POST", "PUT"]),
        ("HEAD", "", {}, ["HEAD", "GET"]),
    ],
)
def test_a_request_counts_as_every_method_that_a_framework_would_take_it_for(method, query, headers, methods):
    assert http_tools.methods_of(Request.to(method, f"https://shop.test/{query}", headers)) == methods
