"""`reach report` on a million lines, made from a real sidecar's: `python -m tests.benchmarks.report`."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import count, islice
from pathlib import Path

from tests.support import audited
from tests.support.doors import doors_for

LINES = 1_000_000
SECONDS, MIB = 15, 200
# For each mix: the events that it keeps, and the field that has a new value on each line besides the ids.
MIXES = {
    "an agent's traffic": (None, None),
    "a million sessions": ("turn", "session_id"),
    "a million invented tools": ("call", "tool_name"),
    "a million tools with results": ("result", "tool_name"),
    "a million verdicts": ("verdict", "tool_name"),
    "a million tasks": ("outcome", "session_id"),
    "traffic, all sessions distinct": (None, "session_id"),
    "traffic, all tools distinct": (None, "tool_name"),
}


def lines(sample, event, distinct):
    """The sample again and again, each time with new ids. `@@` stands for the number of the copy."""
    kept = [line for line in sample if event in (None, line["event"])]
    kept = [line | ({distinct: f"name-{at}-@@"} if distinct else {}) for at, line in enumerate(kept)]
    texts = [json.dumps(line, separators=(",", ":")) + "\n" for line in kept]
    texts = [re.sub(r'"([0-9a-f]{8,24})[0-9a-f]{8}"', r'"\1@@"', text) for text in texts]
    return (text.replace("@@", f"{copy:08x}") for copy in count() for text in texts)


def measure(file, *flags):
    command, started = [sys.executable, "-m", "reach_sidecar", "report", file, "--json", *flags], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        found = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    assert (found["lines"], found["skipped"]) == (LINES, 1)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    with doors_for(audited.policy) as doors:
        audited.afternoon(doors)
        sample = doors.sidecar.audit()
    within = True
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "audit.jsonl"
        for name, mix in MIXES.items():
            with file.open("w") as out:
                out.writelines(islice(made := lines(sample, *mix), LINES))
                out.write(next(made)[:100])
            wall, cpu, mib = measure(file, "--split", sample[len(sample) // 2]["time"])
            size = file.stat().st_size >> 20
            print(f"{name:32}{size:5} MiB read {wall:6.1f} s {cpu:6.1f} s of CPU {mib:5.0f} MiB", flush=True)
            within &= cpu < SECONDS and mib < MIB
    return not within


if __name__ == "__main__":
    sys.exit(main())
