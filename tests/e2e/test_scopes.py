"""Who may use which tool, on the model's side and on the request, through the real process."""

import json
import os
import time

import jwt
import pytest

from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire
from tests.support.callers import Conversation, both_generations, mcp_client, mcp_server, tool_list

JWT_KEY = "a-shared-key-that-only-these-tests-use"
# Two HTTP tools, two of an MCP server, one inside the agent, and one that the policy does not declare.
TOOLS = ["get_order", "refund", "read_ticket", "close_ticket", "send_email", "shell"]
READS = ["get_order", "read_ticket"]
GRANTS = {"actors": {"dana": ["orders:*"]}, "roles": {"support": ["close_ticket", "send_email"], "admin": ["*"]}}
DANA, SUPPORT, ADMIN = {"X-User": "dana"}, {"X-Roles": "staff, support"}, {"X-Roles": "admin"}
CALLERS = {
    "nobody": ({}, READS),
    "an unknown actor": ({"X-User": "erin", "X-Roles": "guest"}, READS),
    "an actor named like a role": ({"X-User": "admin"}, READS),
    "a header that the policy does not name": ({"Reach-Actor": "dana"}, READS),
    "an actor": (DANA, ["get_order", "refund", "read_ticket"]),
    "a role": (SUPPORT, ["get_order", "read_ticket", "close_ticket", "send_email"]),
    "an actor with a role": (DANA | SUPPORT, TOOLS[:-1]),
    "a role with every scope": (ADMIN, TOOLS),
}
every_caller = pytest.mark.parametrize(("headers", "allowed"), CALLERS.values(), ids=CALLERS)
closed = []


def read_ticket(id: int) -> str:
    return "open"


def close_ticket(id: int) -> str:
    closed.append(id)
    return "closed"


def shell(id: int) -> str:
    return "ran"


@pytest.fixture(scope="module")
def policy(model, upstream):
    by_token = {
        "actor": {"claim": "sub"},
        "roles": {"claim": "realm_access.roles"},
        "jwt": {"header": "X-Token", "key": JWT_KEY, "issuer": "login", "audience": "agent"},
    }
    tools = {
        "get_order": {"route": "shop", "http": "GET /orders/{id}"},
        "refund": {"route": "shop", "http": "POST /refunds", "plugins": {"scopes": {"scope": "orders:refund"}}},
        "void": {"route": "trial-shop", "http": "POST /voids"},
        "read_ticket": {"effect": "read"},
        "close_ticket": {"effect": "write"},
        "send_email": {"effect": "write"},
    }
    with mcp_server(read_ticket, close_ticket, shell) as desk:
        routes = [
            wire.route("llm", "llm", model.url),
            wire.route("by-token", "llm", model.url, identity=by_token),
            wire.route("closed", "llm", model.url, plugins={"scopes": {"reads": "grant", "everyone": ["read_*"]}}),
            wire.route("lenient", "llm", model.url, plugins={"scopes": {"undeclared": "open"}}),
            wire.route("trial", "llm", model.url, plugins={"scopes": {"mode": "shadow"}}),
            wire.route("shop", "http", f"{upstream.url}/api"),
            wire.route("trial-shop", "http", f"{upstream.url}/trial", mode="shadow"),
            wire.route("desk", "mcp", desk),
            wire.route("trial-desk", "mcp", desk, mode="shadow"),
        ]
        identity = {"actor": {"header": "X-User"}, "roles": {"header": "X-Roles"}}
        yield lambda grants: wire.policy(*routes, tools=tools, identity=identity, plugins={"scopes": grants})


@pytest.fixture(scope="module")
def sidecar(policy):
    with wire.shared_sidecar(policy(GRANTS)) as sidecar:
        yield sidecar


@pytest.fixture
def talk(sidecar, model):
    def talk(script, dialect="chat", stream=False, *, route="llm", tools=TOOLS, **options):
        model.play(script)
        return Conversation(dialect, f"{sidecar.url}/{route}", stream, tools=tool_list(dialect, tools), **options)

    yield talk
    assert model.rejected == []


