"""The chart against a real etcd, API server and controllers, with the real injector behind its webhook."""

import pytest
import valkey

from tests.helm.release import CHART, HOME, IMAGE, Release
from tests.support import needs
from tests.support.cluster import Cluster, RefusedError, alive, free_ports, until

ASKS = {"agent-reach.io/inject": "true"}
POLICY = "# 订单\nversion: 1\nroutes:\n  - {name: shop, kind: http, upstream: 'https://shop.example'}\n"


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.namespace(HOME, "restricted")
        cluster.namespace("agents")
        cluster.namespace("strict", "restricted")
        yield cluster


@pytest.fixture(scope="module")
def release(cluster):
    release = Release(cluster, namespaces=["agents", "strict"], imagePullSecrets=["registry"])
    release.installed = release.apply()
    return release


@pytest.fixture(scope="class")
def injector(release):
    with release.injector():
        # The API server learns of a webhook a moment after it is stored.
        until(lambda: "initContainers" in admit(release.cluster, "agents", ASKS)["spec"])
        yield


def pod(labels, **annotations):
    """An agent that meets Pod Security `restricted`."""
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {
        "metadata": {"labels": labels, "annotations": {f"agent-reach.io/{k}": v for k, v in annotations.items()}},
        "spec": {
            "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "agent", "image": "registry.example/agent", "securityContext": confined}],
        },
    }


def admit(cluster, namespace, labels, **annotations):
    body = pod(labels, **annotations)
    body["metadata"]["name"] = "agent"
    return cluster.create("pods", body, namespace, dryRun="All")


def deploy(cluster, name, labels):
    spec = {"selector": {"matchLabels": {"app": name}}, "template": pod({"app": name} | labels)}
    cluster.create("deployments", {"metadata": {"name": name}, "spec": spec}, "agents")
    return until(lambda: cluster.list("pods", "agents", f"app={name}"))[0]


def sidecar_of(pod):
    (sidecar,) = [each for each in pod["spec"]["initContainers"] if each.get("restartPolicy") == "Always"]
    return sidecar


def policy_in(cluster, namespace):
    return cluster.get("configmaps", "agent-reach-policy", namespace)["data"]["policy.yaml"]


def generated(cluster):
    webhook = cluster.get("mutatingwebhookconfigurations", "agent-reach")["webhooks"][0]
    certificate = cluster.secret("agent-reach-injector-tls", HOME)
    return cluster.secret("agent-reach", "agents"), certificate, webhook["clientConfig"]["caBundle"]


class TestInstalling:
    def test_the_policy_is_checked_first(self, release):
        assert "agent-reach-policy.yaml: ok" in release.installed.check

    @pytest.mark.parametrize("component", ["injector", "valkey"])
    def test_the_charts_own_pods_are_admitted_under_restricted_with_no_injector_running(self, release, component):
        assert until(lambda: release.pods(component))

    def test_every_namespace_has_the_same_keys_and_store(self, cluster, release):
        keys = cluster.secret("agent-reach", "agents")
        assert keys == cluster.secret("agent-reach", "strict")
        assert sorted(keys) == ["admin-token", "hash-key", "store-url"]
        assert len(set(keys.values())) == 3

    @pytest.mark.parametrize(("verb", "resource"), [("get", "secrets"), ("list", "pods"), ("update", "configmaps")])
    def test_the_injector_may_do_nothing_with_the_api(self, cluster, release, verb, resource):
        spec = until(lambda: release.pods("injector"))[0]["spec"]
        review = {
            "user": f"system:serviceaccount:{HOME}:{spec['serviceAccountName']}",
            "resourceAttributes": {"namespace": HOME, "verb": verb, "resource": resource},
        }
        assert not cluster.create("subjectaccessreviews", {"spec": review})["status"]["allowed"]
        assert not any("projected" in volume for volume in spec["volumes"])

    def test_the_store_is_durable_and_takes_only_the_password_that_sidecars_are_given(self, cluster, release):
        (port,), (store,) = free_ports(1), until(lambda: release.pods("valkey"))
        address = f"agent-reach-valkey.{HOME}.svc.cluster.local:6379"
        url = cluster.secret("agent-reach", "agents")["store-url"]
        assert address in url
        server = [needs.program("valkey-server", "redis-server")]
        with cluster.launch(store, server, extra=["--bind", "127.0.0.1", "--port", str(port)]) as running:
            until(lambda: alive(running) and "Ready to accept connections" in running.log.read_text())
            with valkey.from_url(url.replace(address, f"127.0.0.1:{port}")) as client:
                safe = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
                assert client.config_get(*safe) == safe
            with valkey.Valkey("127.0.0.1", port) as stranger, pytest.raises(valkey.AuthenticationError):
                stranger.dbsize()

    def test_a_second_release_is_refused(self, release):
        outcome = release.attempt("another", namespaces=["default"])
        assert not outcome.succeeded
        assert "invalid ownership metadata" in outcome.output


