"""Keeps the last good policy in force while its file changes."""

import asyncio
import logging
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.compiled import Policy
from reach_sidecar.policy.load import load, read_file
from reach_sidecar.policy.source import PolicyError
from reach_sidecar.secrets import variables_in

log = logging.getLogger("reach")
POLL_SECONDS = 0.25


class PolicyFile:
    def __init__(self, path: Path, catalogue: Catalogue) -> None:
        self._path, self._catalogue = path, catalogue
        self._stamp = self._look()
        self._data: bytes | None = read_file(path)
        self.current = self._load(self._data)
        self.secret_variables = variables_in(self._data.decode(errors="replace"))

    def _load(self, data: bytes) -> Policy:
        policy = load(data, self._path, self._catalogue)
        for warning in policy.warnings:
            log.warning("%s:%d: %s", self._path, warning.line, warning.message)
        return policy

    def _look(self) -> tuple[int, ...]:
        # Polling follows symlinks, so it sees a ConfigMap's swap, and it works on every kind of mount.
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    async def watch(self, metrics: CollectorRegistry) -> None:
        reloads = Counter("reach_policy_reloads", "Changes to the policy file.", ["outcome"], registry=metrics)
        accepted, rejected = reloads.labels("accepted"), reloads.labels("rejected")
        stale = Gauge("reach_policy_stale", "1 while the file is rejected and an older policy runs.", registry=metrics)
        seen = self._stamp
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, self._look()
            # A file that is still being written may be a valid policy with half its guards missing.
            if seen == self._stamp or seen != before:
                continue
            self._stamp = seen
            try:
                if await asyncio.to_thread(self._reload):
                    accepted.inc()
                    stale.set(0)
                    log.info("policy reloaded from %s", self._path)
            except Exception as error:
                rejected.inc()
                stale.set(1)
                crash = None if isinstance(error, PolicyError) else error
                log.error("policy rejected, the last good one stays in force:\n%s", error, exc_info=crash)

    def _reload(self) -> bool:
        before, self._data = self._data, None
        data = read_file(self._path)
        if data != before:
            self.current = self._load(data)
        self._data = data
        return data != before
