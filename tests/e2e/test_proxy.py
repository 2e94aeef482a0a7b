"""The sidecar as a proxy: what nothing changes goes through as it came, by every way in."""

import hashlib
import json
import random
import socket
import ssl
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from websockets.sync.client import connect as connect_websocket
from websockets.sync.server import serve as serve_websockets

from reach_sidecar.testing.script import Say
from tests.support import wire
from tests.support.wire import INVALID, VALID, every_dialect

WAYS = ["base url", "proxy", "connect"]
MIB = 1 << 20


@pytest.fixture(scope="module")
def servers(private_ca):
    """`plain` and `secure` have routes. `stranger` and `secure_stranger` have none."""
    with (
        wire.Upstream() as plain,
        wire.Upstream(tls=private_ca.tls) as secure,
        wire.Upstream() as stranger,
        wire.Upstream(tls=private_ca.tls) as secure_stranger,
    ):
        yield SimpleNamespace(plain=plain, secure=secure, stranger=stranger, secure_stranger=secure_stranger)


@pytest.fixture(autouse=True)
def _fresh_servers(servers):
    for server in vars(servers).values():
        server.play()


@pytest.fixture(scope="module")
def routes(servers, private_ca):
    # By name, not address: cookie jars ignore addresses.
    plain, ca = f"http://localhost:{servers.plain.port}", {"ca_file": private_ca.file}
    return [
        wire.route("api", "http", f"{plain}/api"),
        wire.route("model", "llm", f"{plain}/model"),
        wire.route("nested", "llm", f"{plain}/api/nested"),
        wire.route("secure-api", "http", f"{servers.secure.url}/api", **ca),
        wire.route("secure-model", "llm", f"{servers.secure.url}/model", **ca),
    ]


@pytest.fixture(scope="module")
def sidecar(routes):
    with wire.shared_sidecar(wire.policy(*routes)) as sidecar:
        yield sidecar


def tls_through(sidecar, host, port, trusting):
    context = ssl.create_default_context(cafile=trusting)
    # The default from Python 3.13 on, and it rejects certificates that older versions accept.
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context.wrap_socket(wire.tunnel(sidecar.url, f"{host}:{port}"), server_hostname=host)


class Way:
    """Sends to a path of `upstream`, such as /api/orders, by one of the ways in."""

    def __init__(self, name, sidecar, servers):
        self.name, self.sidecar = name, sidecar
        self.upstream = {"connect": servers.secure, "no route": servers.stranger}.get(name, servers.plain)
        self.host = f"localhost:{self.upstream.port}"

    def _address(self, path):
        if self.name == "base url":
            return self.sidecar.url + path, {}
        if self.name == "connect":
            over = tls_through(self.sidecar, "localhost", self.upstream.port, self.sidecar.ca_file)
            return f"https://{self.host}{path}", {"over": over}
        return f"http://{self.host}{path}", {"proxy": self.sidecar.url}

    def send(self, path, *request, **options):
        url, how = self._address(path)
        return wire.send(url, *request, **how, **options)

    def opened(self, path, *request, **options):
        url, how = self._address(path)
        return wire.opened(url, *request, **how, **options)


@pytest.fixture(params=[*WAYS, "no route"])
def way(request, sidecar, servers):
    return Way(request.param, sidecar, servers)


routed = pytest.mark.parametrize("way", WAYS, indirect=True)
by_base_url = pytest.mark.parametrize("way", ["base url"], indirect=True)


def end_to_end(headers):
    hop_by_hop = {"host", "connection", "keep-alive", "transfer-encoding", "content-length"}
    return [(name.lower(), value) for name, value in headers if name.lower() not in hop_by_hop]


