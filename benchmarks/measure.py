"""Run a contender and read its time per step."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_UP_STEPS = 10


def run(command: list[object]) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, "PATH": path},
        cwd=Path(__file__).parents[1],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def step_seconds(times: list[float]) -> float:
    """Return the mean time of a step, given when each ended."""
    return (times[-1] - times[WARM_UP_STEPS]) / (len(times) - 1 - WARM_UP_STEPS)


def time_script(module: str, *arguments: object) -> float:
    output = run(["horovodrun", "-np", 2, sys.executable, "-m", module, *arguments])
    return step_seconds(json.loads(output.split("times", 1)[1].splitlines()[0]))


def time_hvdtrain(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", "log.every_steps=1", "data.val=null", *overrides]
        run(["horovodrun", "-np", 2, sys.executable, "-m", "hvdtrain", *settings])
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return step_seconds([json.loads(line)["time"] for line in lines])


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
