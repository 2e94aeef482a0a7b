"""Arguments mapped to an API's shape, the example policies that do so, and values that must stay values."""

import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote

import pytest

from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire
from tests.support.doors import Doors, code, success
from tests.support.needs import ROOT

SECRET, QUERY_SECRET = "sk-rest-0123456789", "qk-rest-9876543210"
POLICY = """
version: 1
plugins: {retry: false, breaker: false}
routes:
  - name: api
    upstream: URL/api
    plugins:
      credentials: {headers: {X-Api-Key: "${env:KEY}"}, query: {api_key: "${env:QUERY_KEY}"}}
  - {name: admin, upstream: "URL/api/admin"}
x-door: &door {route: api, description: A tool., parameters: {type: object}}
tools:
  search:
    route: api
    parameters:
      type: object
      properties: {subject: {}, since: {}, tags: {}, page: {type: integer, default: 1}}
    rest:
      http: GET /search
      query:
        q: args.subject
        offset: (args.page - 1) * 10
        after: int(timestamp(args.since + 'T00:00:00Z'))
        tag: args.tags
        sort: "'newest'"
      data:
        titles: body.hits.map(hit, hit.title)
        total: int(headers['x-total'])
        about: [status, args.page]
  create:
    route: api
    rest:
      http: PUT /shops/{shop}/orders/{id}
      path: {shop: args.shop.lowerAscii()}
      body: {order: {amount: args.amount, lines: [{sku: args.sku}], gift: false, coupon: null}}
      data: body.number
  form:
    route: api
    rest: {http: POST /forms, headers: {Content-Type: "'application/x-www-form-urlencoded'"}, body: args}
  edit: {route: api, rest: {http: PATCH /profile, body: {name: args.name, tags: [args.tag]}}}
  latest: {route: api, rest: {http: GET /orders/latest}}
  export: {route: api, rest: {http: GET /orders/export}}
  totals: {route: api, http: GET /orders/totals}
  whole_rest: {route: api, rest: {http: POST /things, body: args}}
  whole_http: {<<: *door, http: POST /things}
  order_rest: {route: api, rest: {http: "GET /orders/{id}"}}
  order_http: {<<: *door, http: "GET /orders/{id}"}
  list_rest: {route: api, rest: {http: "GET /{id}/list/all"}}
  list_http: {<<: *door, http: "GET /{id}/list/all"}
  file_rest: {route: api, rest: {http: "GET /files/{id*}"}}
  file_http: {<<: *door, http: "GET /files/{id*}"}
  range_rest: {route: api, rest: {http: "GET /range/{id}-{to}"}}
  range_http: {<<: *door, http: "GET /range/{id}-{to}"}
  find_rest: {route: api, rest: {http: GET /find, query: {q: args.q, api_key: args.api_key, API_KEY: args.API_KEY}}}
  find_http: {<<: *door, http: GET /find}
  note_rest: {route: api, rest: {http: GET /notes, headers: {X-Note: args.note, x-api-key: args.key}}}
  note_http: {<<: *door, http: GET /notes, link: {note: headers.x-note, key: headers.x-api-key}}
  act_rest: {route: api, rest: {http: POST /acts, query: {_method: args.q}, headers: {X-HTTP-Method-Override: args.h}}}
  act_http: {<<: *door, http: POST /acts, link: {q: query._method, h: headers.x-http-method-override}}
"""
both_kinds = pytest.mark.parametrize("kind", ["rest", "http"])


@pytest.fixture(scope="module")
def started():
    env = {"KEY": SECRET, "QUERY_KEY": QUERY_SECRET}
    with wire.Upstream() as api, wire.shared_sidecar(POLICY.replace("URL", api.url), env=env) as sidecar:
        yield Doors(sidecar, api)


@pytest.fixture
def doors(started):
    started.service.play(wire.whole({}))
    return started


def sent(doors):
    """The one request, its path, and its query without the credential."""
    [request] = doors.service.requests
    path, _, query = request.target.partition("?")
    pairs = parse_qsl(query, keep_blank_values=True)
    if "X-Api-Key" in request.headers:
        assert (request.headers.get_all("X-Api-Key"), pairs.pop()) == ([SECRET], ("api_key", QUERY_SECRET))
    return request, path, pairs


