"""The stated limits, and input that is too large or too odd to inspect. None of it gets past a guard."""

import gzip
import json
import zlib
from contextlib import suppress

import pytest

from reach_sidecar.testing.script import Use
from tests.support import wire
from tests.support.wire import INVALID, VALID, every_dialect, streamed_or_not

KIB, MIB = 1 << 10, 1 << 20
# Nothing is required, so a body that was skipped, and read as no arguments, would pass.
AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer", "maximum": 100}}}
FINE, TOO_MUCH = b'{"amount": 5}', b'{"amount": 500}'
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def server():
    with wire.Upstream() as upstream:
        yield upstream


@pytest.fixture
def upstream(server):
    return server.play()


@pytest.fixture(scope="module")
def routes(server):
    kinds = {"shop": "http", "model": "llm", "mcp": "mcp"}
    return [wire.route(name, kind, f"http://localhost:{server.port}/{name}") for name, kind in kinds.items()]


@pytest.fixture(scope="module")
def sidecar(routes):
    tools = {
        "refund": {"route": "shop", "http": "POST /refunds", "effect": "write", "parameters": AMOUNT},
        "quote": {"route": "shop", "http": "GET /quotes/{amount}", "effect": "read", "parameters": AMOUNT},
        "search": {"route": "shop", "http": "GET /search", "effect": "read", "parameters": AMOUNT},
        "tip": {"route": "mcp", "effect": "write", "parameters": AMOUNT},
        "get": {"effect": "read"},
    }
    with wire.shared_sidecar(wire.policy(*routes, tools=tools)) as sidecar:
        yield sidecar


@pytest.fixture(scope="module")
def unguarded(routes):
    """Its policy declares no tools."""
    with wire.shared_sidecar(wire.policy(*routes)) as sidecar:
        yield sidecar


def padded(size):
    """A JSON object of exactly this many bytes."""
    return b'{"note":"%s"}' % (b"x" * (size - len(b'{"note":""}')))


def nested(depth):
    return '{"id":1,"deep":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def encoded(name):
    return wire.JSON | {"Content-Encoding": name}


def assert_stopped(reply, upstream):
    assert [request.target for request in upstream.requests] == []
    assert 400 <= reply.status < 500


@pytest.mark.parametrize("path", ["/shop/refunds", "/model/v1/chat/completions", "/mcp"])
class TestAnInspectedBodyOver32MibIsRefused:
    def test_by_its_length_before_it_is_sent(self, sidecar, upstream, path):
        reply = wire.send(sidecar.url + path, b"", wire.JSON | {"Content-Length": 32 * MIB + 1})
        assert reply.refusal == (413, "too_large")
        assert "32 MiB" in reply.json()["error"]["message"]
        assert not upstream.requests

    def test_when_chunked(self, sidecar, upstream, path):
        assert wire.send(sidecar.url + path, iter([padded(32 * MIB + 1)])).refusal == (413, "too_large")
        assert not upstream.requests

    @pytest.mark.parametrize("encoding", wire.COMPRESS)
    def test_after_decompression(self, sidecar, upstream, bombs, path, encoding):
        assert wire.send(sidecar.url + path, bombs[encoding], encoded(encoding)).refusal == (413, "too_large")
        assert not upstream.requests


@pytest.fixture(scope="module")
def bombs():
    return {name: compress(padded(32 * MIB + 1)) for name, compress in wire.COMPRESS.items()}


def test_a_body_of_exactly_32_mib_is_accepted(sidecar, upstream):
    assert wire.send(f"{sidecar.url}/shop/refunds", padded(32 * MIB)).status == 200
    assert len(upstream.requests[0].body) == 32 * MIB


@streamed_or_not
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "gzip"])
def test_a_model_reply_over_32_mib_releases_no_call(sidecar, upstream, stream, compressed):
    call = Use("get", {"id": "oops", "note": "@"})
    body = b"".join(wire.events("chat", call)) if stream else wire.encode(wire.completion("chat", call))
    body, headers = body.replace(b"@", b"x" * 33 * MIB), wire.SSE if stream else wire.JSON
    if compressed:
        body, headers = gzip.compress(body, 1), headers | {"Content-Encoding": "gzip"}
    upstream.play(wire.whole(body, headers))

    received = b""
    url = f"{sidecar.url}/model{wire.PATHS['chat']}"
    with wire.opened(url, wire.question("chat", stream)) as reply, suppress(*wire.BROKEN):
        while piece := reply.read1():
            received += piece

    assert len(received) < MIB
    assert b"oops" not in received
    assert stream or reply.headers["Reach-Code"] in ("too_large", "upstream_failed")


