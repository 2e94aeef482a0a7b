"""The chart, rendered alone or installed in a cluster."""

import json
import os
import ssl
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import yaml

from tests.support import needs
from tests.support.cluster import alive, process, until

CHART = needs.ROOT / "helm" / "agent-reach"
HOME = "reach-system"
IMAGE = {"repository": "registry.example/agent-reach"}


def helm(folder, kubeconfig=os.devnull):
    """Helm's command, and an environment that keeps it from the developer's own cluster and settings."""
    return [needs.program("helm"), "--namespace", HOME], {"HOME": str(folder), "KUBECONFIG": str(kubeconfig)}


def chart_with(folder, values):
    file = folder / "values.json"
    file.write_text(json.dumps({"image": IMAGE} | values, ensure_ascii=False), "utf-8")
    return [str(CHART), "--values", str(file)]


def render(folder, **values):
    """The objects by kind, namespace and name. Raises ValueError with Helm's words."""
    command, env = helm(folder)
    arguments = ["template", "reach", *chart_with(folder, values), "--kube-version", "1.29.0"]
    done = subprocess.run([*command, *arguments], env=env, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise ValueError(done.stderr)
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): each for each in objects}


@dataclass
class Outcome:
    succeeded: bool
    output: str
    check: str


class Release:
    def __init__(self, cluster, **values):
        self.cluster, self.values = cluster, values

    def apply(self, **values):
        """Install or upgrade, with these values on top of the release's own."""
        outcome = self.attempt(**values)
        assert outcome.succeeded, outcome
        return outcome

    def attempt(self, name="reach", **values):
        return self.helm("upgrade", "--install", name, *chart_with(self.cluster.folder, self.values | values))

    def helm(self, *arguments):
        command, env = helm(self.cluster.folder, self.cluster.kubeconfig)
        log, checks = self.cluster.folder / "helm.log", []
        log.write_text("")

        def finished():
            checks.extend(self._run_checks())
            return running.poll() is not None

        with process([*command, *arguments], log, env=env) as running:
            until(finished, 120)
        return Outcome(running.returncode == 0, log.read_text(), "".join(checks))

    def _run_checks(self):
        """Do the kubelet's part for the hook that Helm is waiting on."""
        for pod in self.pods("check"):
            if pod["status"]["phase"] == "Pending":
                with self.cluster.launch(pod) as check:
                    phase = "Failed" if check.wait(60) else "Succeeded"
                self.cluster.patch("pods", pod["metadata"]["name"] + "/status", HOME, {"status": {"phase": phase}})
                yield check.log.read_text()

    def pods(self, component):
        return self.cluster.list("pods", HOME, f"app.kubernetes.io/component={component}")

    @contextmanager
    def injector(self):
        """The injector's pod, at its Service's address, once it passes its readiness probe."""
        pod = until(lambda: self.pods("injector"))[0]
        service = self.cluster.get("services", "agent-reach-injector", HOME)["spec"]
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        container, (port,) = pod["spec"]["containers"][0], service["ports"]
        assert [(each["name"], each["containerPort"]) for each in container["ports"]] == [
            (port["targetPort"], port["port"])
        ]
        url = f"https://{service['clusterIP']}:{port['port']}{container['readinessProbe']['httpGet']['path']}"
        trust = ssl.create_default_context(cadata=self.cluster.secret("agent-reach-injector-tls", HOME)["ca.crt"])
        trust.check_hostname = False

        def ready():
            with suppress(httpx.TransportError):
                return httpx.get(url, verify=trust).is_success
            return False

        with self.cluster.launch(pod, replace={"0.0.0.0": service["clusterIP"]}) as injector:
            until(lambda: alive(injector) and ready())
            yield injector
