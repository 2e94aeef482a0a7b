import json
import re
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from reach_plugins.validate import Validate
from reach_sidecar import api, limits
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy import source
from reach_sidecar.policy.load import load
from reach_sidecar.policy.schema import policy_schema
from reach_sidecar.policy.source import PolicyError


class Toy:
    """A plugin with a setting of each kind."""

    kind, rank = "guard", 1

    class Settings(api.Settings, frozen=True):
        size: int = 1
        wait: api.Duration | None = None
        quota: api.Rate | None = None
        words: tuple[str, ...] = ()
        loud: bool = False


CATALOGUE = Catalogue.of({"toy": Toy(), "validate": Validate()})
SHOP = "version: 1\nroutes:\n  - name: shop\n    upstream: https://shop.test\n"
TOOL = SHOP + "tools:\n  refund:\n    route: shop\n"
SAMPLE = """\
version: 1
say: {forbidden: 不可以。}
plugins:
  toy: {size: 2, wait: 500ms}
routes:
  - name: model
    kind: llm
    upstream: https://model.test
  - name: shop
    upstream: https://shop.test/api
    sla: 2s
    plugins:
      toy: {quota: 60/min}
tools:
  get_order:
    route: shop
    http: GET /orders/{id}
    description: |
      Finds an order.
      By its id.
    parameters: {type: object, properties: {id: {type: string, pattern: "^[0-9]+$"}}}
  refund:
    route: shop
    http: POST /refunds
    timeout: 3s
    plugins: {toy: {size: 3, words: [a, b]}, validate: false}
  mail_*:
    risk: [external]
"""


def loaded(text):
    return load(text if isinstance(text, bytes) else text.encode(), Path("p.yaml"), CATALOGUE)


def faults(text):
    with pytest.raises(PolicyError) as caught:
        loaded(text)
    return str(caught.value).splitlines()


def plain(text):
    found = []
    node = source.read(text if isinstance(text, bytes) else text.encode(), found)
    assert found == []
    return node.plain()


def place(policy, route, tool=None):
    return policy.routes[route].places[tool and policy.names.get(tool)]


def toy(policy, route, tool=None):
    return place(policy, route, tool).view[1].get(Toy.Settings)


FAULTS = [
    ("", 1, "begins with `version: 1`"),
    ("- a\n", 1, "begins with `version: 1`"),
    ("mode: shadow\n", 1, "needs version; add it"),
    ("version: 2\n", 1, "use one of: 1"),
    ("verison: 1\n", 1, "did you mean version?"),
    ("version: 1\nmode: shadwo\n", 2, "did you mean shadow?"),
    ("version: 1\nmode: shadow\nmode: enforce\n", 3, "given twice (first on line 2); keep one"),
    ("version: 1\nplugins:\n\ttoy: true\n", 3, "indent with spaces"),
    ("version:\xa01\nmode: shadow\n", 2, "replace the no-break space"),
    ("```yaml\nversion: 1\n```\n", 1, "remove the ``` lines"),
    ("version: 1\nunmatched: ｄｅｎｙ\n", 2, "did you mean deny?"),
    ("version: 1\nunmatched:\n", 2, "cannot be empty; use one of: pass, deny"),
    ("version: 1\nplugins: {toy: true\n", 2, "check the indentation"),
    ("version: 1\n---\nversion: 1\n", 3, "join this one to the first"),
    ("version: 1\ntools:\n  *_mail: {}\n", 3, "quote"),
    ("version: 1\nmode: !!python/name:os.getcwd\n", 2, "not supported; quote"),
    ("version: 1\n<<: 3\n", 2, "takes a mapping"),
    ("version: 1\n# caf\xe9 au lait\n".encode("latin-1"), 2, "save the file as UTF-8"),
    ("version: 1\nx-deep: " + "[" * 150 + "]" * 150, 2, "nested more than 128"),
    ("version: 1\nsay:\n  forbiden: No.\n", 3, "did you mean forbidden?"),
    ("version: 1\nproxy: ${PROXY}\n", 2, "${env:NAME}"),
    ("version: 1\nidentity:\n  actor: {claim: sub}\n", 2, "add jwt:"),
    ("version: 1\nidentity:\n  actor: {}\n", 3, "give exactly one of"),
    ("version: 1\nplugins:\n  validat: true\n", 3, "did you mean validate?"),
    ("version: 1\nplugins:\n  toy: 3\n", 3, "must be true, false or a mapping"),
    ("version: 1\nplugins: [toy]\n", 2, "must be a mapping"),
    ("version: 1\nplugins:\n  toy:\n    sise: 3\n", 4, "did you mean size?"),
    ("version: 1\nplugins:\n  toy:\n    size: many\n", 4, "must be a whole number; got 'many'"),
    ("version: 1\nplugins:\n  toy:\n    size: true\n", 4, "must be a whole number"),
    ("version: 1\nplugins:\n  toy:\n    loud: maybe\n", 4, "must be true or false"),
    ("version: 1\nplugins:\n  toy:\n    wait: 30\n", 4, "a number and a unit"),
    ("version: 1\nplugins:\n  toy:\n    quota: 60\n", 4, "as in 60/min"),
    ("version: 1\nplugins:\n  validate:\n    reasks: 99\n", 4, "must be <= 6; got 99"),
    ("version: 1\nroutes:\n  shop: {}\n", 2, "begin each entry with a dash"),
    ("version: 1\nroutes:\n  - name: shop\n", 3, "needs upstream; add it"),
    (SHOP.replace("https://", ""), 4, "write a whole http or https URL"),
    (SHOP.replace("shop.test", "me:hunter2@shop.test"), 4, "belong under `credentials`"),
    (SHOP.replace("upstream", "upstraem"), 4, "did you mean upstream?"),
    (SHOP.replace("name: shop", "name: my shop"), 3, "name must match '^[A-Za-z0-9]"),
    (SHOP + "    ca_file: absent.pem\n", 5, "give the CA's PEM file"),
    (SHOP + "  - {name: shop, upstream: 'https://b.test'}\n", 5, "already declared on line 3; rename one"),
    (TOOL, 6, "needs http:"),
    (TOOL.replace("route: shop", "route: shpo"), 7, "did you mean shop?"),
    (TOOL.replace("route: shop", "http: GET /"), 7, "add route:"),
    (TOOL.replace("refund", "refund_*") + "    http: GET /\n", 6, "an exact name"),
    (TOOL.replace("name: shop", "name: shop\n    kind: mcp") + "    http: GET /\n", 9, "remove http"),
    (TOOL + "    http: /refunds\n", 8, "write a method and a path"),
    (TOOL + "    http: GET /a/{x}\n  other:\n    route: shop\n    http: GET /A/{y}\n", 11, "apart with match:"),
    (TOOL + "    http: GET /\n    match: bdy.x == 1\n", 9, "it may use path, query, body, headers"),
    (TOOL + "    http: GET /\n    link: {id: order.id}\n", 9, "as in body.order.id"),
    (TOOL + "    http: GET /\n    risk: [mony]\n", 9, "did you mean money?"),
    (TOOL + "    http: GET /\n    parameters: id\n", 9, "must be a JSON Schema, as in"),
    (TOOL + "    http: GET /\n    parameters: {type: text}\n", 6, "not a usable JSON Schema"),
]


