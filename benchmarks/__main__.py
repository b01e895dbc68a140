"""Time a ResNet-20 step on 2 ranks, in turn with a stock Horovod script; and overheads."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import overheads, planning
from benchmarks.measure import spread, time_hvdtrain, time_script


def write_images(root: Path, count: int) -> None:
    """Write 32x32 JPEGs in ten class folders. A step's time does not depend on what they show."""
    random = np.random.default_rng(0)
    for number in range(count):
        folder = root / "train" / str(number % 10)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(
            folder / f"{number}.jpg"
        )


def against_stock_horovod(repeats: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        write_images(Path(root), 64 * steps)
        settings = ["experiment=cifar10", f"data.root={root}", f"train.max_steps={steps}"]
        settings += ["cluster.threads=1", "loader.workers=0"]
        pairs = [
            (time_script("benchmarks.stock_horovod", root, steps), time_hvdtrain(*settings))
            for _ in range(repeats)
        ]
    print("ResNet-20, 2 ranks, 32 images each; median (least to most)")
    print(f"  stock Horovod  {spread([1000 * stock for stock, _ in pairs])} ms a step")
    print(f"  hvdtrain       {spread([1000 * ours for _, ours in pairs])} ms a step")
    print(f"  speed-up       {spread([stock / ours for stock, ours in pairs])}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--only", choices=("step", "saving", "watchdog", "plan"))
    args = parser.parse_args()
    parts = {
        "step": lambda: against_stock_horovod(args.repeats, args.steps),
        "saving": overheads.saving,
        "watchdog": overheads.watchdog,
        "plan": planning.main,
    }
    for name in [args.only] if args.only else parts:
        parts[name]()


main()
