"""What in a pod would escape the sidecar, break it, or reach its secrets."""

from collections.abc import Iterator

from reach_sidecar.kube.choices import PREFIX, Choices
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.manifest import Object, containers, entries, mapping
from reach_sidecar.kube.parts import ADMIN_PORT, CAPTURE, PORT, SIDECAR, UID, VOLUME_NAMES


def faults(spec: Object, choices: Choices, config: Config) -> Iterator[str]:
    """`spec` holds only the pod's own parts."""
    if not entries(spec, "containers"):
        yield "the pod has no containers"
    if spec.get("hostNetwork"):
        yield "with hostNetwork the sidecar would serve the whole node; remove hostNetwork"
    for key in ("hostPID", "shareProcessNamespace"):
        if spec.get(key):
            yield f"with {key} the agent could read the sidecar's secrets; remove {key}"
    if "windows" in (mapping(spec, "os").get("name"), mapping(spec, "nodeSelector").get("kubernetes.io/os")):
        yield "the sidecar runs only on Linux"
    for volume in entries(spec, "volumes"):
        if VOLUME_NAMES.fullmatch(str(volume.get("name"))):
            yield f"the volume name {volume['name']} is the sidecar's; rename it"
        if choices.store == ("pvc", mapping(volume, "persistentVolumeClaim").get("claimName")):
            yield f"volume {volume.get('name')} would show the agent the CA's key; give the store a claim of its own"
    if config.secret in _secrets_used(spec):
        yield f"the pod reads the Secret {config.secret}, so the agent could approve its own calls; use another Secret"
    for name in sorted(
        {each.container for each in choices.ca_mounts} - {"", *(c.get("name") for c in containers(spec))}
    ):
        yield f"{PREFIX}ca-mounts names a container {name}, which the pod does not have"
    for container in containers(spec):
        for fault in _container_faults(container, spec, choices):
            yield f"container {container.get('name')} {fault}"


def warnings(spec: Object, choices: Choices) -> Iterator[str]:
    for name in sorted(
        _secrets_used(spec) & {*choices.secrets, *([choices.store.name] if choices.store.kind == "secret" else [])}
    ):
        yield f"the agent reads the Secret {name} too; remove that reference to keep it in the sidecar"
    if choices.store.kind == "ephemeral":
        yield "the store is lost with the pod, so a write that is repeated after that is sent again"


def _container_faults(container: Object, spec: Object, choices: Choices) -> Iterator[str]:
    if container.get("name") in (SIDECAR, CAPTURE):
        yield "has a name that the sidecar needs; rename it"
    user = mapping(container, "securityContext").get("runAsUser", mapping(spec, "securityContext").get("runAsUser"))
    if choices.transparent and user == UID:
        yield f"runs as uid {UID}, whose traffic is not captured; give it another runAsUser"
    for port in entries(container, "ports"):
        if port.get("containerPort") in (PORT, ADMIN_PORT) and port.get("protocol", "TCP") == "TCP":
            yield f"uses port {port['containerPort']}, which is the sidecar's; give it another"
    for mount in entries(container, "volumeMounts"):
        if VOLUME_NAMES.fullmatch(str(mount.get("name"))):
            yield f"mounts {mount['name']}, which is for the sidecar alone; remove that mount"


def _secrets_used(spec: Object) -> set[str]:
    names = []
    for volume in entries(spec, "volumes"):
        names.append(mapping(volume, "secret").get("secretName"))
        names += [mapping(each, "secret").get("name") for each in entries(mapping(volume, "projected"), "sources")]
    for container in containers(spec):
        names += [mapping(each, "secretRef").get("name") for each in entries(container, "envFrom")]
        names += [mapping(mapping(each, "valueFrom"), "secretKeyRef").get("name") for each in entries(container, "env")]
    return {str(name) for name in names if name}
