"""A real `reach run` process on free loopback ports."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml

T = TypeVar("T")
_READY = re.compile(r"ready: traffic on (\S+), admin on (\S+)")


def eventually(probe: Callable[[], T], seconds: float = 10.0) -> T:
    """Poll until `probe` gives something true and return it; at the deadline, return its last answer."""
    deadline = time.monotonic() + seconds
    while not (answer := probe()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return answer


class Sidecar:
    """Use as a context manager. `policy` is YAML text, a mapping, or None for no policy.

    Give `folder` to keep the state after the process ends, or to share it with the next one.
    """

    def __init__(
        self,
        policy: str | Mapping[str, Any] | None,
        *,
        folder: Path | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._temporary = folder is None
        self.folder = folder or Path(tempfile.mkdtemp(prefix="reach-"))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.policy_file = self.folder / "policy.yaml"
        self.audit_file = self.folder / "audit.jsonl"
        self.state = self.folder / "state"
        self.ca_file = self.state / "ca.crt"
        self.url = self.admin_url = "http://127.0.0.1:0"
        self._args = ["--state", str(self.state), "--audit", str(self.audit_file), *args]
        self._env = {**os.environ, "REACH_GRACE": "0", **(env or {})}
        if policy is not None:
            self.write_policy(policy)
            self._args += ["--policy", str(self.policy_file)]

    def start(self) -> Self:
        """Start the process and wait until it is ready. After a stop, it comes back on the same ports."""
        ports = ["--listen", self.url.removeprefix("http://"), "--admin", self.admin_url.removeprefix("http://")]
        with (self.folder / "log").open("wb") as log:
            command = [sys.executable, "-m", "reach_sidecar", "run", *ports, *self._args]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env)
        eventually(lambda: self.process.poll() is not None or _READY.search(self.log()), 30)
        if not (ready := _READY.search(self.log())):
            self.kill()
            raise RuntimeError(f"the sidecar did not start:\n{self.log()}")
        self.url, self.admin_url = f"http://{ready[1]}", f"http://{ready[2]}"
        return self

    def stop(self) -> int:
        """Send SIGTERM and return the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(10)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        self.process.kill()
        return self.process.wait()

    def write_policy(self, policy: str | Mapping[str, Any]) -> None:
        text = policy if isinstance(policy, str) else yaml.safe_dump(dict(policy), sort_keys=False)
        draft = self.policy_file.with_suffix(".new")
        draft.write_text(text, "utf-8")
        draft.replace(self.policy_file)

    def reload(self, policy: str | Mapping[str, Any]) -> bool:
        """Change the policy file, wait for the sidecar to read it, and say whether it was accepted."""
        seen = len(self.log())
        self.write_policy(policy)
        outcome = eventually(lambda: re.search("policy (reloaded|rejected)", self.log()[seen:]))
        return outcome is not None and outcome[1] == "reloaded"

    def log(self) -> str:
        return (self.folder / "log").read_text("utf-8")

    def audit(self, *, at_least: int = 1, **fields: Any) -> list[dict[str, Any]]:
        """The audit lines that have these field values, waiting up to 3 s for `at_least` of them."""

        def matching() -> list[dict[str, Any]]:
            lines = map(json.loads, self.audit_file.read_bytes().split(b"\n")[:-1])
            return [line for line in lines if fields.items() <= line.items()]

        eventually(lambda: len(matching()) >= at_least, 3)
        return matching()

    def admin(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        """GET a path of the admin port with its token, or POST `body` to it."""
        token = self._env.get("REACH_ADMIN_TOKEN") or (self.state / "admin.token").read_text().strip()
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.admin_url + path, data, {"Authorization": f"Bearer {token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
            return str(reply.read().decode())

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._temporary:
            shutil.rmtree(self.folder)
