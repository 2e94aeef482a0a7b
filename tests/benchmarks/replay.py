"""How long `reach replay` takes over 120 recorded conversations: python -m tests.benchmarks.replay"""

import resource
import tempfile
import time
from pathlib import Path

from tests.support.replaying import reach_replay, record_trajectories

LIMIT_SECONDS = 10


def timed(label, *args):
    def cpu():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, used = time.perf_counter(), cpu()
    done = reach_replay(*args)
    seconds = time.perf_counter() - started
    assert done.returncode == 0, done.stdout + done.stderr
    print(f"{label:<22}{seconds:5.1f} s, {cpu() - used:4.1f} s of CPU   {done.stdout.strip()}")
    return seconds


def main():
    with tempfile.TemporaryDirectory() as name:
        recording, policy, _ = record_trajectories(Path(name))
        cases = Path(name, "cases.yaml")
        timed("save a case file", recording, "--save", cases)
        runs = [timed(f"replay {file.name}", file, "--policy", policy) for file in (recording, cases)]
        print(f"recording: {recording.stat().st_size / 1e6:.1f} MB, case file: {cases.stat().st_size / 1e6:.1f} MB")
    raise SystemExit(f"over the limit of {LIMIT_SECONDS} s" if max(runs) > LIMIT_SECONDS else 0)


if __name__ == "__main__":
    main()
