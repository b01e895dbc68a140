"""sync=powersgd: after a warm-up, gradients travel as low-rank factors, with error feedback."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hvdtrain.activity import phase
from hvdtrain.config.schema import SyncConfig
from hvdtrain.distributed.world import World
from hvdtrain.text import some
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.low_rank import LowRank, matrix_shape
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.wire.factors import FactorWire
from hvdtrain.training.progress import Progress
from hvdtrain.training.selection import Selection

log = logging.getLogger(__name__)

# If clipping cuts a step this much more than the one before, it cuts the error too. Otherwise
# what is left of one surge would be the gradient of many steps to come.
_SURGE = 4


class PowerSgd(Replicated):
    _wire: FactorWire

    def __init__(
        self,
        selection: Selection,
        sync: SyncConfig,
        world: World,
        settings: Settings,
        progress: Progress,
    ) -> None:
        super().__init__(selection, FactorWire(world, sync.approximation_rank), settings)
        self._warmup_steps, self._progress = sync.warmup_steps, progress
        self._approximation_rank = sync.approximation_rank
        # Of the last update.
        self._count, self._clip_factor = 0.0, 1.0
        self._errors_are_spread = False
        # Of layers that are frozen at a resume, and may be thawed again.
        self._not_loaded: dict[str, dict[str, Tensor]] = {}

    def begin(self, control: Control, loss_scale: float) -> None:
        super().begin(control, loss_scale)
        self._load_matrices()
        if self._progress.step >= self._warmup_steps:
            self._wire.compress(control.own_count, self._count)

    def backward(self, loss: Tensor, slot: int, record_norm: bool, last_piece: bool) -> None:
        # The noise scale needs the true sum's norm.
        super().backward(loss, slot, record_norm and not self._wire.compresses, last_piece)

    def gradient_norm(self, totals: Totals) -> float:
        if not self._wire.compresses:
            return super().gradient_norm(totals)
        norms = [*totals["whole_norm"], *(norm for _, norm in self._used_matrices(totals))]
        return math.hypot(*norms) / self._wire.remaining_loss_scale

    def update(self, optimizer: ScheduledOptimizer, totals: Totals, grad_norm: float) -> None:
        count, clip_factor = sum(totals["count"]), optimizer.clip_factor(grad_norm)
        if self._wire.compresses:
            self._errors_are_spread = True
            kept = min(1, _SURGE * clip_factor / self._clip_factor)
            for matrix, norm in self._used_matrices(totals):
                matrix.commit(norm, kept / (count * self._wire.remaining_loss_scale))
        self._count, self._clip_factor = count, clip_factor
        super().update(optimizer, totals, grad_norm)

    def prepare_save(self) -> None:
        """Only the errors' sum matters. Rank 0 takes it all, as it will after a resume."""
        world, matrices = self._wire.world, self._wire.low_ranks
        if not self._errors_are_spread:
            return
        self._errors_are_spread = False
        errors = {f"{self._selection.name}.errors.{n}": m.flat_error for n, m in matrices.items()}
        with phase("summing the ranks' errors", long_running=True):
            for handle in [world.allreduce_async(error, name) for name, error in errors.items()]:
                world.wait(handle)
        if world.rank and errors:
            torch._foreach_zero_(list(errors.values()))

    def state_dict(self) -> dict[str, Any]:
        matrices = {
            n: {"error": m.error, "query": m.query} for n, m in self._wire.low_ranks.items()
        }
        last = {"count": self._count, "clip_factor": self._clip_factor}
        return {**last, "matrices": self._not_loaded | matrices}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._clip_factor = state.get("count", 0.0), state.get("clip_factor", 1.0)
        saved, rank = state.get("matrices", {}), self._approximation_rank
        factored = (n for n, p in self._selection.named_parameters() if matrix_shape(p, rank))
        self._not_loaded = {name: saved[name] for name in factored if name in saved}
        if dropped := [name for name in saved if name not in self._not_loaded]:
            log.info(
                f"sync=powersgd no longer compresses the gradients of {some(dropped, 3)}, so their "
                "error feedback (the part not yet sent) is dropped."
            )
        self._load_matrices()

    def _load_matrices(self) -> None:
        for name in self._not_loaded.keys() & self._wire.low_ranks.keys():
            saved, matrix = self._not_loaded.pop(name), self._wire.low_ranks[name]
            matrix.error.zero_() if self._wire.world.rank else matrix.error.copy_(saved["error"])
            if saved["query"].shape == matrix.query.shape:  # the approximation's rank may change
                matrix.query.copy_(saved["query"])

    def _add_norm(self) -> None:
        if not self._wire.compresses:
            return super()._add_norm()
        with phase("the gradient norm", "optimizer"):
            whole = torch.linalg.vector_norm(self._wire.summed_whole(), dtype=torch.float64)
            self._control.add_unreduced("whole_norm", [whole])
            self._control.add_unreduced("matrix_norms", [m.norm() for _, m in self._matrices()])

    def _matrices(self) -> Iterator[tuple[int, LowRank]]:
        """Yield those that are trained now, each with its parameter's place in `used`."""
        for place, (name, _, _) in enumerate(self._entries()):
            if matrix := self._wire.low_ranks.get(name):
                yield place, matrix

    def _used_matrices(self, totals: Totals) -> Iterator[tuple[LowRank, float]]:
        """The optimizer passes over a parameter that had no gradient, so its error has to wait."""
        for (place, matrix), norm in zip(self._matrices(), totals["matrix_norms"], strict=True):
            if totals["used"][place]:
                yield matrix, norm
