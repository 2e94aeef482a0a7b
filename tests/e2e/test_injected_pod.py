"""What `reach inject` prints is run, container by container, and governs an agent that knows nothing of it."""

import json
import shlex
import ssl
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import certifi
import pytest
import trustme
import yaml
from click.testing import CliRunner

from reach_sidecar.cli import main
from reach_sidecar.testing.process import eventually
from tests.support.kubelet import IMAGE, Kubelet, image_folders
from tests.support.namespaces import SERVER, Network
from tests.support.valkey import ValkeyServer

SIDECAR = "reach-sidecar"
SHOP_KEY, TOKEN, HASH_KEY = "planted-shop-key", "planted-admin-token", "planted-hash-key"
POLICY = """
version: 1
routes:
  - name: shop
    kind: http
    upstream: https://shop.test
    plugins:
      credentials: {headers: {Authorization: "Bearer ${file:/run/secrets/shop.keys/key}"}}
tools:
  refund: {route: shop, http: POST /refunds, effect: write}
"""
# Prints the variables of each process in sight, and each file in the places where volumes are mounted.
# The image is left out: it may lie in one of these folders, and it holds this file.
_IMAGE = "".join(f"-path {shlex.quote(str(folder))} -prune -o " for folder in image_folders())
EVERYTHING = ["sh", "-c", f"cat /proc/[0-9]*/environ; find /run /var /tmp {_IMAGE} -type f -exec cat {{}} +; true"]


def python(code):
    return [sys.executable, "-c", code]


def get(url):
    return python(f"import urllib.request as r; print(r.urlopen({url!r}).read().decode())")


REFUND = python(
    "import urllib.request as r\n"
    "headers = {'Content-Type': 'application/json', 'Idempotency-Key': 'one'}\n"
    "print(r.urlopen(r.Request('https://shop.test/refunds', b'{}', headers)).read().decode())"
)


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers["Authorization"]))
        body = b"keyed" if self.headers["Authorization"] == f"Bearer {SHOP_KEY}" else b"bare"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class ShopServer(ThreadingHTTPServer):
    def server_bind(self):
        # The inherited one looks its own address up, and there is no DNS here.
        self.socket.bind(self.server_address)


@contextmanager
def shop(network, ca):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("shop.test", "other.test").configure_cert(tls)
    with network.server.entered():
        server = ShopServer((SERVER.v4, 443), Shop)
    server.socket, server.seen = tls.wrap_socket(server.socket, server_side=True), []
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        yield server.seen
        server.shutdown()


