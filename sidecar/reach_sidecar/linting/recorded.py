"""The tools that a recording shows, each once."""

from collections import Counter
from pathlib import Path

from reach_sidecar import jsontext, recordings
from reach_sidecar.linting.remarks import Remark, Spot
from reach_sidecar.linting.rules import found
from reach_sidecar.linting.tools import Described, crowding
from reach_sidecar.policy.compiled import Policy, is_glob
from reach_sidecar.turns import ToolSpec

MOST_KEPT = 100_000


class Recorded:
    """Raises `RecordingError`."""

    def __init__(self, path: Path, policy: Policy, file: str) -> None:
        self._policy, self._file = policy, file
        self._tools: dict[str, Described] = {}
        # What is wrong with a list as a whole, once for each route or name.
        self._remarks: dict[tuple[str, str], Remark] = {}
        servers = set()
        for number, entry in recordings.numbered(path):
            if isinstance(entry, recordings.Route) and entry.kind == "mcp":
                servers.add(entry.name)
            elif isinstance(entry, recordings.Tools):
                self._add(entry, Spot(str(path), number), entry.route in servers)
            if len(self._tools) + len(servers) > MOST_KEPT:
                raise recordings.RecordingError(f"{path}: it has over {MOST_KEPT:,} different tools; lint a part of it")
        if not self._tools:
            raise recordings.RecordingError(f"{path}: it shows no tools; record a model's route or an MCP server's")

    @property
    def tools(self) -> list[Described]:
        return list(self._tools.values())

    @property
    def remarks(self) -> list[Remark]:
        return list(self._remarks.values())

    def _add(self, listed: recordings.Tools, spot: Spot, by_server: bool) -> None:
        # A provider's built-in tool is not the agent's to word.
        own = [tool for tool in listed.tools if tool.plain or tool.description or tool.parameters]
        remarks = list(crowding(len(own), spot, f"route {listed.route}"))
        for (_, name), count in Counter((tool.namespace, tool.name) for tool in own).items():
            if count > 1:
                remarks.append(Remark(spot, name, found("duplicate-name", other=name, place=spot)))
        for remark in remarks:
            self._remarks.setdefault((remark.finding.rule, remark.name), remark)
        for offered in own:
            tool = self._described(offered, spot, listed.route if by_server else None)
            self._tools.setdefault(jsontext.digest(tool.name, offered.description, offered.parameters), tool)

    def _described(self, offered: ToolSpec, spot: Spot, server: str | None) -> Described:
        route = self._policy.routes.get(server or "")
        entry = (route.mcp_tools if route else self._policy.names).get(offered.name)
        # The policy may know a server's tool by another name, which is the model's.
        name = entry.tool.name if entry and not is_glob(entry.tool.name) else offered.name
        return Described(name, spot, self._file, entry, offered)
