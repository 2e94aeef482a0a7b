"""Finds the pods in manifests."""

from collections.abc import Iterator
from typing import Any

from reach_sidecar.kube.choices import LABEL, PREFIX
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.manifest import InjectionError, Object, entries, mapping
from reach_sidecar.kube.pod import inject

_TEMPLATE = ("spec", "template")
# By API group too: a custom resource may be called Job or Deployment and have another shape.
_PODS: dict[tuple[str, str], tuple[str, ...]] = {
    ("", "Pod"): (),
    ("", "PodTemplate"): ("template",),
    ("", "ReplicationController"): _TEMPLATE,
    ("apps", "Deployment"): _TEMPLATE,
    ("apps", "ReplicaSet"): _TEMPLATE,
    ("apps", "StatefulSet"): _TEMPLATE,
    ("apps", "DaemonSet"): _TEMPLATE,
    ("batch", "Job"): _TEMPLATE,
    ("batch", "CronJob"): ("spec", "jobTemplate", *_TEMPLATE),
}


def inject_all(documents: list[Any], config: Config) -> list[str]:
    """Edits the documents in place, and returns warnings."""
    for number, document in enumerate(documents, 1):
        if not isinstance(document, dict) or not document.get("kind") or not document.get("apiVersion"):
            raise InjectionError(f"document {number} is not a Kubernetes object: it needs apiVersion and kind")
    warnings, found = [], False
    for each in _objects(documents):
        title = f"{each.get('kind')} {mapping(each, 'metadata').get('name', '')}".strip()
        path = _PODS.get((str(each.get("apiVersion")).rpartition("/")[0], str(each.get("kind"))))
        if path is None:
            if _holds_containers(each.get("spec")):
                warnings.append(f"{title}: this kind is left as it is; label its pods for the webhook")
            continue
        found = True
        try:
            warnings += [f"{title}: {warning}" for warning in _inject_at(each, path, config)]
        except InjectionError as error:
            raise InjectionError(f"{title}: {error}") from None
    return warnings if found else [*warnings, "there is no workload here, so nothing was added"]


def _objects(documents: list[Object]) -> Iterator[Object]:
    for each in documents:
        if str(each.get("kind")).endswith("List") and "items" in each:
            # The API leaves these two out of the items of a typed list.
            for item in entries(each, "items"):
                if kind := each["kind"].removesuffix("List"):
                    item.setdefault("apiVersion", each.get("apiVersion"))
                    item.setdefault("kind", kind)
            yield from _objects(entries(each, "items"))
        else:
            yield each


def _holds_containers(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("containers"), list) or any(map(_holds_containers, value.values()))
    return isinstance(value, list) and any(map(_holds_containers, value))


def _inject_at(workload: Object, path: tuple[str, ...], config: Config) -> list[str]:
    pod = workload
    for step in path:
        for key in mapping(mapping(pod, "metadata"), "annotations"):
            if str(key).startswith(PREFIX):
                raise InjectionError(f"{key} has no effect here; move it to {'.'.join(path)}.metadata.annotations")
        pod = mapping(pod, step)
    injected = inject(pod, config)
    pod.update(injected.pod)
    # The chart's PodMonitor, and the network policy of its store, know a sidecar's pod by the label.
    pod["metadata"]["labels"] = mapping(pod["metadata"], "labels") | {LABEL: "true"}
    return injected.warnings
