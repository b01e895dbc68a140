"""python -m benchmarks.contenders NAME ORDER: time each job of a JSON file, as one rank."""

import gc
import importlib
import json
import os
import resource
import sys
from pathlib import Path

import torch

MODULES = {"hvdtrain": "ours", "exact": "ours", "tuned_ddp": "ddp", "ceiling": "ddp"}
MODULES |= {name: f"with_{name}" for name in ("horovod", "lightning", "accelerate")}


def main(name: str, order: str) -> None:
    settings = json.loads(Path(order).read_text())
    # What torchrun would set.
    for theirs, mpis in (
        ("RANK", "RANK"),
        ("WORLD_SIZE", "SIZE"),
        ("LOCAL_RANK", "LOCAL_RANK"),
        ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
    ):
        os.environ[theirs] = os.environ[f"OMPI_COMM_WORLD_{mpis}"]
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // int(os.environ["LOCAL_WORLD_SIZE"]))
    os.environ["MASTER_PORT"] = str(settings["port"])
    contender = importlib.import_module(f"benchmarks.contenders.{MODULES.get(name, name)}")
    for workload, overrides in settings["jobs"].items():
        seconds = contender.seconds_a_step(overrides, name)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_initialized():
            memory = torch.cuda.max_memory_allocated()
        sys.stdout.write(f"timed {workload} {seconds} {memory}\n")
        gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
