"""The step's small tensor, summed over all ranks, and the decision that they all take from it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hvdtrain.data.transfer import sent
from hvdtrain.distributed.world import World

# These fields have a value for each microbatch. One rank writes it and the others add zero, so
# the sum is exact, and adding up a field afterwards is in plan order on any number of ranks.
PER_MICROBATCH = ("loss", "count", "squared_norm", "non_finite_buffers", "overflowed", "unreadable")

Totals = dict[str, list[float]]


class Control:
    """Any part may add a field by name, and finds it under that name in `read`.

    All ranks must add the same fields, of the same lengths and in the same order.
    """

    def __init__(
        self, microbatches: int, world: World, device: torch.device, phase: str = ""
    ) -> None:
        self.microbatches, self._world, self._device = microbatches, world, device
        self._name = f"control.{phase}".rstrip(".")
        shape = (len(PER_MICROBATCH), microbatches)
        self._table = torch.zeros(shape, dtype=torch.float64, device=device)
        self._from_host: dict[str, Sequence[float] | np.ndarray] = {}
        self._from_device: dict[str, list[Tensor]] = {}
        self._unreduced: dict[str, list[Tensor]] = {}

    def add_to_slot(self, name: str, slot: int, value: float | Tensor) -> None:
        """Add to one microbatch's value in a field of `PER_MICROBATCH`."""
        cell = self._table[PER_MICROBATCH.index(name), slot]
        on_device = torch.is_tensor(value) and value.device == cell.device
        cell.add_(value if on_device else float(value))  # a copy from the host would wait

    def own_count(self) -> Tensor:
        """Return the count of this rank's microbatches so far, the one in backward included."""
        return self._table[PER_MICROBATCH.index("count")].sum()

    def add_host(self, name: str, numbers: Sequence[float] | np.ndarray) -> None:
        """Add a field of numbers that the host knows."""
        self._from_host[name] = numbers

    def add_device(self, name: str, scalars: list[Tensor]) -> None:
        """Add a field of numbers that are on the device."""
        self._from_device[name] = scalars

    def send(self) -> None:
        values = np.concatenate([*self._from_host.values()], dtype=np.float64)
        host_values = sent(values, self._device)
        self._flat = torch.cat([self._table.view(-1), host_values, *_stacked(self._from_device)])
        self._handle = self._world.allreduce_async(self._flat, self._name)

    def add_unreduced(self, name: str, scalars: list[Tensor]) -> None:
        """After `send`, add numbers that need no sum, so that they cost no read of their own."""
        self._unreduced[name] = scalars

    def wait(self) -> None:
        self._world.wait(self._handle)

    def read(self) -> Totals:
        """Return every field. This is the one place where a step waits for the device."""
        values = iter(torch.cat([self._flat, *_stacked(self._unreduced)]).tolist())
        lengths = dict.fromkeys(PER_MICROBATCH, self.microbatches)
        for fields in (self._from_host, self._from_device, self._unreduced):
            lengths |= {name: len(numbers) for name, numbers in fields.items()}
        return {name: list(itertools.islice(values, length)) for name, length in lengths.items()}


def _stacked(fields: dict[str, list[Tensor]]) -> list[Tensor]:
    return [torch.stack(scalars) for scalars in fields.values() if scalars]


@dataclass
class Decision:
    """What a step came to. `loss` and `grad_norm` are divided by `count`."""

    loss: float
    count: float
    grad_norm: float
    # Why the optimizer is not to step: `empty`, `norm` (over optim.skip_norm), `overflow` (a lower
    # loss scale will mend it), or what was not finite: `loss`, `buffers` or `gradient`.
    skipped: str | None = None
    # The slots of the microbatches at fault, where that is known.
    bad_microbatches: list[int] = field(default_factory=list)

    @property
    def is_bad(self) -> bool:
        return self.skipped not in (None, "empty")


def classify_step(
    totals: Totals, norm: float, skip_norm: float | None, can_lower_scale: bool
) -> Decision:
    """Decide whether to step. `norm` is that of the summed gradient. Pure logic."""
    count = sum(totals["count"])
    divisor = count or math.nan
    decision = Decision(sum(totals["loss"]) / divisor, count, norm / divisor)
    pairs = zip(totals["loss"], totals["count"], strict=True)
    faults = {
        "loss": [float(not math.isfinite(loss + counted)) for loss, counted in pairs],
        "buffers": totals["non_finite_buffers"],
        "gradient": totals["overflowed"],
    }
    fault = next((name for name, flags in faults.items() if any(flags)), None)
    if not count:
        decision.skipped = "empty"
    elif fault or not math.isfinite(norm):
        fault = fault or "gradient"
        decision.skipped = "overflow" if fault == "gradient" and can_lower_scale else fault
        decision.bad_microbatches = [slot for slot, flag in enumerate(faults[fault]) if flag]
        decision.grad_norm = math.nan
    elif decision.grad_norm > (skip_norm or math.inf):
        decision.skipped = "norm"
    return decision
