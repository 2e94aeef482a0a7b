"""`reach demo`: an agent, a scripted model and a toy shop, first on their own and then with a real sidecar between."""

from rich.console import Console

from reach_sidecar.demo import report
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
    console.print(report.closing(len(SCENES), failed))
    return 1 if failed else 0
