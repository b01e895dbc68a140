"""Time hvdtrain beside its peers, and measure its other speed claims. See docs/performance.md."""

import argparse
import json
import os
import platform
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    images,
    insight,
    joint,
    language,
    links,
    mirroring,
    overheads,
    peers,
    planning,
    resuming,
    sharding,
    speech,
    time_to_score,
)
from benchmarks.measure import Bench
from benchmarks.workloads import unpack
from tests.testbed import why_unavailable

PARTS = {
    "host": peers.on_one_host,
    "deal": peers.uneven_ranks,
    "memory": peers.memory,
    "shard": sharding.speed,
    "shard_memory": sharding.memory,
    "joint": joint.speed,
    "joint_memory": joint.memory,
    "engine": overheads.engine,
    "saving": overheads.saving,
    "resume": resuming.main,
    "watchdog": overheads.watchdog,
    "plan": planning.main,
    "chat": language.beside_trl,
    "mixture": language.large_mixture,
    "tokenize": language.tokenizing,
    "images": images.beside_torchvision,
    "mmi": speech.loss_beside_network,
    "launches": speech.launches_a_step,
}
ON_THE_TEST_CLUSTER = {
    "1gbit": lambda bench: links.peers_at(bench, 1000),
    "200mbit": lambda bench: links.peers_at(bench, 200),
    "wire": links.wire,
    "sooner_mlp": time_to_score.fashion_mlp,
    "sooner_gnmt": time_to_score.gnmt_small,
    "powersgd": time_to_score.beside_ddp,
    "mirror": mirroring.main,
    "verdicts": insight.verdicts,
    "forecast": insight.forecast,
}


def main() -> None:
    parts = PARTS | ON_THE_TEST_CLUSTER
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--contenders", nargs="+", choices=peers.CONTENDERS, default=peers.CONTENDERS
    )
    parser.add_argument("--data", type=Path, default=Bench.data)
    parser.add_argument("--output", type=Path, default=Path("bench.json"))
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"the sample data is not at {args.data}; give its folder with --data")
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    machine = {"cores": os.cpu_count(), "gpus": gpus, "torch": torch.__version__}
    results: dict[str, object] = {"machine": {**machine, "platform": platform.platform()}}
    with tempfile.TemporaryDirectory(prefix="hvdtrain-bench-") as scratch:
        os.environ["HVDTRAIN_CACHE"] = f"{scratch}/cache"
        bench = Bench(Path(scratch), args.repeats, args.contenders, data=args.data)
        unpack(args.data, bench.folder)
        for name in args.only:
            if name in ON_THE_TEST_CLUSTER and (reason := why_unavailable()):
                print(f"\n{name} has not run: {reason}.")
                continue
            print(f"\n== {name}", flush=True)
            results[name] = parts[name](bench)
            args.output.write_text(json.dumps(results, indent=1) + "\n")


main()
