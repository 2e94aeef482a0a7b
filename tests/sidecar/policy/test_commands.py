import json
import subprocess
import sys
from importlib.metadata import entry_points

import jsonschema_rs
import yaml

from reach_sidecar.policy.load import BUILT_IN
from tests.support.needs import ROOT

SHIPPED = [BUILT_IN, *sorted(ROOT.glob("policies/**/*.yaml"))]


def run(*arguments, cwd=None):
    command = [sys.executable, "-m", "reach_sidecar", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8")


def test_check_exits_0_for_the_policies_that_ship():
    done = run("check", *SHIPPED)
    assert (done.returncode, done.stdout.count(": ok ("), done.stderr) == (0, len(SHIPPED), "")


def test_check_exits_1_and_goes_on_to_the_other_files(tmp_path):
    (tmp_path / "bad.yaml").write_text("version: 1\nunmatched: dney\n")
    (tmp_path / "good.yaml").write_text("version: 1\n")
    done = run("check", "bad.yaml", "absent.yaml", "good.yaml", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines() == [
        "bad.yaml:2: unmatched cannot be dney; did you mean deny?",
        "absent.yaml:1: cannot be read: No such file or directory",
        "good.yaml: ok (routes: 0, tools: 0)",
    ]


def test_check_without_a_file_is_a_usage_error():
    assert run("check").returncode == 2


def test_schema_is_a_valid_json_schema_with_every_plugin_that_accepts_the_policies_that_ship():
    schema = json.loads(run("schema").stdout)
    jsonschema_rs.meta.validate(schema)
    assert schema["$defs"]["plugins"]["properties"].keys() == entry_points(group="reach").names
    for path in SHIPPED:
        jsonschema_rs.validate(schema, yaml.safe_load(path.read_bytes()))
