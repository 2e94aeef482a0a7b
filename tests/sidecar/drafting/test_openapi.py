import gzip
import json
import re

import pytest

from reach_sidecar.testing import Server, Sidecar
from tests.support import needs, wire
from tests.support.drafts import accept, drafted, run

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
XML = {"Content-Type": "application/xml"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
UPLOAD = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhi\r\n--b--\r\n'
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def api(paths, schemas=None, **top):
    servers = [{"url": "https://api.shop.example/v1"}]
    return {"openapi": "3.0.3", "servers": servers, "paths": paths, "components": {"schemas": schemas}} | top


def draft(document, *flags):
    return drafted("--openapi", "-", *flags, given=document)


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def shape(*required, **properties):
    return {"type": "object", "required": required, "properties": properties}


def given(name, place, schema, **more):
    return {"name": name, "in": place, "schema": schema} | more


def get(*parameters):
    return {"get": {"parameters": parameters}}


def post(schema, *parameters, kinds=("application/json",)):
    body = {"required": True, "content": {kind: {"schema": schema} for kind in kinds}}
    return {"post": {"parameters": parameters, "requestBody": body}}


def listing(items):
    return {"type": "array", "items": items}


SCHEMAS = {
    "Node": shape(n=WHOLE, next=ref("Node")),
    "Closed": shape(a=WHOLE) | {"additionalProperties": False},
    "Id": WHOLE | {"readOnly": True},
}
PATHS = {
    "/clash/{id}": post(shape("id", id=TEXT), given("id", "path", WHOLE), given("id", "query", {"type": "boolean"})),
    "/list": post(listing(WHOLE)),
    "/map/{id}": post({"type": "object", "additionalProperties": WHOLE}, given("id", "path", TEXT)),
    "/old": post(shape("id", id=ref("Id"), n=WHOLE | {"minimum": 0, "exclusiveMinimum": True, "nullable": True})),
    "/tree": post(ref("Node")),
    "/sum": post(shape(it={"allOf": [ref("Closed"), shape(b=WHOLE)]})),
    "/union": post({"oneOf": [shape("a", a=WHOLE), shape("b", b=WHOLE)], "discriminator": {"propertyName": "t"}}),
    "/pattern": post(shape(a=TEXT | {"pattern": "(["}, b=TEXT | {"pattern": "^x$"})),
    "/xml": post(shape("body", body=WHOLE), kinds=("application/json", "application/xml")),
    "/raw": post(TEXT, kinds=("text/plain",)),
    "/upload": post(shape("file", file=TEXT | {"format": "binary"}, n=WHOLE), kinds=("multipart/form-data",)),
    "/header": get(given("X-Count", "header", WHOLE, required=True), given("token", "query", TEXT, required=True)),
    "/lists": get(
        given("ids", "query", listing(WHOLE), explode=False),
        given("pipes", "query", listing(WHOLE), style="pipeDelimited"),
        given("tags", "query", listing(TEXT | {"minLength": 3})),
        given("page[size]", "query", WHOLE, required=True),
        given("spread", "query", shape(a=WHOLE), required=True),
    ),
    "/files/{name}.{type}": get(given("type", "path", {"enum": ["gz"]})),
    "/twin/{a}": get(given("a", "path", WHOLE)),
    "/Twin/{b}/": get(given("b", "path", TEXT)),
    "/act": post(shape("a", a=WHOLE)),
    "/act?do=copy": post(shape("b", b=WHOLE)),
    "/far": post({"$ref": "other.yaml#/Thing"}),
}


@pytest.fixture(scope="module")
def enforced():
    with Server(accept) as server, Sidecar(draft(api(PATHS, SCHEMAS), "--upstream", server.url).enforced) as sidecar:
        yield server, f"{sidecar.url}/api"


def encoded(body):
    return body if body is None or isinstance(body, bytes) else json.dumps(body).encode()


@pytest.mark.parametrize(
    ("target", "body", "headers"),
    [
        ("/clash/1?id=true", {"id": "other"}, None),
        ("/list", [1, 2], None),
        ("/map/x", {"id": 1}, None),
        ("/old", {"n": None}, None),
        ("/tree", {"next": {"next": {"next": {"n": 1}}}}, None),
        ("/sum", {"it": {"a": 1, "b": 2}}, None),
        ("/union", {"a": 1, "b": 2}, None),
        ("/pattern", {"a": "any", "b": "x"}, None),
        ("/xml", b"<a/>", XML),
        ("/xml", {"body": 1}, None),
        ("/raw", b"[INFO] not JSON", {"Content-Type": "text/plain"}),
        ("/upload", UPLOAD, MULTIPART),
        ("/header", None, {"X-Count": "3"}),
        ("/lists?ids=1,2&pipes=1|2&tags=a,b&page[size]=1&a=1", None, None),
        ("/lists?ids=1&tags=abc&tags=def&page[size]=1", None, None),
        ("/files/a.tar.gz", None, None),
        ("/twin/text", None, None),
        ("/act", {"a": 1}, None),
        ("/act?do=copy", {"b": 1}, None),
        ("/far", [1], None),
    ],
)
def test_what_the_api_takes_passes_untouched(enforced, target, body, headers):
    server, url = enforced
    reply = wire.send(url + target, encoded(body), headers)
    assert reply.status == 200, reply.body
    assert (server.requests[-1].target, server.requests[-1].body) == (target, encoded(body) or b"")


@pytest.mark.parametrize(
    ("target", "body", "headers"),
    [
        ("/clash/x", {"id": "a"}, None),
        ("/clash/1", {}, None),
        ("/list", ["x"], None),
        ("/map/x", {"a": "x"}, None),
        ("/old", {"n": 0}, None),
        ("/tree", {"next": {"n": "x"}}, None),
        ("/union", {"c": 1}, None),
        ("/pattern", {"b": "y"}, None),
        ("/xml", {}, None),
        ("/header", None, {"X-Count": "x"}),
        ("/lists?ids=1,x", None, None),
        ("/act?do=copy", {"a": 1}, None),
    ],
)
def test_what_the_document_forbids_is_refused(enforced, target, body, headers):
    assert wire.send(enforced[1] + target, encoded(body), headers).status == 422


def test_swagger_forms_files_and_collection_formats(serve, reach):
    ids = {"name": "ids", "in": "formData", "required": True, "collectionFormat": "ssv"} | listing(WHOLE)
    fields = [ids, {"name": "file", "in": "formData", "type": "file"}, {"name": "n", "in": "formData"} | WHOLE]
    server = serve(accept)
    document = {"swagger": "2.0", "host": f"127.0.0.1:{server.port}", "schemes": ["http"], "basePath": "/v2"}
    url = reach(draft(document | {"paths": {"/up": {"post": {"parameters": fields}}}}).enforced).url + "/api/up"
    sent = [(b"ids=1+2&n=1", FORM), (UPLOAD, MULTIPART), (b"ids=1&n=x", FORM)]
    assert [wire.send(url, *each).status for each in sent] == [200, 200, 422]
    assert server.requests[0].target == "/v2/up"


def test_yaml_scalars_keep_their_meaning_when_gzipped():
    text = """
    openapi: 3.1.0
    servers: [{url: "https://{region}.shop.example:{port}/v1", variables: {region: {default: no}, port: {default: 81}}}]
    paths:
      /a: {get: {parameters: [{name: on, in: query, schema: {type: string, enum: [no, 2024-01-01, 0123, 1.10]}}]}}
    """
    found = draft(gzip.compress(text.encode()))
    assert found.policy["routes"][0]["upstream"] == "https://no.shop.example:81/v1"
    assert found.tools["get_a"]["parameters"]["properties"]["on"]["enum"] == ["no", "2024-01-01", "0123", "1.10"]


def test_names_are_unique_snake_case_and_short():
    ids = ["getHTTPThing", "get-http-thing", "x" * 80, "x" * 81, "查询", "1st"]
    tools = draft(api({f"/p{at}": {"get": {"operationId": name}} for at, name in enumerate(ids)})).tools
    assert list(tools) == ["get_http_thing", "get_http_thing_2", "x" * 64, "x" * 62 + "_2", "get_p4", "get_1_st"]


@pytest.mark.parametrize(
    "text",
    [
        "a\nmode: enforce",
        "a\u2028b: c\x85d",
        'a" # \\',
        "a: b #c",
        "- *x &y !z",
        "a\x1b[2J\x00",
        "word " * 50 + "#",
        "a:",
    ],
)
def test_text_from_the_document_stays_text(text):
    operation = post(shape(**{text: {"enum": [text], "default": text}, "far": {"$ref": text}}))
    operation["post"]["summary"] = text
    document = api({"/a": operation}, info={"title": text})
    found = draft(document)
    assert found.policy == json.loads(run("--openapi", "-", "--json", given=document).stdout)["policy"]
    assert found.tools["post_a"]["parameters"]["properties"][text]["enum"] == [text]
    assert all(line.isprintable() for line in (found.text + found.warnings).split("\n"))


def test_references_that_multiply_stay_small():
    schemas = {f"S{at}": shape(**{f"p{n}": ref(f"S{at + 1}") for n in range(9)}) for at in range(40)}
    found = draft(api({"/a": post(ref("S0"))}, schemas))
    assert len(found.text) < 20_000
    assert "post_a: its schema is large" in found.warnings


def test_what_is_left_out_is_said_in_both_places():
    found = draft(api({"/a": {"trace": {}}, "/b/{": get(), "/c": {"$ref": "c.yaml"}, "/d": get(), "/D/": get()}))
    assert list(found.tools) == ["get_d"]
    for words in ("TRACE /a is left out", "GET /b/{ is left out", "/c is left out", "also stands for GET /D/"):
        assert words in found.text
        assert words in found.warnings


def test_an_operation_with_its_own_server_gets_its_own_route():
    found = draft(api({"/a": get(), "/b": {"get": {"servers": [{"url": "https://files.shop.example"}]}}}))
    assert [tool["route"] for tool in found.tools.values()] == ["shop", "files"]


def test_suggestions_work_once_uncommented(serve, reach):
    server, document = serve(accept), api({"/a": get(), "/refunds": {"delete": {}}})
    document["components"]["securitySchemes"] = {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}
    policy = draft(document, "--upstream", server.url).enforced
    policy = re.sub(r"# ( *(sla|plugins|credentials|risk):)", r"\1", policy)
    url = reach(policy, env={"API_X_KEY": "secret-1"}).url
    assert wire.send(f"{url}/api/a").status == 200
    assert server.requests[0].headers["X-Key"] == "secret-1"
    assert wire.send(f"{url}/api/refunds", method="DELETE").status == 428


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (api({"/a": get()}, servers=[{"url": "/v2"}]), "--upstream https://HOST/v2"),
        (api({"/a": get()}, servers=[{"url": "https://{tenant}.example"}]), "--upstream"),
        ({"swagger": "2.0", "paths": {"/a": get()}}, "--upstream"),
        (api({}), "no operation"),
        ({"a": 1}, "not Swagger 2.0 or OpenAPI 3"),
        ("", "not Swagger 2.0 or OpenAPI 3"),
        ("a: [\n", ":1: this is not valid YAML"),
        (gzip.compress(b"openapi: 3.0.0")[:-6], "cannot be unpacked"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(document, cause):
    done = run("--openapi", "-", given=document)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("petstore-3.0.yaml", 19),
        ("petstore-3.1.json", 20),
        ("slack-swagger-2.0.json.gz", 174),
        ("openai-3.1.yaml.gz", 288),
    ],
)
def test_public_documents_give_a_tool_for_each_operation(name, operations):
    assert len(drafted("--openapi", needs.data(f"openapi/{name}")).tools) == operations