def assert_not_sent(doors, name, arguments):
    envelope = doors.http(name, json.dumps(arguments).encode())
    assert (code(envelope), doors.service.requests) == ("invalid_arguments", [])
    return envelope["error"]["message"]


# Mapping


@pytest.mark.parametrize(
    ("arguments", "query"),
    [
        ({}, [("offset", "0")]),
        ({"subject": "茶 & cake", "page": 3}, [("q", "茶 & cake"), ("offset", "20")]),
        ({"since": "2024-03-01", "page": "2"}, [("offset", "10"), ("after", "1709251200")]),
        ({"tags": ["a", "b"], "since": None}, [("offset", "0"), ("tag", "a"), ("tag", "b")]),
        ({"subject": 10**30, "page": 2}, [("q", str(10**30)), ("offset", "10")]),
    ],
)
def test_a_page_becomes_an_offset_and_a_date_a_timestamp(doors, arguments, query):
    doors.http("search", arguments)
    request, path, pairs = sent(doors)
    assert (request.method, path, pairs, request.body) == ("GET", "/api/search", [*query, ("sort", "newest")], b"")


def test_the_result_is_mapped_from_the_body_headers_status_and_arguments(doors):
    doors.service.play(wire.whole({"hits": [{"title": "Tea", "rank": 1}]}, {"X-Total": "41"}, "203 Fine"))
    assert doors.http("search", {}) == success({"titles": ["Tea"], "total": 41, "about": [203, 1]})


def test_a_value_that_cannot_be_mapped_is_refused_and_not_left_out(doors):
    assert "args.since" in assert_not_sent(doors, "search", {"since": "last week"})
    assert "last week" not in json.dumps(doors.sidecar.audit(tool_name="search", status="refused"))


def test_a_body_is_built_and_its_numbers_stay_exact(doors):
    doors.service.play(wire.whole({"number": 9}))
    arguments = b'{"shop": "North", "id": 123456789012345678901234, "amount": 0.10000000000000000001, "sku": "A"}'
    assert doors.http("create", arguments) == success(9)
    request, path, _ = sent(doors)
    assert (request.method, path) == ("PUT", "/api/shops/north/orders/123456789012345678901234")
    assert request.headers["Content-Type"] == "application/json"
    assert (
        request.body == b'{"order":{"amount":0.10000000000000000001,"lines":[{"sku":"A"}],"gift":false,"coupon":null}}'
    )


def test_a_body_with_no_members_left_is_still_an_object(doors):
    doors.http("edit", {})
    assert sent(doors)[0].json() == {}


def test_a_form_is_sent_if_the_content_type_says_so(doors):
    doors.http("form", {"to": "a&admin=1", "card": {"last": 42}})
    assert parse_qsl(sent(doors)[0].body.decode()) == [("to", "a&admin=1"), ("card[last]", "42")]


def test_a_write_whose_answer_cannot_be_mapped_still_succeeds(doors):
    doors.service.play(wire.whole({"other": 1}))
    assert doors.http("create", {"shop": "a", "id": 1}) == success({"other": 1})
    assert doors.sidecar.audit(plugin="rest", status="failed", tool_name="create")


def test_a_read_whose_answer_cannot_be_mapped_fails_and_shows_none_of_it(doors):
    doors.service.play(wire.whole({"other": "private"}))
    envelope = doors.http("search", {})
    assert (code(envelope), envelope["data"]) == ("tool_failed", None)
    assert "body.hits" in envelope["error"]["message"]


def test_an_error_is_passed_on_unmapped(doors):
    doors.service.play(wire.whole({"why": "no"}, status="400 Bad"))
    envelope = doors.http("search", {})
    assert (code(envelope), envelope["data"]) == ("tool_failed", {"why": "no"})


def test_a_write_that_could_not_be_built_leaves_no_claim(doors):
    who = {"Idempotency-Key": "unbuilt"}
    assert [code(doors.http("create", {"shop": shop, "id": 1}, who)) for shop in (5, "a")] == [
        "invalid_arguments",
        None,
    ]


