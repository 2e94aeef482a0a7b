"""A model's calls of the tools that the sidecar offered it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from reach_sidecar.calls import Call
from reach_sidecar.chain import Chain
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.execution import Execution
from reach_sidecar.gateway.judging import Judged
from reach_sidecar.gateway.own_calls import OwnCall, explained
from reach_sidecar.messages import Result
from reach_sidecar.turns import OfferTool

# What the model reads, and whether the call failed.
Told = tuple[str, bool]
MAX_PARALLEL = 16


async def serve(visit: Visit, items: Sequence[Judged], offers: Mapping[str, OfferTool]) -> list[Told]:
    """Carry out judged calls, and return their results in the order of the calls."""
    told: dict[int, Told] = {}
    for batch in batches([offers[str(item.call.name)] for item in items]):
        told |= zip(batch, await asyncio.gather(*(_serve(visit, items[at]) for at in batch)), strict=True)
    return [told[at] for at in range(len(items))]


def batches(calls: Sequence[OfferTool]) -> list[list[int]]:
    """The order to run calls in. Each batch runs side by side."""
    waiting, found = dict(enumerate(calls)), []
    while waiting:
        names = {offer.tool.name for offer in waiting.values()}
        ready = [at for at, offer in waiting.items() if names.isdisjoint(offer.after)] or [*waiting]
        together = next((n for n, at in enumerate(ready) if not waiting[at].parallel), len(ready))
        found.append(ready[: min(together, MAX_PARALLEL) or 1])
        for at in found[-1]:
            del waiting[at]
    return found


async def _serve(visit: Visit, item: Judged) -> Told:
    proposed, policy, name = item.call, visit.policy, str(item.call.name)
    if proposed.is_lookup or not (home := policy.home_of(name)):
        call, results = msgspec.structs.replace(proposed, stage="executing"), []

        async def keep(result: Result) -> None:
            results.append(result)

        await Execution(visit.parts, item.place, call, policy.wording).run(keep, judged=True)
        [result] = results
    else:
        own = OwnCall(visit.parts, policy, home, name, proposed.arguments, proposed.caller)
        call = own.call
        call.served, call.turn, call.link, call.linking = True, proposed.turn, proposed.link, "model call"
        proposed.receipt.settle(True)
        chains = (place.chain(visit.parts.services) for place in (home, item.place))
        result = explained(call, await _for_model(call, await own.result(), *chains))
    if result.refusal:
        return policy.wording.for_model(result.refusal, call.id), True
    return result.body.decode(errors="replace") or f"Done (HTTP {result.status}).", result.failed


async def _for_model(call: Call, result: Result, at_home: Chain, at_model: Chain) -> Result:
    """The model's route has a say in what the model reads, as it has for the results of the agent's own tools."""
    if not (refusal := result.refusal):
        return await at_model.edit_result(call, result, but=[step.plugin for step in at_home.result_editors])
    if refusal.data is None or result.plugin or refusal.code == "pending_confirm":
        return result
    # The tool's own account of its failure, such as a workflow's, which holds what its steps returned.
    data = await at_model.edit_result(call, replace(Result.of(refusal.data), failed=True))
    return data if data.refusal else replace(result, refusal=msgspec.structs.replace(refusal, data=data.value()))
