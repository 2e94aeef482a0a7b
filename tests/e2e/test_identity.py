"""Whose call it is, as the audit tells it."""

import base64
import hashlib
import hmac
import json
import time
from types import SimpleNamespace

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from reach_sidecar.testing import Say, Server
from tests.support import wire
from tests.support.writes import PROTOCOLS, bench_for, session, unique

SECRET = "a shared secret of thirty-two bytes or more"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
LISTED = {"audit": {"fields": ["order"]}}
VERIFIED = ["secret", "pem", "jwks"]


def traceparent(trace):
    return {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}


def lines(bench, event="result", count=1):
    """This test's audit lines."""
    return bench.sidecar.audit(at_least=count, event=event, params={"order": bench.order})


def caller(bench, tool, headers=None, **arguments):
    bench.order = unique()
    assert bench.call(tool, headers, **arguments).reply.status == 200
    [line] = lines(bench)
    return line["session_id"], line["actor"]


@pytest.fixture(scope="module")
def keys():
    pem, published = ec.generate_private_key(ec.SECP256R1()), rsa.generate_private_key(65537, 2048)
    return SimpleNamespace(
        signing={"secret": (SECRET, "HS256"), "pem": (pem, "ES256"), "jwks": (published, "RS256")},
        foreign={
            "secret": (SECRET[::-1], "HS256"),
            "pem": (ec.generate_private_key(ec.SECP256R1()), "ES256"),
            "jwks": (rsa.generate_private_key(65537, 2048), "RS256"),
        },
        public={"pem": public_pem(pem), "jwks": public_pem(published)},
        jwks={"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(published.public_key(), as_dict=True) | {"kid": "k1"}]},
    )


def public_pem(key):
    return key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


@pytest.fixture(scope="module")
def issuer(keys):
    async def publish(request):
        return web.json_response(keys.jwks) if request.target == "/jwks" else web.Response(status=500)

    with Server(publish) as server:
        yield server


@pytest.fixture(scope="module")
def sources(keys, issuer, tmp_path_factory):
    """A route and a tool for each place that a policy can name."""
    folder = tmp_path_factory.mktemp("keys")
    (folder / "secret").write_text(SECRET)
    (folder / "pem").write_bytes(keys.public["pem"])

    def verified(actor="sub", **key):
        checks = {"issuer": "https://login.example", "audience": "shop"}
        return {"session": {"claim": "sid"}, "actor": {"claim": actor}, "jwt": key | checks}

    identities = {
        "header": {"session": {"header": "X-Thread"}, "actor": {"header": "X-User"}},
        "baggage": {"session": {"baggage": "session.id"}, "actor": {"baggage": "user.id"}},
        "body": {"session": {"body": "context.thread"}, "actor": {"body": "context.user"}},
        "secret": verified(key=f"${{file:{folder}/secret}}"),
        "nested": verified("profile.email", key=f"${{file:{folder}/secret}}", header="X-Token"),
        "pem": verified(key=f"${{file:{folder}/pem}}"),
        "jwks": verified(jwks_url=f"{issuer.url}/jwks"),
        "keyless": verified(jwks_url=f"{issuer.url}/broken"),
    }
    routes = {name: {"identity": identity} for name, identity in identities.items()}
    with bench_for("http", {name: {"route": name} for name in routes}, routes, plugins=LISTED) as bench:
        yield bench


@pytest.fixture(scope="module", params=PROTOCOLS)
def shared(request):
    with bench_for(request.param, {"never_asked_for": {}}, plugins=LISTED) as bench:
        yield bench


# Where the policy says to look


def test_a_header_names_the_caller(sources):
    assert caller(sources, "header", {"x-thread": "t1", "X-User": "ada"}) == ("t1", "ada")
    assert sources.shop.writes[-1].headers["X-User"] == "ada"


def test_baggage_names_the_caller(sources):
    baggage = "other.user.id=eve, user.id = ada%40example.com;ttl=1,session.id=t1"
    assert caller(sources, "baggage", {"baggage": baggage}) == ("t1", "ada@example.com")


def test_a_field_of_the_body_names_the_caller(sources):
    assert caller(sources, "body", context={"thread": "t1", "user": 42}) == ("t1", "42")


@pytest.mark.parametrize("user", [None, "", " ", True, {"id": 1}, ["ada"]])
def test_a_field_that_is_no_name_names_nobody(sources, user):
    assert caller(sources, "body", context={"user": user}) == (None, None)


def test_long_names_that_differ_only_at_the_end_are_two_callers(sources):
    assert len({caller(sources, "header", {"X-User": "a" * 300 + end}) for end in "12"}) == 2


@pytest.mark.parametrize("source", ["header", "baggage", "body", *VERIFIED])
def test_the_reach_headers_do_not_stand_in_for_the_source_that_the_policy_names(sources, source):
    assert caller(sources, source, {"Reach-Session": "t1", "Reach-Actor": "admin"}) == (None, None)


# Tokens


def claims(**changes):
    usual = {"sub": "ada", "sid": "t1", "iss": "https://login.example", "aud": "shop", "exp": time.time() + 600}
    return usual | changes


def bearer(key, algorithm, **changes):
    return {"Authorization": "Bearer " + jwt.encode(claims(**changes), key, algorithm, {"kid": "k1"})}


def assembled(algorithm, secret=None):
    """A token that the library would refuse to make."""

    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    signed = b".".join(part(json.dumps(each).encode()) for each in ({"alg": algorithm, "kid": "k1"}, claims()))
    signature = part(hmac.digest(secret, signed, hashlib.sha256)) if secret else b""
    return {"Authorization": f"Bearer {signed.decode()}.{signature.decode()}"}


@pytest.mark.parametrize("source", VERIFIED)
def test_a_verified_token_names_the_caller_and_is_forwarded_but_never_written_down(sources, keys, source):
    headers = bearer(*keys.signing[source])
    assert caller(sources, source, headers) == ("t1", "ada")
    assert sources.shop.writes[-1].headers["Authorization"] == headers["Authorization"]
    assert (
        headers["Authorization"].rpartition(".")[2]
        not in sources.sidecar.audit_file.read_text() + sources.sidecar.log()
    )


def test_a_nested_claim_is_read_from_a_token_in_another_header(sources):
    token = jwt.encode(claims(profile={"email": "ada@example.com"}), SECRET)
    assert caller(sources, "nested", {"X-Token": token}) == ("t1", "ada@example.com")


@pytest.mark.parametrize("source", VERIFIED)
def test_a_token_signed_with_another_key_names_nobody(sources, keys, source):
    assert caller(sources, source, bearer(*keys.foreign[source])) == (None, None)


@pytest.mark.parametrize("source", VERIFIED)
@pytest.mark.parametrize(
    "changes",
    [{"exp": 1_000_000}, {"nbf": 9_000_000_000}, {"iss": "https://other.example"}, {"aud": "bank"}],
    ids=["expired", "not yet valid", "another issuer", "another audience"],
)
def test_a_signed_token_that_is_not_for_here_and_now_names_nobody(sources, keys, source, changes):
    assert caller(sources, source, bearer(*keys.signing[source], **changes)) == (None, None)


@pytest.mark.parametrize("source", VERIFIED)
def test_an_unsigned_token_names_nobody(sources, source):
    assert caller(sources, source, assembled("none")) == (None, None)


@pytest.mark.parametrize("source", ["pem", "jwks"])
def test_a_public_key_does_not_pass_for_a_shared_secret(sources, keys, source):
    for secret in (keys.public[source], keys.public[source].strip(), json.dumps(keys.jwks).encode()):
        assert caller(sources, source, assembled("HS256", secret)) == (None, None)


@pytest.mark.parametrize("token", ["", "opaque", "a.b.c", "..", "e30.e30.e30", "W10.W10.", "é.é.é"])
def test_what_is_no_token_names_nobody(sources, token):
    assert caller(sources, "jwks", {"Authorization": f"Bearer {token}"}) == (None, None)


def test_published_keys_are_not_fetched_for_every_token(sources, keys, issuer):
    before = len(issuer.requests)
    for name in ("ada", "bob", "cy"):
        assert caller(sources, "jwks", bearer(*keys.signing["jwks"], sub=name))[1] == name
    assert len(issuer.requests) - before <= 1


def test_a_token_names_nobody_while_its_keys_cannot_be_fetched(sources, keys):
    assert caller(sources, "keyless", bearer(*keys.signing["jwks"])) == (None, None)


def test_a_repeat_is_found_by_its_actor_though_the_token_was_renewed(sources, keys):
    sources.reset()
    first, renewed, other = (
        sources.call("secret", bearer(SECRET, "HS256", sid=sources.order, **changes))
        for changes in ({"jti": "1"}, {"jti": "2"}, {"sub": "bob"})
    )
    assert [first.brief, renewed.brief, other.brief] == [(None, 1), ("replayed", 1), (None, 2)]


# With no policy for it


def test_the_reach_headers_name_the_caller_and_go_no_further(bench):
    assert caller(bench, "refund", {"Reach-Session": "t1", "Reach-Actor": "ada"}) == ("t1", "ada")
    assert not [name for name in bench.shop.writes[0].headers if name.lower().startswith("reach-")]


def test_a_transport_session_is_not_a_conversation(bench):
    assert caller(bench, "refund", {"Mcp-Session-Id": "abc"}) == (None, None)


def test_a_request_keeps_its_own_trace(bench):
    bench.call("refund", traceparent(TRACE))
    assert lines(bench)[0]["trace_id"] == TRACE
    assert bench.shop.writes[0].headers["traceparent"] == traceparent(TRACE)["traceparent"]


@pytest.mark.parametrize("headers", [{}, traceparent("0" * 32), {"traceparent": "?"}], ids=["none", "zero", "junk"])
def test_a_call_with_no_usable_trace_is_given_one(bench, headers):
    bench.call("refund", headers)
    [sending], [result] = lines(bench, "attempt"), lines(bench)
    assert sending["trace_id"] == result["trace_id"]
    assert len(result["trace_id"]) == 32
    assert int(result["trace_id"], 16)


# Linking


@pytest.mark.parametrize("dialect", ["chat", "responses", "chained", "anthropic"])
@pytest.mark.parametrize("tool", ["refund", "get_order"])
def test_a_bare_request_inherits_session_actor_and_trace_from_the_models_call(bench, dialect, tool):
    bench.conversation(dialect, {"Reach-Actor": "ada", **traceparent(TRACE)}).ask(bench.use(tool))
    bench.call(tool)
    [asked], [done] = lines(bench, "call"), lines(bench)
    assert asked["session_id"]
    assert (done["session_id"], done["actor"], done["trace_id"]) == (asked["session_id"], "ada", TRACE)
    assert (done["details"]["link"], done["details"]["link_id"]) == ("model call", asked["id"])


@pytest.mark.parametrize("dialect", ["chat", "responses", "chained", "anthropic"])
def test_a_conversation_has_one_session_and_each_user_message_a_trace(bench, dialect):
    chat = bench.conversation(dialect).ask(bench.use("get_order"))
    chat.results([bench.call("get_order")], bench.use("refund"))
    chat.results([bench.call("refund")], Say("Refunded."))
    chat.ask(bench.use("add_note"))
    bench.call("add_note")
    read, refund, note = lines(bench, count=3)
    assert read["session_id"] == refund["session_id"] == note["session_id"] is not None
    assert read["trace_id"] == refund["trace_id"] != note["trace_id"]


def test_a_request_links_though_the_tool_respelled_its_values_and_added_more(bench):
    bench.conversation().ask(bench.use(amount=5, urgent=True, comment=None))
    bench.call(amount="5.00", urgent="true", channel="agent")
    assert lines(bench)[0]["details"]["link"] == "model call"


def test_the_audit_says_that_the_model_never_asked_for_the_tool(bench):
    bench.call("never_asked_for")
    [line] = lines(bench)
    assert (line["details"]["link"], line["details"]["link_id"]) == ("none: no model call of this tool", None)


def test_the_audit_says_that_the_model_gave_other_values(bench):
    bench.conversation(headers={"Reach-Actor": "ada"}).ask(bench.use(amount=5))
    bench.call(amount=500)
    [line] = lines(bench)
    assert line["details"]["link"] == "none: no model call with these values"
    assert (line["session_id"], line["actor"]) == (None, None)


def test_a_request_that_could_be_either_conversations_is_nobodys(bench):
    for actor in ("ada", "bob"):
        bench.conversation(headers={"Reach-Actor": actor}).ask(bench.use())
    bench.call(), bench.call()
    found = [(line["details"]["link"].partition(":")[0], line["actor"]) for line in lines(bench, count=2)]
    assert found == [("ambiguous", None)] * 2


@pytest.mark.parametrize("clue", [session, lambda: traceparent(unique().ljust(32, "1"))], ids=["session", "trace"])
def test_what_a_request_says_of_itself_picks_among_identical_calls(bench, clue):
    clues = {"ada": clue(), "bob": clue()}
    for actor, headers in clues.items():
        bench.conversation(headers={"Reach-Actor": actor, **headers}).ask(bench.use())
    bench.call("refund", clues["bob"]), bench.call("refund", clues["ada"])
    assert [line["actor"] for line in lines(bench, count=2)] == ["bob", "ada"]


def test_a_request_does_not_link_to_another_actors_call(bench):
    bench.conversation(headers={"Reach-Actor": "ada"}).ask(bench.use())
    bench.call("refund", {"Reach-Actor": "bob"})
    [line] = lines(bench)
    assert (line["actor"], line["session_id"], line["details"]["link_id"]) == ("bob", None, None)


def test_a_call_in_a_reply_that_broke_off_is_not_remembered(reach, running):
    events = wire.chat_stream({"index": 0, "id": "a", "function": {"name": "get", "arguments": '{"id": 7}'}})
    model, shop = running(wire.Upstream(wire.chunked(events[:2], then=wire.reset))), running(wire.Upstream())
    routes = wire.route("model", "llm", model.url), wire.route("shop", "http", shop.url)
    sidecar = reach(wire.policy(*routes, tools={"get": {"route": "shop", "http": "POST /get", "effect": "write"}}))
    with pytest.raises(wire.BROKEN):
        wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat", stream=True))
    wire.send(f"{sidecar.url}/shop/get", {"id": 7})
    [line] = sidecar.audit(event="result", route="shop")
    assert line["details"]["link"].startswith("none")
