"""Clients with no proxy setting, in a pod whose traffic the firewall turns aside to the sidecar."""

import json
import os
import re
import socket
import socketserver
import ssl
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
import trustme

from reach_sidecar.testing.process import eventually
from tests.support import needs, wire
from tests.support.namespaces import AGENT_UID, REACH, SERVER, SIDECAR_UID, Network, addresses

SECRET = "Bearer only-for-the-route"
OTHER, NUMBERED, EXCLUDED = addresses(3), addresses(4), addresses(9)
# A name with one address makes any client use that version of IP.
HOSTS = {"shop-v4.test": SERVER.v4, "shop-v6.test": SERVER.v6, "model-v4.test": SERVER.v4, "model-v6.test": SERVER.v6}
HOSTS |= {"other.test": OTHER, "numbered.test": NUMBERED, "excluded.test": EXCLUDED}
WAYS = [(scheme, version) for scheme in ("http", "https") for version in ("v4", "v6")]
GREETING = b"220 ready\r\n"
# Of each pair, the second is a port that some route uses, where the sidecar has to look at what the client sends.
GREETS, ECHOES, FINISHES_FIRST, CLOSED = (25, 8025), (7, 8007), (17, 8017), (9, 8009)
EXCLUDED_PORTS = (5432, 6379)
EXCLUSIONS = ["--exclude-ports", "5432,6379", "--exclude-ranges", "192.0.2.8/30,2001:db8::8/126"]

both_versions = pytest.mark.parametrize("version", ["v4", "v6"])
both_schemes = pytest.mark.parametrize("scheme", ["http", "https"])


def routed_or_not(ports):
    return pytest.mark.parametrize("port", ports, ids=["plain-port", "port-of-a-route"])


def bracketed(address):
    return f"[{address}]" if ":" in address else address


class Site(wire.Upstream):
    """On one port of every address of the server."""

    address_family = socket.AF_INET6

    def __init__(self, port, *answers, tls=None, converse=None):
        socketserver.ThreadingTCPServer.__init__(self, ("::", port), None)
        self.tls, self.converse = tls, converse or self.converse
        self.play(*answers)

    def server_bind(self):
        self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()


def web(request):
    """Says what it got and at which address, or as a model makes a call that needs mending."""
    if request.target.endswith("/chat/completions"):
        wire.says("chat", request.json().get("stream"), wire.MENDABLE)(request)
    else:
        request.at = request.connection.getsockname()[0].removeprefix("::ffff:")
        wire.whole({"at": request.at, "authorization": request.headers["Authorization"] == SECRET})(request)


def greet(connection):
    connection.sendall(GREETING)
    echo(connection)


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)
    connection.sendall(b"bye")


def tell_port(connection):
    connection.sendall(b"%d" % connection.getpeername()[1])


def policy(ca_file, **settings):
    common = {"ca_file": str(ca_file), "plugins": {"credentials": {"headers": {"Authorization": "${env:SECRET}"}}}}
    schema = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[0-9]+$"}}}
    routes, tools = [], {}
    for scheme, version in WAYS:
        way = f"{scheme}-{version}"
        routes += [
            wire.route(f"shop-{way}", "http", f"{scheme}://shop-{version}.test", **common),
            wire.route(f"model-{way}", "llm", f"{scheme}://model-{version}.test", **common),
            wire.route(f"numbered-{way}", "http", f"{scheme}://{bracketed(getattr(NUMBERED, version))}", **common),
        ]
        tool = {"route": f"shop-{way}", "http": "GET /orders/{id}", "effect": "read", "parameters": schema}
        tools[f"get_order_{scheme}_{version}"] = tool
    for _, port in GREETS, ECHOES, FINISHES_FIRST, CLOSED:
        routes.append(wire.route(f"port-{port}", "http", f"http://shop-v4.test:{port}"))
    return wire.policy(*routes, tools=tools, **settings)


