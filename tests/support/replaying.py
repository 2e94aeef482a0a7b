"""Recorded agent conversations, put through a sidecar that records them."""

import json
import subprocess
import sys

from reach_sidecar.testing import Say, Sidecar, Use
from tests.support import trajectories, wire


def reach_replay(*args, env=None):
    command = [sys.executable, "-m", "reach_sidecar", "replay", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def record_trajectories(folder, count=120):
    """The recording and its policy, and the conversations, taken evenly from those that have a call."""
    everything = [c for c in trajectories.conversations() if any(m.get("tool_calls") for m in c["messages"])]
    chosen, recording = everything[:: len(everything) // count][:count], folder / "recording.jsonl"
    with wire.Upstream() as upstream:
        policy = wire.policy(wire.route("model", "llm", upstream.url), plugins={"record": {"file": str(recording)}})
        # These conversations go on with an invalid call, so the model is not to be asked for another.
        policy["plugins"]["validate"] = {"reasks": 0}
        with Sidecar(policy, folder=folder) as sidecar:
            for conversation in chosen:
                list(trajectories.replay(conversation, f"{sidecar.url}/model", upstream))
    return recording, sidecar.policy_file, chosen


def script_of(suite, change=lambda case, turn, calls: calls):
    """A scripted model's replies for a whole case file, in order, with the calls as `change` leaves them."""
    script = []
    for case_at, case in enumerate(suite["cases"]):
        for turn_at, turn in enumerate(case["turns"]):
            for each in turn["model"]:
                calls = change(case_at, turn_at, each.get("calls", []))
                uses = [Use(call["tool"], call.get("text") or json.dumps(call.get("arguments", {}))) for call in calls]
                script.append(uses or Say(each.get("say", "")))
    return script
