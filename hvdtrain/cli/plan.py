"""`hvdtrain plan [OVERRIDES]`: what a config would train, with no cluster."""

import argparse
import functools
import math
from typing import Any

import torch

from hvdtrain.checkpoint.disk_space import most_kept
from hvdtrain.checkpoint.run_folder import ENVIRONMENT, SUMMARY, RunFolder
from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.cli.memory_table import describe_memory, measure_activations, predict_memory
from hvdtrain.cli.startup import open_set
from hvdtrain.config.phases import main_phase
from hvdtrain.config.schema import Config
from hvdtrain.data.plan import EpochPlan
from hvdtrain.distributed.launcher import detect
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.files import to_json
from hvdtrain.launch.remote import local_path
from hvdtrain.monitor.console import Console, showing
from hvdtrain.monitor.forecast import Forecast, Load, bits_per_second
from hvdtrain.task import Task
from hvdtrain.text import byte_size, duration, plural, table
from hvdtrain.training.assignment import busiest_loads
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.layout import Layout
from hvdtrain.training.losses import batch_for_training
from hvdtrain.training.model import checkpoint_bytes, describe_task
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.parallel.bucket import bucket_megabytes, partition, sum_dtype
from hvdtrain.training.parallel.low_rank import factor_elements
from hvdtrain.training.phases import describe_phases, fit_phases

Facts = dict[str, Any]


