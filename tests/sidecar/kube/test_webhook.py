"""`reach injector`, as a process, over HTTPS."""

import base64
import json
import re
import ssl
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import trustme
from click.testing import CliRunner

from reach_sidecar.cli import main
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.pod import inject
from reach_sidecar.testing.process import eventually

POD = {
    "metadata": {"generateName": "a-", "labels": {"agent-reach.io/inject": "true"}},
    "spec": {"containers": [{"name": "agent", "image": "agent:1"}], "aFutureField": 1},
}


class Injector:
    def __init__(self, folder):
        self.cert, self.key, self.log = folder / "tls.crt", folder / "tls.key", folder / "log"
        self.flags = ["injector", "--image", "reach:1", "--listen", "127.0.0.1:0"]
        self.flags += ["--tls-cert", str(self.cert), "--tls-key", str(self.key)]
        self.renew()

    def renew(self):
        """A certificate from a new CA, which alone is trusted from now on."""
        ca, self.trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        ca.configure_trust(self.trust)
        leaf = ca.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)

    @contextmanager
    def running(self):
        with self.log.open("w") as log:
            process = subprocess.Popen([sys.executable, "-m", "reach_sidecar", *self.flags], stderr=log)
        with process:
            try:
                ready = eventually(lambda: re.search(r"ready: webhook on (\S+)\n", self.log.read_text()), 60)
                assert ready, self.log.read_text()
                self.url = f"https://{ready[1]}"
                yield self
            finally:
                process.terminate()
        assert process.returncode == 0
        assert "Traceback" not in self.log.read_text()

    def send(self, method, path, **options):
        return httpx.request(method, self.url + path, verify=self.trust, timeout=30, **options)

    def review(self, pod, operation="CREATE"):
        request = {"uid": "7", "kind": {"kind": "Pod"}, "operation": operation, "namespace": "n", "object": pod}
        envelope = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        reply = self.send("POST", "/mutate?timeout=10s", json=envelope | {"request": request}).json()
        response = reply.pop("response")
        assert (reply, response["uid"]) == (envelope, "7")
        return response


@pytest.fixture(scope="module")
def injector(tmp_path_factory):
    with Injector(tmp_path_factory.mktemp("injector")).running() as running:
        yield running


def patched(pod, response):
    assert (response["allowed"], response["patchType"]) == (True, "JSONPatch")
    pod = json.loads(json.dumps(pod))
    for change in json.loads(base64.b64decode(response["patch"])):
        assert change["op"] == "add"
        _, part, key = change["path"].split("/")
        pod[part][key] = change["value"]
    return pod


def annotated(key, value):
    return POD | {"metadata": POD["metadata"] | {"annotations": {f"agent-reach.io/{key}": value}}}


def test_the_patch_gives_what_the_command_gives(injector):
    assert patched(POD, injector.review(POD)) == inject(POD, Config(image="reach:1")).pod


def test_an_injected_pod_needs_no_patch(injector):
    response = injector.review(patched(POD, injector.review(POD)))
    assert response["allowed"]
    assert "patch" not in response


def test_a_pod_injected_with_another_image_gets_the_clusters(injector):
    old = inject(POD, Config(image="reach:0")).pod
    assert patched(old, injector.review(old)) == patched(POD, injector.review(POD))


@pytest.mark.parametrize(("pod", "operation"), [(POD | {"metadata": {}}, "CREATE"), (POD, "UPDATE"), (None, "DELETE")])
def test_only_a_new_labelled_pod_is_changed(injector, pod, operation):
    assert injector.review(pod, operation) == {"uid": "7", "allowed": True}


def test_a_pod_that_cannot_be_injected_is_denied_with_the_cause(injector):
    response = injector.review(annotated("mod", "proxy"))
    assert not response["allowed"]
    assert "did you mean mode?" in response["status"]["message"]


def test_warnings_are_passed_to_the_pods_author(injector):
    assert len(injector.review(annotated("store", "ephemeral"))["warnings"]) == 1


def test_a_pod_as_large_as_the_api_allows_is_reviewed(injector):
    assert injector.review(POD | {"spec": POD["spec"] | {"aFutureField": "x" * (3 << 20)}})["allowed"]


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b"{}", b'{"request": null}', b'{"request": {}}'])
def test_what_is_not_a_review_is_a_bad_request(injector, body):
    assert injector.send("POST", "/mutate", content=body).status_code == 400


def test_a_renewed_certificate_is_served_and_a_half_written_one_is_not(tmp_path):
    with Injector(tmp_path).running() as injector:
        assert injector.send("GET", "/healthz").status_code == 200
        injector.renew()
        assert injector.send("GET", "/healthz").status_code == 200
        injector.key.write_text("")
        assert injector.send("GET", "/healthz").status_code == 200
        injector.renew()
        assert injector.send("GET", "/healthz").status_code == 200


def test_it_does_not_start_with_a_bad_certificate(tmp_path):
    injector = Injector(tmp_path)
    injector.cert.write_text("words")
    result = CliRunner().invoke(main, injector.flags)
    assert result.exit_code == 1
    assert "not a PEM certificate" in result.stderr