def injected(annotations):
    """An agent that already trusts a private CA, and has an init container that calls the shop."""
    trusting = {
        "image": "agent",
        "env": [{"name": "REQUESTS_CA_BUNDLE", "value": "/var/corp/ca.pem"}],
        "volumeMounts": [{"name": "corp", "mountPath": "/var/corp"}],
    }
    user = {"runAsUser": 1000, "runAsNonRoot": True}
    spec = {
        "securityContext": user if annotations["mode"] == "proxy" else {},
        "initContainers": [{"name": "warm-up", "command": get("https://shop.test/warm"), **trusting}],
        "containers": [{"name": "agent", "command": get("https://shop.test/orders"), **trusting}],
        "volumes": [{"name": "corp", "configMap": {"name": "corp"}}],
    }
    annotations = {"secrets": "shop.keys", "ca-mounts": f"agent:{certifi.where()}", **annotations}
    metadata = {"name": "a", "annotations": {f"agent-reach.io/{key}": value for key, value in annotations.items()}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    result = CliRunner().invoke(main, ["inject", "-", "--image", IMAGE], input=json.dumps(pod))
    assert result.exit_code == 0, result.output
    return yaml.safe_load(result.stdout)


@pytest.fixture(
    scope="module",
    params=[{"mode": "transparent", "exclude-ports": "5432"}, {"mode": "proxy", "store": "pvc:store"}],
    ids=lambda annotations: annotations["mode"],
)
def pod(request):
    ca, secret = trustme.CA(), {"admin-token": TOKEN, "hash-key": HASH_KEY}
    with ExitStack() as stack:
        network = stack.enter_context(Network({"shop.test": SERVER.v4, "other.test": SERVER.v4}))
        seen = stack.enter_context(shop(network, ca))
        if "store" not in request.param:
            with network.pod.entered():
                secret["store-url"] = stack.enter_context(ValkeyServer()).url
        kubelet = Kubelet(
            network,
            injected(request.param),
            secrets={"agent-reach": secret, "shop.keys": {"key": SHOP_KEY}},
            config_maps={
                "agent-reach-policy": {"policy.yaml": POLICY},
                "corp": {"ca.pem": ca.cert_pem.bytes().decode()},
            },
        )
        kubelet.initialise()
        yield SimpleNamespace(kubelet=kubelet, seen=seen, secret=secret)
        assert "Traceback" not in kubelet.log(SIDECAR)


def test_the_agents_request_goes_through_and_gains_the_key(pod):
    assert pod.kubelet.run("agent") == "keyed\n"
    assert pod.seen[-1] == ("/orders", f"Bearer {SHOP_KEY}")


def test_the_pods_own_init_container_is_governed_too(pod):
    assert pod.kubelet.log("warm-up") == "keyed\n"


def test_a_host_with_no_route_is_still_trusted_by_the_agents_own_ca(pod):
    assert pod.kubelet.run("agent", get("https://other.test/")) == "bare\n"


def test_a_library_that_pins_its_bundle_gets_ours(pod):
    pinned = python(
        "import certifi, ssl, urllib.request as r\n"
        "context = ssl.create_default_context(cafile=certifi.where())\n"
        "print(r.urlopen('https://shop.test/', context=context).read().decode())"
    )
    assert pod.kubelet.run("agent", pinned) == "keyed\n"


def test_the_probes_pass(pod):
    assert pod.kubelet.probe(SIDECAR, "readinessProbe")
    assert pod.kubelet.probe(SIDECAR, "livenessProbe")


def test_only_the_sidecar_can_read_the_ca_key_the_token_and_the_secrets(pod):
    planted = ["PRIVATE KEY", SHOP_KEY, *pod.secret.values()]
    sidecars, agents = pod.kubelet.run(SIDECAR, EVERYTHING), pod.kubelet.run("agent", EVERYTHING)
    assert [each for each in planted if each in sidecars] == planted
    assert [each for each in planted if each in agents] == []
    assert pod.kubelet.read("reach-trust", "ca.crt") in agents


def test_the_agent_cannot_change_what_it_trusts(pod):
    assert "Read-only" in pod.kubelet.run("agent", ["sh", "-c", 'touch "$SSL_CERT_FILE.new"; true'])


def test_an_edit_of_the_config_map_takes_effect(pod):
    def settles_on(policy, reply):
        pod.kubelet.update("agent-reach-policy", {"policy.yaml": policy})
        assert eventually(lambda: pod.kubelet.run("agent", get("https://shop.test/")) == reply, 30)

    settles_on(POLICY.replace("Bearer", "Other"), "bare\n")
    settles_on(POLICY, "keyed\n")


def test_a_restarted_sidecar_keeps_its_ca_and_its_record_of_writes(pod):
    ca = pod.kubelet.read("reach-trust", "ca.crt")
    assert pod.kubelet.run("agent", REFUND) == "keyed\n"
    assert pod.kubelet.stop_sidecar(SIDECAR) == 0
    pod.kubelet.start_sidecar(SIDECAR)
    assert pod.kubelet.read("reach-trust", "ca.crt") == ca
    assert pod.kubelet.run("agent", REFUND) == "keyed\n"
    assert [path for path, _ in pod.seen].count("/refunds") == 1
