"""sync=local: each rank steps alone, and the weights are averaged now and then.

The ranks' mean change is the gradient of an outer step with Nesterov momentum, as in DiLoCo
(Douillard et al. 2023).
"""

from typing import Any

import torch
from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.distributed.world import World
from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.interface import Sync


class LocalSgd(Sync):
    shares_gradients = False

    def __init__(self, world: World, config: Config) -> None:
        super().__init__(world, config)
        self._steps = 0
        self._starts: dict[str, Tensor] = {}
        self._momenta: dict[str, Tensor] = {}

    def before_step(self, buckets: list[Bucket]) -> None:
        if not self._starts:
            for bucket in buckets:
                named = zip(bucket.names, bucket.parameters, strict=True)
                self._starts |= {n: p.detach().to(bucket.flat.dtype, copy=True) for n, p in named}

    def after_step(self, buckets: list[Bucket]) -> None:
        self._steps += 1
        if self._steps >= self.settings.local_steps:
            self.average_weights(buckets)

    @torch.no_grad()
    def average_weights(self, buckets: list[Bucket]) -> None:
        if not self._starts:
            return
        # The optimizer has used the gradients, so their buckets can carry the changes.
        for bucket in buckets:
            for name, parameter, view in zip(
                bucket.names, bucket.parameters, bucket.views, strict=True
            ):
                torch.sub(self._starts[name], parameter, out=view)
            bucket.handle = self.world.start_sum(bucket.flat, bucket.name)
        rate, keep = self.settings.outer_lr, self.settings.outer_momentum
        for bucket in buckets:
            self.world.wait(bucket.handle)
            bucket.flat.div_(self.world.size)
            for name, parameter, change in zip(
                bucket.names, bucket.parameters, bucket.views, strict=True
            ):
                momentum = self._momenta.get(name, 0 * change).to(change.device)
                self._momenta[name] = momentum.mul_(keep).add_(change)
                parameter.copy_(
                    self._starts[name].sub_(change.add_(momentum, alpha=keep), alpha=rate)
                )
        self._steps, self._starts = 0, {}

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._momenta = dict(state.get("momenta", {}))