@pytest.mark.usefixtures("injector")
class TestInjecting:
    def test_a_labelled_deployments_pods_get_the_sidecar(self, cluster):
        made = deploy(cluster, "labelled", ASKS)
        assert sidecar_of(made)["image"].startswith(IMAGE["repository"] + ":")
        assert made["spec"]["imagePullSecrets"] == [{"name": "registry"}]

    def test_other_pods_do_not(self, cluster):
        assert "initContainers" not in deploy(cluster, "unlabelled", {})["spec"]
        assert "initContainers" not in admit(cluster, "agents", {"agent-reach.io/inject": "false"})["spec"]

    @pytest.mark.parametrize("value", ["True", "enabled", ""])
    def test_a_slip_in_the_label_does_not_start_the_pod_without_the_sidecar(self, cluster, value):
        with pytest.raises(RefusedError, match='use "true" or "false"'):
            admit(cluster, "agents", {"agent-reach.io/inject": value})

    def test_a_limit_ranges_defaults_reach_the_added_containers_and_satisfy_a_quota(self, cluster):
        cluster.namespace("rationed")
        limits = [{"type": "Container", "default": {"cpu": "500m", "memory": "1Gi"}}]
        cluster.create("limitranges", {"metadata": {"name": "all"}, "spec": {"limits": limits}}, "rationed")
        quota = {"hard": {"limits.cpu": "10"}}
        cluster.create("resourcequotas", {"metadata": {"name": "all"}, "spec": quota}, "rationed")
        cluster.patch("resourcequotas", "all/status", "rationed", {"status": quota | {"used": {"limits.cpu": "0"}}})
        for added in admit(cluster, "rationed", ASKS)["spec"]["initContainers"]:
            assert added["resources"]["limits"] == {"cpu": "500m", "memory": "512Mi"}

    def test_the_chart_provides_all_that_the_sidecar_refers_to(self, cluster):
        made = admit(cluster, "agents", ASKS)
        sidecar = sidecar_of(made)
        sources = [each.get("valueFrom", {}).get("secretKeyRef") for each in sidecar["env"]]
        assert {(source["name"], source["key"]) for source in sources if source} == {
            ("agent-reach", key) for key in cluster.secret("agent-reach", "agents")
        }
        (policy,) = [volume["configMap"]["name"] for volume in made["spec"]["volumes"] if "configMap" in volume]
        assert "policy.yaml" in cluster.get("configmaps", policy, "agents")["data"]
        assert "reach-admin" in [port["name"] for port in sidecar["ports"]]

    def test_the_proxy_mode_is_admitted_under_restricted(self, cluster):
        made = admit(cluster, "strict", ASKS, mode="proxy")
        assert sidecar_of(made)
        assert "HTTPS_PROXY" in [variable["name"] for variable in made["spec"]["containers"][0]["env"]]

    def test_the_transparent_mode_is_not(self, cluster):
        with pytest.raises(RefusedError, match=r"violates PodSecurity.*NET_ADMIN"):
            admit(cluster, "strict", ASKS)

    def test_a_pod_with_a_bad_annotation_is_refused(self, cluster):
        with pytest.raises(RefusedError, match=r"denied the request.*mode"):
            admit(cluster, "agents", ASKS, mode="sideways")

    def test_an_upgrade_changes_the_policy_and_keeps_the_keys_and_the_certificate(self, cluster, release):
        cluster.namespace("newcomers")
        before, store = generated(cluster), cluster.get("statefulsets", "agent-reach-valkey", HOME)
        release.apply(policy=POLICY, namespaces=["agents", "strict", "newcomers"])
        assert policy_in(cluster, "agents") == policy_in(cluster, "newcomers") == POLICY
        assert generated(cluster) == before
        assert cluster.secret("agent-reach", "newcomers") == before[0]
        assert cluster.get("statefulsets", "agent-reach-valkey", HOME)["spec"] == store["spec"]
        assert sidecar_of(admit(cluster, "newcomers", ASKS))


class TestFailing:
    def test_with_the_injector_down_only_pods_that_ask_for_the_sidecar_are_refused(self, cluster, release):
        for namespace in ("agents", "default"):
            with pytest.raises(RefusedError, match=r'failed calling webhook "inject\.agent-reach\.io"'):
                admit(cluster, namespace, ASKS)
        assert admit(cluster, "agents", {})

    def test_a_bad_policy_stops_an_upgrade_before_anything_changes(self, cluster, release):
        before = policy_in(cluster, "agents")
        outcome = release.attempt(policy="version: 1\n", policies={"support": POLICY + "unmatchd: deny\n"})
        assert not outcome.succeeded
        assert "support.yaml:5:" in outcome.check
        assert policy_in(cluster, "agents") == before
        assert cluster.get("configmaps", "support", "agents") is None


def test_a_rollback_restores_the_policy_and_keeps_the_keys_and_the_certificate(cluster, release):
    before = generated(cluster)
    release.apply(policy=POLICY, checkPolicies=False)
    assert release.helm("rollback", "reach", "1").succeeded
    assert policy_in(cluster, "agents") == (CHART / "default-policy.yaml").read_text()
    assert generated(cluster) == before


def test_uninstalling_leaves_only_the_keys_and_a_new_install_takes_them_up(cluster, release):
    # A check that passes also clears away one that failed.
    release.apply()
    keys = cluster.secret("agent-reach", "agents")
    assert release.helm("uninstall", "reach").succeeded
    kinds = "mutatingwebhookconfigurations deployments statefulsets jobs services serviceaccounts configmaps secrets"
    kinds += " networkpolicies poddisruptionbudgets"
    left = [each for kind in kinds.split() for each in cluster.list(kind, labels="app.kubernetes.io/name=agent-reach")]
    assert [each["metadata"]["name"] for each in left] == ["agent-reach-keys"]
    release.apply(checkPolicies=False)
    assert cluster.secret("agent-reach", "agents") == keys
