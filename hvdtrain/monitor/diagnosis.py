"""Why a job is as slow as it is, and what to try. Pure logic."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.monitor.timings import Column, Timings
from hvdtrain.text import byte_size, name_ranks, plural

# Shares of the training time from which each cause is named.
_INPUT, _NETWORK, _STRAGGLER, _TAKING_TURNS = 0.25, 0.25, 0.15, 0.35
# From this share on, a job would still wait most of the time for half the bytes.
_BEYOND_HALVING = 0.7
_SLOWER = 1.25
# Waits for a core are read every 2 s, so a shorter span says little.
_CROWDED, _CROWDED_SECONDS = 0.3, 4
_NO_CORES = "Too few CPU cores are free"
_MOST_WORKERS = 16


@dataclass
class Diagnosis:
    """`verdict` is compute, input, network or straggler. `advice` holds the overrides to try."""

    verdict: str
    ranks: list[int]
    text: str
    advice: list[str] = field(default_factory=list)

    def has_the_cause_of(self, other: "Diagnosis") -> bool:
        mine, theirs = ((d.verdict, d.ranks, _NO_CORES in d.text) for d in (self, other))
        return mine == theirs


@dataclass(frozen=True)
class Diagnoser:
    """`placements` is the list of ranks in environment.json."""

    config: Config
    placements: list[dict[str, Any]]
    per_step: int
    needs_equal_weights: bool = False

    def __call__(self, timings: Timings, step: float = math.inf) -> Diagnosis:
        """`step` is the last that `timings` cover."""
        shares = {n: s / timings.training_seconds for n, s in timings.phases().items()}
        compute = shares["compute"]
        usual = np.sort(compute)[(len(compute) - 1) // 2]
        slow = np.flatnonzero((compute > _SLOWER * usual) & (compute - usual >= _STRAGGLER))
        starved = np.flatnonzero(shares["data"] >= _INPUT)
        causes = []
        if len(starved):
            causes.append((shares["data"].max(), self._input(timings, starved.tolist())))
        if len(slow):
            causes.append((compute.max() - usual, self._straggler(timings, slow.tolist())))
        if (share := shares["communication"][0]) >= _NETWORK and len(self.placements) > 1:
            causes.append((share, self._network(timings, share, step)))
        crowding = self._crowding(timings)
        if causes:
            found = max(causes, key=lambda cause: cause[0])[1]
        else:
            found = self._no_single_cause(shares, healthy=not crowding)
        found.text += crowding
        aside = (timings[Column.EVALUATION].mean(), timings[Column.SAVING].mean())
        if max(aside) > timings.seconds / 4 and timings.seconds > 60:
            what, key = ("Evaluation", "eval") if aside[0] > aside[1] else ("Saving", "checkpoint")
            found.text += (
                f" {what} takes {max(aside) / timings.seconds:.0%} of the job; "
                f"raise {key}.every_steps to do it less often."
            )
        return found

    def _name(self, ranks: list[int]) -> str:
        return name_ranks(ranks, [placement["host"] for placement in self.placements])

    def _crowding(self, timings: Timings) -> str:
        """Time without a core counts as whatever the rank was doing, so it is told apart."""
        shares = timings[Column.CORE_WAIT] / timings.seconds
        ranks = np.flatnonzero(shares >= _CROWDED).tolist()
        if not ranks or timings.seconds < _CROWDED_SECONDS:
            return ""
        return (
            f" {_NO_CORES}: {self._name(ranks)} wait{'s' * (len(ranks) == 1)} for "
            f"one {min(shares[ranks].mean(), 1):.0%} of the time. Look for other programs there, "
            "or lower cluster.threads or loader.workers."
        )

    def _input(self, timings: Timings, ranks: list[int]) -> Diagnosis:
        waited, reading, decoding = (
            timings[column][ranks].mean()
            for column in (Column.DATA, Column.READING, Column.DECODING)
        )
        placement, on_disk = self.placements[ranks[0]], decoding < reading / 2
        workers, rest = placement["loader_workers"], timings.training_seconds - waited
        # A GPU's rank needs one core; a CPU's needs its threads.
        idle = placement["cores"] - workers - (1 if placement["gpu"] else placement["threads"])
        wanted = min(max(workers + 1, math.ceil(reading / max(rest, 1e-9))), _MOST_WORKERS)
        wanted = wanted if on_disk else min(wanted, workers + idle)
        advice = [f"loader.workers={wanted}"] if wanted > workers else []
        if on_disk:
            idling = 1 - decoding / max(reading, 1e-9)
            cause = f"{idling:.0%} of the loading time is spent waiting, probably for a disk"
            remedy = "Copy the data to a local SSD, or read shards with batch.shard_window."
        else:
            cause = f"loading a step's data takes {1000 * decoding / timings.steps:,.0f} ms of CPU"
            remedy = "Store the data so that it needs less decoding, or give each rank more cores."
        if advice:
            spare = "" if on_disk else f"; each rank has {plural(idle, 'idle core')}"
            remedy = f"Try {advice[0]}{spare}."
        text = (
            f"Input-bound: {self._name(ranks)} wait{'s' * (len(ranks) == 1)} for data "
            f"{waited / timings.training_seconds:.0%} of the time, and {cause}. {remedy}"
        )
        return Diagnosis("input", ranks, text, advice)

    def _straggler(self, timings: Timings, ranks: list[int]) -> Diagnosis:
        phases, counts = timings.phases(), timings[Column.MICROBATCHES]
        others = [rank for rank in range(len(self.placements)) if rank not in ranks]
        paces = phases["compute"] / np.maximum(counts, 1)
        ratio = paces[ranks].mean() / max(paces[others].mean(), 1e-9)
        waiting = phases["waiting"][others].mean() / timings.training_seconds
        size, advice = len(self.placements), []
        if ratio < _SLOWER and self.per_step % size:
            advice = [f"batch.per_step={math.ceil(self.per_step / size) * size}"]
            evidence = f"get more of the step's {self.per_step} microbatches"
            remedy = f"Try {advice[0]}, which divides evenly but enlarges the global batch."
        else:
            evidence = f"take {ratio:.1f} times as long per microbatch"
            remedy = "Check that hardware for another job or for throttling, or run without it."
            may_deal = self.config.batch.deal != "speed" and self.config.train.shard != "weights"
            if may_deal and self.per_step >= 2 * size:
                advice = ["batch.deal=speed"]
                remedy += (
                    f" Or try {advice[0]}, which gives slow ranks less work and the same result."
                )
            elif may_deal:
                advice = ["batch.deal=speed", f"batch.per_step={4 * size}"]
                remedy += (
                    f" Or try {' '.join(advice)}, which gives slow ranks less work but enlarges "
                    "the global batch."
                )
        verb, rest = evidence.split(" ", 1)
        text = (
            f"Straggler: {self._name(ranks)} {verb}{'s' * (len(ranks) == 1)} {rest}, and the "
            f"others wait {waiting:.0%} of each step. {remedy}"
        )
        return Diagnosis("straggler", ranks, text, advice)

    def _network(self, timings: Timings, share: float, step: float) -> Diagnosis:
        sent, is_sharded = timings[Column.BYTES].mean(), self.config.train.shard != "none"
        what = "weights and gradients" if is_sharded else "the gradient exchange"
        advice, remedy = self._network_advice(timings, share, step)
        rate = 8 * sent / timings.training_seconds / 1e9
        text = (
            f"Network-bound: all ranks wait for {what} {share:.0%} of each step. "
            f"Each sends {byte_size(sent / timings.steps)} per step, {rate:.2g} Gbit/s on average. "
            f"Try {advice}, {remedy}. To look for a slow link, run hvdtrain doctor."
        )
        return Diagnosis("network", list(range(len(self.placements))), text, [advice])

    def _network_advice(self, timings: Timings, share: float, step: float) -> tuple[str, str]:
        sync, train = self.config.sync, self.config.train
        hosts = len({placement["host"] for placement in self.placements})
        larger = f"batch.per_step={self.per_step * 4}"
        enlarges = "which enlarges the global batch and so changes the result"
        or_local = " or sync=local" * (not self.needs_equal_weights)
        if train.shard == "weights" and train.shard_within == "job":
            if 1 < hosts < len(self.placements):
                return (
                    "train.shard_within=host",
                    "if memory allows, to keep weights off the network",
                )
            return "train.shard=optimizer", "if memory allows, or a larger batch.size"
        if train.shard != "none" and not train.exact:
            return larger, enlarges
        if sync.method == "local":
            return f"sync.local_steps={sync.local_steps * 2}", "to average the weights less often"
        if sync.method == "powersgd" and step - timings.steps * 3 / 4 < sync.warmup_steps:
            after = f"or wait: steps up to {sync.warmup_steps:,} send uncompressed gradients"
            return f"sync.warmup_steps={sync.warmup_steps // 4}", after
        if timings[Column.BYTES].mean() / timings.steps < 1e6:
            return larger, f"{enlarges}. Compression cannot help, since the time is all latency"
        if train.exact:
            return "train.exact=false", f"which halves the bytes, or {larger}"
        if sync.method == "powersgd" and sync.approximation_rank > 1:
            lower = f"sync.approximation_rank={sync.approximation_rank // 2}"
            return lower, f"which halves the bytes but may need more steps, or {larger}"
        if sync.method == "ring" and hosts > 1 and share < _BEYOND_HALVING:
            return "sync=fp16", f"which halves the bytes, or sync=powersgd, {larger}{or_local}"
        if sync.method != "powersgd" and hosts > 1:
            first = "which compresses the gradients and changes the result"
            return "sync=powersgd", f"{first}, or {larger}{or_local}"
        if self.needs_equal_weights:
            return larger, enlarges
        return "sync=local", f"or {larger}; both change the result"

    def _no_single_cause(self, shares: dict[str, np.ndarray], healthy: bool) -> Diagnosis:
        mean = {name: float(values.mean()) for name, values in shares.items()}
        if mean["waiting"] >= _TAKING_TURNS:
            text = (
                f"Stragglers: ranks wait for each other {mean['waiting']:.0%} of each step, and "
                "the slowest is not always the same one. Give each rank a CPU core of its own. If "
                "examples vary in length, give the dataset `sizes`, to even out the microbatches."
            )
            return Diagnosis("straggler", [], text)
        text = (
            f"Compute-bound{' (healthy)' * healthy}: {mean['compute'] + mean['optimizer']:.0%} of "
            f"each step goes to the model and its optimizer, {mean['data']:.0%} to waiting for data"
        )
        if len(self.placements) > 1:
            text += (
                f", and {mean['communication'] + mean['waiting']:.0%} to waiting for other ranks"
            )
        return Diagnosis("compute", [], f"{text}.")
