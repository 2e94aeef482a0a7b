import copy

import pytest

from reach_sidecar.kube.config import Config, Reference
from reach_sidecar.kube.manifest import InjectionError
from reach_sidecar.kube.pod import inject

CONFIG = Config(image="reach:1")
BUNDLE = "/run/agent-reach/trust/ca-bundle.crt"
CORP = {"name": "corp", "configMap": {"name": "corp"}}


def pod(annotations=None, agent=None, **spec):
    return {
        "metadata": {"annotations": {f"agent-reach.io/{key}": value for key, value in (annotations or {}).items()}},
        "spec": {"containers": [{"name": "agent", "image": "agent:1", **(agent or {})}], **spec},
    }


def env(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


def trusting(path, **mount):
    return env(REQUESTS_CA_BUNDLE=path) | {"volumeMounts": [{"name": "corp", **mount}]}


def spec_of(given, config=CONFIG):
    return inject(given, config).pod["spec"]


def named(spec, name):
    return next(
        each for key in ("initContainers", "containers", "volumes") for each in spec[key] if each["name"] == name
    )


def variables(container):
    found = {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}
    assert len(found) == len(container["env"])
    return found


PODS = {
    "plain": pod(),
    "proxy": pod({"mode": "proxy"}, env(A="1", HTTPS_PROXY="http://corp:3128", NO_PROXY=".svc")),
    "own proxy": pod(agent=env(https_proxy="http://corp:3128")),
    "own roots": pod(agent=trusting("/corp/ca.pem", mountPath="/corp"), volumes=[CORP]),
    "annotated": pod({"secrets": "a, b.c", "store": "pvc:x", "ca-mounts": "/a.pem", "exclude-ports": "5432"}),
    "nulls": pod(agent={"env": None, "volumeMounts": None}, volumes=None, initContainers=None),
    "init": pod(initContainers=[{"name": "first"}], terminationGracePeriodSeconds=0),
}


@pytest.mark.parametrize("name", PODS)
def test_injecting_twice_equals_injecting_once(name):
    before = copy.deepcopy(PODS[name])
    config = Config(image="reach:1", image_pull_secrets=("a", Reference(name="b")))
    once = inject(PODS[name], config)
    assert inject(once.pod, config) == once
    assert PODS[name] == before


def test_a_changed_mode_leaves_nothing_of_the_old_one():
    again = inject(pod({"mode": "proxy"}, env(NO_PROXY=".svc")), CONFIG).pod
    again["metadata"]["annotations"]["agent-reach.io/mode"] = "transparent"
    assert spec_of(again) == spec_of(pod(agent=env(NO_PROXY=".svc")))


def test_a_container_that_only_bears_the_sidecars_name_is_replaced():
    assert spec_of(pod(initContainers=[{"name": "reach-sidecar", "image": "other"}])) == spec_of(pod())


def test_capture_and_the_sidecar_start_before_the_pods_own_init_containers():
    spec = spec_of(PODS["init"])
    assert [each["name"] for each in spec["initContainers"]] == ["reach-capture", "reach-sidecar", "first"]
    assert named(spec, "reach-sidecar")["restartPolicy"] == "Always"
    assert variables(named(spec, "first"))["SSL_CERT_FILE"] == BUNDLE


def test_exclusions_reach_the_capture_step():
    spec = spec_of(pod({"exclude-ports": "5432, 6379,\n5432", "exclude-ranges": "10.1.2.3/8 fd00::1"}))
    expected = ["--exclude-ports", "5432,6379", "--exclude-ranges", "10.0.0.0/8,fd00::1/128"]
    assert named(spec, "reach-capture")["args"][-4:] == expected


def test_proxy_mode_adds_nothing_that_restricted_forbids():
    spec = spec_of(pod(), Config(image="reach:1", mode="proxy"))
    [sidecar] = spec["initContainers"]
    assert sidecar["securityContext"] == {
        "runAsUser": 17400,
        "runAsGroup": 17400,
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert {key for volume in spec["volumes"] for key in volume} == {"name", "emptyDir", "configMap"}


@pytest.mark.parametrize("own", [None, 0, 600])
def test_the_sidecar_has_time_to_drain_after_the_agent_has_used_all_of_its_own(own):
    spec = spec_of(pod(terminationGracePeriodSeconds=own))
    args = named(spec, "reach-sidecar")["args"]
    needed = sum(int(args[args.index(flag) + 1]) for flag in ("--grace", "--drain"))
    assert spec["terminationGracePeriodSeconds"] > (30 if own is None else own) + needed


def test_a_grace_period_edited_after_injection_counts_as_the_agents_own():
    again = inject(pod(), CONFIG).pod
    again["spec"]["terminationGracePeriodSeconds"] = 100
    assert spec_of(again)["terminationGracePeriodSeconds"] == 130


@pytest.mark.parametrize(("annotations", "secret"), [({}, "agent-reach"), ({"store": "secret:mine"}, "mine")])
def test_the_pod_does_not_start_without_its_stores_url(annotations, secret):
    store = variables(named(spec_of(pod(annotations)), "reach-sidecar"))["REACH_STORE"]
    assert store == {"secretKeyRef": {"name": secret, "key": "store-url", "optional": False}}


def test_an_ephemeral_store_comes_with_a_warning():
    injected, [warning] = inject(pod({"store": "ephemeral"}), CONFIG)
    assert "REACH_STORE" not in variables(named(injected["spec"], "reach-sidecar"))
    assert "sent again" in warning


def test_a_claim_holds_the_state_and_the_pods_own_group_is_kept():
    spec = spec_of(pod({"store": "pvc:mine"}, securityContext={"fsGroup": 5}))
    assert named(spec, "reach-state")["persistentVolumeClaim"] == {"claimName": "mine"}
    assert spec["securityContext"] == {"fsGroup": 5}


def test_the_policy_annotation_chooses_the_config_map():
    assert named(spec_of(pod({"policy": "mine"})), "reach-policy")["configMap"] == {"name": "mine"}


def test_a_secret_that_the_agent_still_reads_comes_with_a_warning():
    [warning] = inject(pod({"secrets": "keys"}, {"envFrom": [{"secretRef": {"name": "keys"}}]}), CONFIG).warnings
    assert "Secret keys" in warning


@pytest.mark.parametrize("mode", ["transparent", "proxy"])
def test_the_agents_own_proxy_gives_way_with_a_warning(mode):
    injected, [warning] = inject(pod({"mode": mode}, env(HTTPS_PROXY="http://me:pass@corp:3128")), CONFIG)
    assert variables(named(injected["spec"], "agent"))["HTTPS_PROXY"] == "http://127.0.0.1:17400"
    assert "proxy: in the policy" in warning
    assert "pass" not in warning


def test_transparent_mode_sets_no_proxy_variables():
    assert not [name for name in variables(named(spec_of(pod()), "agent")) if "PROXY" in name.upper()]


@pytest.mark.parametrize(
    ("agent", "inside"),
    [
        (trusting("/corp/ca.pem", mountPath="/corp/"), "ca.pem"),
        (trusting("/ca.pem", mountPath="/ca.pem", subPath="roots"), "roots"),
    ],
)
def test_the_agents_own_roots_are_handed_to_the_sidecar(agent, inside):
    spec = spec_of(pod(agent=agent, volumes=[CORP]))
    sidecar = named(spec, "reach-sidecar")
    file = variables(sidecar)["SSL_CERT_FILE"]
    assert {"name": "reach-roots-0", "mountPath": file, "subPath": inside, "readOnly": True} in sidecar["volumeMounts"]
    assert named(spec, "reach-roots-0")["configMap"] == CORP["configMap"]
    assert variables(named(spec, "agent"))["REQUESTS_CA_BUNDLE"] == BUNDLE


def test_the_sidecar_can_read_roots_that_only_the_agents_user_could():
    item = {"key": "ca", "path": "ca.pem"}
    private = {"name": "corp", "secret": {"secretName": "s", "defaultMode": 0o400, "items": [item | {"mode": 0o400}]}}
    spec = spec_of(pod(agent=trusting("/corp/ca.pem", mountPath="/corp"), volumes=[private]))
    assert named(spec, "reach-roots-0")["secret"] == {"secretName": "s", "items": [item]}
    assert named(spec, "corp") == private


def test_a_volume_that_is_the_file_of_roots_is_mounted_whole():
    volume = {"name": "corp", "hostPath": {"path": "/etc/corp.pem", "type": "File"}}
    spec = spec_of(pod(agent=trusting("/ca.pem", mountPath="/ca.pem"), volumes=[volume]))
    assert "subPath" not in named(spec, "reach-sidecar")["volumeMounts"][-1]


@pytest.mark.parametrize(
    "given",
    [
        pod(agent=env(SSL_CERT_FILE="/etc/ssl/certs/ca-certificates.crt")),
        pod({"ca-mounts": "/app/ca.pem"}, env(SSL_CERT_FILE="/app/ca.pem")),
        pod(agent=env(SSL_CERT_FILE="")),
    ],
)
def test_a_bundle_of_public_roots_is_replaced(given):
    assert variables(named(spec_of(given), "agent"))["SSL_CERT_FILE"] == BUNDLE


def test_a_ca_mount_can_be_for_one_container():
    spec = spec_of(pod({"ca-mounts": "agent:/a.pem, /b.pem"}, initContainers=[{"name": "first"}]))
    covered = {
        name: [each["mountPath"] for each in named(spec, name)["volumeMounts"] if "subPath" in each]
        for name in ("agent", "first")
    }
    assert covered == {"agent": ["/a.pem", "/b.pem"], "first": ["/b.pem"]}


ADMIN_TOKEN = {"name": "T", "valueFrom": {"secretKeyRef": {"name": "agent-reach", "key": "admin-token"}}}
REFUSED = {
    "did you mean policy": pod({"polcy": "a"}),
    "is a label": pod({"inject": "true"}),
    "use transparent or proxy": pod({"mode": "auto"}),
    "not a Kubernetes name": pod({"secrets": "../etc"}),
    "pvc:NAME or ephemeral$": pod({"store": "redis://:password@store"}),
    "'70000' is not a port": pod({"exclude-ports": "80,70000"}),
    "must be text; quote it": pod({"exclude-ports": 5432}),
    "not an address or a range": pod({"exclude-ranges": "db.test"}),
    "do nothing in proxy mode": pod({"mode": "proxy", "exclude-ports": "1"}),
    "absolute path": pod({"ca-mounts": "ca.pem"}),
    "a container nobody": pod({"ca-mounts": "nobody:/ca.pem"}),
    "already has a mount": pod({"ca-mounts": "/a"}, {"volumeMounts": [{"name": "v", "mountPath": "/a"}]}),
    "remove hostNetwork": pod(hostNetwork=True),
    "remove hostPID": pod(hostPID=True),
    "remove shareProcessNamespace": pod(shareProcessNamespace=True),
    "only on Linux": pod(os={"name": "windows"}),
    "agent runs as uid 17400": pod(securityContext={"runAsUser": 17400}),
    "first runs as uid 17400": pod(initContainers=[{"name": "first", "securityContext": {"runAsUser": 17400}}]),
    "uses port 17401": pod(agent={"ports": [{"containerPort": 17401}]}),
    "a name that the sidecar needs": pod(agent={"name": "reach-sidecar"}),
    "volume name reach-state": pod(volumes=[{"name": "reach-state"}]),
    "mounts reach-secret-0": pod({"secrets": "a"}, {"volumeMounts": [{"name": "reach-secret-0", "mountPath": "/s"}]}),
    "a claim of its own": pod({"store": "pvc:a"}, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "a"}}]),
    "reads the Secret agent-reach": pod(agent={"env": [ADMIN_TOKEN]}),
    "approve its own": pod(volumes=[{"name": "v", "projected": {"sources": [{"secret": {"name": "agent-reach"}}]}}]),
    "SSL_CERT_FILE to /app/ca.pem": pod(agent=env(SSL_CERT_FILE="/app/ca.pem")),
    "sidecar cannot read": pod(agent=trusting("/c/ca", mountPath="/c"), volumes=[{"name": "corp", "emptyDir": {}}]),
    "no containers": {"spec": {}},
    "env must be a list": pod(agent={"env": {"A": "1"}}),
    "must be a whole number": pod(terminationGracePeriodSeconds="30s"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_pod_that_cannot_be_governed_is_refused_with_the_cause(cause):
    with pytest.raises(InjectionError, match=cause):
        inject(REFUSED[cause], CONFIG)