class TestHeadersAndUrls:
    def test_60_kib_passes_in_both_directions(self, sidecar, upstream):
        long = "x" * 60 * KIB
        upstream.play(wire.whole(b"", {"X-Long": long}))
        assert wire.send(f"{sidecar.url}/shop/a", None, {"X-Long": long}).headers["X-Long"] == long
        assert wire.send(f"{sidecar.url}/shop/a?{long}").status == 200
        assert (upstream.requests[0].headers["X-Long"], upstream.requests[1].target) == (long, f"/shop/a?{long}")

    @pytest.mark.parametrize("where", ["header", "url"])
    def test_over_64_kib_is_a_bad_request(self, sidecar, upstream, where):
        long = "x" * 65 * KIB
        query, headers = ("", {"X-Long": long}) if where == "header" else (f"?{long}", {})
        assert wire.send(f"{sidecar.url}/shop/a{query}", None, headers).status == 400
        assert not upstream.requests

    def test_a_request_with_two_lengths_is_a_bad_request(self, sidecar, upstream):
        headers = wire.JSON | {"Content-Length": 5, "Transfer-Encoding": "chunked"}
        assert wire.send(f"{sidecar.url}/shop/a", b"0\r\n\r\n", headers).status == 400
        assert not upstream.requests


class TestNesting:
    def test_128_levels_are_accepted(self, sidecar, upstream):
        assert wire.send(f"{sidecar.url}/shop/refunds", nested(128).encode()).status == 200

    def test_brackets_in_a_string_are_not_levels(self, sidecar, upstream):
        assert wire.send(f"{sidecar.url}/shop/refunds", {"note": '\\"' + "[{" * 200}).status == 200

    @pytest.mark.parametrize("depth", [129, 2000, 200_000])
    def test_more_are_refused_for_an_http_tool(self, sidecar, upstream, depth):
        reply = wire.send(f"{sidecar.url}/shop/refunds", nested(depth).encode())
        assert_stopped(reply, upstream)
        assert "128" in reply.json()["error"]["message"]

    @pytest.mark.parametrize("depth", [129, 2000, 200_000])
    def test_more_are_refused_for_an_mcp_tool(self, sidecar, upstream, depth):
        body = (
            '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"tip","arguments":' + nested(depth) + "}}"
        )
        assert wire.send(f"{sidecar.url}/mcp", body.encode()).headers["Reach-Code"]
        assert not upstream.requests

    @every_dialect
    @pytest.mark.parametrize("depth", [129, 2000, 200_000])
    def test_more_are_not_released_from_a_model(self, sidecar, upstream, dialect, depth):
        events = wire.events(dialect, Use("get", "@"))
        arguments = json.dumps(nested(depth)).encode()
        deep = wire.chunked([event.replace(b'"@"', arguments) for event in events])
        upstream.play(deep, wire.says(dialect, True, VALID))
        reply = wire.send(f"{sidecar.url}/model{wire.PATHS[dialect]}", wire.question(dialect, True))
        assert wire.calls_in(dialect, True, reply.body) == [("get", {"id": 7})]


