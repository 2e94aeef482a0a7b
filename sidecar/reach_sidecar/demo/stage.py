"""What a scene is, and how one is played."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from reach_sidecar.demo.agent import Agent
from reach_sidecar.demo.shop import TOOLS, Shop, Visit
from reach_sidecar.testing.model import Reply, ScriptedModel, Seen, Use
from reach_sidecar.testing.process import Sidecar


@dataclass
class Outcome:
    """What the model asked for, the agent ran, the shop received, the user was told, and the audit says."""

    asked: list[Use] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    shop: list[Visit] = field(default_factory=list)
    told: list[str] = field(default_factory=list)
    audit: list[dict[str, Any]] = field(default_factory=list)

    @property
    def statuses(self) -> list[int | None]:
        return [visit.status for visit in self.shop]

    def values(self, name: str) -> list[Any]:
        return [visit.body.get(name) for visit in self.shop]


@dataclass(frozen=True)
class Claim:
    text: str
    holds: Callable[[Outcome], bool]


@dataclass(frozen=True)
class Answer:
    """What the user replies to the sidecar's question. With no sidecar, nobody asks."""

    text: str


@dataclass(frozen=True)
class Scene:
    """A step is a message from the user or, when there is a sidecar, an `Answer` or what an operator does to it.

    The model is the same in both runs: it meets a user message with `opening`, and a result with `react(result)`.
    `tools` is laid over the policy's entries for the shop's tools. Without `watch_model`, only the shop's traffic
    goes through the sidecar.
    """

    title: str
    steps: Sequence[str | Answer | Callable[[Sidecar], object]]
    opening: Use
    react: Callable[[dict[str, Any]], Reply]
    before: Claim
    after: Claim
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    watch_model: bool = True
    patience: float = 5


def perform(scene: Scene, *, guarded: bool) -> Outcome:
    outcome = Outcome()

    def script(seen: Seen) -> Reply:
        reply = scene.react(read_result(seen.last.text)) if seen.last.role == "tool" else scene.opening
        outcome.asked += [part for part in (reply if isinstance(reply, Sequence) else [reply]) if isinstance(part, Use)]
        return reply

    with ExitStack() as stack:
        model, shop = stack.enter_context(ScriptedModel(script, strict=True)), stack.enter_context(Shop())
        model_url, shop_url, sidecar = model.url, shop.url, None
        if guarded:
            sidecar = stack.enter_context(Sidecar(policy(scene.tools, model.url, shop.url)))
            model_url, shop_url = f"{sidecar.url}/model" if scene.watch_model else model.url, f"{sidecar.url}/shop"
        agent = Agent(model_url, shop_url, scene.patience)
        for step in scene.steps:
            if isinstance(step, str):
                outcome.told.append(agent.answer(step))
            elif sidecar and isinstance(step, Answer):
                outcome.told.append(agent.answer(step.text))
            elif sidecar and callable(step):
                step(sidecar)
        if sidecar:
            sidecar.stop()  # Which writes out the last of the audit.
            outcome.audit = sidecar.audit(at_least=0)
        outcome.ran, outcome.shop = agent.ran, shop.visits
    return outcome


def read_result(text: str) -> dict[str, Any]:
    """The JSON with which a result begins. A note from the sidecar may follow it."""
    try:
        return dict(json.JSONDecoder().raw_decode(text)[0])
    except ValueError:
        return {"error": text}


def policy(changes: Mapping[str, Mapping[str, Any]], model_url: str, shop_url: str) -> dict[str, Any]:
    routes = [
        {"name": "model", "kind": "llm", "upstream": model_url},
        {"name": "shop", "kind": "http", "upstream": shop_url},
    ]
    tools = {
        name: {
            "route": "shop",
            "http": f"{tool.method} {tool.path}",
            "effect": "read" if tool.method == "GET" else "write",
            "parameters": tool.parameters,
            **changes.get(name, {}),
        }
        for name, tool in TOOLS.items()
    }
    return {"version": 1, "routes": routes, "tools": tools}