def main(argv: list[str]) -> int:
    args = _arguments(argv)
    if detect().rank:
        return 0
    with showing(Console(bar=False, to_stderr=True)):
        config = load_config(sources_of(args), args.overrides)
        measured = _measured(args.measured) if args.measured else None
        source = open_set(World(), config, config.data["train"], "data.train", {})
        plan = source.plan(batch_for_training(config), config.seed)
        plan.check_fits(source.where)
        blueprint = Blueprint.of(config, source.metadata(), torch.device("cpu"), lazy=True)
    if measured and config.train.shard != "none":
        raise UsageError("Times are predicted only for train.shard=none. Leave out --measured.")
    if measured and (measured["steady"].get("sync") == "powersgd") != (
        config.sync.method == "powersgd"
    ):
        raise UsageError(
            f"{args.measured} and this config differ in whether they use sync=powersgd, whose "
            f"compression takes time of its own. Measure a run with sync={config.sync.method}; one "
            "rank will do."
        )
    task, slots = blueprint.task, _slots(config)
    per_host = args.ranks_per_host or max(slots, default=1)
    ranks = args.ranks or sum(slots) or 1
    if (per_step := config.batch.microbatches_per_step(ranks)) < ranks:
        raise UsageError(
            f"A global batch of {plural(per_step, 'microbatch')} cannot keep {ranks} ranks at "
            f"work. Set batch.per_step={ranks}, or --ranks {per_step}."
        )
    facts = _shape(config, plan, ranks)
    del facts["load"]
    groups = blueprint.groups(config)
    activations = measure_activations(blueprint, config, source, plan)
    phases = fit_phases(task, config, plan, per_step, facts["steps"])
    layout = Layout(World(), replaced=blueprint.replaced)
    optimizers = [each.optimizer(layout, groups) for each in phases]
    main = phases[main_phase([each.phase for each in phases])]
    facts["lr"] = main.phase.config.optim.lr * main.schedule.peak_factor
    facts["memory"] = predict_memory(task, config, optimizers, activations, ranks, per_host)
    size = checkpoint_bytes(task, optimizers, config)
    kept = most_kept(config.checkpoint, facts["steps"], bool(config.val_nodes()))
    facts |= {"examples": plan.length, "checkpoint_bytes": size, "disk_bytes": size * kept}
    lines = [
        f"For {plural(ranks, 'rank')}, {plan.length:,} examples"
        + f" (a subset of {source.whole.length:,})" * (source is not source.whole),
        describe_task(task, config.train),
        describe_phases(phases),
        f"Steps: {facts['steps']:,}, {facts['steps_per_epoch']:,} in the first epoch",
        f"Padding: {facts['padding']:.1%}",
        f"Balance: ranks are busy for {facts['balance']:.1%} of a step",
        f"Checkpoints: {byte_size(size)} each, {byte_size(size * kept)} for the most that are kept "
        f"({kept})",
        *describe_memory(facts["memory"], config),
    ]
    if measured:
        buckets = functools.cache(functools.partial(_buckets, task, config, measured["on_gpu"]))
        forecast = Forecast(
            config, measured["steady"], buckets, args.link, per_host, measured["on_gpu"]
        )
        counts = sorted({3, ranks, *(2**n for n in range(11))})
        facts["predictions"] = _predictions(forecast, plan, counts)
        lines += _describe_predictions(facts["predictions"], forecast, measured)
    else:
        lines.append(
            "To predict times, add --measured RUN (a short run of this config) and --link."
        )
    print(to_json(facts, indent=2) if args.json else "\n".join(lines) + "\n", end="")
    return 0


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        "plan", "Show what a config would train, its memory, and its time on more ranks."
    )
    parser.add_config()
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="plan for this many ranks (default: all of the cluster's, or 1)",
    )
    parser.add_argument(
        "--measured",
        metavar="RUN",
        help="the folder of a short run of this config, on any number of ranks, to predict times "
        "from",
    )
    parser.add_argument(
        "--link", metavar="SPEED", help="the network's speed between hosts, as in 200Mbit or 10Gbit"
    )
    parser.add_argument(
        "--ranks-per-host",
        type=int,
        metavar="N",
        help="ranks on each host (default: the cluster's, or 1)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.read(argv)
    if bool(args.measured) != bool(args.link):
        parser.error("A prediction needs both --measured and --link")
    if any(count is not None and count < 1 for count in (args.ranks, args.ranks_per_host)):
        parser.error("--ranks and --ranks-per-host must be at least 1")
    args.link = args.link and bits_per_second(args.link)
    return args


def _slots(config: Config) -> list[int]:
    cluster = config.cluster
    if cluster.scheduler == "slurm":
        return [cluster.slurm.ranks_per_node] * cluster.slurm.nodes
    return list(cluster.slots().values())


def _measured(path: str) -> Facts:
    folder = RunFolder.existing(local_path(path))
    summary, placements = folder.read(SUMMARY), folder.read(ENVIRONMENT).get("ranks", [])
    if not (steady := summary.get("timing", {}).get("steady", {})).get("steps"):
        raise UsageError(
            f"{path} has too few timed steps. Run it with train.stop_after=30 or more."
        )
    on_gpu = any(placement["gpu"] for placement in placements)
    return {"name": path, "steady": steady, "noise": summary["noise_scale"], "on_gpu": on_gpu}


def _buckets(task: Task, config: Config, on_gpu: bool, between_hosts: bool) -> list[Load]:
    megabytes = bucket_megabytes(config, task.parameters(), on_gpu, between_hosts)
    rank, loads = config.sync.approximation_rank, []
    for group in partition(task.named_parameters(), megabytes):
        sizes = [
            (sum_dtype(p).itemsize, p.numel(), factor_elements(p, rank)) for p in group.values()
        ]
        loads.append(Load(sum(w * n for w, n, _ in sizes), sum(w * n for w, _, n in sizes)))
    return loads


def _schedule(config: Config, plan: EpochPlan, per_step: int) -> LrSchedule:
    return LrSchedule.of(config, per_step, plan.length, len(plan.epoch(0)))


def _shape(config: Config, plan: EpochPlan, ranks: int) -> Facts:
    epoch, per_step = plan.epoch(0), config.batch.microbatches_per_step(ranks)
    schedule, loads = (
        _schedule(config, plan, per_step),
        busiest_loads(plan.step_costs(per_step), ranks),
    )
    return {
        "ranks": ranks,
        "per_step": per_step,
        "global_batch": schedule.global_batch,
        "unit": schedule.unit,
        "lr": config.optim.lr * schedule.peak_factor,
        "steps": config.train.max_steps or len(loads) * config.train.epochs,
        "steps_per_epoch": len(loads),
        "padding": float(1 - epoch.sizes.sum() / (epoch.costs.sum() or math.nan)),
        "balance": float(epoch.costs.sum() / (loads.sum() * ranks or math.nan)),
        "load": float(loads.mean()),
    }


def _predictions(forecast: Forecast, plan: EpochPlan, counts: list[int]) -> list[Facts]:
    """Efficiency is each rank's speed over a lone rank's."""
    config, microbatch, rows = forecast.config, float(plan.epoch(0).costs.mean()), []
    for ranks in (n for n in counts if n <= config.batch.microbatches_per_step(n)):
        row = _shape(config, plan, ranks)
        step = functools.partial(forecast.step_seconds, ranks, row.pop("load"), microbatch)
        seconds, warm_up = step(), min(config.sync.warmup_steps, row["steps"])
        examples = plan.length / row["steps_per_epoch"]
        row |= {
            "step_seconds": seconds,
            "seconds": seconds * (row["steps"] - warm_up) + step(in_warm_up=True) * warm_up,
            "step_examples": examples,
        }
        rows.append({**row, "examples_per_second": examples / seconds})
    alone = rows[0]["examples_per_second"]
    return [
        {**row, "efficiency": row["examples_per_second"] / row["ranks"] / alone} for row in rows
    ]


def _describe_predictions(rows: list[Facts], forecast: Forecast, measured: Facts) -> list[str]:
    noise = measured["noise"]
    limit = noise["examples"] if noise and not noise["at_least"] else math.inf
    cells = [
        [
            f"{row['ranks']:,}",
            f"{row['global_batch']:,.10g}",
            f"{1000 * row['step_seconds']:,.1f} ms",
            f"{row['efficiency']:.0%}",
            duration(row["seconds"]),
            "*" * (row["step_examples"] > limit),
        ]
        for row in rows
    ]
    lines = [
        f"\nPrediction, not measurement: from {measured['name']}, with {forecast.link / 1e9:g} "
        f"Gbit/s links and {plural(forecast.ranks_per_host, 'rank')} a host, without evaluation.",
        table([["ranks", "global batch", "step", "efficiency", "time to finish", ""], *cells]),
    ]
    if any(row[-1] for row in cells):
        lines.append(
            f"* The global batch is above that run's gradient noise scale ({limit:,.0f} examples), "
            "so the same loss may take more epochs. The scale grows as training goes on."
        )
    if rows[-1]["ranks"] < 1024:
        lines.append(
            f"The global batch is fixed, and has no work for more than {rows[0]['per_step']} ranks."
        )
    return lines