@pytest.mark.parametrize(("text", "line", "mend"), FAULTS, ids=[mend for _, _, mend in FAULTS])
def test_each_fault_is_told_once_with_its_line_and_its_mend(text, line, mend):
    [fault] = faults(text)
    assert fault.startswith(f"p.yaml:{line}: ")
    assert mend in fault
    assert "hunter2" not in fault


def test_every_fault_of_a_file_is_told_at_once_in_order():
    text = SAMPLE.replace("size: 2", "sise: 2").replace("sla: 2s", "sla: soon").replace("[external]", "[externl]")
    assert [fault.split(":")[1] for fault in faults(text)] == ["4", "11", "28"]


@pytest.mark.parametrize("value", ["", "[]", "{}", "[[]]", "[~]", "{a: b}", "[{a: b}]", "0", "true", "''", "x"])
def test_no_value_in_any_place_crashes_the_check(value):
    text = json.dumps(plain(SAMPLE))
    for key in re.finditer(r'"[\w*]+": ', text):
        end = json.JSONDecoder().raw_decode(text, key.end())[1]
        try:
            loaded(text[: key.end()] + value + text[end:])
        except PolicyError as error:
            assert error.faults


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        f"# A policy.\n---\n{SAMPLE}...\n".encode(),
        json.dumps(yaml.safe_load(SAMPLE), indent=1).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "document marks", "json"],
)
def test_a_policy_reads_the_same_however_it_was_saved(saved):
    assert plain(saved) == yaml.safe_load(SAMPLE)
    assert list(loaded(saved).tools) == ["get_order", "refund", "mail_*"]


def test_lines_are_counted_the_same_with_crlf_and_a_bom():
    text = SAMPLE.replace("sla: 2s", "sla: soon")
    assert faults(text.replace("\n", "\r\n").encode("utf-8-sig")) == faults(text)


def test_anchors_and_merge_keys_read_as_yaml_defines_them():
    text = SHOP + (
        "x-a: &a {route: shop, timeout: 1s, plugins: &p {toy: {size: 5}}}\n"
        "x-b: &b {timeout: 2s, effect: read}\n"
        "tools:\n  one: {<<: [*a, *b], http: POST /one}\n  two: {timeout: 9s, <<: *a, http: POST /two, plugins: *p}\n"
    )
    assert plain(text) == yaml.safe_load(text)
    policy = loaded(text)
    assert [(place(policy, "shop", t).timeout, toy(policy, "shop", t).size) for t in policy.tools] == [(1, 5), (9, 5)]


