"""Real SDKs and agent frameworks, each driven the way its own documentation shows.

    run = await converse("langgraph-chat", f"{sidecar.url}/llm", [get_order], ["Where is order 42?"], stream=True)

Tools are plain annotated functions. Every conversation makes its own client, which reads the proxy and CA variables
as they are at that moment. A framework is imported on first use, because each takes seconds.
"""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from pydantic import TypeAdapter

SYSTEM = "You are a shop assistant."
KEY = "not-a-real-key"
# Frameworks go by a model's name to decide whether to send it tools, item ids and its own reasoning.
MODELS = {"chat": "scripted", "responses": "gpt-6.1-sol", "anthropic": "claude-sonnet-5-5"}


@dataclass
class Run:
    """A task, and what the agent made of it: `calls` holds every (tool, arguments) that it was asked to carry out."""

    url: str
    tools: list[Callable]
    messages: Iterable[str]
    stream: bool
    max_rounds: int
    answers: list[str] = field(default_factory=list)
    calls: list[tuple[str, dict]] = field(default_factory=list)

    def note(self, name, arguments):
        self.calls.append((name, json.loads(arguments) if isinstance(arguments, str) else arguments))

    def execute(self, name, arguments):
        self.note(name, arguments)
        result = {tool.__name__: tool for tool in self.tools}[name](**self.calls[-1][1])
        return result if isinstance(result, str) else json.dumps(result)

    def specs(self, schema_key):
        return [
            {"name": tool.__name__, "description": inspect.getdoc(tool), schema_key: TypeAdapter(tool).json_schema()}
            for tool in self.tools
        ]

    def rounds(self):
        yield from range(self.max_rounds)
        raise AssertionError(f"no answer after {self.max_rounds} rounds; calls: {self.calls}")


def openai_client(run):
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=f"{run.url}/v1", api_key=KEY, max_retries=0)


async def openai_chat(run, *, helper=False):
    async def ask(**request):
        if not run.stream:
            return (await client.chat.completions.create(**request)).choices[0].message.to_dict()
        if not helper:
            return await _join_chunks(await client.chat.completions.create(**request, stream=True))
        async with client.chat.completions.stream(**request) as stream:
            return (await stream.get_final_completion()).choices[0].message.to_dict()

    tools = [{"type": "function", "function": spec} for spec in run.specs("parameters")]
    history = [{"role": "system", "content": SYSTEM}]
    async with openai_client(run) as client:
        for text in run.messages:
            history.append({"role": "user", "content": text})
            for _ in run.rounds():
                history.append(reply := await ask(model=MODELS["chat"], messages=history, tools=tools))
                if not reply.get("tool_calls"):
                    break
                for call in reply["tool_calls"]:
                    result = run.execute(call["function"]["name"], call["function"]["arguments"])
                    history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            run.answers.append(reply["content"])


async def _join_chunks(chunks):
    message, calls = {"role": "assistant"}, {}
    async for chunk in chunks:
        for choice in chunk.choices:
            for key in ("reasoning_content", "content"):
                if piece := getattr(choice.delta, key, None):
                    message[key] = message.get(key, "") + piece
            for piece in choice.delta.tool_calls or []:
                function = {"name": piece.function.name, "arguments": ""}
                call = calls.setdefault(piece.index, {"id": piece.id, "type": "function", "function": function})
                call["function"]["arguments"] += piece.function.arguments or ""
    return {**message, "tool_calls": list(calls.values())} if calls else message


async def openai_responses(run, *, helper=False, chained=False):
    async def ask(**request):
        if not run.stream:
            response = await client.responses.create(**request)
        elif helper:
            async with client.responses.stream(**request) as stream:
                response = await stream.get_final_response()
        else:
            # The helper trusts the closing event; this reads the earlier copies of the id and the items.
            events = [event async for event in await client.responses.create(**request, stream=True)]
            return events[0].response.id, [event.item for event in events if event.type == "response.output_item.done"]
        return response.id, response.output

    tools = [{"type": "function", "strict": False, **spec} for spec in run.specs("parameters")]
    fixed, items, chain = {"instructions": SYSTEM, "tools": tools}, [], {}
    async with openai_client(run) as client:
        for text in run.messages:
            items.append({"role": "user", "content": text})
            for _ in run.rounds():
                reply_id, output = await ask(model=MODELS["responses"], input=items, **fixed, **chain)
                if chained:
                    items, chain = [], {"previous_response_id": reply_id}
                else:
                    items += output
                if not (calls := [item for item in output if item.type == "function_call"]):
                    break
                for call in calls:
                    result = run.execute(call.name, call.arguments)
                    items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
            run.answers.append("".join(part.text for item in output if item.type == "message" for part in item.content))


def anthropic_client(run):
    from anthropic import AsyncAnthropic

    return AsyncAnthropic(base_url=run.url, api_key=KEY, max_retries=0)


