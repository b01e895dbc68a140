"""python -m benchmarks.contenders NAME FOLDER PORT: time each order that appears in the folder."""

import gc
import importlib
import itertools
import json
import os
import resource
import sys
import time
from pathlib import Path

import torch

MODULES = {"hvdtrain": "ours", "exact": "ours", "ddp": "ddp", "tuned_ddp": "ddp", "ceiling": "ddp"}
MODULES |= {
    "ddp_powersgd": "ddp",
    "lockstep": "ddp",
    "optimizer": "ours",
    "weights": "ours",
    "zero": "with_sharding",
    "fsdp2": "with_sharding",
}


def main(name: str, orders: str, port: str) -> None:
    # What torchrun would set.
    for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ[key] = os.environ[f"OMPI_COMM_WORLD_{key.replace('WORLD_', '')}"]
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // int(os.environ["LOCAL_WORLD_SIZE"]))
    os.environ["MASTER_PORT"] = port
    contender = importlib.import_module(f".{MODULES.get(name, f'with_{name}')}", __package__)
    seconds = 0.0
    for turn in itertools.count():
        gc.collect()
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_initialized():
            memory = torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
        os.write(1, f"turn {turn}: {seconds} {memory}\n".encode())
        while not (order := Path(orders, str(turn + 1))).exists():
            time.sleep(0.2)
        if not (overrides := json.loads(order.read_text())):
            break
        seconds = contender.seconds_a_step(overrides, name)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