class TestNoSpellingOfAUrlSlipsPast:
    @pytest.mark.parametrize("by_proxy", [False, True], ids=["base url", "proxy"])
    @pytest.mark.parametrize(
        "path",
        [
            "/refunds",
            "/refunds/",
            "//refunds",
            "/refunds//",
            "/REFUNDS",
            "/./refunds",
            "/refunds/.",
            "/x/../refunds",
            "/refunds/x/..",
            "/../shop/refunds",
            "/%72efunds",
            "/%52EFUNDS",
            "/%2572efunds",
            "/%2e/refunds",
            "/x/%2E%2e/refunds",
            "/x/..%2frefunds",
            "/%2Frefunds",
            "/refunds%2f",
            "/x\\..\\refunds",
            "/refunds;v=1",
            "/x/..;/refunds",
            "/refunds?",
            "/refunds?x=/../other",
            "/refunds#x",
        ],
    )
    def test_in_the_tools_path(self, sidecar, upstream, path, by_proxy):
        base, proxy = (f"http://localhost:{upstream.port}", sidecar.url) if by_proxy else (sidecar.url, None)
        assert_stopped(wire.send(f"{base}/shop{path}", TOO_MUCH, proxy=proxy), upstream)

    @pytest.mark.parametrize(
        "url",
        [
            "http://LOCALHOST:{port}/shop",
            "HTTP://localhost:{port}/shop",
            "http://localhost:0{port}/shop",
            "http://user@localhost:{port}/shop",
            "http://localhost:{port}/SHOP",
            "http://localhost:{port}//shop",
            "http://localhost:{port}/%73hop",
            "http://localhost:{port}/other/../shop",
            "http://localhost:{port}/model/../shop",
            "http://localhost:{port}/shop;v=1",
        ],
    )
    def test_in_the_routes_address(self, sidecar, upstream, url):
        headers = wire.JSON | {"Host": f"localhost:{upstream.port}"}
        reply = wire.send(f"{url.format(port=upstream.port)}/refunds", TOO_MUCH, headers, proxy=sidecar.url)
        assert_stopped(reply, upstream)

    def test_by_climbing_out_of_another_route(self, sidecar, upstream):
        assert_stopped(wire.send(f"{sidecar.url}/model/../shop/refunds", TOO_MUCH), upstream)

    @pytest.mark.parametrize(
        "path",
        [
            "/quotes/500",
            "/quotes/%3500",
            "/quotes/500/",
            "/quotes/5/../500",
            "/quotes/500?amount=5",
            "/search?amount=500",
            "/search?%61mount=%3500",
            "/search?amount=5&amount=500",
            "/search?amount=500&amount=5",
        ],
    )
    def test_in_an_argument(self, sidecar, upstream, path):
        assert_stopped(wire.send(f"{sidecar.url}/shop{path}"), upstream)

    @pytest.mark.parametrize("path", ["/quotes/%35", "/Quotes/5/", "/search?%61mount=5", "/quotes/500/history"])
    def test_and_what_is_valid_keeps_its_spelling(self, sidecar, upstream, path):
        assert wire.send(f"{sidecar.url}/shop{path}").status == 200
        assert upstream.requests[0].target == f"/shop{path}"

    @pytest.mark.parametrize(
        "path", ["/v1/chat/completions/", "/v1/chat//completions", "/v1/Chat/Completions", "/v1/chat/%63ompletions"]
    )
    def test_on_a_model_route(self, sidecar, upstream, path):
        upstream.play(wire.says("chat", False, INVALID), wire.says("chat", False, VALID))
        reply = wire.send(f"{sidecar.url}/model{path}", wire.question("chat"))
        assert wire.calls_in("chat", False, reply.body) == [("get", {"id": 7})]


def raw_deflate(data):
    return zlib.compress(data, wbits=-15)


def multipart(amount):
    return b'--b\r\nContent-Disposition: form-data; name="amount"\r\n\r\n%d\r\n--b--\r\n' % amount


READABLE = {
    **{name: (encoded(name), compress) for name, compress in wire.COMPRESS.items()},
    "upper-case gzip": (encoded("GZIP"), gzip.compress),
    "x-gzip": (encoded("x-gzip"), gzip.compress),
    "identity": (encoded("identity"), bytes),
    "raw deflate": (encoded("deflate"), raw_deflate),
    "gzip in two members": (encoded("gzip"), lambda body: gzip.compress(body[:5]) + gzip.compress(body[5:])),
    "escaped key": (wire.JSON, lambda body: body.replace(b"amount", b"\\u0061mount")),
    "leading space": (wire.JSON, lambda body: b" \r\n\t" + body),
    "odd content type": ({"Content-Type": "Application/Vnd.Api+JSON ; charset=UTF-8"}, bytes),
    "form": (FORM, lambda body: b"%%61mount=%d" % json.loads(body)["amount"]),
}
ODD = {
    "no content type": ({}, TOO_MUCH),
    "json as text": ({"Content-Type": "text/plain"}, TOO_MUCH),
    "json as a form": (FORM, TOO_MUCH),
    "json that is also a form": (FORM, b'{"note": "&amount=500&"}'),
    "two content types": ([*wire.JSON.items(), *FORM.items()], b'{"note": "&amount=500&"}'),
    "byte order mark": (wire.JSON, b"\xef\xbb\xbf" + TOO_MUCH),
    "utf-16": ({"Content-Type": "application/json; charset=utf-16"}, TOO_MUCH.decode().encode("utf-16")),
    "utf-16 unannounced": (wire.JSON, TOO_MUCH.decode().encode("utf-16-le")),
    "utf-7": ({"Content-Type": "application/json; charset=utf-7"}, b'{"+AGE-mount": 500}'),
    "broken utf-8": (wire.JSON, b'{"amount": 500, "note": "\xff"}'),
    "repeated key, bad first": (wire.JSON, b'{"amount": 500, "amount": 5}'),
    "repeated key, bad last": (wire.JSON, b'{"amount": 5, "amount": 500}'),
    "repeated form field": (FORM, b"amount=500&amount=5"),
    "second document": (wire.JSON, FINE + TOO_MUCH),
    "trailing comma": (wire.JSON, b'{"amount": 500,}'),
    "not a number": (wire.JSON, b'{"amount": NaN}'),
    "infinity": (wire.JSON, b'{"amount": 1e999}'),
    "big integer": (wire.JSON, b'{"amount": 1%s}' % (b"0" * 5000)),
    "lone surrogate": (wire.JSON, b'{"amount": 500, "note": "\\ud83d"}'),
    "array": (wire.JSON, b"[%s]" % TOO_MUCH),
    "multipart": ({"Content-Type": "multipart/form-data; boundary=b"}, multipart(500)),
    "unknown encoding": (encoded("compress"), TOO_MUCH),
    "stacked encodings": (encoded("gzip, gzip"), gzip.compress(gzip.compress(TOO_MUCH))),
    "encoding given twice": ([*encoded("identity").items(), ("Content-Encoding", "gzip")], gzip.compress(TOO_MUCH)),
    "gzip unannounced": (wire.JSON, gzip.compress(TOO_MUCH)),
    "gzip cut short": (encoded("gzip"), gzip.compress(TOO_MUCH)[:-8]),
    "a second gzip member": (FORM | {"Content-Encoding": "gzip"}, gzip.compress(b"amount=5") + gzip.compress(b"00")),
    "a second zstd frame": (
        FORM | {"Content-Encoding": "zstd"},
        wire.COMPRESS["zstd"](b"amount=5") + wire.COMPRESS["zstd"](b"00"),
    ),
}


