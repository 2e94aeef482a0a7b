"""The variables and mounts that the pod's own containers gain."""

from pathlib import PurePosixPath
from typing import Any

from reach_sidecar.kube.choices import PREFIX, Choices
from reach_sidecar.kube.manifest import InjectionError, Object, containers, entries
from reach_sidecar.kube.parts import PORT, TRUST, TRUST_VOLUME, mount
from reach_sidecar.net.trust import BUNDLE_VARIABLES

_BUNDLE = "ca-bundle.crt"
_TRUSTING = dict.fromkeys(BUNDLE_VARIABLES, f"{TRUST}/{_BUNDLE}")
_PROXIES = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), f"http://127.0.0.1:{PORT}")
# Only loopback goes round the sidecar, as under transparent capture.
_PROXYING = _PROXIES | dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1") | {"NODE_USE_ENV_PROXY": "1"}
# A variable that we replace is kept under this prefix, so that injecting again starts from what the author wrote.
_KEPT = "REACH_OWN_"
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")


def restore(container: Object) -> None:
    """Undo `equip`."""
    ours = _TRUSTING | _PROXYING
    mounts = entries(container, "volumeMounts")
    container["volumeMounts"] = [each for each in mounts if each.get("name") != TRUST_VOLUME]
    if len(container["volumeMounts"]) == len(mounts):
        return
    variables = [
        each
        for each in entries(container, "env")
        if each.get("name") not in ours or each.get("value") != ours[each["name"]]
    ]
    set_since = {_KEPT + str(each.get("name")) for each in variables}
    container["env"] = [
        each | {"name": str(each.get("name")).removeprefix(_KEPT)}
        for each in variables
        if each.get("name") not in set_since
    ]


def equip(container: Object, choices: Choices) -> list[str]:
    """Returns warnings."""
    name, own = container.get("name"), entries(container, "env")
    own_proxy = any(
        (str(each.get("name")) in _PROXIES or str(each.get("name")).upper() == "ALL_PROXY")
        and (each.get("value") or each.get("valueFrom"))
        for each in own
    )
    # What goes to another proxy is not addressed to a route, so capture alone would leave it ungoverned.
    ours = _TRUSTING | (_PROXYING if own_proxy or not choices.transparent else {})
    container["env"] = [
        *({"name": variable, "value": value} for variable, value in ours.items()),
        *(each | {"name": _KEPT + each["name"]} if each.get("name") in ours else each for each in own),
    ]
    mounts = entries(container, "volumeMounts")
    added = [mount(TRUST_VOLUME, TRUST)]
    added += [mount(TRUST_VOLUME, path) | {"subPath": _BUNDLE} for path in _covered(container, choices)]
    if taken := {each.get("mountPath") for each in mounts} & {each["mountPath"] for each in added}:
        raise InjectionError(f"container {name} already has a mount at {taken.pop()}, where the CA bundle is to go")
    container["volumeMounts"] = [*mounts, *added]
    if own_proxy:
        return [f"container {name}: the sidecar replaces its proxy; name that one under proxy: in the policy"]
    if any(each.get("name") in ours.keys() & {"NO_PROXY", "no_proxy"} for each in own):
        return [f"container {name}: NO_PROXY is replaced, so that no host goes round the sidecar"]
    return []


def share_roots(spec: Object, sidecar: Object, choices: Choices) -> None:
    """Give the sidecar the roots that the agent's variables name: to add to the bundle, and to verify servers with."""
    found: list[tuple[str, str]] = []
    # Any other volume may be filled by an init container, which runs only after the sidecar has started.
    ready = {
        volume.get("name"): volume
        for volume in entries(spec, "volumes")
        if volume.keys() & {"configMap", "secret", "projected", "hostPath", "csi"}
    }
    for container in containers(spec):
        for variable in entries(container, "env"):
            if variable.get("name") in _TRUSTING and (source := _source(container, variable, set(ready), choices)):
                found += [source] if source not in found else []
    if len(found) > len(_TRUSTING):
        raise InjectionError(f"the containers name over {len(_TRUSTING)} CA files; join them into one")
    for number, (name, (volume, path)) in enumerate(zip(_TRUSTING, found, strict=False)):
        file = f"/run/agent-reach/roots/{number}.crt"
        # The pod's own volume may have modes that keep the sidecar's user out.
        copy = f"reach-roots-{number}"
        spec["volumes"].append(_without_modes(ready[volume]) | {"name": copy})
        # A hostPath may be the file itself.
        sidecar["volumeMounts"].append(mount(copy, file) | ({} if path == "." else {"subPath": path}))
        sidecar["env"].append({"name": name, "value": file})


def _without_modes(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key == "csi" else _without_modes(item)
            for key, item in value.items()
            if key not in ("defaultMode", "mode")
        }
    return [_without_modes(item) for item in value] if isinstance(value, list) else value


def _covered(container: Object, choices: Choices) -> list[str]:
    return list(dict.fromkeys(each.path for each in choices.ca_mounts if each.container in ("", container.get("name"))))


def _source(container: Object, variable: Object, ready: set[object], choices: Choices) -> tuple[str, str] | None:
    """The volume that holds the file which a variable names, and its path there. None if the bundle can stand in."""
    value = str(variable.get("value") or "")
    if not (value or variable.get("valueFrom")) or value in (*_TRUSTING.values(), *_covered(container, choices)):
        return None
    file = PurePosixPath(value)
    holders = [each for each in entries(container, "volumeMounts") if file.is_relative_to(str(each.get("mountPath")))]
    holder = max(holders, key=lambda each: len(each["mountPath"]), default=None)
    if holder and holder.get("name") in ready and "$(" not in value:
        return holder["name"], str(holder.get("subPath", "") / file.relative_to(holder["mountPath"]))
    if not holder and value in _SYSTEM_BUNDLES:
        return None
    raise InjectionError(
        f"container {container.get('name')} sets {variable['name']} to {value or 'a reference'}, whose roots the "
        f"sidecar cannot read; give the path of a file mounted from a ConfigMap or Secret, or, if it holds only "
        f"public roots, remove the variable or list the path in {PREFIX}ca-mounts"
    )