async def anthropic_messages(run):
    async def ask(**request):
        if not run.stream:
            return await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            return await stream.get_final_message()

    fixed, history = {"max_tokens": 1024, "system": SYSTEM, "tools": run.specs("input_schema")}, []
    async with anthropic_client(run) as client:
        for text in run.messages:
            history.append({"role": "user", "content": text})
            for _ in run.rounds():
                reply = await ask(model=MODELS["anthropic"], messages=history, **fixed)
                history.append({"role": "assistant", "content": reply.content})
                if reply.stop_reason != "tool_use":
                    break
                results = [
                    {"type": "tool_result", "tool_use_id": block.id, "content": run.execute(block.name, block.input)}
                    for block in reply.content
                    if block.type == "tool_use"
                ]
                history.append({"role": "user", "content": results})
            run.answers.append("".join(block.text for block in reply.content if block.type == "text"))


async def langgraph(run, *, dialect):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from openai import DefaultAsyncHttpxClient

    # Left to itself, LangChain keeps one HTTP client per base URL for the life of the process.
    async with DefaultAsyncHttpxClient() as http:
        model = ChatOpenAI(
            model=MODELS[dialect],
            base_url=f"{run.url}/v1",
            api_key=KEY,
            max_retries=0,
            streaming=run.stream,
            use_responses_api=dialect == "responses",
            http_async_client=http,
        )
        agent, history = create_agent(model, run.tools, system_prompt=SYSTEM), []
        for text in run.messages:
            state = {"messages": [*history, {"role": "user", "content": text}]}
            history = (await agent.ainvoke(state, {"recursion_limit": 2 * run.max_rounds}))["messages"]
            run.answers.append(str(history[-1].text))
    for message in history:
        for call in getattr(message, "tool_calls", []) + getattr(message, "invalid_tool_calls", []):
            run.note(call["name"], call["args"])


async def agents_sdk(run, *, dialect, chained=False):
    import agents

    agents.set_tracing_disabled(True)
    async with openai_client(run) as client:
        kind = agents.OpenAIResponsesModel if dialect == "responses" else agents.OpenAIChatCompletionsModel
        tools = [agents.function_tool(tool) for tool in run.tools]
        agent = agents.Agent("assistant", instructions=SYSTEM, model=kind(MODELS[dialect], client), tools=tools)
        history, options = [], {"max_turns": run.max_rounds, "auto_previous_response_id": chained}
        for text in run.messages:
            items = [*history, {"role": "user", "content": text}]
            if run.stream:
                result = agents.Runner.run_streamed(agent, items, **options)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, items, **options)
            if chained:
                options["previous_response_id"] = result.last_response_id
            else:
                history = result.to_input_list()
            for item in result.new_items:
                if item.type == "tool_call_item":
                    run.note(item.raw_item.name, item.raw_item.arguments)
            run.answers.append(result.final_output)


async def pydantic_ai(run, *, dialect):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def drain(_, events):
        async for _ in events:
            pass

    async with (anthropic_client if dialect == "anthropic" else openai_client)(run) as client:
        if dialect == "anthropic":
            provider = AnthropicProvider(anthropic_client=client)
            model = AnthropicModel(MODELS[dialect], provider=provider, settings={"max_tokens": 1024})
        else:
            kind = OpenAIResponsesModel if dialect == "responses" else OpenAIChatModel
            model = kind(MODELS[dialect], provider=OpenAIProvider(openai_client=client))
        agent, history = Agent(model, instructions=SYSTEM, tools=run.tools), []
        for text in run.messages:
            result = await agent.run(
                text,
                message_history=history,
                usage_limits=UsageLimits(request_limit=run.max_rounds),
                event_stream_handler=drain if run.stream else None,
            )
            history = result.all_messages()
            run.answers.append(result.output)
    for part in (part for message in history for part in message.parts if part.part_kind == "tool-call"):
        run.note(part.tool_name, part.args)


AGENTS = {
    "openai-chat": openai_chat,
    "openai-chat-helper": partial(openai_chat, helper=True),
    "openai-responses": openai_responses,
    "openai-responses-helper": partial(openai_responses, helper=True),
    "openai-responses-chained": partial(openai_responses, chained=True),
    "openai-responses-chained-helper": partial(openai_responses, chained=True, helper=True),
    "anthropic": anthropic_messages,
    "langgraph-chat": partial(langgraph, dialect="chat"),
    "langgraph-responses": partial(langgraph, dialect="responses"),
    "agents-sdk-chat": partial(agents_sdk, dialect="chat"),
    "agents-sdk-responses": partial(agents_sdk, dialect="responses"),
    "agents-sdk-responses-chained": partial(agents_sdk, dialect="responses", chained=True),
    "pydantic-ai-chat": partial(pydantic_ai, dialect="chat"),
    "pydantic-ai-responses": partial(pydantic_ai, dialect="responses"),
    "pydantic-ai-anthropic": partial(pydantic_ai, dialect="anthropic"),
}

# Every (agent, stream) worth running: a "helper" uses the SDK's `.stream()`, and has no unstreamed form of its own.
VARIANTS = [(name, stream) for name in AGENTS for stream in (False, True) if stream or not name.endswith("helper")]


async def converse(agent, url, tools, messages, *, stream=False, max_rounds=6):
    """Hold one conversation with the model at `url` (which has no `/v1`), a turn for each of the user's messages.

    `messages` may be a generator, to act between turns.
    """
    run = Run(url, list(tools), messages, stream, max_rounds)
    await AGENTS[agent](run)
    return run
