"""Answers an AdmissionReview."""

import base64
import json
import logging

from reach_sidecar.kube.choices import LABEL
from reach_sidecar.kube.config import Config
from reach_sidecar.kube.manifest import InjectionError, Object, entries, mapping
from reach_sidecar.kube.parts import CAPTURE, SIDECAR
from reach_sidecar.kube.pod import inject

log = logging.getLogger("reach")


def review(request: Object, config: Config) -> Object:
    try:
        response = _admit(request, config)
    except InjectionError as error:
        log.warning("denied a pod in %s: %s", request.get("namespace"), error)
        response = {"allowed": False, "status": {"code": 400, "message": f"the sidecar cannot be added: {error}"}}
    return {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": request["uid"], **response},
    }


def _admit(request: Object, config: Config) -> Object:
    pod = mapping(request, "object")
    metadata = mapping(pod, "metadata")
    # A pod's containers are fixed once it exists, so a patch would only make an update fail.
    new_pod = request.get("operation") == "CREATE" and mapping(request, "kind").get("kind") == "Pod"
    wanted = mapping(metadata, "labels").get(LABEL, "false")
    if not new_pod or wanted == "false":
        return {"allowed": True}
    if wanted != "true":
        raise InjectionError(f'the label {LABEL} is "{wanted}"; use "true" or "false"')
    injected, warnings = inject(pod, config)
    _keep_defaults(pod["spec"], injected["spec"])
    patch = [
        {"op": "add", "path": f"/{part}/{key}", "value": value}
        for part in ("metadata", "spec")
        for key, value in injected[part].items()
        if value != pod[part].get(key)
    ]
    log.info("injected %s/%s", request.get("namespace"), metadata.get("name") or metadata.get("generateName"))
    change = {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
    return {"allowed": True, "warnings": warnings} | (change if patch else {})


def _keep_defaults(before: Object, after: Object) -> None:
    """A LimitRange fills in our containers between the API server's two calls, and a quota may need what it adds."""
    earlier = {each.get("name"): mapping(each, "resources") for each in entries(before, "initContainers")}
    for container in after["initContainers"]:
        if container.get("name") in (SIDECAR, CAPTURE):
            resources = container["resources"]
            for key in ("requests", "limits"):
                if amounts := mapping(earlier.get(container["name"], {}), key):
                    resources[key] = amounts | resources.get(key, {})