class TestUntouchedMeansByteForByte:
    def test_the_url_keeps_its_spelling(self, way):
        paths = [
            "/api",
            "/api/",
            "/api?x=1",
            "/api/a%2Fb/%7e%7E~/%e6%9d%ad?x=%2f&y=a+b%20c&x=&z",
            "/api/a//b/./c/../d;v=1/",
            "/api/Orders/100%/%zz?q=[a]|{b}^`&next=http://a/b?c",
        ]
        for path in paths:
            assert way.send(path).status == 200, path
        assert [request.target for request in way.upstream.requests] == paths

    @by_base_url
    def test_an_empty_query_keeps_its_question_mark(self, way):
        way.send("/api/orders?")
        assert way.upstream.requests[0].target == "/api/orders?"

    @pytest.mark.parametrize("path", ["/api/orders", "/model/v1/chat/completions"])
    def test_request_headers_keep_their_order_and_repeats_and_none_is_added(self, way, path):
        headers = [("X-B", "1"), ("Cookie", "a=1"), ("X-A", ""), ("X-B", "2"), ("Authorization", "Bearer  a,b")]
        way.send(path, wire.question("chat"), headers)
        [request] = way.upstream.requests
        assert end_to_end(request.headers.raw_items()) == end_to_end(headers)
        assert request.headers.get_all("Host") == [way.host]

    @pytest.mark.parametrize("path", ["/api/orders", "/model/v1/chat/completions"])
    def test_reply_headers_keep_their_order_and_repeats_and_none_is_added(self, way, path):
        headers = [("Set-Cookie", "a=1"), ("X-A", ""), ("Set-Cookie", "b=2; Expires=Wed, 01 Jan 2031 00:00:00 GMT")]
        way.upstream.play(wire.whole(wire.completion("chat", VALID), headers))
        assert end_to_end(way.send(path, wire.question("chat")).headers.raw_items()) == end_to_end(headers)

    @pytest.mark.parametrize("value", ["caf\xe9", "杭州".encode().decode("latin-1")], ids=["latin-1", "utf-8"])
    @by_base_url
    def test_header_values_outside_ascii_keep_their_bytes(self, way, value):
        way.upstream.play(wire.whole(b"", {"X-Name": value}))
        reply = way.send("/api/file", None, {"X-Name": value})
        assert (way.upstream.requests[0].headers["X-Name"], reply.headers["X-Name"]) == (value, value)

    def test_hop_by_hop_and_reach_headers_are_removed(self, way):
        hop_by_hop = {"Connection": "keep-alive, X-Hop", "X-Hop": "1", "Keep-Alive": "timeout=99"}
        ours = {"Reach-Session": "s", "reach-actor": "a", "Reach-Other": "x", "Proxy-Authorization": "Basic eDp5"}
        way.upstream.play(wire.whole(b"", hop_by_hop))

        reply = way.send("/api/orders", None, hop_by_hop | ours | {"Proxy-Connection": "keep-alive", "Reached": "1"})

        assert end_to_end(way.upstream.requests[0].headers.raw_items()) == [("reached", "1")]
        assert (reply.headers["X-Hop"], reply.headers["Keep-Alive"]) == (None, None)

    def test_a_request_with_no_body_is_given_no_framing(self, way):
        way.send("/api/orders")
        assert way.upstream.requests[0].headers.keys() == ["Host"]

    @pytest.mark.parametrize("method", ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND"])
    @by_base_url
    def test_any_method_keeps_its_body_and_length(self, way, method):
        way.send("/api/orders", bytes(range(256)), method=method)
        [request] = way.upstream.requests
        assert (request.method, request.body, request.headers["Content-Length"]) == (method, bytes(range(256)), "256")

    def test_cookies_are_not_kept(self, way):
        way.upstream.play(wire.whole(b"", {"Set-Cookie": "user=alice; Path=/"}))
        way.send("/api/login")
        way.send("/api/orders")
        assert way.upstream.requests[1].headers["Cookie"] is None

    @pytest.mark.parametrize("path", ["/api/orders", "/model/v1/chat/completions"])
    def test_redirects_are_not_followed(self, way, path):
        location = f"{way.upstream.url}/elsewhere"
        for status in (301, 302, 303, 307, 308):
            way.upstream.play(wire.whole(b"moved", {"Location": location}, f"{status} Moved"))
            reply = way.send(path, wire.question("chat"))
            assert (reply.status, reply.headers["Location"], reply.body) == (status, location, b"moved")
            assert len(way.upstream.requests) == 1

    @pytest.mark.parametrize("path", ["/api/orders", "/model/v1/chat/completions"])
    def test_errors_keep_their_status_reason_and_body(self, way, path):
        for status in (400, 429, 503, 529):
            way.upstream.play(wire.whole(b"<h1>No</h1>", {"Retry-After": "3"}, f"{status} Not Today"))
            reply = way.send(path, wire.question("chat"))
            assert (reply.refusal, reply.reason, reply.body) == ((status, None), "Not Today", b"<h1>No</h1>")
            assert len(way.upstream.requests) == 1

    @pytest.mark.parametrize(
        ("method", "status", "length"), [("HEAD", 200, "1234"), ("DELETE", 204, None), ("GET", 304, None)]
    )
    @by_base_url
    def test_a_reply_with_no_body_leaves_the_connection_usable(self, way, method, status, length):
        fields = f"Content-Length: {length}\r\n" if length else ""
        way.upstream.play(wire.verbatim(f"HTTP/1.1 {status} OK\r\n{fields}\r\n".encode()), wire.whole(b"next"))
        host = {"Host": way.sidecar.url.removeprefix("http://")}
        with wire.connect(way.sidecar.url) as client:
            wire.write_request(client, method, "/api/orders", host)
            reply = wire.read_reply(client, method)
            assert (reply.status, reply.headers["Content-Length"]) == (status, length)
            assert reply.headers["Transfer-Encoding"] is None
            wire.write_request(client, "GET", "/api/orders", host)
            assert wire.read_reply(client).body == b"next"

    def test_a_reply_that_ends_by_closing_arrives_whole(self, way):
        way.upstream.play(wire.verbatim(b"HTTP/1.0 200 OK\r\n\r\nall of it", then=wire.hang_up))
        assert way.send("/api/orders").body == b"all of it"

    @pytest.mark.parametrize("framing", [{}, {"Content-Length": 2 * MIB}], ids=["chunked", "large"])
    def test_an_upload_is_forwarded_as_it_arrives(self, way, framing):
        begun = threading.Event()

        def take(request):
            pieces = request.pieces()
            first = next(pieces)
            begun.set()
            request.body = first + b"".join(pieces)
            wire.whole(request.body)(request)

        def wait_for_upstream():
            assert begun.wait(wire.PATIENCE), "the upload was held back"

        way.upstream.play(take)
        reply = way.send("/api/files", iter([b"a" * MIB, wait_for_upstream, b"b" * MIB]), framing)
        assert (reply.body.count(b"a"), reply.body.count(b"b")) == (MIB, MIB)

    def test_a_download_is_relayed_as_it_arrives(self, way):
        way.upstream.play(wire.chunked([b"first", heard := wire.Gate(), b"second"], wire.JSON))
        with way.opened("/api/files") as reply:
            wire.read_until(reply, b"first")
            heard.set()
            assert reply.read() == b"second"

    @pytest.mark.parametrize("path", ["/api/files", "/model/v1/files"])
    @pytest.mark.parametrize("way", ["base url", "connect"], indirect=True)
    def test_bodies_over_the_inspection_limit_stream_through(self, way, path):
        body = random.Random(1).randbytes(MIB) * 40
        way.upstream.play(wire.whole(body, {}))
        reply = way.send(path, body, {})
        digests = {hashlib.sha1(each).hexdigest() for each in (body, way.upstream.requests[0].body, reply.body)}
        assert len(digests) == 1

    @pytest.mark.parametrize("path", ["/api/orders", "/model/v1/chat/completions"])
    @by_base_url
    def test_a_client_that_expects_100_continue_is_told_to_go_on(self, way, path):
        body = wire.encode(wire.question("chat"))
        headers = {"Host": way.sidecar.url.removeprefix("http://"), "Expect": "100-continue"}
        way.upstream.play(wire.says("chat", False, VALID))
        with wire.connect(way.sidecar.url) as client:
            wire.write_request(client, "POST", path, headers | {"Content-Length": len(body)})
            assert wire.read_head(client).startswith(b"HTTP/1.1 100")
            client.sendall(body)
            assert wire.read_reply(client).status == 200
        assert way.upstream.requests[0].body == body

    @pytest.mark.parametrize(
        ("method", "body"), [("PUT", b"{}"), ("PUT", None), ("DELETE", None), ("POST", b"{}"), ("PATCH", b"{}")]
    )
    @pytest.mark.parametrize("way", ["base url", "no route"], indirect=True)
    def test_a_request_that_may_have_changed_something_is_never_resent(self, way, method, body):
        # HTTP clients resend when a connection that they reused is closed, so leave one in the pool.
        way.send("/api/orders")
        way.upstream.play(wire.hang_up)
        reply = way.send("/api/orders/1", body, method=method)
        assert reply.refusal in [(502, "upstream_failed"), (504, "outcome_unknown")]
        assert len(way.upstream.requests) == 1

    @pytest.mark.parametrize("death", [wire.reset, wire.hang_up])
    def test_a_broken_download_stays_broken(self, way, death):
        way.upstream.play(wire.chunked([b"first", heard := wire.Gate()], {}, then=death))
        with way.opened("/api/files") as reply:
            wire.read_until(reply, b"first")
            heard.set()
            assert wire.read_broken(reply) == b""

    @pytest.mark.parametrize("path", ["/api/orders", "/model/v1/chat/completions"])
    def test_a_reply_shorter_than_its_length_is_not_passed_off_as_whole(self, way, path):
        way.upstream.play(wire.verbatim(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{}", then=wire.hang_up))
        with suppress(*wire.BROKEN):
            assert way.send(path, wire.question("chat")).refusal == (502, "upstream_failed")

    @by_base_url
    def test_a_broken_upload_stays_broken(self, way):
        begun, outcome = threading.Event(), []

        def take(request):
            try:
                for _ in request.pieces():
                    begun.set()
                outcome.append("whole")
            except ConnectionError:
                outcome.append("broken")
            finally:
                done.set()

        done = threading.Event()
        way.upstream.play(take)
        with wire.connect(way.sidecar.url) as client:
            head = f"POST /api/files HTTP/1.1\r\nHost: {way.sidecar.url.removeprefix('http://')}\r\n"
            client.sendall(head.encode() + b"Transfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
            assert begun.wait(wire.PATIENCE)
        assert done.wait(wire.PATIENCE)
        assert outcome == ["broken"]


def is_checked(way, path):
    way.upstream.play(wire.says("chat", False, INVALID), wire.says("chat", False, VALID))
    return wire.calls_in("chat", False, way.send(path, wire.question("chat")).body) == [("get", {"id": 7})]


class TestRouting:
    @routed
    def test_every_way_in_leads_to_the_same_chain(self, way):
        assert is_checked(way, "/model/v1/chat/completions")

    @by_base_url
    def test_azure_paths_are_model_requests(self, way):
        assert is_checked(way, "/model/openai/deployments/gpt/chat/completions?api-version=2024-10-21")

    @pytest.mark.parametrize("way", ["proxy"], indirect=True)
    def test_the_longest_prefix_of_whole_segments_wins(self, way):
        assert is_checked(way, "/api/nested/v1/chat/completions")
        assert not is_checked(way, "/api/nestedx/v1/chat/completions")
        assert not is_checked(way, "/modelx/v1/chat/completions")

    def test_a_base_url_sent_through_the_proxy_does_not_loop(self, sidecar, servers):
        assert wire.send(f"{sidecar.url}/api/orders", proxy=sidecar.url).body == b"ok"
        assert [request.target for request in servers.plain.requests] == ["/api/orders"]

    def test_a_base_url_with_no_such_route_is_refused(self, sidecar):
        assert wire.send(f"{sidecar.url}/nowhere/orders").refusal == (403, "unmatched")

    def test_an_upstream_that_is_down_is_reported_in_the_refusal_format(self, reach):
        with socket.socket() as not_listening:
            not_listening.bind(("127.0.0.1", 0))
            sidecar = reach(
                wire.policy(wire.route("api", "http", f"http://127.0.0.1:{not_listening.getsockname()[1]}"))
            )
            reply = wire.send(f"{sidecar.url}/api/orders", {})
        assert reply.refusal == (502, "upstream_failed")
        assert reply.json()["error"].keys() == {"code", "id", "message", "say"}


class TestTls:
    def test_it_is_opened_for_a_routed_host(self, sidecar, servers, private_ca):
        tls_through(sidecar, "localhost", servers.secure.port, sidecar.ca_file).close()
        with pytest.raises(ssl.SSLCertVerificationError):
            tls_through(sidecar, "localhost", servers.secure.port, private_ca.file)

    def test_it_is_opened_for_a_routed_address(self, reach, servers, private_ca):
        url = f"https://127.0.0.1:{servers.secure.port}"
        sidecar = reach(wire.policy(wire.route("api", "http", url, ca_file=private_ca.file)))
        over = tls_through(sidecar, "127.0.0.1", servers.secure.port, sidecar.ca_file)
        assert wire.send(f"{url}/orders", over=over).body == b"ok"

    @pytest.mark.parametrize("host", ["127.0.0.1", "localhost"], ids=["another host", "another port"])
    def test_it_is_left_closed_for_anything_else(self, sidecar, servers, private_ca, host):
        port = servers.secure_stranger.port
        over = tls_through(sidecar, host, port, private_ca.file)
        assert wire.send(f"https://{host}:{port}/", None, {"Reach-Actor": "a"}, over=over).body == b"ok"
        assert servers.secure_stranger.requests[0].headers["Reach-Actor"] == "a"

    def test_a_client_that_offers_http2_is_held_to_http1(self, sidecar, servers):
        context = ssl.create_default_context(cafile=sidecar.ca_file)
        context.set_alpn_protocols(["h2", "http/1.1"])
        tunnel = wire.tunnel(sidecar.url, f"localhost:{servers.secure.port}")
        with context.wrap_socket(tunnel, server_hostname="localhost") as connection:
            assert connection.selected_alpn_protocol() in ("http/1.1", None)

    def test_a_base_url_reaches_an_upstream_under_its_ca_file(self, sidecar):
        assert wire.send(f"{sidecar.url}/secure-api/orders").body == b"ok"

    def test_an_upstream_certificate_is_verified(self, reach, servers, private_ca, running):
        wrong_name = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        private_ca.ca.issue_cert("other.invalid").configure_cert(wrong_name)
        impostor = running(wire.Upstream(tls=wrong_name))
        routes = [
            wire.route("trusted", "http", f"{servers.secure.url}/trusted", ca_file=private_ca.file),
            wire.route("unknown-ca", "http", f"{servers.secure.url}/unknown-ca"),
            wire.route("wrong-name", "http", impostor.url, ca_file=private_ca.file),
        ]
        sidecar = reach(wire.policy(*routes))
        # This leaves a verified connection in the pool, which must not serve a route that trusts less.
        assert wire.send(f"{sidecar.url}/trusted/orders").status == 200
        servers.secure.play()

        over = tls_through(sidecar, "localhost", servers.secure.port, sidecar.ca_file)
        replies = [wire.send(f"{sidecar.url}/{name}/orders", {}) for name in ("unknown-ca", "wrong-name")]
        replies.append(wire.send(f"{servers.secure.url}/unknown-ca/orders", {}, over=over))

        assert [reply.refusal for reply in replies] == [(502, "upstream_failed")] * 3
        assert not servers.secure.requests + impostor.requests

    def test_the_host_header_cannot_steer_a_request_out_of_its_tunnel(self, sidecar, servers):
        over = tls_through(sidecar, "localhost", servers.secure.port, sidecar.ca_file)
        wire.send(f"{servers.secure_stranger.url}/api/orders", over=over)
        assert not servers.secure_stranger.requests


def splice(one, other):
    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    threading.Thread(target=pump, args=(one, other), daemon=True).start()
    pump(other, one)


def test_a_route_goes_out_through_its_egress_proxy(reach, running, servers, private_ca):
    def relay(request):
        if request.method != "CONNECT":
            return wire.whole(b"from the proxy")(request)
        with socket.create_connection(("127.0.0.1", servers.secure.port)) as onward:
            request.write(b"HTTP/1.1 200 OK\r\n\r\n")
            splice(request.connection, onward)
        raise ConnectionAbortedError

    egress = running(wire.Upstream(relay))
    proxy = egress.url.replace("//", "//user:pass@")
    routes = [
        wire.route("plain", "http", servers.plain.url, proxy=proxy),
        wire.route("secure", "http", servers.secure.url, proxy=proxy, ca_file=private_ca.file),
        wire.route("direct", "http", servers.stranger.url),
    ]
    sidecar = reach(wire.policy(*routes))

    bodies = [wire.send(f"{sidecar.url}/{route['name']}/a%2Fb").body for route in routes]

    assert bodies == [b"from the proxy", b"ok", b"ok"]
    assert [(request.method, request.target) for request in egress.requests] == [
        ("GET", f"{servers.plain.url}/a%2Fb"),
        ("CONNECT", f"localhost:{servers.secure.port}"),
    ]
    assert {request.headers["Proxy-Authorization"] for request in egress.requests} == {"Basic dXNlcjpwYXNz"}
    assert servers.secure.requests[0].headers["Proxy-Authorization"] is None


class TestTunnels:
    @pytest.fixture
    def tunnel_to(self, sidecar, running):
        return lambda converse: running(wire.tunnel(sidecar.url, f"127.0.0.1:{running(wire.Listener(converse)).port}"))

    def test_a_server_may_speak_first(self, tunnel_to):
        assert wire.read_to_end(tunnel_to(lambda peer: peer.sendall(b"220 ready\r\n"))) == b"220 ready\r\n"

    def test_a_client_that_has_finished_sending_still_gets_its_answer(self, tunnel_to):
        data = random.Random(1).randbytes(8 * MIB)
        client = tunnel_to(lambda peer: peer.sendall(wire.read_to_end(peer)[::-1]))
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        assert hashlib.sha1(wire.read_to_end(client)).digest() == hashlib.sha1(data[::-1]).digest()

    def test_a_server_that_has_finished_sending_still_hears_the_client(self, tunnel_to):
        heard, done = [], threading.Event()

        def listen(peer):
            peer.shutdown(socket.SHUT_WR)
            heard.append(wire.read_to_end(peer))
            done.set()

        with tunnel_to(listen) as client:
            assert wire.read_to_end(client) == b""
            client.sendall(b"last words")
        assert done.wait(wire.PATIENCE)
        assert heard == [b"last words"]

    def test_bytes_sent_along_with_the_connect_are_not_lost(self, sidecar, running):
        authority = f"127.0.0.1:{running(wire.Listener(lambda peer: peer.sendall(peer.recv(99)))).port}"
        with wire.connect(sidecar.url) as client:
            client.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\nearly".encode())
            assert wire.read_head(client).startswith(b"HTTP/1.1 200")
            assert wire.read_to_end(client) == b"early"

    def test_a_port_that_is_closed_is_reported(self, sidecar):
        with socket.socket() as not_listening, wire.connect(sidecar.url) as client:
            not_listening.bind(("127.0.0.1", 0))
            authority = f"127.0.0.1:{not_listening.getsockname()[1]}"
            wire.write_request(client, "CONNECT", authority, {"Host": authority})
            assert wire.read_reply(client).refusal == (502, "upstream_failed")

    def test_plain_http_to_a_routed_host_is_checked_inside_a_tunnel(self, sidecar, servers):
        """Node's fetch tunnels even http:// URLs."""
        servers.plain.play(wire.says("chat", False, INVALID), wire.says("chat", False, VALID))
        host = f"localhost:{servers.plain.port}"
        over = wire.tunnel(sidecar.url, host)
        reply = wire.send(f"http://{host}/model/v1/chat/completions", wire.question("chat"), over=over)
        assert wire.calls_in("chat", False, reply.body) == [("get", {"id": 7})]


class TestWebSockets:
    @pytest.fixture(scope="class")
    @classmethod
    def echo(cls, private_ca):
        """A sidecar with a route to a plain and a TLS server. Each says its path first, then echoes."""

        def converse(peer):
            peer.send(peer.request.path)
            for message in peer:
                peer.send(message)

        options = {"host": "127.0.0.1", "port": 0, "subprotocols": ["chat"]}
        with (
            serve_websockets(converse, **options) as plain,
            serve_websockets(converse, ssl=private_ca.tls, **options) as secure,
        ):
            for server in (plain, secure):
                threading.Thread(target=server.serve_forever, daemon=True).start()
            ports = SimpleNamespace(plain=plain.socket.getsockname()[1], secure=secure.socket.getsockname()[1])
            routes = [
                wire.route("plain", "http", f"http://127.0.0.1:{ports.plain}"),
                wire.route("secure", "http", f"https://localhost:{ports.secure}", ca_file=private_ca.file),
            ]
            with wire.shared_sidecar(wire.policy(*routes)) as sidecar:
                yield sidecar, ports

    @pytest.mark.parametrize("how", ["base url", "base url to tls", "connect", "connect with tls"])
    def test_an_upgrade_carries_messages_both_ways(self, echo, how):
        sidecar, ports = echo
        base = sidecar.url.replace("http", "ws")
        trusting = ssl.create_default_context(cafile=sidecar.ca_file)
        url, options = {
            "base url": (f"{base}/plain", {"proxy": None}),
            "base url to tls": (f"{base}/secure", {"proxy": None}),
            "connect": (f"ws://127.0.0.1:{ports.plain}", {"proxy": sidecar.url}),
            "connect with tls": (f"wss://localhost:{ports.secure}", {"proxy": sidecar.url, "ssl": trusting}),
        }[how]
        with connect_websocket(f"{url}/live?x=%2f", subprotocols=["chat"], **options) as peer:
            assert (peer.subprotocol, peer.recv(wire.PATIENCE)) == ("chat", "/live?x=%2f")
            for message in ("杭州", random.Random(1).randbytes(500_000)):
                peer.send(message)
                assert peer.recv(wire.PATIENCE) == message
        assert peer.close_code == 1000

    def test_an_upgrade_that_is_declined_gets_the_servers_answer(self, way):
        way.upstream.play(wire.whole(b"sign in", {}, "401 Unauthorized"))
        reply = way.send("/api/live", None, {"Connection": "Upgrade", "Upgrade": "websocket"})
        assert (reply.status, reply.body) == (401, b"sign in")
        assert way.upstream.requests[0].headers["Upgrade"] == "websocket"


class TestUnmatchedDeny:
    @pytest.fixture(scope="class")
    @classmethod
    def sidecar(cls, routes):
        with wire.shared_sidecar(wire.policy(*routes, unmatched="deny")) as sidecar:
            yield sidecar

    @routed
    def test_routes_still_work(self, way):
        assert way.send("/api/orders").body == b"ok"

    @pytest.mark.parametrize("way", ["no route"], indirect=True)
    @pytest.mark.parametrize("headers", [{}, {"Connection": "Upgrade", "Upgrade": "websocket"}], ids=["get", "upgrade"])
    def test_another_host_is_refused(self, way, headers):
        reply = way.send("/api/orders", None, headers)
        assert (reply.refusal, reply.headers["x-should-retry"]) == ((403, "unmatched"), "false")
        assert not way.upstream.requests

    @routed
    @pytest.mark.parametrize("path", ["/other", "/apix", "/api/../other", "/api/%2e%2E/other", "/api/..%2fother"])
    def test_another_path_of_a_routed_host_is_refused(self, way, path):
        assert way.send(path).refusal == (403, "unmatched")
        assert not way.upstream.requests

    def test_a_tunnel_to_another_host_is_refused(self, sidecar, servers):
        authority = f"127.0.0.1:{servers.secure_stranger.port}"
        with wire.connect(sidecar.url) as client:
            wire.write_request(client, "CONNECT", authority, {"Host": authority})
            assert wire.read_reply(client).refusal == (403, "unmatched")


@by_base_url
@every_dialect
@pytest.mark.parametrize("encoding", wire.COMPRESS)
class TestCompressedModelTraffic:
    def test_valid_traffic_keeps_its_compressed_bytes(self, way, dialect, encoding):
        compress, headers = wire.COMPRESS[encoding], wire.JSON | {"Content-Encoding": encoding}
        asked, answered = (compress(wire.encode(x)) for x in (wire.question(dialect), wire.completion(dialect, VALID)))
        way.upstream.play(wire.whole(answered, headers))

        reply = way.send(f"/model{wire.PATHS[dialect]}", asked, headers)

        assert [(each.headers["Content-Encoding"], each.body) for each in way.upstream.requests] == [(encoding, asked)]
        assert (reply.headers["Content-Encoding"], reply.body) == (encoding, answered)

    def test_an_invalid_call_is_found(self, way, dialect, encoding):
        compress, headers = wire.COMPRESS[encoding], wire.JSON | {"Content-Encoding": encoding}
        replies = [compress(wire.encode(wire.completion(dialect, call))) for call in (INVALID, VALID)]
        way.upstream.play(*(wire.whole(reply, headers) for reply in replies))

        reply = way.send(f"/model{wire.PATHS[dialect]}", compress(wire.encode(wire.question(dialect))), headers)

        assert wire.calls_in(dialect, False, wire.decoded(reply)) == [("get", {"id": 7})]
        assert "oops" in str(json.loads(wire.decoded(way.upstream.requests[1])))

    def test_a_stream_is_relayed_decompressed_as_it_arrives(self, way, dialect, encoding):
        events = wire.events(dialect, Say("Hello"), VALID)
        pieces = wire.compress_each(encoding, events)
        pieces.insert(next(n for n, event in enumerate(events, 1) if b"Hello" in event), heard := wire.Gate())
        way.upstream.play(wire.chunked(pieces, wire.SSE | {"Content-Encoding": encoding}))

        with way.opened(f"/model{wire.PATHS[dialect]}", wire.question(dialect, True)) as reply:
            received = wire.read_until(reply, b"Hello")
            heard.set()
            assert (reply.headers["Content-Encoding"], received + reply.read()) == (None, b"".join(events))

    def test_an_invalid_call_is_found_in_a_stream(self, way, dialect, encoding):
        streams = [wire.COMPRESS[encoding](b"".join(wire.events(dialect, call))) for call in (INVALID, VALID)]
        way.upstream.play(*(wire.whole(stream, wire.SSE | {"Content-Encoding": encoding}) for stream in streams))
        reply = way.send(f"/model{wire.PATHS[dialect]}", wire.question(dialect, True))
        assert wire.calls_in(dialect, True, reply.body) == [("get", {"id": 7})]