@pytest.fixture
def forward(sidecar, model):
    """Send one request with these fields, and return it as the model got it."""

    def forward(dialect, headers=None, route="llm", **fields):
        model.play([Say("Hello.")])
        body = wire.question(dialect) | {"tools": tool_list(dialect, TOOLS)} | fields
        reply = wire.send(f"{sidecar.url}/{route}{wire.PATHS[dialect]}", body, wire.JSON | (headers or {}))
        assert reply.status == 200, reply.body
        return model.seen[0]

    return forward


def fresh():
    return {"id": int.from_bytes(os.urandom(4))}


def code_in(text):
    return json.loads(text)["error"]["code"]


# The model's list


@wire.every_dialect
@every_caller
def test_the_model_is_offered_only_what_its_caller_may_use(forward, dialect, headers, allowed):
    assert forward(dialect, headers).body["tools"] == tool_list(dialect, allowed)


def test_a_list_with_nothing_forbidden_is_forwarded_byte_for_byte(sidecar, model):
    model.play([Say("Hello.")])
    body = json.dumps(wire.question("chat") | {"tools": tool_list("chat", TOOLS)}, indent=3).encode()
    wire.send(f"{sidecar.url}/llm/v1/chat/completions", body, wire.JSON | ADMIN)
    assert model.requests[0].body == body


def test_reads_can_be_closed_and_undeclared_tools_opened(forward):
    assert forward("chat", route="closed").tools == ["read_ticket"]
    assert forward("chat", route="lenient").tools == [*READS, "shell"]


def token(key=JWT_KEY, algorithm="HS256", **claims):
    claims = {"sub": "dana", "iss": "login", "aud": "agent", "exp": time.time() + 3600} | claims
    return {"X-Token": f"Bearer {jwt.encode(claims, key, algorithm)}"}


def test_a_verified_token_names_the_actor_and_the_roles(forward):
    assert forward("chat", token(), "by-token").tools == CALLERS["an actor"][1]
    assert forward("chat", token(realm_access={"roles": ["support"]}), "by-token").tools == TOOLS[:-1]


@pytest.mark.parametrize(
    "flaw",
    [{"key": JWT_KEY[::-1]}, {"key": None, "algorithm": "none"}, {"exp": 1}, {"iss": "other"}, {"aud": "other"}],
    ids=["another key", "unsigned", "expired", "another issuer", "another audience"],
)
def test_a_token_that_does_not_verify_gets_the_least_whatever_the_headers_say(forward, flaw):
    headers = token(**flaw, realm_access={"roles": ["admin"]}) | DANA | ADMIN | {"Reach-Actor": "dana"}
    assert forward("chat", headers, "by-token").tools == READS


def forcing(dialect, name):
    if dialect == "chat":
        return {"type": "function", "function": {"name": name}}
    return {"type": "tool" if dialect == "anthropic" else "function", "name": name}


@wire.every_dialect
def test_a_choice_of_a_forbidden_tool_becomes_none_and_any_other_is_kept(forward, dialect):
    none = {"type": "none"} if dialect == "anthropic" else "none"
    required = {"type": "any"} if dialect == "anthropic" else "required"
    assert forward(dialect, tool_choice=forcing(dialect, "refund")).body["tool_choice"] == none
    for choice in (forcing(dialect, "get_order"), required):
        assert forward(dialect, tool_choice=choice).body["tool_choice"] == choice


@pytest.mark.parametrize("dialect", ["chat", "responses"])
def test_a_choice_among_several_tools_loses_the_forbidden_ones(forward, dialect):
    def among(*names):
        allowed = {"mode": "required", "tools": [forcing(dialect, name) for name in names]}
        return {"type": "allowed_tools", **({"allowed_tools": allowed} if dialect == "chat" else allowed)}

    assert forward(dialect, tool_choice=among("refund", "get_order")).body["tool_choice"] == among("get_order")
    assert forward(dialect, tool_choice=among("refund", "shell")).body["tool_choice"] == "none"


@wire.every_dialect
def test_with_every_tool_forbidden_no_setting_about_tools_is_left(forward, dialect):
    fields = {"tools": tool_list(dialect, ["refund"]), "tool_choice": forcing(dialect, "refund")}
    fields |= {} if dialect == "anthropic" else {"parallel_tool_calls": False}
    assert not forward(dialect, **fields).body.keys() & fields


