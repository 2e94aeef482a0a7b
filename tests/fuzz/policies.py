"""Policy loading: any text gives a policy, or faults that each have a line of the file.

After a first byte of 0, the second chooses an example policy and the rest edits its values.
"""

import json
from pathlib import Path

import yaml

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.load import load
from reach_sidecar.policy.source import PolicyError
from tests.fuzz.mutations import mutated

CATALOGUE = Catalogue.installed()
EXAMPLES = [path.read_bytes() for path in sorted((Path(__file__).parents[2] / "policies").glob("*.yaml"))]
VALUES = [json.loads(json.dumps(yaml.safe_load(text))) for text in EXAMPLES]
SCALARS = [None, True, False, 0, -1, 1.5, 10**30, "", "x", "*", "[", "(", "\0", "0s", "0/s", "1e999s", "9" * 400 + "s"]
SCALARS += ["http://[", "http://a:99999", "GET /{a}/{a}", "${", "${env:}", "${file:\0}", "args.", "a[].b", [], {}, [[]]]
KEYS = [
    "ca_file",
    "proxy",
    "match",
    "link",
    "outcome",
    "identity",
    "timeout",
    "parameters",
    "http",
    "route",
    *CATALOGUE,
]
WORDS = ["&a ", "*a", "<<: ", "!!str ", "? ", "- ", ": ", "---\n", "|\n", '"\\0"', '"\\ud800"', "1e999", *KEYS]
SEEDS = [*EXAMPLES, *(bytes([0, at, 0, 9, 0, 1]) for at in range(len(EXAMPLES))), b"x-a: &a {version: 1}\n<<: *a\n"]


def check(data):
    if data[:1] == b"\0" and data[1:]:
        data = json.dumps(mutated(VALUES[data[1] % len(VALUES)], data[2:], SCALARS, KEYS), indent=1).encode()
    try:
        policy = load(data, Path("/nowhere/policy.yaml"), CATALOGUE)
    except PolicyError as error:
        assert error.faults
        assert all(fault.message and 1 <= fault.line <= len(data) + 1 for fault in error.faults)
    else:
        assert all(name == entry.route.name for name, entry in policy.upstreams.items())
