"""A real Kubernetes control plane on loopback. It has no node, so a test runs a pod's command itself with `launch`."""

import base64
import json
import os
import re
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import trustme

from tests.support import needs

CONTROLLERS = "deployment,replicaset,statefulset,job,serviceaccount,garbagecollector"
GROUPS = {
    "deployments": "apps",
    "replicasets": "apps",
    "statefulsets": "apps",
    "jobs": "batch",
    "poddisruptionbudgets": "policy",
    "networkpolicies": "networking.k8s.io",
    "mutatingwebhookconfigurations": "admissionregistration.k8s.io",
    "subjectaccessreviews": "authorization.k8s.io",
}


class RefusedError(Exception):
    """The API server's own words."""


def until(probe, seconds=60):
    """Poll until `probe` gives something true, slowly enough to leave the control plane some CPU."""
    deadline = time.monotonic() + seconds
    while not (answer := probe()):
        assert time.monotonic() < deadline, f"still {answer!r} after {seconds} s"
        time.sleep(0.1)
    return answer


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def process(command, log, **options):
    with log.open("ab") as file:
        started = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
    started.log = log
    try:
        yield started
    finally:
        started.kill()
        started.wait()


def alive(*processes):
    for each in processes:
        assert each.poll() is None, each.log.read_text()[-3000:]
    return True


class Cluster:
    """Use as a context manager. Resources are named as in the API's paths: `cluster.get("pods", "name", "default")`."""

    def __enter__(self):
        with ExitStack() as self._stack:
            self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        store, peer, port = free_ports(3)
        url, token, ca = f"https://127.0.0.1:{port}", secrets.token_hex(), trustme.CA()
        leaf = ca.issue_cert("127.0.0.1")
        ca.cert_pem.write_to_path(self.folder / "ca.crt")
        leaf.cert_chain_pems[0].write_to_path(self.folder / "tls.crt")
        leaf.private_key_pem.write_to_path(self.folder / "tls.key")
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self.kubeconfig = self.folder / "kubeconfig"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        trust = ssl.create_default_context(cafile=self.folder / "ca.crt")
        client = httpx.Client(base_url=url, verify=trust, headers={"Authorization": f"Bearer {token}"}, timeout=60)
        self._client = self._stack.enter_context(client)

        etcd = self._run(
            "etcd",
            listen_client_urls=f"http://127.0.0.1:{store}",
            advertise_client_urls=f"http://127.0.0.1:{store}",
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        api = self._run(
            "kube-apiserver",
            etcd_servers=f"http://127.0.0.1:{store}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file="tls.crt",
            tls_private_key_file="tls.key",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=url,
            service_account_key_file="tls.crt",
            service_account_signing_key_file="tls.key",
            # A Service's address is then on loopback, where a process can listen with no kube-proxy in between. The
            # port makes the range this cluster's own.
            service_cluster_ip_range=f"127.{port >> 8}.{port & 255}.0/24",
        )
        until(lambda: alive(etcd, api) and self._ready(), 120)
        manager = self._run(
            "kube-controller-manager",
            kubeconfig=self.kubeconfig,
            controllers=CONTROLLERS,
            leader_elect="false",
            secure_port=0,
        )
        until(lambda: alive(manager) and self.get("serviceaccounts", "default", "default"))

    def _run(self, name, **flags):
        command = [needs.program(name), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
        return self._stack.enter_context(process(command, self.folder / f"{name}.log", cwd=self.folder, env={}))

    def _ready(self):
        with suppress(httpx.TransportError):
            return self._client.get("/readyz").is_success
        return False

    def _call(self, method, resource, name, namespace, **options):
        group = f"/apis/{GROUPS[resource]}/v1" if resource in GROUPS else "/api/v1"
        path = "/".join(filter(None, [group, namespace and f"namespaces/{namespace}", resource, name]))
        reply = self._client.request(method, path, **options)
        if method == "GET" and reply.status_code == 404:
            return None
        if reply.is_error:
            raise RefusedError(reply.json()["message"])
        return reply.json()

    def get(self, resource, name, namespace=None):
        return self._call("GET", resource, name, namespace)

    def list(self, resource, namespace=None, labels=""):
        return self._call("GET", resource, None, namespace, params={"labelSelector": labels})["items"]

    def create(self, resource, body, namespace=None, **params):
        return self._call("POST", resource, None, namespace, json=body, params=params)

    def patch(self, resource, name, namespace, body):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self._call("PATCH", resource, name, namespace, json=body, headers=headers)

    def namespace(self, name, security="privileged"):
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.create("namespaces", {"metadata": {"name": name, "labels": labels}})
        # Pods are refused until it exists.
        until(lambda: self.get("serviceaccounts", "default", name))

    def secret(self, name, namespace):
        data = self.get("secrets", name, namespace)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    @contextmanager
    def launch(self, pod, command=(sys.executable, "-m", "reach_sidecar"), replace=None, extra=()):
        """Run the arguments of a pod's one container after `command`, with its variables and its volumes' files.

        Mount paths are moved into a temporary folder. `replace` changes other text, such as an address to listen on.
        """
        namespace, (container,) = pod["metadata"]["namespace"], pod["spec"]["containers"]
        folder, replace = Path(tempfile.mkdtemp(dir=self.folder)), dict(replace or {})
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            target = replace[mount["mountPath"]] = folder / mount["name"]
            target.mkdir()
            for name, text in self._files(volumes[mount["name"]], namespace).items():
                (target / name).write_text(text, "utf-8")
        env = {}
        for variable in container.get("env", []):
            source = variable["valueFrom"]["secretKeyRef"]
            env[variable["name"]] = self.secret(source["name"], namespace)[source["key"]]
        replace |= {f"$({name})": value for name, value in env.items()}
        pattern = re.compile("|".join(map(re.escape, replace)))
        arguments = [pattern.sub(lambda found: str(replace[found[0]]), word) for word in container["args"]]
        with process([*command, *arguments, *extra], folder / "log", env=os.environ | env) as started:
            yield started

    def _files(self, volume, namespace):
        if "configMap" in volume:
            return self.get("configmaps", volume["configMap"]["name"], namespace)["data"]
        return self.secret(volume["secret"]["secretName"], namespace) if "secret" in volume else {}
