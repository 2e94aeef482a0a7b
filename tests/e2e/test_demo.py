import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

from reach_sidecar import demo
from reach_sidecar.demo import drill
from reach_sidecar.demo.scenes import SCENES


def test_every_scene_comes_out_as_claimed_and_fits_80_columns(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "reach_sidecar", "demo"],
        cwd=tmp_path,
        env={**os.environ, "COLUMNS": "80", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )

    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert all(scene.title in done.stdout for scene in SCENES)
    assert drill.TITLE in done.stdout
    assert "The model is scripted" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "…" not in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_demo_fails_when_the_sidecar_does_not_do_what_a_scene_claims(monkeypatch, capsys):
    scene = SCENES[0]
    unguarded = replace(scene, tools={scene.opening.tool: {"plugins": {"validate": False}}})
    monkeypatch.setattr(demo, "SCENES", [unguarded])
    flooded = drill.Tally(Counter(dict.fromkeys(drill.SUBJECTS, 4)), {}, 0, set())
    monkeypatch.setattr(drill, "compare", lambda: (flooded, flooded))

    assert demo.run() == 1
    shown = capsys.readouterr().out
    assert shown.count("DID NOT HAPPEN") == 2
    assert "Not as claimed: scene 1, 2." in shown