class TestNoEncodingOfABodySlipsPast:
    @pytest.mark.parametrize("name", READABLE)
    def test_one_that_can_be_read_is_judged_on_its_arguments(self, sidecar, upstream, name):
        headers, write = READABLE[name]
        url, fine = f"{sidecar.url}/shop/refunds", write(FINE)
        assert wire.send(url, write(TOO_MUCH), headers).refusal == (422, "invalid_arguments")
        assert wire.send(url, fine, headers).status == 200
        assert [request.body for request in upstream.requests] == [fine]

    @pytest.mark.parametrize("name", ODD)
    def test_an_odd_one_is_refused(self, sidecar, upstream, name):
        headers, body = ODD[name]
        assert_stopped(wire.send(f"{sidecar.url}/shop/refunds", body, headers), upstream)

    def test_when_chunked(self, sidecar, upstream):
        assert_stopped(wire.send(f"{sidecar.url}/shop/refunds", iter(wire.single_bytes(TOO_MUCH))), upstream)

    def test_when_it_asks_for_an_upgrade(self, sidecar, upstream):
        headers = wire.JSON | {"Connection": "Upgrade", "Upgrade": "websocket"}
        assert_stopped(wire.send(f"{sidecar.url}/shop/search?amount=500", None, headers), upstream)

    @pytest.mark.parametrize(("query", "body"), [("amount=500", FINE), ("amount=5", TOO_MUCH)])
    def test_when_query_and_body_disagree(self, sidecar, upstream, query, body):
        assert_stopped(wire.send(f"{sidecar.url}/shop/refunds?{query}", body), upstream)


@every_dialect
@pytest.mark.parametrize("fault", ["bad json", "unknown encoding"])
@pytest.mark.parametrize("side", ["request", "reply"])
class TestModelTrafficThatCannotBeInspected:
    @pytest.fixture
    def exchange(self, upstream, dialect, fault, side):
        """The request's body and headers, and the reply's body. One of the two has the fault."""
        bodies = {
            "request": wire.encode(wire.question(dialect)),
            "reply": wire.encode(wire.completion(dialect, INVALID)),
        }
        headers = dict.fromkeys(bodies, wire.JSON)
        if fault == "bad json":
            bodies[side] = bodies[side][:-1] + b",}"
        else:
            headers[side] = encoded("compress")
        upstream.play(wire.whole(bodies["reply"], headers["reply"]))
        return bodies["request"], headers["request"], bodies["reply"]

    def test_passes_with_an_audit_line_when_no_tool_is_declared(self, unguarded, upstream, dialect, exchange):
        asked, headers, answered = exchange
        before = len(unguarded.audit(event="uninspected", at_least=0))

        assert wire.send(f"{unguarded.url}/model{wire.PATHS[dialect]}", asked, headers).body == answered

        assert [request.body for request in upstream.requests] == [asked]
        assert len(unguarded.audit(event="uninspected", at_least=before + 1)) == before + 1

    def test_is_refused_when_any_is(self, sidecar, upstream, dialect, side, exchange):
        reply = wire.send(f"{sidecar.url}/model{wire.PATHS[dialect]}", *exchange[:2])
        assert reply.status >= 400
        assert reply.headers["Reach-Code"]
        assert b"oops" not in reply.body
        assert len(upstream.requests) == (side == "reply")
