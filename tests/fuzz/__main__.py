"""Runs each target under atheris, one at a time, and exits 1 if any of them finds something."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz import TARGETS, target

HANG_SECONDS = 10


def fuzz(name, folder, seconds):
    """Never returns: libFuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["reach_sidecar", "reach_plugins"]):
        module = target(name)
    (corpus := folder / name).mkdir(parents=True, exist_ok=True)
    for at, seed in enumerate(module.SEEDS):
        (corpus / f"seed-{at}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in module.WORDS)
    (dictionary := folder / f"{name}.dict").write_text("".join(f'"{word}"\n' for word in words))
    flags = {"dict": dictionary, "max_total_time": seconds, "timeout": HANG_SECONDS, "print_final_stats": 1}
    flags["artifact_prefix"] = folder / f"{name}-"
    atheris.Setup([name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())], module.check)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    default = Path(tempfile.gettempdir(), "reach-fuzz")
    parser.add_argument("--folder", type=Path, default=default, help="keeps the corpus and the findings")
    parser.add_argument("--here", action="store_true", help="run one target in this process, with libFuzzer's output")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is called {unknown.pop()}; use one of: {', '.join(TARGETS)}")
    found = False
    for name in options.targets or TARGETS:
        if options.here:
            fuzz(name, options.folder, options.seconds)
        command = [sys.executable, "-m", "tests.fuzz", name, "--here", f"--seconds={options.seconds}"]
        run = subprocess.run([*command, f"--folder={options.folder}"], capture_output=True, text=True, errors="replace")
        count = re.search(r"number_of_executed_units: (\d+)", run.stderr)
        print(f"{name:<10}{int(count[1]) if count else 0:>12,} executions", flush=True)
        if run.returncode:
            found = True
            print(run.stdout[-3000:], *(re.findall(r"Test unit written to .*", run.stderr) or [run.stderr[-3000:]]))
    return found


sys.exit(main())
