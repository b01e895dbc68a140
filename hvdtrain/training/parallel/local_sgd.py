"""sync=local: each rank steps alone, and the weights are averaged now and then.

The ranks' mean change is the gradient of an outer step with Nesterov momentum, as in DiLoCo
(Douillard et al. 2023):

    change   = start - mean of the ranks' weights
    momentum = outer_momentum * momentum + change
    weights  = start - outer_lr * (change + outer_momentum * momentum)
"""

import math
from typing import Any

import torch
from torch import Tensor

from hvdtrain.activity import phase
from hvdtrain.config.schema import SyncConfig
from hvdtrain.distributed.world import World
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.wire import Wire
from hvdtrain.training.selection import Selection


class LocalSgd(Replicated):
    def __init__(
        self, selection: Selection, sync: SyncConfig, world: World, settings: Settings
    ) -> None:
        # Summed in a world of one, the gradients stay this rank's own.
        super().__init__(selection, Wire(World()), settings)
        self._sync, self._world, self.layout.world = sync, world, world
        self._local_steps = 0
        self._starts: dict[str, Tensor] = {}
        self._momenta: dict[str, Tensor] = {}

    def begin(self, control: Control, loss_scale: float) -> None:
        super().begin(control, loss_scale)
        self._slots: list[int] = []
        if not self._local_steps:
            self._starts.clear()
            for name, parameter, view in self._entries():
                self._starts[name] = parameter.detach().to(view.dtype, copy=True)

    def backward(self, loss: Tensor, slot: int, record_norm: bool, last_piece: bool) -> None:
        self._slots += [slot] * last_piece
        super().backward(loss, slot, False, last_piece)  # the noise scale needs the summed gradient

    def reduce(self) -> None:
        pass

    def gradient_norm(self, totals: Totals) -> float:
        # Upper bound: |sum of g|² <= n * sum of |g|², since local gradients are never summed.
        working = min(self._control.microbatches, self._world.size)
        return (
            math.sqrt(sum(totals["rank_squared_norms"]) * working) / self._wire.remaining_loss_scale
        )

    def update(self, optimizer: ScheduledOptimizer, totals: Totals, grad_norm: float) -> None:
        if count := sum(totals["count"][slot] for slot in self._slots):
            own_norm = math.sqrt(totals["rank_squared_norms"][self._world.rank])
            own_norm /= count * self._wire.remaining_loss_scale
            self._optimizer_step(optimizer, count, own_norm, self._gradients.used)

    def end(self) -> None:
        self._local_steps += 1
        if self._local_steps >= self._sync.local_steps:
            self.equalize_weights()

    def equalize_weights(self) -> None:
        if self._local_steps:
            with phase("averaging the weights", "exchange"):
                self._average_weights()
            self._local_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._momenta = dict(state.get("momenta", {}))

    def _add_fields(self, control: Control) -> None:
        own = self._gradients.squared_norm()
        by_rank = [torch.zeros_like(own)] * self._world.size
        by_rank[self._world.rank] = own
        control.add_device("rank_squared_norms", by_rank)

    @torch.no_grad()
    def _average_weights(self) -> None:
        world, buckets, handles = self._world, self._gradients.buckets, []
        # The optimizer has used the gradients, so their buckets can carry the changes.
        for bucket in buckets:
            for name, parameter, view in bucket.entries():
                torch.sub(self._starts[name], parameter, out=view)
            handles.append(world.allreduce_async(bucket.flat, bucket.name))
        lr, decay = self._sync.outer_lr, self._sync.outer_momentum
        for bucket, handle in zip(buckets, handles, strict=True):
            world.wait(handle)
            bucket.flat.div_(world.size)
            for name, parameter, change in bucket.entries():
                momentum = self._momenta.get(name, 0 * change).to(change.device)
                self._momenta[name] = momentum.mul_(decay).add_(change)
                start = self._starts.pop(name)
                parameter.copy_(start.sub_(change.add_(momentum, alpha=decay), alpha=lr))
