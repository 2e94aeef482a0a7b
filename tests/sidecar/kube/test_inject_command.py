import json

import pytest
import yaml
from click.testing import CliRunner

from reach_sidecar.cli import main
from reach_sidecar.kube.choices import ANNOTATIONS
from reach_sidecar.kube.config import Config
from reach_sidecar.policy.typed import fields_of
from tests.support.needs import ROOT

TEMPLATE = {"spec": {"containers": [{"name": "agent", "image": "agent:1"}]}}
SPEC = {"spec": {"template": TEMPLATE}}
KINDS = {
    "Pod": ("v1", TEMPLATE),
    "PodTemplate": ("v1", {"template": TEMPLATE}),
    "ReplicationController": ("v1", SPEC),
    **dict.fromkeys(["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"], ("apps/v1", SPEC)),
    "Job": ("batch/v1", SPEC),
    "CronJob": ("batch/v1", {"spec": {"jobTemplate": SPEC}}),
}
SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "a"}, "spec": {"ports": [{"port": 80}]}}


def workload(kind):
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": {"name": "a"}, **KINDS[kind][1]}


def inject(given, *flags, code=0):
    text = given if isinstance(given, str | bytes) else json.dumps(given)
    result = CliRunner().invoke(main, ["inject", "-", *(flags or ["--image", "reach:1"])], text, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_workload_gains_the_sidecar_and_the_label(kind):
    result = inject(workload(kind))
    assert result.stdout.count("name: reach-sidecar") == result.stdout.count('agent-reach.io/inject: "true"') == 1
    assert result.stderr == ""
    assert inject(result.stdout).stdout == result.stdout


def test_documents_and_lists_keep_their_order_and_other_objects_stay_as_they_are():
    listed = {"apiVersion": "v1", "kind": "List", "items": [SERVICE, workload("Job")]}
    typed = {"apiVersion": "apps/v1", "kind": "DeploymentList", "items": [SPEC]}
    out = inject("---\n# empty\n---\n" + yaml.dump_all([SERVICE, listed, typed, workload("Pod")])).stdout
    first, second, _, last = yaml.safe_load_all(out)
    assert (first, second["items"][0], last["kind"]) == (SERVICE, SERVICE, "Pod")
    assert out.count("name: reach-sidecar") == 3


@pytest.mark.parametrize(
    "value", ["y", '"y"', '"no"', "0644", '"0644"', '"08"', "1e3", '"1e3"', "0.50", "12:30", "2024-01-01", "=", "退款"]
)
def test_a_value_that_parsers_disagree_on_is_written_as_it_came(value):
    text = f"apiVersion: v1\nkind: ConfigMap\ndata:\n  a: {value}\n"
    assert inject(text).stdout == text


def test_containers_that_share_an_alias_are_equipped_each_once():
    text = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - &a {name: a, env: [{name: A}]}\n  - {<<: *a, name: b}"
    first, second = yaml.safe_load(inject(text).stdout)["spec"]["containers"]
    assert first | {"name": "b"} == second
    assert len(first["env"]) == 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same(encoding):
    text = yaml.dump(workload("Job"))
    assert inject(text.replace("\n", "\r\n").encode(encoding)).stdout == inject(text).stdout


def test_a_custom_resource_with_pods_is_left_with_a_warning():
    custom = workload("Job") | {"apiVersion": "example.test/v1"}
    result = inject(custom)
    assert yaml.safe_load(result.stdout) == custom
    assert "label its pods" in result.stderr
    assert "nothing was added" in result.stderr


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("a: [1\nb: 2\n", ":2: this is not valid YAML"),
        (b"a: \xff\n", "save the file as UTF-8"),
        ("&a [*a]", "holds itself"),
        ("just words", "document 1 is not a Kubernetes object"),
        (workload("Job") | {"spec": {}}, "Job a: the pod has no containers"),
        (
            workload("Job") | {"metadata": {"annotations": {"agent-reach.io/mode": "proxy"}}},
            "move it to spec.template.metadata.annotations",
        ),
    ],
)
def test_bad_input_prints_its_cause_and_no_manifest(given, cause):
    result = inject(given, code=1)
    assert cause in result.stderr
    assert result.stdout == ""


def test_the_config_sets_the_defaults_and_the_flag_overrides_its_image(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "image: reach:1\nimagePullPolicy: Never\nimagePullSecrets: [a, {name: b}]\nmode: proxy\n"
        "policy: rules\nsecret: keys\nresources: {limits: {cpu: 0.5}}\n"
    )
    spec = yaml.safe_load(inject(workload("Pod"), "--config", str(config), "--image", "reach:2").stdout)["spec"]
    [sidecar] = spec["initContainers"]
    assert (sidecar["image"], sidecar["imagePullPolicy"]) == ("reach:2", "Never")
    assert sidecar["resources"] == {"limits": {"cpu": "0.5"}}
    assert {each["valueFrom"]["secretKeyRef"]["name"] for each in sidecar["env"]} == {"keys"}
    assert spec["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert {"name": "reach-policy", "configMap": {"name": "rules"}} in spec["volumes"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "give --image"), ("image: a\nmod: proxy", "config.yaml:2: the config has no key mod; did you mean mode?")],
)
def test_a_fault_in_the_config_is_named(tmp_path, text, cause):
    (config := tmp_path / "config.yaml").write_text(text)
    assert cause in inject(workload("Pod"), "--config", str(config), code=1).stderr


def test_every_annotation_and_config_key_is_documented():
    page = (ROOT / "docs" / "injection.md").read_text("utf-8")
    assert [name for name in [*ANNOTATIONS, *fields_of(Config)] if f"| `{name}` |" not in page] == []