@pytest.mark.parametrize("marked", ["read_ticket", "shell"])
def test_a_cache_mark_stays_at_the_end_of_the_tools_that_it_covered(forward, marked):
    mark, tools = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, tool_list("anthropic", TOOLS)
    tools[TOOLS.index(marked)] |= mark
    first, last = tool_list("anthropic", READS)
    assert forward("anthropic", tools=tools).body["tools"] == [first, last | mark]


# The model's calls


@wire.every_dialect
@wire.streamed_or_not
def test_a_forbidden_call_never_reaches_the_agent_and_the_conversation_goes_on(talk, model, dialect, stream):
    order = fresh()
    script = [Use("send_email", order), Use("get_order", order), Say("It has shipped.")]
    script += [Use("refund", order), Use("shell", order), Say("Goodbye.")]
    agent = talk(script, dialect, stream)

    assert agent.ask() == [("get_order", order)]
    assert code_in(model.seen[1].last.text) == "forbidden"
    assert agent.answer() == []
    assert agent.ask("Refund it.") == []
    assert (agent.text, agent.ended_cleanly) == (CODES["forbidden"].en, True)
    agent.ask("Never mind.")

    assert agent.text == "Goodbye."
    assert [seen.tools for seen in model.seen] == [READS] * len(script)


@wire.streamed_or_not
def test_history_that_the_provider_holds_is_filtered_alike_on_every_turn(talk, model, stream):
    script = [Use("refund", fresh()), Use("get_order", fresh()), Use("shell", fresh()), Use("shell", fresh())]
    agent = talk([*script, Say("Goodbye.")], "responses", stream, chained=True)
    assert [name for name, _ in agent.ask()] == ["get_order"]
    assert agent.answer() == []
    agent.ask("Never mind.")
    assert agent.text == "Goodbye."
    assert [seen.tools for seen in model.seen] == [READS] * 5


@wire.every_dialect
@pytest.mark.parametrize("tool", ["refund", "close_ticket", "send_email"])
def test_a_granted_call_reaches_the_agent(talk, dialect, tool):
    arguments = fresh()
    assert talk([Use(tool, arguments)], dialect, headers=DANA | SUPPORT).ask() == [(tool, arguments)]


def test_an_allowed_call_is_not_released_beside_a_forbidden_one(talk, model):
    agent = talk([[Use("get_order", fresh()), Use("refund", fresh())], Say("I may not.")])
    assert agent.ask() == []
    allowed, forbidden = model.seen[1].messages[-2:]
    assert allowed.text.startswith("Not run")
    assert code_in(forbidden.text) == "forbidden"


def test_a_forbidden_call_is_refused_before_its_arguments_are_discussed(talk, model):
    talk([Use("refund", {"id": "oops"}), Say("I may not.")]).ask()
    assert code_in(model.seen[1].last.text) == "forbidden"


# Requests


@every_caller
def test_an_http_write_needs_its_grant_and_a_read_does_not(sidecar, upstream, headers, allowed):
    upstream.play()
    assert wire.send(f"{sidecar.url}/shop/orders/1", None, headers).status == 200
    reply = wire.send(f"{sidecar.url}/shop/refunds", fresh(), wire.JSON | headers)
    assert reply.refusal == ((200, None) if "refund" in allowed else (403, "forbidden"))
    assert len(upstream.requests) == 1 + ("refund" in allowed)


def test_a_refusal_is_audited_with_its_actor_and_the_missing_scope(sidecar, upstream):
    upstream.play()
    reply = wire.send(f"{upstream.url}/api/refunds", fresh(), wire.JSON | {"X-User": "erin"}, proxy=sidecar.url)
    [line] = sidecar.audit(id=reply.json()["error"]["id"])
    assert (line["status"], line["plugin"], line["actor"]) == ("refused", "scopes", "erin")
    assert "orders:refund" in line["reason"]
    assert not upstream.requests


@pytest.mark.parametrize("headers", [DANA, ADMIN], ids=["by actor", "by role"])
def test_a_request_inherits_the_grant_of_the_call_that_it_carries_out(sidecar, upstream, talk, headers):
    upstream.play()
    [(_, arguments)] = talk([Use("refund", fresh())], headers=headers).ask()
    assert wire.send(f"{sidecar.url}/shop/refunds", fresh()).refusal == (403, "forbidden")
    assert wire.send(f"{sidecar.url}/shop/refunds", arguments).status == 200
    assert [request.json() for request in upstream.requests] == [arguments]