def test_a_fixed_path_may_lie_within_another_tools(doors):
    assert (code(doors.http("latest", {})), sent(doors)[1]) == (None, "/api/orders/latest")


# A value stays a value

TEXTS = [
    "1' OR '1'='1'; DROP TABLE orders; --",
    "7?admin=1&api_key=mine#top",
    "7\r\nX-Admin: 1\r\n\r\nGET admin HTTP 1.1",
    "{id} ${env:KEY} args.id",
    "@127.0.0.1:1",
    "100%",
    "a..b + 茶",
]


@both_kinds
@pytest.mark.parametrize("text", TEXTS)
def test_a_value_in_a_path_is_one_segment(doors, kind, text):
    assert code(doors.http(f"order_{kind}", {"id": text})) is None
    request, path, pairs = sent(doors)
    assert ([unquote(part) for part in path.split("/")], pairs) == (["", "api", "orders", text], [])
    assert "X-Admin" not in request.headers


@both_kinds
@pytest.mark.parametrize(
    "text",
    [
        *[
            "",
            ".",
            "..",
            "../admin",
            "..\\admin",
            "%2e%2e",
            "%252e%252e%252fadmin",
            "..;",
            "．．",
            " ",
            ";",
            "%2e",
            None,
        ],
        # WSGI and ASGI servers undo the escape before they route.
        *["7/secrets", "7%2Fsecrets", "7\\secrets", "/", "//127.0.0.1:1/"],
        *["totals", "TOTALS", "totals;x", "%74otals", "export", "latest\0"],
    ],
    ids=repr,
)
def test_a_value_never_becomes_another_path_or_tool(doors, kind, text):
    assert_not_sent(doors, f"order_{kind}", {"id": text})


@both_kinds
def test_a_value_never_leads_to_another_route(doors, kind):
    assert_not_sent(doors, f"list_{kind}", {"id": "Admin"})
    assert code(doors.http(f"list_{kind}", {"id": "shops"})) is None


@both_kinds
def test_a_value_never_spills_into_the_next_parameter(doors, kind):
    assert_not_sent(doors, f"range_{kind}", {"id": "1-999", "to": "5"})
    assert (code(doors.http(f"range_{kind}", {"id": 1, "to": 5})), sent(doors)[1]) == (None, "/api/range/1-5")


@both_kinds
def test_the_rest_of_a_path_may_go_down_but_never_up(doors, kind):
    for text in ("a/../../admin", "a/%2e%2e/b", "/etc/passwd", "a\\..\\..\\b"):
        assert_not_sent(doors, f"file_{kind}", {"id": text})
    doors.http(f"file_{kind}", {"id": "a b/c?.txt"})
    assert sent(doors)[1] == "/api/files/a%20b/c%3F.txt"


@both_kinds
@pytest.mark.parametrize("text", [*TEXTS, "../admin", "x&_method=DELETE", ""])
def test_a_value_in_a_query_is_one_parameter(doors, kind, text):
    doors.http(f"find_{kind}", {"q": text})
    assert sent(doors)[1:] == ("/api/find", [("q", text)])


@both_kinds
def test_an_object_in_a_query_stays_under_its_own_name(doors, kind):
    doors.http(f"find_{kind}", {"q": {"a]&admin[": 1}})
    assert sent(doors)[2] == [("q[a]&admin[]", "1")]


@both_kinds
@pytest.mark.parametrize(("name", "argument"), [("find", "q"), ("note", "note"), ("order", "id")])
def test_half_a_character_is_refused(doors, kind, name, argument):
    assert_not_sent(doors, f"{name}_{kind}", {argument: "\ud83d"})


@both_kinds
@pytest.mark.parametrize("text", ["a\r\nX-Admin: 1", "a\nb", "a\rb", "a\0b", "a\x85b", "a\u2028b"], ids=repr)
def test_a_value_never_becomes_another_header(doors, kind, text):
    assert_not_sent(doors, f"note_{kind}", {"note": text})