class Pod:
    """A captured pod with its sidecar, and the servers that it can reach."""

    def __init__(self, network, stack, backend, settings):
        self.network, self.backend, self.heard = network, backend, []
        ca, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # Every address can prove every name, so only the sidecar's choice of address keeps a secret from a stranger.
        certificate = ca.issue_cert(*HOSTS, *NUMBERED, *OTHER)
        certificate.configure_cert(tls)
        self.servers_certificate = ssl.PEM_cert_to_DER_cert(certificate.cert_chain_pems[0].bytes().decode())
        self.servers_ca = network.write("servers-ca.crt", ca.cert_pem.bytes().decode())
        talkers = {GREETS: greet, ECHOES: echo, FINISHES_FIRST: self._finish_first, EXCLUDED_PORTS: tell_port}
        with network.server.entered():
            self.sites = [Site(80, web), Site(443, web, tls=tls)]
            others = [Site(port, converse=talk) for ports, talk in talkers.items() for port in ports]
            for site in *self.sites, *others, Site(79, converse=tell_port):
                stack.enter_context(site)
        self.capture()
        self._start_sidecar(policy(self.servers_ca, **settings))

    def _finish_first(self, connection):
        connection.sendall(GREETING)
        connection.shutdown(socket.SHUT_WR)
        self.heard.append(wire.read_to_end(connection))

    def _start_sidecar(self, policy):
        own, published = self.network.folder_for(SIDECAR_UID), self.network.folder_for(SIDECAR_UID)
        self.sidecars_ca, self.bundle = published / "ca.crt", published / "ca-bundle.crt"
        self._log, self._audit = self.network.folder / "log", own / "audit.jsonl"
        command = [*REACH, "run", "--policy", self.network.write("policy.yaml", json.dumps(policy))]
        command += ["--state", own / "state", "--audit", self._audit, "--publish", published]
        with self._log.open("wb") as log:
            process = self.network.pod.start(command, uid=SIDECAR_UID, env={"SECRET": SECRET}, stdout=log, stderr=log)
        eventually(lambda: "ready:" in self.log() or process.poll() is not None, 60)
        assert "ready:" in self.log()

    def capture(self):
        self.network.pod.run([*REACH, "capture", "--backend", self.backend, *EXCLUSIONS])

    def rules(self):
        listings = ["nft list ruleset"] if self.backend == "nftables" else ["iptables -t nat -S", "ip6tables -t nat -S"]
        return [self.network.pod.run(listing.split()).stdout for listing in listings]

    def log(self):
        return self._log.read_text()

    def audit(self):
        return self._audit.read_text()

    def requests(self):
        return [request for site in self.sites for request in site.requests]

    def agent(self, command, trust=None, **options):
        names = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"
        return self.network.pod.run(command, uid=AGENT_UID, env=dict.fromkeys(names, trust or self.bundle), **options)

    def connect(self, address, port):
        with self.network.pod.entered():
            return socket.create_connection((address, port), wire.PATIENCE)

    def open(self, scheme, address, name=None, trust=None):
        """To `address`, whatever `name` is. Python sends no SNI for an address."""
        if scheme == "http":
            return self.connect(address, 80)
        context = ssl.create_default_context(cafile=trust or self.sidecars_ca)
        return context.wrap_socket(self.connect(address, 443), server_hostname=name or address)

    def rejections(self, host):
        metrics = wire.send("http://127.0.0.1/metrics", over=self.connect("127.0.0.1", 17401)).body.decode()
        found = re.search(rf'^reach_tls_rejections_total{{host="{re.escape(host)}"}} (\S+)', metrics, re.MULTILINE)
        return float(found[1]) if found else 0


@contextmanager
def captured_pod(backend, **settings):
    needs.program({"nftables": "nft", "iptables": "iptables"}[backend])
    with Network(HOSTS) as network, ExitStack() as stack:
        yield (pod := Pod(network, stack, backend, settings))
        assert "Traceback" not in pod.log(), pod.log()


