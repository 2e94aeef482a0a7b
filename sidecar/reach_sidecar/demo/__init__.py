"""`reach demo`: an agent, a scripted model and a toy shop, first on their own and then with a real sidecar between."""

from rich.console import Console

from reach_sidecar.demo import drill, report
from reach_sidecar.demo.scenes import SCENES
from reach_sidecar.demo.stage import perform


def run() -> int:
    """Play every scene and show what happened. Return 1 if one did not come out as it claims, else 0."""
    console = Console(highlight=False)
    console.width = min(console.width, 110)
    console.print(report.opening())
    failed = []
    for number, scene in enumerate(SCENES, 1):
        before, after = perform(scene, guarded=False), perform(scene, guarded=True)
        console.print(report.comparison(number, scene, before, after))
        if not (scene.before.holds(before) and scene.after.holds(after)):
            failed.append(number)
    last = len(SCENES) + 1
    console.print(report.drill_heading(last))
    with console.status("Running both at once, in real time: about 15 s"):
        alone, guarded = drill.compare()
    console.print(report.drill_counts(alone, guarded))
    if not (alone.is_flooded and guarded.is_exact):
        failed.append(last)
    console.print(report.closing(last, failed))
    return 1 if failed else 0
