import pytest

from reach_sidecar.endpoints import Endpoint
from reach_sidecar.protocols import models
from reach_sidecar.protocols.urls import Origin, readings


def matches(endpoint, path):
    endpoint = Endpoint.parse(endpoint)
    return [found for segments in readings(path) if (found := endpoint.match(segments)) is not None]


@pytest.mark.parametrize(
    "path",
    [
        "/API/Refunds",
        "/api/refunds/",
        "//api///refunds",
        "/api/./refunds",
        "/api/orders/../refunds",
        "/../api/refunds",
        "/api/x/%2e%2E/refunds",
        "/api/%72efunds",
        "/api/%2572efunds",
        "/api%2Frefunds",
        "/api\\refunds",
        "/api;v=1/refunds;jsessionid=2",
        "/api/x/..;/refunds",
        "/api/refunds%00.png",
        "/api/refunds%20",
        "/api/%EF%BD%92efunds",
    ],
)
def test_no_spelling_of_a_path_misses_its_endpoint(path):
    assert matches("POST /api/refunds", path)


@pytest.mark.parametrize("path", ["/", "/api", "/api/refunds2", "/api/refunds/1", "/v2/api/refunds"])
def test_another_path_does_not_match(path):
    assert not matches("POST /api/refunds", path)


def test_an_ordinary_path_has_one_reading():
    assert readings("/v1/orders/a.b-c") == [("v1", "orders", "a.b-c")]


@pytest.mark.parametrize(
    ("endpoint", "path", "values"),
    [
        ("GET /", "/", {}),
        ("get /orders/{id}", "/ORDERS/Ab", {"id": "Ab"}),
        ("GET /orders/{id}", "/orders/a%2Fb%20%E7%A1%AE", {"id": "a/b 确"}),
        ("GET /files/{name}.json", "/files/a.b.json", {"name": "a.b"}),
        ("GET /diff/{old}..{new}", "/diff/a..b", {"old": "a", "new": "b"}),
        ("POST /jobs/{id}:cancel", "/jobs/7:cancel", {"id": "7"}),
        ("GET /repos/{repo}/raw/{path*}", "/repos/r/raw/a/b.txt", {"repo": "r", "path": "a/b.txt"}),
    ],
)
def test_path_parameters_are_read_as_the_server_would(endpoint, path, values):
    assert matches(endpoint, path)[0] == values


def test_the_more_specific_endpoint_sorts_first():
    templates = ["/orders/new", "/orders/{id}.json", "/orders/{id}", "/orders/{rest*}"]
    assert sorted(templates[2:] + templates[:2], key=lambda template: Endpoint("GET", template).generality) == templates


@pytest.mark.parametrize(
    ("text", "mend"),
    [
        ("/orders", "a method and a path"),
        ("GET https://shop.test/orders", "below the route's upstream"),
        ("GET /orders?id={id}", "leave the query out"),
        *((f"GET /{path}", "as {name}") for path in ("{id", "{}", "{a}{b}", "{a*}/{b*}")),
    ],
)
def test_a_misspelled_endpoint_is_told_its_mend(text, mend):
    with pytest.raises(ValueError) as caught:
        Endpoint.parse(text)
    assert mend in str(caught.value)


@pytest.mark.parametrize(
    ("authority", "usual"),
    [("Shop.Test.:443", "shop.test"), ("bücher.test:8443", "xn--bcher-kva.test:8443"), ("[::1]:80", "[::1]:80")],
)
def test_an_origin_has_one_spelling(authority, usual):
    assert str(Origin.of("HTTPS", authority)) == f"https://{usual}"


@pytest.mark.parametrize(("scheme", "authority"), [("ftp", "a.test"), ("http", ""), ("http", "a b"), ("http", "a:x")])
def test_what_is_no_http_address_is_not_an_origin(scheme, authority):
    with pytest.raises(ValueError):
        Origin.of(scheme, authority)


@pytest.mark.parametrize(
    ("path", "dialect"),
    [
        ("/openai/deployments/mine/chat/completions", models.CHAT),
        ("/v1//Chat/%63ompletions/", models.CHAT),
        ("/v1/responses", models.RESPONSES),
        ("/v1/messages", models.ANTHROPIC),
        ("/v1/publishers/anthropic/models/claude:streamRawPredict", models.ANTHROPIC),
        *((path, None) for path in ("/v1/threads/t/messages", "/v1/messages/count_tokens", "/v1/embeddings")),
    ],
)
def test_a_dialect_is_known_by_how_its_path_ends(path, dialect):
    assert models.dialect_of(readings(path)) == dialect