@pytest.mark.parametrize("name", ["petstore-3.0.yaml", "petstore-3.1.json"])
def test_the_petstore_policy_governs_real_calls(name, serve, reach):
    server = serve(accept)
    found = drafted("--openapi", needs.data(f"openapi/{name}"), "--upstream", f"{server.url}/v3")
    sidecar = reach(found.text)
    url, pet = f"{sidecar.url}/api", {"name": "Rex", "photoUrls": []}
    assert wire.send(f"{url}/pet/rex").status == 200
    assert sidecar.audit(tool_name="get_pet_by_id", shadow=True)
    assert sidecar.reload(found.enforced)
    server.requests.clear()
    for target, body in [("/pet/rex", None), ("/pet", {"photoUrls": []}), ("/pet", pet | {"status": "lost"})]:
        assert wire.send(url + target, encoded(body)).status == 422
    assert not server.requests
    assert wire.send(f"{url}/pet/findByStatus?status=sold").status == 200
    assert wire.send(f"{url}/pet", b"<pet><name>Rex</name></pet>", XML).status == 200
    assert wire.send(f"{url}/user/old", {"username": "new"}, method="PUT").status == 200
    twice = [wire.send(f"{url}/pet", pet, wire.JSON | {"Idempotency-Key": "k"}) for _ in range(2)]
    assert [reply.headers.get("Reach-Code") for reply in twice] == [None, "replayed"]
    assert len(server.requests) == 4