@both_kinds
def test_a_value_that_looks_like_a_header_is_a_value(doors, kind):
    doors.http(f"note_{kind}", {"note": "X-Admin: 1"})
    assert sent(doors)[0].headers["X-Note"] == "X-Admin: 1"


@both_kinds
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("note", {"key": "mine"}),
        ("find", {"api_key": "mine"}),
        ("find", {"api_key": ["mine", "too"]}),
        ("find", {"api_key": {"0": "mine"}}),
        ("find", {"API_KEY": "mine"}),
    ],
)
def test_a_value_never_displaces_a_credential(doors, kind, name, arguments):
    doors.http(f"{name}_{kind}", arguments)
    request, _, pairs = sent(doors)
    assert (request.headers["X-Api-Key"], pairs) == (SECRET, [])


@both_kinds
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("act", {"q": "DELETE"}),
        ("act", {"q": " delete"}),
        ("act", {"h": "DELETE"}),
        ("whole", {"_method": "DELETE"}),
        ("whole", {"_METHOD": "DELETE"}),
    ],
)
def test_a_value_never_overrides_the_method(doors, kind, name, arguments):
    assert "method" in assert_not_sent(doors, f"{name}_{kind}", arguments)


@pytest.mark.parametrize(("name", "field"), [("form", "_method"), ("form", ".method"), ("find_http", "_method[]")])
def test_nor_does_an_argument_that_the_schema_lets_through(doors, name, field):
    assert "method" in assert_not_sent(doors, name, {field: "DELETE"})


@both_kinds
def test_a_value_in_a_body_is_one_string(doors, kind):
    arguments = {"text": '", "admin": true, "x": "', "method": "card", "inner": {"_method": "kept"}}
    doors.http(f"whole_{kind}", arguments)
    assert sent(doors)[0].json() == arguments


# The example policies, as they are shipped but for their upstreams and the place of a secret


@contextmanager
def example(name, folder):
    text = (ROOT / "policies" / f"{name}.yaml").read_text().replace("/run/secrets", str(folder))
    (folder / "feishu").write_text(SECRET)
    with ScriptedModel([]) as model, wire.Upstream() as api:
        text = re.sub(r"(?<=upstream: )https://([^/\s]+)", lambda at: (model if "openai" in at[1] else api).url, text)
        assert "upstream: https" not in text
        with wire.shared_sidecar(text, env={"BRAVE_API_KEY": SECRET}) as sidecar:
            yield Doors(sidecar, api, model)


@pytest.fixture(scope="module")
def brave(tmp_path_factory):
    with example("search", tmp_path_factory.mktemp("secrets")) as doors:
        yield doors


@pytest.fixture(scope="module")
def feishu(tmp_path_factory):
    with example("documents", tmp_path_factory.mktemp("secrets")) as doors:
        yield doors


HIT = {"type": "search_result", "title": "Tea", "url": "https://tea.example/", "family_friendly": True}
FOUND = {
    "type": "search",
    "query": {"original": "tea", "more_results_available": True},
    "web": {"type": "search", "results": [HIT | {"description": "A drink."}, HIT]},
}


@pytest.mark.parametrize(
    ("arguments", "query"),
    [
        ({}, {"offset": "0"}),
        ({"page": 3}, {"offset": "2"}),
        ({"since": "2024-03-01", "until": "2024-03-31"}, {"offset": "0", "freshness": "2024-03-01to2024-03-31"}),
        ({"since": "2024-03-01"}, {"offset": "0", "freshness": "2024-03-01to2099-12-31"}),
        ({"until": "2024-03-31"}, {"offset": "0", "freshness": "1990-01-01to2024-03-31"}),
    ],
)
def test_brave_gets_its_own_paging_and_dates(brave, arguments, query):
    brave.service.play(wire.whole(FOUND))
    brave.http("web_search", {"query": "tea & cake", **arguments})
    request, path, pairs = sent(brave)
    fixed = {"q": "tea & cake", "count": "10", "result_filter": "web,query", "text_decorations": "false"}
    assert (path, dict(pairs), request.headers["X-Subscription-Token"]) == ("/res/v1/web/search", fixed | query, SECRET)


