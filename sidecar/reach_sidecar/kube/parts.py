"""The containers and volumes that a pod gains."""

import re

import msgspec

from reach_sidecar.kube.choices import Choices
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.manifest import Object

UID, PORT, ADMIN_PORT = 17400, 17400, 17401
SIDECAR, CAPTURE = "reach-sidecar", "reach-capture"
TRUST_VOLUME, TRUST = "reach-trust", "/run/agent-reach/trust"
VOLUME_NAMES = re.compile(r"reach-(trust|policy|state|tmp|lock|secret-\d+|roots-\d+)")
# The kubelet signals a native sidecar only once the agent has exited, so no new request is to be waited for.
GRACE, DRAIN = 0, 25
STOP_SECONDS = GRACE + DRAIN + 5
_POLICY, _STATE = "/run/agent-reach/policy", "/var/lib/agent-reach"


def mount(volume: str, path: str, *, writable: bool = False) -> Object:
    return {"name": volume, "mountPath": path} | ({} if writable else {"readOnly": True})


def volumes(choices: Choices) -> list[Object]:
    claim = {"persistentVolumeClaim": {"claimName": choices.store.name}}
    sources: dict[str, Object] = {
        TRUST_VOLUME: {"emptyDir": {}},
        "reach-policy": {"configMap": {"name": choices.policy}},
        "reach-state": claim if choices.store.kind == "pvc" else {"emptyDir": {}},
        "reach-tmp": {"emptyDir": {}},
    }
    if choices.transparent:
        sources["reach-lock"] = {"emptyDir": {}}
    # Numbered, since a Secret's name may be longer than a volume's, and hold dots.
    sources |= {f"reach-secret-{n}": {"secret": {"secretName": name}} for n, name in enumerate(choices.secrets)}
    return [{"name": name, **source} for name, source in sources.items()]


def capture(choices: Choices, config: Config) -> Object:
    args = ["capture", "--port", str(PORT), "--uid", str(UID)]
    for flag, values in (("--exclude-ports", choices.exclude_ports), ("--exclude-ranges", choices.exclude_ranges)):
        args += [flag, ",".join(values)] if values else []
    return _container(CAPTURE, args, config, 0, ["NET_ADMIN", "NET_RAW"]) | {
        # Legacy iptables takes a lock in /run.
        "volumeMounts": [mount("reach-lock", "/run", writable=True)]
    }


def sidecar(choices: Choices, config: Config) -> Object:
    flags = {
        "--policy": f"{_POLICY}/policy.yaml",
        "--listen": f"127.0.0.1:{PORT}",
        # The kubelet's probes and Prometheus come to the pod's address.
        "--admin": f"0.0.0.0:{ADMIN_PORT}",
        # The volume's own root belongs to root and is open to all. A folder below it can be private.
        "--state": f"{_STATE}/state",
        "--publish": TRUST,
        "--grace": str(GRACE),
        "--drain": str(DRAIN),
    }
    shared = choices.store.kind == "secret"
    # The sidecar can make a token and a key of its own, but must never fall back to a store that dies with the pod.
    variables = [
        _from_secret("REACH_ADMIN_TOKEN", config.secret, "admin-token", optional=True),
        _from_secret("REACH_HASH_KEY", config.secret, "hash-key", optional=True),
        *([_from_secret("REACH_STORE", choices.store.name, "store-url", optional=False)] if shared else []),
    ]
    return _container(SIDECAR, ["run", *(word for flag in flags.items() for word in flag)], config, UID, []) | {
        "restartPolicy": "Always",
        "env": variables,
        "ports": [{"name": "reach-admin", "containerPort": ADMIN_PORT, "protocol": "TCP"}],
        # Later containers wait for this one, so they find the bundle written and the port open.
        "startupProbe": _probe("/readyz", period=1, failures=120),
        "readinessProbe": _probe("/readyz", period=10, failures=3),
        # Patient, because a restart leaves the writes in flight unknown.
        "livenessProbe": _probe("/healthz", period=10, failures=6),
        "volumeMounts": [
            mount(TRUST_VOLUME, TRUST, writable=True),
            mount("reach-policy", _POLICY),
            mount("reach-state", _STATE, writable=True),
            mount("reach-tmp", "/tmp", writable=True),
            *(mount(f"reach-secret-{n}", f"/run/secrets/{name}") for n, name in enumerate(choices.secrets)),
        ],
    }


def _container(name: str, args: list[str], config: Config, user: int, capabilities: list[str]) -> Object:
    return {
        "name": name,
        "image": config.image,
        "imagePullPolicy": config.image_pull_policy,
        "args": args,
        "resources": {key: amounts for key, amounts in msgspec.to_builtins(config.resources).items() if amounts},
        # `kubectl describe` then shows a fault in the policy.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": user,
            "runAsGroup": user,
            "runAsNonRoot": user != 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]} | ({"add": capabilities} if capabilities else {}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _from_secret(variable: str, secret: str, key: str, *, optional: bool) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key, "optional": optional}}}


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": ADMIN_PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
