"""What the chart makes of its values, with no cluster."""

import base64
import re
import tomllib
from functools import partial
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from reach_sidecar.kube.config import load_config
from tests.helm import release
from tests.helm.release import CHART, HOME, IMAGE
from tests.support.needs import ROOT

NO_VALKEY = {"enabled": False}


@pytest.fixture
def render(tmp_path):
    return partial(release.render, tmp_path)


def store_url(objects):
    return base64.b64decode(objects["Secret", HOME, "agent-reach"]["data"]["store-url"]).decode()


def injector_config(objects):
    return yaml.safe_load(objects["ConfigMap", HOME, "agent-reach-injector"]["data"]["config.yaml"])


def pod_of(objects, kind, name):
    return objects[kind, HOME, name]["spec"]["template"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": {}}, "set image.repository"),
        ({"valkey": NO_VALKEY}, "set externalStoreUrl or existingSecret"),
        ({"externalStoreUrl": "redis://store"}, "set valkey.enabled=false"),
        ({"valkey": NO_VALKEY, "externalStoreUrl": "sqlite:///store"}, "externalStoreUrl"),
        ({"existingSecret": "mine", "hashKey": "k" * 32}, "put them in that Secret"),
        ({"adminToken": "short"}, "adminToken"),
        ({"namespace": ["agents"]}, "namespace"),
        ({"namespaces": ["agents", "agents"]}, "namespaces"),
        ({"sidecar": {"mode": "sideways"}}, "mode"),
        ({"injector": {"replicas": 0}}, "replicas"),
        ({"policy": {"version": 1}}, "policy"),
        ({"policies": {"Not A Name": "version: 1"}}, "Not A Name"),
        ({"policies": {"agent-reach-policy": "version: 1"}}, "the chart uses that name"),
        ({"policyFiles": {"policy.yaml": "version: 1"}}, "policy.yaml"),
    ],
)
def test_bad_values_are_refused_by_name(render, values, words):
    with pytest.raises(ValueError, match=words):
        render(**values)


def test_the_default_policy_is_the_sidecars_own_in_the_releases_namespace(render):
    built_in = (ROOT / "sidecar" / "reach_sidecar" / "policy" / "default.yaml").read_text()
    assert render()["ConfigMap", HOME, "agent-reach-policy"]["data"] == {"policy.yaml": built_in}


@pytest.mark.parametrize("text", ["version: 1", "\n  version: 1  \n\n\n", "---\n# {{ 确认 }} <&>\r\nversion: 1\n"])
def test_policies_and_their_files_arrive_byte_for_byte_and_are_all_checked(render, text):
    objects = render(namespaces=["a", "123"], policy=text, policies={"extra": text}, policyFiles={"ca.pem": text})
    for namespace in ("a", "123"):
        for name in ("agent-reach-policy", "extra"):
            assert objects["ConfigMap", namespace, name]["data"] == {"policy.yaml": text, "ca.pem": text}
    checked = objects["ConfigMap", HOME, "agent-reach-check"]["data"]
    assert checked == dict.fromkeys(["agent-reach-policy.yaml", "extra.yaml", "ca.pem"], text)
    arguments = pod_of(objects, "Job", "agent-reach-check")["spec"]["containers"][0]["args"]
    assert arguments == ["check", "/policies/agent-reach-policy.yaml", "/policies/extra.yaml"]


def test_an_external_store_takes_the_place_of_valkey(render):
    objects = render(valkey=NO_VALKEY, externalStoreUrl="rediss://store.example/2")
    assert store_url(objects) == "rediss://store.example/2"
    assert not [name for _, _, name in objects if "valkey" in name]


def test_a_password_is_escaped_in_the_stores_url(render):
    password = "p@ss/w:rd#?+%&=0123"
    assert unquote(urlsplit(store_url(render(valkey={"password": password}))).password) == password


def test_only_labelled_pods_of_the_listed_namespaces_may_reach_the_store(render):
    (rule,) = render(namespaces=["a", "b"])["NetworkPolicy", HOME, "agent-reach-valkey"]["spec"]["ingress"]
    (source,) = rule["from"]
    assert source["namespaceSelector"]["matchExpressions"][0]["values"] == ["a", "b"]
    assert source["podSelector"] == {"matchLabels": {"agent-reach.io/inject": "true"}}


def test_with_an_existing_secret_and_cert_manager_nothing_is_random(render):
    values = {"existingSecret": "mine", "certManager": {"enabled": True}}
    objects = render(**values)
    assert objects == render(**values)
    assert injector_config(objects)["secret"] == "mine"
    (password,) = pod_of(objects, "StatefulSet", "agent-reach-valkey")["spec"]["containers"][0]["env"]
    assert password["valueFrom"]["secretKeyRef"] == {"name": "mine", "key": "valkey-password"}


@pytest.mark.parametrize("issuer", [{}, {"name": "company", "kind": "ClusterIssuer"}])
def test_cert_manager_issues_the_certificate_that_the_injector_serves_and_the_webhook_trusts(render, issuer):
    objects = render(certManager={"enabled": True, "issuerRef": issuer})
    webhook = objects["MutatingWebhookConfiguration", None, "agent-reach"]
    source = webhook["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
    certificate, client = objects["Certificate", *source.split("/")]["spec"], webhook["webhooks"][0]["clientConfig"]
    assert "caBundle" not in client
    assert certificate["dnsNames"] == ["{name}.{namespace}.svc".format(**client["service"])]
    volumes = pod_of(objects, "Deployment", "agent-reach-injector")["spec"]["volumes"]
    assert {"name": "tls", "secret": {"secretName": certificate["secretName"]}} in volumes
    assert certificate["issuerRef"] == issuer or ("Issuer", HOME, certificate["issuerRef"]["name"]) in objects


def test_the_pod_monitor_scrapes_sidecars_in_every_namespace(render):
    objects = render(namespaces=["a", "b"], podMonitor={"enabled": True, "labels": {"release": "prometheus"}})
    monitor = objects["PodMonitor", HOME, "agent-reach"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == "reach-admin"


def test_a_change_to_the_sidecars_settings_restarts_the_injector(render):
    sidecar = {"mode": "proxy", "resources": {"limits": {"memory": "1Gi"}}}
    before, after = render(), render(sidecar=sidecar)
    assert sidecar.items() <= injector_config(after).items()
    assert pod_of(before, "Deployment", "agent-reach-injector") != pod_of(after, "Deployment", "agent-reach-injector")


def test_the_injector_accepts_resources_that_are_written_as_numbers(render, tmp_path):
    objects = render(sidecar={"resources": {"requests": {"cpu": 0.5}, "limits": {"cpu": 2}}})
    file = tmp_path / "config.yaml"
    file.write_text(objects["ConfigMap", HOME, "agent-reach-injector"]["data"]["config.yaml"])
    resources = load_config(file).resources
    assert (resources.requests, resources.limits) == ({"cpu": "0.5"}, {"cpu": "2"})


def test_the_image_is_this_releases_unless_a_digest_is_given(render):
    version, digest = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"], "sha256:" + "0" * 64
    assert injector_config(render())["image"] == f"{IMAGE['repository']}:{version}"
    assert injector_config(render(image=IMAGE | {"digest": digest}))["image"] == f"{IMAGE['repository']}@{digest}"


def test_every_value_is_documented():
    names = set()
    for key, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        names |= {f"{key}.{inner}" for inner in value} if value and isinstance(value, dict) else {key}
    assert names - set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "kubernetes.md").read_text("utf-8"))) == set()
