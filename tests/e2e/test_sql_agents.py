"""policies/database.yaml, as it is shipped but for its addresses, with real clients."""

import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from mcp import Client
from openai import OpenAI

from reach_sidecar.testing import Say, ScriptedModel, Server, Use
from tests.support import wire
from tests.support.needs import ROOT
from tests.support.postgres import PASSWORD

SHOP = """
create table orders (id integer, email text, placed_at timestamptz, status text, total numeric(8, 2), parcel text);
insert into orders values
    (1, 'a@example.com', '2024-05-01 09:00Z', 'shipped', 19.99, 'PX1'),
    (2, 'a@example.com', '2024-05-03 09:00Z', 'shipped', 42.25, 'PX2'),
    (3, 'b@example.com', '2024-05-04 09:00Z', 'open', 5, null);
"""


def script(seen):
    """Each step is made of the result before it."""
    results = [json.loads(message.text) for message in seen.messages if message.role == "tool"]
    if not results:
        return Use("find_orders", {"email": "a@example.com"})
    if len(results) == 1:
        return Use("track_parcel", {"parcel": results[0][0]["parcel"]})
    return Say(f"Your order of {results[0][0]['total']} is in {results[1]['place']}.")


async def carrier(received):
    return web.json_response({"place": {"/v1/parcels/PX1": "Oslo", "/v1/parcels/PX2": "Leeds"}[received.target]})


@pytest.fixture(scope="module")
def shop(postgres, tmp_path_factory):
    postgres.run(SHOP)
    (secret := tmp_path_factory.mktemp("secrets") / "database").write_text(PASSWORD)
    text = (ROOT / "policies" / "database.yaml").read_text()
    with ScriptedModel(script) as model, Server(carrier) as api:
        for shipped, here in {
            "https://api.openai.com": model.url,
            "https://carrier.internal": api.url,
            "db.internal/shop": f"127.0.0.1:{postgres.port}/postgres",
            "//agent:": "//keeper:",
            "/run/secrets/database": str(secret),
        }.items():
            assert shipped in text
            text = text.replace(shipped, here)
        with wire.shared_sidecar(text) as sidecar:
            yield SimpleNamespace(url=sidecar.url, model=model)


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_with_no_tools_answers_from_a_database_and_an_api(shop, stream):
    with OpenAI(base_url=f"{shop.url}/openai/v1", api_key="unused") as client:
        question = [{"role": "user", "content": "I am a@example.com. Where is my last order?"}]
        reply = client.chat.completions.create(model="scripted", messages=question, stream=stream)
        parts = [chunk.choices[0].delta for chunk in reply if chunk.choices] if stream else [reply.choices[0].message]
    assert "".join(part.content or "" for part in parts) == "Your order of 42.25 is in Leeds."
    assert not any(part.tool_calls for part in parts)
    assert sorted(shop.model.seen[-1].tools) == ["find_orders", "track_parcel"]


async def test_the_mcp_client_lists_and_calls_the_same_tools(shop, postgres):
    async with Client(f"{shop.url}/_reach/mcp") as client:
        listed = {tool.name: tool.input_schema["required"] for tool in (await client.list_tools()).tools}
        orders = await client.call_tool("find_orders", {"email": "b@example.com", "status": "open"})
        parcel = await client.call_tool("track_parcel", {"parcel": "PX1"})
        cancelled = await client.call_tool("cancel_order", {"id": 3})
        failed = await client.call_tool("find_orders", {"email": "a\0"})
    assert listed == {"find_orders": ["email"], "track_parcel": ["parcel"], "cancel_order": ["id"]}
    assert orders.structured_content["data"] == [
        {"id": 3, "placed_at": "2024-05-04T09:00:00+00:00", "status": "open", "total": 5, "parcel": None}
    ]
    assert parcel.structured_content["data"] == {"place": "Oslo"}
    assert cancelled.structured_content["data"] == [{"id": 3, "status": "cancelled"}]
    assert postgres.run("select status from orders where id = 3") == [("cancelled",)]
    assert failed.is_error
