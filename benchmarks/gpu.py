"""python -m benchmarks.gpu: a short run beside DDP on this host's GPUs. It needs no data."""

import tempfile
from pathlib import Path

import torch

from benchmarks.measure import Bench
from benchmarks.peers import compare
from hvdtrain.selftest.workloads import missing_packages


def main() -> None:
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    print(f"On {', '.join(gpus) or 'the CPU, with tiny microbatches'}; torch {torch.__version__}")
    names = [name for name in ("imagenet_resnet50", "gnmt") if not missing_packages(name)]
    with tempfile.TemporaryDirectory(prefix="hvdtrain-bench-") as scratch:
        bench = Bench(Path(scratch), 2, ["hvdtrain", "ddp"], on_gpus=bool(gpus))
        steps = dict.fromkeys(names, 30 if gpus else 2)
        compare(bench, steps, bench.contenders, ranks=max(1, len(gpus)))


main()