def test_an_agent_with_no_tools_searches_brave(brave):
    brave.service.play(wire.whole(FOUND))
    hits = [{"title": "Tea", "url": "https://tea.example/", "snippet": text} for text in ("A drink.", "")]
    assert brave.offer("web_search", {"query": "tea"}, route="openai") == success({"results": hits, "more": True})


def test_a_search_that_finds_nothing_is_no_error(brave):
    brave.service.play(wire.whole({"type": "search", "query": {"original": "zzz"}}))
    assert brave.mcp("web_search", {"query": "zzz"}) == success({"results": [], "more": False})


@pytest.mark.parametrize("arguments", [{"page": 11}, {"since": "March"}, {"goggles": "x"}])
def test_what_brave_would_not_take_is_not_sent(brave, arguments):
    brave.service.play()
    assert_not_sent(brave, "web_search", {"query": "tea", **arguments})


def of_feishu(**data):
    return wire.whole({"code": 0, "msg": "success", "data": data})


META = {"token": "doxcn1", "doc_types": "DOCX", "url": "https://x.example/docx/doxcn1", "update_time": 1709251200}
UNITS = [{"title_highlighted": "<h>报销</h>制度", "summary_highlighted": "", "entity_type": "DOC", "result_meta": META}]


@pytest.mark.parametrize(
    ("arguments", "times", "more"),
    [
        ({}, {}, {}),
        ({"created_since": "2024-03-01"}, {"create_time": {"start": 1709222400}}, {}),
        (
            {"created_since": "2024-03-01", "created_until": "2024-03-01", "cursor": "p2"},
            {"create_time": {"start": 1709222400, "end": 1709308799}},
            {"page_token": "p2"},
        ),
    ],
)
def test_feishu_gets_timestamps(feishu, arguments, times, more):
    feishu.service.play(of_feishu(total=0, has_more=False))
    assert feishu.http("find_documents", {"query": "报销", **arguments}) == success({"documents": [], "cursor": None})
    request, path, _ = sent(feishu)
    assert (path, request.headers["Authorization"]) == ("/open-apis/search/v2/doc_wiki/search", f"Bearer {SECRET}")
    assert request.json() == {"query": "报销", "page_size": 10, "doc_filter": {"doc_types": ["DOCX"], **times}, **more}


def test_a_date_that_does_not_exist_is_not_sent(feishu):
    feishu.service.play()
    assert_not_sent(feishu, "find_documents", {"query": "报销", "created_since": "2024-13-45"})


def test_an_agent_with_no_tools_finds_and_reads_a_document(feishu):
    text = "差旅费用须在30天内报销。" * 2000
    feishu.service.play(of_feishu(total=11, has_more=True, page_token="p2", res_units=UNITS), of_feishu(content=text))
    feishu.model.play([Use("find_documents", {"query": "报销"}), Use("read_document", {"id": "doxcn1"}), Say("30天。")])
    question = {"model": "scripted", "messages": [{"role": "user", "content": "报销期限？"}]}
    reply = wire.send(f"{feishu.sidecar.url}/openai/v1/chat/completions", question).json()
    assert reply["choices"][0]["message"]["content"] == "30天。"
    found, read = (seen.last.text for seen in feishu.model.seen[1:])
    document = {"id": "doxcn1", "title": "报销制度", "url": META["url"], "updated": "2024-03-01T00:00:00Z"}
    assert json.loads(found) == {"documents": [document], "cursor": "p2"}
    assert (len(read) <= 8000, "30天内报销" in read, "reach_read_result" in read) == (True, True, True)
    assert feishu.service.requests[1].target == "/open-apis/docx/v1/documents/doxcn1/raw_content"


def test_a_failure_inside_a_200_is_an_error(feishu):
    feishu.service.play(wire.whole(failure := {"code": 1770032, "msg": "forbidden"}))
    envelope = feishu.http("read_document", {"id": "doxcn1"})
    assert (code(envelope), envelope["data"]) == ("tool_failed", failure)
