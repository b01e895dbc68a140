"""python -m benchmarks.gpu [RECIPE...]: full-size recipes beside DDP on this host's GPUs.

It needs no data.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import Bench
from benchmarks.peers import compare
from benchmarks.workloads import overrides
from hvdtrain.selftest.workloads import missing_packages

# Some seconds of each.
STEPS = {"imagenet_resnet50": 200, "gnmt": 60, "librispeech_grapheme": 20, "librispeech_mmi": 60}


def gpu_use(bench: Bench, name: str, ranks: int) -> str:
    """Return the median of NVML's readings in a job's second half."""
    run = bench.train(*overrides(name, bench.folder, 2 * STEPS[name]), ranks=ranks)
    readings = [x["speed"]["gpu_use"] for x in run.lines if "gpu_use" in x.get("speed", {})]
    if not readings:
        return "unknown, since NVML gives no reading"
    return f"{statistics.median(readings[len(readings) // 2 :]):.0%}"


def main() -> None:
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    print(f"On {', '.join(gpus) or 'the CPU, with tiny microbatches'}; torch {torch.__version__}")
    names = [name for name in sys.argv[1:] or STEPS if not missing_packages(name)]
    with tempfile.TemporaryDirectory(prefix="hvdtrain-bench-") as scratch:
        bench = Bench(Path(scratch), 3, ["hvdtrain", "ddp"], on_gpus=bool(gpus))
        steps = {name: STEPS[name] if gpus else 2 for name in names}
        compare(bench, steps, bench.contenders, ranks=max(1, len(gpus)))
        for name in names if gpus else ():
            print(f"GPU use of {name}: {gpu_use(bench, name, len(gpus))}", flush=True)


if __name__ == "__main__":
    main()