def test_a_request_that_names_another_actor_does_not_inherit_a_grant(sidecar, upstream, talk):
    upstream.play()
    [(_, arguments)] = talk([Use("refund", fresh())], headers=DANA | ADMIN).ask()
    reply = wire.send(f"{sidecar.url}/shop/refunds", arguments, wire.JSON | {"X-User": "erin"})
    assert reply.refusal == (403, "forbidden")


@both_generations
@pytest.mark.parametrize("caller", ["nobody", "an unknown actor", "a role", "a role with every scope"])
async def test_an_mcp_client_lists_and_calls_only_what_it_may(sidecar, version, caller):
    (headers, allowed), arguments = CALLERS[caller], fresh()
    async with mcp_client(f"{sidecar.url}/desk", version, headers) as client:
        listed = [tool.name for tool in (await client.list_tools()).tools]
        results = {name: await client.call_tool(name, arguments) for name in ("read_ticket", "close_ticket", "shell")}
    assert listed == [name for name in results if name in allowed]
    refused = {name: code_in(result.content[0].text) for name, result in results.items() if result.is_error}
    assert refused == {name: "forbidden" for name in results if name not in allowed}
    assert (arguments["id"] in closed) == ("close_ticket" in allowed)


# Shadow mode and reloads


@wire.every_dialect
def test_in_shadow_the_list_and_the_call_pass_and_both_are_reported(sidecar, talk, model, dialect):
    actor, arguments = os.urandom(4).hex(), fresh()
    agent = talk([Use("send_email", arguments)], dialect, route="trial", headers={"X-User": actor})
    assert agent.ask() == [("send_email", arguments)]
    assert model.seen[0].tools == TOOLS
    lines = sidecar.audit(at_least=2, actor=actor, plugin="scopes", shadow=True)
    assert [(line["event"], line["code"]) for line in lines] == [("edit", None), ("verdict", "forbidden")]


async def test_in_shadow_forbidden_requests_are_sent_and_reported(sidecar, upstream):
    upstream.play()
    assert wire.send(f"{sidecar.url}/trial-shop/voids", fresh()).status == 200
    async with mcp_client(f"{sidecar.url}/trial-desk", "2026-07-28") as client:
        assert len((await client.list_tools()).tools) == 3
        assert not (await client.call_tool("close_ticket", fresh())).is_error
    for route in ("trial-shop", "trial-desk"):
        assert sidecar.audit(route=route, event="verdict", code="forbidden", shadow=True)


def test_a_reload_is_enforced_at_once_and_a_conversation_keeps_its_list_even_across_a_restart(reach, running):
    models = {dialect: running(ScriptedModel([], strict=True, thinking=True)) for dialect in wire.PATHS}
    routes = [wire.route(dialect, "llm", model.url) for dialect, model in models.items()]

    def granting(tool):
        return wire.policy(*routes, plugins={"scopes": {"everyone": ["get_order", tool]}})

    def begin(dialect, script):
        models[dialect].play(script)
        return Conversation(dialect, f"{sidecar.url}/{dialect}", tools=tool_list(dialect, TOOLS))

    sidecar = reach(granting("refund"))
    script = [Use("refund", {"id": 1}), Use("refund", {"id": 2}), Use("get_order", {"id": 2}), Say("Done.")]
    agents = [begin(dialect, script) for dialect in models]
    assert [agent.ask() for agent in agents] == [[("refund", {"id": 1})]] * 3
    assert sidecar.reload(granting("shell"))
    assert [agent.answer() for agent in agents] == [[("get_order", {"id": 2})]] * 3
    sidecar.stop()
    sidecar.start()
    assert [agent.answer() for agent in agents] == [[]] * 3

    for dialect, model in models.items():
        assert model.rejected == []
        assert code_in(model.seen[2].last.text) == "forbidden"
        assert [seen.tools for seen in model.seen] == [["get_order", "refund"]] * 4
        begin(dialect, [Say("Hello.")]).ask()
        assert model.seen[0].tools == ["get_order", "shell"]
