"""Predict a step's time on other numbers of ranks, from a measured run. Pure logic."""

import re
from dataclasses import dataclass

from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError

# Of a link's rate, what TCP over Ethernet leaves for data: 1,448 bytes in 1,514.
PAYLOAD = 0.956
# Between GPUs of one host, in bits a second: PCIe 3.
WITHIN_HOST = 80e9
# Seconds to agree on a collective, and for each of a ring's 2 (N - 1) hops.
_START, _HOP_BETWEEN_HOSTS, _HOP_WITHIN_HOST = 3e-4, 5e-5, 5e-6


def bits_per_second(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?([MmGg])(b|bit|bps|bit/s|b/s|bE)?", text.strip())
    if not match or not float(match[1]):
        raise UsageError(f"--link {text} is not a speed in bits. Write 200Mbit, 1Gbit or 25Gbit.")
    return float(match[1]) * (1e9 if match[2] in "Gg" else 1e6)


@dataclass(frozen=True)
class Forecast:
    """`steady` is that part of a run's summary; `buckets` are their bytes, in order of leaving."""

    config: Config
    steady: dict[str, float]
    buckets: list[int]
    link: float
    ranks_per_host: int
    on_gpu: bool

    def step_seconds(self, ranks: int, load: float, microbatch: float) -> float:
        """`load` is the busiest rank's cost in a step, and `microbatch` one microbatch's."""
        steady, sync = self.steady, self.config.sync
        data, compute, backward = (
            steady[n] / steady["cost"] for n in ("data", "compute", "backward")
        )
        own = (data + compute) * load + (steady["optimizer"] + steady["other"]) / steady["steps"]
        if ranks == 1:
            return own
        control = self._sum_seconds(0, ranks)
        if sync.method == "local":
            return (
                own
                + control
                + sum(self._sum_seconds(b, ranks) for b in self.buckets) / sync.local_steps
            )
        # Buckets fill evenly through the last backward pass, and take the wire in turn.
        width = 2 if self.config.train.exact else 0.5 if sync.method == "fp16" else 1
        window, filled, finish = backward * microbatch * self.config.train.overlap, 0, 0.0
        for size in self.buckets:
            filled += size
            ready = window * filled / sum(self.buckets)
            finish = max(finish, ready) + self._sum_seconds(size * width, ranks)
        # The next microbatch is fetched while the last of them travel.
        unhidden = max(0, finish + control - window - data * microbatch)
        # On CPUs, the thread that moves them takes half of the rank's core meanwhile.
        hidden = (
            sum(self._sum_seconds(size * width, ranks) for size in self.buckets)
            + control
            - unhidden
        )
        return own + unhidden + (0 if self.on_gpu else hidden / 2)

    def _sum_seconds(self, size: float, ranks: int) -> float:
        one_host = ranks <= self.ranks_per_host
        rate, hop = (
            (WITHIN_HOST, _HOP_WITHIN_HOST)
            if one_host
            else (self.link * PAYLOAD, _HOP_BETWEEN_HOSTS)
        )
        return _START + 2 * (ranks - 1) * (hop + 8 * size / ranks / rate)
