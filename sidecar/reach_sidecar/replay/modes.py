"""What a policy enforces, and what it has only in shadow."""

from reach_sidecar.calls import Call
from reach_sidecar.policy.compiled import Policy
from reach_sidecar.replay.stage import DECIDING

MOST_NAMED = 8


def enforced(policy: Policy, call: Call) -> set[str]:
    """The plugins that are, for this call."""
    places = policy.routes.get(call.route.name, policy.elsewhere).places.values()
    bindings = (binding for place in places if place.tool is call.tool for binding in place.bindings)
    return {binding.plugin.name for binding in bindings if binding.settings.mode == "enforce"}


def shadow_warning(policy: Policy) -> str | None:
    found: dict[str, None] = {}
    for name, route in policy.routes.items():
        for place in route.places.values():
            if not place.shadow:
                deciding = (binding for binding in place.bindings if not DECIDING.isdisjoint(binding.plugin.hooks))
                found |= {f"plugin {each.plugin.name}": None for each in deciding if each.settings.mode == "shadow"}
            elif place.tool and not route.places[None].shadow:
                found[f"tool {place.tool.name}"] = None
            else:
                found[f"route {name}"] = None
    if not found:
        return None
    more = f" and {len(found) - MOST_NAMED} more" if len(found) > MOST_NAMED else ""
    return (
        f"the policy has {', '.join(list(found)[:MOST_NAMED])}{more} in shadow mode. What is in shadow stops and mends "
        "nothing, so a pass says nothing of it. To test it, replay against a copy that enforces it."
    )
