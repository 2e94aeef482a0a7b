"""The policies that scripts are played under."""

from importlib.metadata import entry_points

from .workloads import TOOLS

SECRET = "sk-upstream-fedcba9876543210"
ENV = {"BENCH_SECRET": SECRET}
_KINDS = {"model": "llm", "api": "http", "mcp": "mcp"}
_WEATHER = TOOLS["get_weather"]
_TICKET = {
    "type": "object",
    "required": ["title"],
    "properties": {
        "title": {"type": "string"},
        "priority": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": ["string", "object"]}},
    },
}
_TOOLS = {
    "get_weather": _WEATHER | {"description": "The weather in a city."},
    "create_ticket": {"route": "api", "http": "POST /v1/tickets", "parameters": _TICKET},
    "forecast": {"route": "mcp", "effect": "read", "parameters": _WEATHER["parameters"]},
    "create_issue": {"route": "mcp", "effect": "write", "parameters": _TICKET},
}


def default(urls, **settings):
    """`settings` go on each route."""
    routes = [{"name": name, "kind": _KINDS[name], "upstream": url, **settings} for name, url in urls.items()]
    return {"version": 1, "routes": routes, "tools": dict(_TOOLS)}


def all_off(urls):
    """A plugin with a `key` is turned on by that key on a tool, and so has nothing to turn off."""
    plugins = {each.name: each.load() for each in entry_points(group="reach")}
    optional = [name for name, each in plugins.items() if not (getattr(each, "default", False) or hasattr(each, "key"))]
    return default(urls) | {"plugins": dict.fromkeys(optional, False)}


def all_on(urls):
    """Every plugin that acts on an agent's own traffic, with limits that the load stays within."""
    everywhere = {
        "credentials": {"headers": {"Authorization": "Bearer ${env:BENCH_SECRET}"}},
        "ratelimit": {"quota": "1000000/s", "concurrency": 1000},
    }
    policy = default(urls, plugins=everywhere)
    policy["routes"][0]["plugins"] = everywhere | {"router": {"keep": 2}, "trim": True, "pairing": True}
    policy["plugins"] = {
        "scopes": {"actors": {"bench": ["tool_*", "create_*"]}},
        "confirm": {"when": "has(args.city) && args.city == 'Atlantis'", "max_items": None},
        "budget": {"stop_at": 25, "max_tokens": 10**7, "prices": {"*": {"input": 1.25, "output": 10}}},
        "outcomes": {"tasks": {"weather": {"started_by": ["get_weather"], "completed_by": ["create_ticket"]}}},
    }
    policy["tools"]["get_weather"] = _TOOLS["get_weather"] | {"plugins": {"cache": True}}
    policy["tools"]["get_tides"] = _WEATHER | {
        "http": "GET /v1/tides",
        "description": "High and low water at a port.",
        "offer": True,
        "plugins": {"ratelimit": {"quota": "2/h", "wait": "1ms"}},
    }
    return policy


def observed(urls, recording, collector):
    policy = all_on(urls)
    policy["plugins"] |= {"record": {"file": str(recording), "max_mb": 4096}, "otel": {"endpoint": collector}}
    return policy
