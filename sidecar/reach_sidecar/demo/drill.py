"""The incident drill: a ticket API turns slow, everything retries, and the tickets are counted where they land."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from reach_sidecar.demo.agent import Agent
from reach_sidecar.demo.shop import TICKET_SECONDS, Shop
from reach_sidecar.demo.stage import policy, read_result
from reach_sidecar.testing.model import Reply, Say, ScriptedModel, Seen, Use
from reach_sidecar.testing.process import Sidecar, eventually

SUBJECTS = [f"Parcel {number} has not arrived." for number in range(1, 121)]
CONCURRENCY = 50
SLA = "500ms"
PATIENCE = 1
MODEL_TRIES = 2
FAILED = "Sorry, I could not open a ticket."

TITLE = "An incident: a slow API, and everything retries"
STORY = (
    f"A ticket API that promises {SLA} now takes {TICKET_SECONDS} s, and commits after its caller has gone. "
    f"The agent's HTTP client tries again after {PATIENCE} s; when it gives up, the model asks again. "
    f"{len(SUBJECTS)} users want one ticket each, {CONCURRENCY} at a time."
)


@dataclass(frozen=True)
class Tally:
    """`tickets` and `told` are by subject. `headers` has the name of each header that reached the ticket API."""

    tickets: Counter[str]
    told: dict[str, str]
    model_calls: int
    headers: set[str]

    @property
    def duplicates(self) -> int:
        return self.tickets.total() - len(self.tickets)

    @property
    def lost(self) -> int:
        return len(set(SUBJECTS) - self.tickets.keys())

    @property
    def confirmed(self) -> int:
        return sum(answer == _confirmation(subject) for subject, answer in self.told.items())

    @property
    def is_flooded(self) -> bool:
        return self.duplicates >= len(SUBJECTS)

    @property
    def is_exact(self) -> bool:
        return not self.duplicates and not self.lost


def compare() -> tuple[Tally, Tally]:
    """Without the sidecar and with it. Both mostly wait, so they run at once."""
    with ThreadPoolExecutor() as pool:
        alone, guarded = pool.map(_perform, (False, True))
    return alone, guarded


def _confirmation(subject: str) -> str:
    return f"Your ticket is open: {subject}"


def _script(seen: Seen) -> Reply:
    results = [read_result(message.text) for message in seen.messages if message.role == "tool"]
    if results and "opened" in results[-1]:
        return Say(_confirmation(results[-1]["opened"]))
    return Use("open_ticket", {"subject": seen.messages[0].text}) if len(results) < MODEL_TRIES else Say(FAILED)


def _perform(guarded: bool) -> Tally:
    with ExitStack() as stack:
        model, shop = stack.enter_context(ScriptedModel(_script)), stack.enter_context(Shop())
        model_url, shop_url = model.url, shop.url
        if guarded:
            sidecar = stack.enter_context(Sidecar(policy({"open_ticket": {"sla": SLA}}, model.url, shop.url)))
            model_url, shop_url = f"{sidecar.url}/model", f"{sidecar.url}/shop"
        agents = [Agent(model_url, shop_url, PATIENCE) for _ in SUBJECTS]
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            told = dict(zip(SUBJECTS, pool.map(Agent.answer, agents, SUBJECTS), strict=True))
        eventually(lambda: all(visit.status for visit in shop.visits))
        return Tally(
            Counter(visit.body["subject"] for visit in shop.visits if visit.status == 201),
            told,
            sum(len(agent.ran) for agent in agents),
            {name.lower() for request in shop.requests for name in request.headers},
        )