@pytest.fixture(scope="module", params=["nftables", "iptables"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def shared_pod(backend):
    with captured_pod(backend) as pod:
        yield pod


@pytest.fixture(scope="module")
def denying(backend):
    with captured_pod(backend, unmatched="deny") as pod:
        yield pod


@pytest.fixture
def pod(shared_pod):
    for site in shared_pod.sites:
        site.play(web)
    return shared_pod


# Each client fetches the URLs that it is given, and prints each body on a line.

REQUESTS = """
import sys, requests
for url in sys.argv[1:]:
    print(requests.get(url).text)
"""
AIOHTTP = """
import asyncio, sys, aiohttp
async def main():
    async with aiohttp.ClientSession() as session:
        for url in sys.argv[1:]:
            async with session.get(url) as reply:
                print(await reply.text())
asyncio.run(main())
"""
NODE_FETCH = "(async () => { for (const url of process.argv.slice(1)) console.log(await (await fetch(url)).text()) })()"
NODE_HTTP = """
const get = url => new Promise(done => require(url.split(":")[0]).get(url, done));
const { text } = require("stream/consumers");
(async () => { for (const url of process.argv.slice(1)) console.log(await text(await get(url))) })()
"""
CLIENTS = {
    "requests": lambda: [sys.executable, "-c", REQUESTS],
    "aiohttp": lambda: [sys.executable, "-c", AIOHTTP],
    "node-fetch": lambda: [needs.program("node"), "-e", NODE_FETCH],
    "node-http": lambda: [needs.program("node"), "-e", NODE_HTTP],
    "curl": lambda: [needs.program("curl"), "--silent", "--show-error", "--write-out", r"\n"],
}
OPENAI = """
import json, sys, openai
for url in sys.argv[2:]:
    chat = openai.OpenAI(base_url=url, api_key="placeholder", max_retries=0).chat.completions
    with chat.stream(**json.loads(sys.argv[1])) as stream:
        streamed = stream.get_final_completion()
    for reply in streamed, chat.create(**json.loads(sys.argv[1])):
        print(reply.choices[0].message.tool_calls[0].function.arguments)
"""


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def is_reset(connect):
    """The agent's own connect succeeds, since the sidecar answers it, so the reset may come then or just after."""
    try:
        with connect() as connection:
            connection.recv(1)
    except ConnectionResetError:
        return True
    return False


# What is governed


@pytest.mark.parametrize("client", CLIENTS)
def test_an_unmodified_client_is_governed_over_http_and_https_on_ipv4_and_ipv6(pod, client):
    urls = [f"{scheme}://shop-{version}.test/orders/{order}" for order in ("7", "oops") for scheme, version in WAYS]

    replies = json_lines(pod.agent([*CLIENTS[client](), *urls]))

    assert replies[:4] == [{"at": getattr(SERVER, version), "authorization": True} for _, version in WAYS]
    assert [reply["error"]["code"] for reply in replies[4:]] == ["invalid_arguments"] * 4
    assert [request.target for request in pod.requests()] == ["/orders/7"] * 4


def test_the_openai_sdk_is_governed_over_http_and_https_on_ipv4_and_ipv6(pod):
    question = {key: value for key, value in wire.question("chat").items() if key != "stream"}
    urls = [f"{scheme}://model-{version}.test/v1" for scheme, version in WAYS]

    arguments = json_lines(pod.agent([sys.executable, "-c", OPENAI, json.dumps(question), *urls]))

    assert arguments == [wire.VALID.arguments] * 8
    assert [request.headers["Authorization"] for request in pod.requests()] == [SECRET] * 8


@both_schemes
@both_versions
def test_a_route_given_by_address_is_governed_without_sni(pod, scheme, version):
    address = getattr(NUMBERED, version)

    [reply] = json_lines(pod.agent([*CLIENTS["curl"](), "--globoff", f"{scheme}://{bracketed(address)}/"]))

    assert reply == {"at": address, "authorization": True}


@both_schemes
def test_a_client_that_connects_long_before_it_speaks_is_still_governed(pod, scheme):
    connection = pod.connect(SERVER.v4, {"http": 80, "https": 443}[scheme])
    time.sleep(1.2)
    if scheme == "https":
        context = ssl.create_default_context(cafile=pod.sidecars_ca)
        connection = context.wrap_socket(connection, server_hostname="shop-v4.test")

    assert wire.send(f"{scheme}://shop-v4.test/orders/oops", over=connection).refusal == (422, "invalid_arguments")


def test_a_request_line_that_arrives_in_two_parts_is_still_governed(pod):
    with pod.connect(SERVER.v4, 80) as connection:
        connection.sendall(b"GET /orders/oops HT")
        time.sleep(0.05)
        connection.sendall(b"TP/1.1\r\nHost: shop-v4.test\r\n\r\n")

        assert wire.read_reply(connection).refusal == (422, "invalid_arguments")


def test_a_base_url_still_works_in_a_captured_pod(pod):
    urls = [f"http://{own}:17400/shop-https-v4/orders/7" for own in ("127.0.0.1", "[::1]")]

    replies = json_lines(pod.agent([*CLIENTS["curl"](), "--globoff", *urls]))

    assert replies == [{"at": SERVER.v4, "authorization": True}] * 2


def test_only_certificates_are_published(pod):
    files = sorted(pod.bundle.parent.iterdir())

    assert [file.name for file in files] == ["ca-bundle.crt", "ca.crt"]
    assert not any("PRIVATE KEY" in file.read_text() for file in files)


# What is left alone


@both_versions
@pytest.mark.parametrize("name", ["other.test", None], ids=["sni", "no-sni"])
def test_an_unmatched_tls_host_keeps_its_own_certificate(pod, version, name):
    connection = pod.open("https", address := getattr(OTHER, version), name, trust=pod.servers_ca)

    assert connection.getpeercert(binary_form=True) == pod.servers_certificate
    assert wire.send("https://other.test/", over=connection).json() == {"at": address, "authorization": False}


@both_versions
def test_unmatched_http_arrives_as_it_was_sent(pod, version):
    headers = [("host", "other.test"), ("Reach-Session", "mine"), ("Connection", "x-hop"), ("x-hop", "1")]

    wire.send("http://other.test//a/../b", None, headers, over=pod.open("http", getattr(OTHER, version)))

    assert [(request.target, request.headers.items()) for request in pod.requests()] == [("//a/../b", headers)]


@both_versions
@routed_or_not(ECHOES)
@pytest.mark.parametrize("opening", [b"\x00\x00\x00\x08\x04\xd2\x16/", b"PING\r\n", b"GET key\r\n", b"\x16\x00"])
def test_raw_tcp_is_carried_untouched(pod, version, port, opening):
    with pod.connect(getattr(OTHER, version), port) as connection, connection.makefile("rb") as incoming:
        for data in opening, *(os.urandom(30_000) for _ in range(10)):
            connection.sendall(data)
            assert incoming.read(len(data)) == data


@both_versions
@routed_or_not(GREETS)
def test_a_server_that_speaks_first_is_heard_without_delay(pod, version, port):
    waits = []
    for _ in range(10):
        began = time.monotonic()
        with pod.connect(getattr(OTHER, version), port) as connection, connection.makefile("rb") as incoming:
            assert incoming.readline() == GREETING
            waits.append(time.monotonic() - began)
            connection.sendall(b"EHLO pod\r\n")
            assert incoming.readline() == b"EHLO pod\r\n"

    # A built-in wait would slow them all, and a busy machine only some.
    assert min(waits) < 0.1


@both_versions
@routed_or_not(ECHOES)
@pytest.mark.parametrize("data", [b"\x00all that I have", b"QUIT", b""], ids=["binary", "letters", "nothing"])
def test_a_client_that_has_finished_sending_still_gets_the_answer(pod, version, port, data):
    with pod.connect(getattr(OTHER, version), port) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

        assert wire.read_to_end(connection) == data + b"bye"


@both_versions
@routed_or_not(FINISHES_FIRST)
def test_a_server_that_has_finished_sending_still_hears_the_client(pod, version, port):
    with pod.connect(getattr(OTHER, version), port) as connection:
        assert wire.read_to_end(connection) == GREETING
        connection.sendall(last_words := os.urandom(16))

    assert eventually(lambda: last_words in pod.heard)


@both_versions
@routed_or_not(CLOSED)
def test_a_refused_connection_is_reset_and_never_looks_like_an_empty_answer(pod, version, port):
    assert is_reset(lambda: pod.connect(getattr(OTHER, version), port))


def goes_direct(pod, address, port):
    """Whether the server sees the client's own socket, and not one of the sidecar's."""
    with pod.connect(address, port) as connection:
        return int(wire.read_to_end(connection)) == connection.getsockname()[1]


@both_versions
def test_excluded_ports_and_ranges_never_reach_the_sidecar(pod, version):
    other, excluded = getattr(OTHER, version), getattr(EXCLUDED, version)

    assert all(goes_direct(pod, other, port) for port in EXCLUDED_PORTS)
    assert goes_direct(pod, excluded, 79)
    assert not goes_direct(pod, other, 79)


def test_running_capture_twice_changes_nothing_and_breaks_no_connection(pod):
    before = pod.rules()
    with pod.connect(OTHER.v4, ECHOES[0]) as connection:
        pod.capture()

        connection.sendall(b"!")
        assert connection.recv(1) == b"!"
    assert pod.rules() == before
    assert wire.send("http://shop-v6.test/orders/oops", over=pod.open("http", SERVER.v6)).status == 422


# A false name


@both_schemes
@both_versions
def test_a_routes_name_on_a_connection_to_another_server_draws_no_credential_there(pod, scheme, version):
    name = f"shop-{version}.test"

    reply = wire.send(f"{scheme}://{name}/orders/7", over=pod.open(scheme, getattr(OTHER, version), name))

    assert reply.json() == {"at": getattr(SERVER, version), "authorization": True}
    assert [request.at for request in pod.requests()] == [getattr(SERVER, version)]


@both_schemes
@pytest.mark.parametrize("absolute", [False, True], ids=["host", "absolute-target"])
@pytest.mark.parametrize("names", [("shop-v4.test", "other.test"), ("other.test", "shop-v4.test")], ids=" then ".join)
def test_changing_the_name_within_a_connection_draws_no_credential_to_another_server(pod, scheme, absolute, names):
    trust = pod.servers_ca if names[0] == "other.test" else None
    with pod.open(scheme, OTHER.v4, names[0], trust) as connection:
        for name in names:
            target = f"{scheme}://{name}/orders/7" if absolute else "/orders/7"
            wire.write_request(connection, "GET", target, {"Host": name})
            wire.read_reply(connection)

    with_secret = [request for request in pod.requests() if request.headers["Authorization"]]
    assert pod.requests()
    # A shared front end picks the server by Host, so that must be the route's own too.
    assert {(request.at, request.headers["Host"]) for request in with_secret} <= {(SERVER.v4, "shop-v4.test")}


def test_a_routes_name_on_another_port_draws_no_credential(pod):
    with pod.connect(SERVER.v4, ECHOES[1]) as connection:
        connection.sendall(b"GET /orders/7 HTTP/1.1\r\nHost: shop-v6.test:80\r\n\r\n")

        assert wire.read_head(connection) == b"GET /orders/7 HTTP/1.1\r\nHost: shop-v6.test:80\r\n\r\n"
    assert not pod.requests()


# A client that does not trust us


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_rejects_our_certificate_shows_in_a_metric_and_a_log_line_with_the_mend(pod, client):
    before = pod.rejections("shop-v4.test")

    done = pod.agent([*CLIENTS[client](), "https://shop-v4.test/orders/7"], trust=pod.servers_ca, check=False)

    assert done.returncode and "certificate" in done.stderr
    assert eventually(lambda: pod.rejections("shop-v4.test") > before)
    assert re.search(r"certificate for shop-v4\.test.*SSL_CERT_FILE.*ca-bundle\.crt", pod.log())
    assert not pod.requests()


def test_a_client_that_trusts_us_is_not_counted_as_rejecting(pod):
    pod.open("https", SERVER.v6, "model-v6.test").close()
    wire.send("https://model-v6.test/v1/models", over=pod.open("https", SERVER.v6, "model-v6.test"))

    assert pod.rejections("model-v6.test") == 0


# With `unmatched: deny`


@both_schemes
@both_versions
def test_denying_the_unmatched_leaves_routes_working(denying, scheme, version):
    name, address = f"shop-{version}.test", getattr(SERVER, version)

    reply = wire.send(f"{scheme}://{name}/orders/7", over=denying.open(scheme, address, name))

    assert reply.json() == {"at": address, "authorization": True}


@both_versions
def test_unmatched_http_is_denied_with_a_refusal_that_the_model_can_read(denying, version):
    reply = wire.send("http://other.test/denied", over=denying.open("http", getattr(OTHER, version)))

    assert reply.refusal == (403, "unmatched")
    assert "/denied" not in [request.target for request in denying.requests()]


@both_versions
def test_unmatched_tls_is_denied_and_audited(denying, version):
    name = f"stranger-{version}.test"

    with pytest.raises((ConnectionError, ssl.SSLEOFError)):
        denying.open("https", getattr(OTHER, version), name, trust=denying.servers_ca)

    assert eventually(lambda: f"to {name}" in denying.audit())


@both_versions
def test_raw_tcp_is_denied_but_for_what_is_excluded(denying, version):
    other = getattr(OTHER, version)

    assert is_reset(lambda: denying.connect(other, GREETS[0]))
    assert goes_direct(denying, other, EXCLUDED_PORTS[0])


def test_raw_tcp_is_denied_on_a_port_that_a_route_uses(denying):
    with denying.connect(OTHER.v4, GREETS[1]) as connection:
        connection.sendall(b"\x00hello")

        with suppress(ConnectionResetError):
            assert connection.recv(1) == b""