def test_an_alias_bomb_is_refused_without_being_expanded():
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)]
    [fault] = faults("version: 1\nx-0: &a0 lol\n" + "".join(levels))
    assert f"over {limits.POLICY_VALUES:,} values" in fault


def test_an_anchor_that_holds_itself_is_refused():
    assert "names no anchor" in faults("version: 1\nx-a: &a [*a]\n")[0]


def test_words_and_codes_stay_the_text_that_they_look_like():
    assert plain("[no, 0123, 2024-01-01, 1:30, '1', 1, 1.5]") == ["no", "0123", "2024-01-01", "1:30", "1", 1, 1.5]


def test_a_route_and_then_a_tool_override_key_by_key():
    policy = loaded(SAMPLE)
    assert toy(policy, "model") == Toy.Settings(size=2, wait=0.5)
    refund = toy(policy, "shop", "refund")
    assert (refund.size, refund.wait, refund.quota.count, refund.words) == (3, 0.5, 60, ("a", "b"))
    assert [place(policy, "shop", tool).timeout for tool in ("get_order", "refund")] == [10, 3]


def test_a_binding_remembers_the_line_that_last_spoke_of_it():
    policy = loaded(SAMPLE)
    assert [place(policy, "shop", tool).bindings[0].line for tool in ("get_order", "refund")] == [13, 26]


def test_a_default_plugin_is_on_until_it_is_turned_off():
    policy = loaded(SAMPLE)
    on = [Validate.Settings in place(policy, "shop", tool).view[1] for tool in (None, "get_order", "refund")]
    assert on == [True, True, False]


def levels(top, route, tool):
    return loaded(
        f"{{version: 1, {top and top + ','} routes: [{{name: model, kind: llm, upstream: 'https://model.test'}},"
        f" {{name: shop, upstream: 'https://shop.test', {route}}}],"
        f" tools: {{t: {{route: shop, http: GET /, {tool}}}}}}}"
    )


@pytest.mark.parametrize(
    ("said", "size"),
    [
        (["", "", ""], None),
        (["", "true", ""], 1),
        (["{size: 5}", "false", ""], None),
        (["{size: 5}", "off", "on"], 5),
        (["false", "", "{}"], 1),
        (["true", "{size: 5}", "no"], None),
    ],
)
def test_the_nearest_toggle_wins(said, size):
    settings = toy(levels(*(value and f"plugins: {{toy: {value}}}" for value in said)), "shop", "t")
    assert (settings and settings.size) == size


@pytest.mark.parametrize("seen_on", ["shop", "model"])
@pytest.mark.parametrize(
    ("top", "route", "tool", "mode"),
    [
        ("", "", "", "enforce"),
        ("mode: shadow", "", "", "shadow"),
        ("", "mode: shadow", "", "shadow"),
        ("", "", "mode: shadow", "shadow"),
        ("", "mode: shadow", "mode: enforce", "enforce"),
        ("mode: shadow", "", "plugins: {validate: {mode: enforce}}", "enforce"),
        ("plugins: {validate: {mode: shadow}}", "mode: enforce", "", "shadow"),
        ("plugins: {validate: {mode: enforce}}", "mode: shadow", "", "shadow"),
    ],
)
def test_shadow_can_be_set_at_each_level(seen_on, top, route, tool, mode):
    assert place(levels(top, route, tool), seen_on, "t").view[1][Validate.Settings].mode == mode


def test_an_exact_name_wins_and_then_the_first_glob():
    policy = loaded("version: 1\ntools: {'mail_*': {}, '*': {}, mail_me: {}}")
    assert [policy.names.get(name).tool.name for name in ("mail_me", "mail_you", "x")] == ["mail_me", "mail_*", "*"]


def test_an_effect_follows_from_the_method_or_a_risk():
    assert [entry.tool.effect for entry in loaded(SAMPLE).tools.values()] == ["read", "write", "write"]


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        "version: 1\nx-anything: [1]\n",
        "version: 1\nplugins: {toy: {words: one, wait: null}}\n",
        "version: 1\nplugins:\nroutes:\ntools:\nsay:\n",
        "version: 1\ntools:\n  bare:\n  risky: {risk: money}\n",
        "version: 1\nidentity: {actor: {claim: sub}, jwt: {key: '${env:KEY}'}}\n",
        TOOL + "    http: POST /\n    link: {id: body.id, note: null}\n    outcome: {refused: status == 400}\n",
    ],
    ids=["sample", "x-", "one for a list", "empty sections", "bare tool", "identity", "link"],
)
def test_the_editors_schema_accepts_what_the_check_accepts(text):
    loaded(text)
    jsonschema_rs.validate(policy_schema(CATALOGUE), plain(text))


@pytest.mark.parametrize(("right", "wrong"), [("size", "sise"), ("toy", "tyo"), ("llm", "lm"), ("size: 2", "size: x")])
def test_the_editors_schema_marks_a_slip(right, wrong):
    assert not jsonschema_rs.is_valid(policy_schema(CATALOGUE), plain(SAMPLE.replace(right, wrong)))
