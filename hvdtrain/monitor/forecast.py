"""Predict a step's time on other numbers of ranks, from a measured run. Pure logic."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError

# Of a link's rate, what TCP over Ethernet leaves for data: 1,448 bytes in 1,514.
PAYLOAD = 0.956
# Between GPUs of one host, in bits a second: PCIe 3.
WITHIN_HOST = 80e9
# Seconds to agree on a collective, and for each of a ring's 2 (N - 1) hops.
_START, _HOP_BETWEEN_HOSTS, _HOP_WITHIN_HOST = 3e-4, 5e-5, 5e-6
# On CPUs, what the thread that moves the buckets takes of the rank's core meanwhile.
_CORE_SHARE = 0.2


def bits_per_second(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?([MmGg])(b|bit|bps|bit/s|b/s|bE)?", text.strip())
    if not match or not float(match[1]):
        raise UsageError(
            f"--link {text} is not a link speed. Write it as in 200Mbit, 1Gbit or 25Gbit."
        )
    return float(match[1]) * (1e9 if match[2] in "Gg" else 1e6)


class Load(NamedTuple):
    """A bucket's bytes: of its gradients, and of the factors that sync=powersgd sends."""

    gradients: int
    factors: int


@dataclass(frozen=True)
class Forecast:
    """`steady` is that part of a run's summary.

    `buckets` gives them in order of leaving, for a job that does or does not cross a link.
    """

    config: Config
    steady: dict[str, Any]
    buckets: Callable[[bool], list[Load]]
    link: float
    ranks_per_host: int
    on_gpu: bool

    def step_seconds(
        self, ranks: int, load: float, microbatch: float, in_warm_up: bool = False
    ) -> float:
        """`load` is the busiest rank's cost in a step, and `microbatch` one microbatch's."""
        steady, sync = self.steady, self.config.sync
        data, compute, backward = (
            steady[n] / steady["cost"] for n in ("data", "compute", "backward")
        )
        own = (data + compute) * load + (steady["optimizer"] + steady["other"]) / steady["steps"]
        if ranks == 1:
            return own
        buckets, control = self.buckets(ranks > self.ranks_per_host), self._sum_seconds(0, ranks)
        sums = [self._bucket_seconds(each, ranks, in_warm_up) for each in buckets]
        if sync.method == "local":
            return own + control + sum(sums) / sync.local_steps
        # Buckets fill during the last backward pass, and take the wire in turn.
        window, finish = backward * microbatch * self.config.train.overlap, 0.0
        for ready, seconds in zip(self._ready(buckets), sums, strict=True):
            finish = max(finish, window * ready) + seconds
        # The next microbatch is fetched while the last of them travel.
        unhidden = max(0, finish + control - window - data * microbatch)
        hidden = sum(sums) + control - unhidden
        return own + unhidden + (0 if self.on_gpu else hidden * _CORE_SHARE)

    def _ready(self, buckets: list[Load]) -> np.ndarray:
        """Return how far backward has come when each is full. Old runs have not measured that."""
        filled = np.cumsum([each.gradients for each in buckets])
        if not (measured := self.steady.get("gradients_ready")):
            return filled / filled[-1]
        nearest = (filled / filled[-1] * len(measured)).round().astype(int)
        return np.array(measured)[np.maximum(nearest - 1, 0)]

    def _bucket_seconds(self, bucket: Load, ranks: int, in_warm_up: bool) -> float:
        method = self.config.sync.method
        if method == "powersgd" and not in_warm_up:
            return 2 * self._sum_seconds(bucket.factors / 2, ranks)
        width = 2 if self.config.train.exact else 0.5 if method == "fp16" else 1
        return self._sum_seconds(bucket.gradients * width, ranks)

    def _sum_seconds(self, size: float, ranks: int) -> float:
        def ring(members: int, hop: float, rate: float) -> float:
            return 2 * (members - 1) * (hop + 8 * size / members / rate)

        hosts, rest = divmod(ranks, self.ranks_per_host)
        between, within = (_HOP_BETWEEN_HOSTS, self.link * PAYLOAD), (_HOP_WITHIN_HOST, WITHIN_HOST)
        if ranks <= self.ranks_per_host:
            return _START + ring(ranks, *within)
        if self.on_gpu or rest:
            return _START + ring(ranks, *between)
        # Under MPI, equal hosts sum within themselves first.
        return _START + ring(self.ranks_per_host, *within) + ring(hosts, *between)
