"""Prints the tables, and exits 1 on a missed target."""

import argparse
import asyncio
import sys

from tests.benchmarks.outcome.agent import HABITS
from tests.benchmarks.outcome.faults import RATES, Faults, Timing
from tests.benchmarks.outcome.run import RECEIVERS, Setup, both_sides, changed, total
from tests.support.needs import DATA
from tests.support.trajectories import conversations

APART = {"tau2_airline_oss": "its framework replays writes", "livemcpbench": "it holds invalid calls"}
COLUMNS = {
    "completed": "tasks completed",
    "failed": "tasks failed",
    "duplicates": "duplicate writes",
    "lost": "lost writes",
    "requests": "downstream requests",
    "turns": "model requests",
}
TIMES_FEWER = 5


def table(title, head, rows):
    lines = [[str(cell) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for label, *cells in lines:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ", flush=True)


def compared(sides, keys):
    without, with_sidecar = map(total, sides)
    return [f"{without[key]} -> {with_sidecar[key]}" for key in keys]


async def without_faults(groups, timing):
    runs = {name: await both_sides(Setup(group, HABITS[1], Faults(0, {}), timing)) for name, group in groups.items()}
    keys = "completed", "lost", "requests"
    table(
        "No faults. Under each receiver: the conversations in which it got any other byte, in headers or body.",
        ["recordings", "tasks", *RECEIVERS, *(COLUMNS[key] for key in keys)],
        [[name, len(sides[0]), *changed(*sides).values(), *compared(sides, keys)] for name, sides in runs.items()],
    )
    for source, why in APART.items():
        print(f"{source} stands apart, since {why}. What the sidecar stops there counts as failed or lost.")
    return {"no change without faults": not any(changed(*runs["ordinary"]).values())}


async def with_faults(recordings, timing, seeds, honours_keys):
    by_seed = []
    for seed in seeds:
        setups = [Setup(recordings, habits, Faults(seed, RATES), timing, honours_keys) for habits in HABITS]
        by_seed.append(await asyncio.gather(*map(both_sides, setups)))
    runs, rows, targets = {}, [], {}
    for habits, seeded in zip(HABITS, zip(*by_seed, strict=True), strict=True):
        sides = runs[habits.name] = [[task for tasks in side for task in tasks] for side in zip(*seeded, strict=True)]
        rows.append([habits.name, *compared(sides, COLUMNS)])
        rows += [[f"  seed {seed}", *compared(each, COLUMNS)] for seed, each in zip(seeds, seeded, strict=True)]
        before, after = map(total, sides)
        ratio = f"{before['failed'] / after['failed']:.1f}" if after["failed"] else "none failed"
        fewer = before["failed"] >= TIMES_FEWER * after["failed"]
        targets[f"{habits.name}: {TIMES_FEWER} times fewer failed tasks ({ratio})"] = fewer
        targets[f"{habits.name}: no duplicate write"] = not after["duplicates"]
    table(f"With faults: {len(recordings)} tasks for each seed.", ["agent", *COLUMNS.values()], rows)
    causes = [
        [fault or "none", f"{RATES[fault]:.1%}" if fault else ""]
        + [compared(sides, [("failed by", fault)])[0] for sides in runs.values()]
        for fault in (*RATES, None)
    ]
    table("Failed calls, by the last fault that each met.", ["fault", "rate", *runs], causes)
    return targets


async def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.outcome")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--sla", type=float, default=Timing.sla, help="the policy's, in seconds")
    parser.add_argument(
        "--keys", action="store_true", help="the downstream honours Idempotency-Key, as the policy says"
    )
    options = parser.parse_args()
    if not (DATA / "trajectories").exists():
        parser.error(f"the recordings are not in {DATA / 'trajectories'}")
    ordinary, timing = [each for each in conversations() if each["source"] not in APART], Timing(sla=options.sla)
    print("The model is replayed from recordings, not live. The downstream is a stand-in, and the faults are seeded.")
    print("A task is completed if each recorded call got its true result and each write was committed exactly once.")
    print("Each pair of figures reads: without the sidecar -> with it.")
    if options.keys:
        print("With --keys, the downstream deduplicates by Idempotency-Key. The agent itself sends none.")
    targets = await without_faults({"ordinary": ordinary} | {name: conversations(name) for name in APART}, timing)
    targets |= await with_faults(ordinary, timing, options.seeds, options.keys)
    table("Targets.", ["target", "result"], [[name, "met" if met else "MISSED"] for name, met in targets.items()])
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
