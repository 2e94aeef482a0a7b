"""The SDKs, the sidecar and a real model. Slow, so it runs only with TEST_REAL_MODEL=1; see tests/support/llama."""

import os

import pytest

from tests.support.agents import converse
from tests.support.llama import llama_server

pytestmark = [
    pytest.mark.skipif(os.environ.get("TEST_REAL_MODEL") != "1", reason="set TEST_REAL_MODEL=1 to run a real model"),
    pytest.mark.timeout(900),
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
    pytest.mark.parametrize("agent", ["openai-chat", "openai-responses", "anthropic"]),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama") / "log") as url:
        yield url


@pytest.fixture
def ask(llama, reach, agent, stream):
    """llama.cpp holds the model to the schema that the agent sends, so only a stricter one in the policy can fail."""

    async def ask(city_schema):
        parameters = {"type": "object", "properties": {"city": city_schema}}
        sidecar = reach(
            {
                "version": 1,
                "routes": [{"name": "llm", "kind": "llm", "upstream": llama}],
                "tools": {"get_weather": {"effect": "read", "parameters": parameters}},
            }
        )
        question = "What is the weather in Paris?"
        return sidecar, await converse(agent, f"{sidecar.url}/llm", [get_weather], [question], stream=stream)

    return ask


def get_weather(city: str):
    """Get the current weather in a city."""
    return "It is sunny and 21 degrees."


async def test_a_task_is_finished(ask):
    _, run = await ask({"type": "string"})

    assert run.calls == [("get_weather", {"city": "Paris"})]
    assert "21" in run.answers[0]


async def test_a_call_is_mended(ask):
    _, run = await ask({"enum": ["PARIS", "LONDON"]})

    assert run.calls == [("get_weather", {"city": "PARIS"})]
    assert "21" in run.answers[0]


async def test_an_invalid_call_is_asked_again_and_never_reaches_the_agent(ask):
    sidecar, run = await ask({"enum": ["Paris, France"]})

    # So small a model may not take the hint, but it must have been given one and have replied.
    assert sidecar.audit(tool_name="get_weather", status="reasked"), sidecar.audit()
    assert all(arguments == {"city": "Paris, France"} for _, arguments in run.calls)
    assert run.answers[0]
