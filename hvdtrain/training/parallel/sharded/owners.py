"""For an optimizer that needs whole tensors, each parameter is updated by one rank."""

import heapq
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.activity import phase
from hvdtrain.checkpoint.shards import Split
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.wire import Wire
from hvdtrain.training.selection import Selection


def assign_owners(named: Mapping[str, Tensor], places: int) -> dict[str, int]:
    """Give the largest parameter to the place that has least, and so on. Frozen ones come last."""
    loads, owners = [(0, place) for place in range(places)], {}
    for name in sorted(named, key=lambda n: (not named[n].requires_grad, -named[n].numel())):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + named[name].numel(), owners[name]))
    return owners


def placeholder(like: Tensor) -> Parameter:
    """Return what holds another rank's parameter's place in the optimizer. It gets no gradient."""
    return Parameter(like.detach().new_empty((0,) * max(like.dim(), 1)))


class OwnedOptimizer(Replicated):
    """train.shard=optimizer with owners. All ranks get the whole gradient, and then the weights."""

    def __init__(self, selection: Selection, wire: Wire, settings: Settings) -> None:
        super().__init__(selection, wire, settings)
        named = {name: p for name, p in selection.named_parameters() if p.numel()}
        world, layout = wire.world, self.layout
        self._owners, layout.has_owners = assign_owners(named, world.size), True
        for name, parameter in named.items():
            holders = [rank == self._owners[name] for rank in range(world.size)]
            layout.splits[name] = Split.owned(parameter.shape, holders)
            if not holders[world.rank]:
                layout.pieces[parameter] = placeholder(parameter)

    def _step(self, optimizer: ScheduledOptimizer, used: Iterable[float]) -> None:
        super()._step(optimizer, used)
        with phase("gathering the weights", "exchange"):
            for bucket in self._gradients.buckets:
                self._share(bucket)

    def _share(self, bucket: Bucket) -> None:
        world = self._wire.world
        owned = [(self._owners[name], p.detach()) for name, p, _ in bucket.entries()]
        owned.sort(key=lambda pair: pair[0])
        mine = [weights.reshape(-1) for owner, weights in owned if owner == world.rank]
        part = torch.cat([bucket.flat[:0], *mine])
        lengths = [weights.numel() for _, weights in owned]
        whole = part.new_empty(sum(lengths))
        world.wait(world.allgather_async(whole, part, bucket.name))
        for (_, weights), new in zip(owned, whole.split(lengths), strict=True):
            weights.copy_(new.view(weights.shape))
