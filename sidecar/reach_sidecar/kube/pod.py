"""Adds the sidecar to one pod or pod template.

An earlier injection is taken out first. So injecting twice equals injecting once, a changed annotation takes effect,
and no marker lets a pod pass for injected.
"""

from typing import NamedTuple

from reach_sidecar.kube import agent, checks, parts
from reach_sidecar.kube.choices import choose
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.manifest import InjectionError, Object, containers, copied, entries, mapping

_OWN_GRACE = "status.agent-reach.io/own-grace-period"
_GRACE = "terminationGracePeriodSeconds"


class Injected(NamedTuple):
    pod: Object
    warnings: list[str]


def inject(pod: Object, config: Config) -> Injected:
    pod = copied(pod)
    metadata, spec = mapping(pod, "metadata"), mapping(pod, "spec")
    annotations = mapping(metadata, "annotations")
    choices = choose(annotations, config)
    _take_out(spec)
    if faults := list(checks.faults(spec, choices, config)):
        raise InjectionError(". Also, ".join(faults))
    warnings = list(checks.warnings(spec, choices))

    sidecar = parts.sidecar(choices, config)
    agent.share_roots(spec, sidecar, choices)
    for container in containers(spec):
        warnings += agent.equip(container, choices)
    # The pod's own init containers come last: their traffic is captured too, and needs the sidecar up.
    capture = [parts.capture(choices, config)] if choices.transparent else []
    spec["initContainers"] = [*capture, sidecar, *entries(spec, "initContainers")]
    spec["volumes"] = [*entries(spec, "volumes"), *parts.volumes(choices)]
    for secret in config.image_pull_secrets:
        reference = {"name": secret if isinstance(secret, str) else secret.name}
        if reference not in entries(spec, "imagePullSecrets"):
            spec["imagePullSecrets"] = [*entries(spec, "imagePullSecrets"), reference]
    if choices.store.kind == "pvc" and mapping(spec, "securityContext").get("fsGroup") is None:
        # A new volume belongs to root, and only fsGroup opens it to the sidecar's user.
        spec["securityContext"] = mapping(spec, "securityContext") | {"fsGroup": parts.UID}
    _extend_grace(spec, annotations)
    pod["metadata"] = metadata | {"annotations": annotations}
    return Injected(pod, warnings)


def _take_out(spec: Object) -> None:
    init = entries(spec, "initContainers")
    if not any(each.get("name") == parts.SIDECAR for each in init):
        return
    spec["initContainers"] = [each for each in init if each.get("name") not in (parts.SIDECAR, parts.CAPTURE)]
    spec["volumes"] = [v for v in entries(spec, "volumes") if not parts.VOLUME_NAMES.fullmatch(str(v.get("name")))]
    for container in containers(spec):
        agent.restore(container)


def _extend_grace(spec: Object, annotations: Object) -> None:
    """The agent and the sidecar stop one after the other within one period, and the agent may use all of its own."""
    seconds = 30 if spec.get(_GRACE) is None else spec[_GRACE]
    if not isinstance(seconds, int):
        raise InjectionError(f"{_GRACE} must be a whole number; got {seconds!r}")
    if annotations.get(_OWN_GRACE) != str(seconds - parts.STOP_SECONDS):
        annotations[_OWN_GRACE] = str(seconds)
        spec[_GRACE] = seconds + parts.STOP_SECONDS
