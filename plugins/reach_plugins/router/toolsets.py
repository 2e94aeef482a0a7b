"""What is worked out once for an agent's tools under one policy."""

import asyncio
from functools import partial

from reach_plugins.router.index import Index, document
from reach_plugins.router.rules import Matcher
from reach_plugins.router.settings import Routing
from reach_sidecar.api import Lru, Route, ToolSpec, Turn, jsontext

# Counted in the tools' own JSON. An index takes several times that.
CACHE_BYTES = 4 << 20
# What a tool's entry has besides its own three values, as Chat Completions writes it.
ENTRY_BYTES = 65


def size_of(tool: ToolSpec) -> int:
    return len(jsontext.dumps([tool.name, tool.description, tool.parameters])) + ENTRY_BYTES


class Toolset:
    def __init__(self, turn: Turn) -> None:
        # Holding the tools keeps their `id`, by which the cache finds this, from being used again.
        self.tools = turn.tools
        self.sizes = {name: size_of(tool) for name, tool in turn.tools.items()}
        self.bytes = sum(self.sizes.values())
        # The settings of each tool that the router is on for and may move.
        self.settings: dict[str, Routing] = {}
        self.descriptions: dict[str, str] = {}
        self.matchers: list[Matcher] = []
        documents = {}
        for name, tool in turn.tools.items():
            own, declared = turn.settings_for(name, Routing), turn.declared(name)
            self.descriptions[name] = description = (declared and declared.description) or tool.description
            hints = (*own.keywords, *own.examples) if own else ()
            documents[name] = document(ToolSpec(name, description, tool.parameters), hints)
            if own and tool.plain:
                self.settings[name] = own
                if declared and declared.effect == "read":
                    self.matchers += [Matcher(tool, rule) for rule in own.rules]
        self.index = Index(documents)


class Toolsets:
    """A reload makes new routes, so what the old policy said is never found again."""

    def __init__(self) -> None:
        self._ready: Lru[tuple[Route, int], Toolset] = Lru(CACHE_BYTES)
        self._building: dict[tuple[Route, int], asyncio.Future[Toolset]] = {}

    async def of(self, turn: Turn) -> Toolset:
        key = turn.route, id(turn.tools)
        if toolset := self._ready.get(key):
            return toolset
        if key not in self._building:
            self._building[key] = asyncio.ensure_future(asyncio.to_thread(Toolset, turn))
            self._building[key].add_done_callback(partial(self._built, key))
        # Other requests may be waiting for it when this one's client leaves.
        return await asyncio.shield(self._building[key])

    def _built(self, key: tuple[Route, int], work: asyncio.Future[Toolset]) -> None:
        del self._building[key]
        if not work.cancelled() and not work.exception():
            self._ready.put(key, work.result(), min(work.result().bytes + 4096, CACHE_BYTES))
