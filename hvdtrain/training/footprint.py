"""The memory that a rank needs at each level of `train.shard`, and whether it has that."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.nn import Parameter

from hvdtrain.config.schema import Config
from hvdtrain.config.targets import locate
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import byte_size, plural
from hvdtrain.training.losses import can_shard_weights
from hvdtrain.training.optim.dividing import needs_whole_tensors
from hvdtrain.training.optim.optimizer import state_copies
from hvdtrain.training.parallel.sharded.blocks import find_units, shardable

# A level is advised only if it leaves this share of the memory for activations.
_SPARE = 0.1
_MOST_RANKS = 2**14


@dataclass(frozen=True)
class Footprint:
    """In bytes. `state` is the weights, gradients, optimizer state and average, which stay."""

    state: float
    working: float

    @property
    def total(self) -> float:
        return self.state + self.working


@dataclass(frozen=True)
class _Sizes:
    weights: int
    trained: int
    # Gradients and averages are in fp32 or wider.
    gradients: int
    average: int

    @classmethod
    def of(cls, parameters: Iterable[Parameter]) -> "_Sizes":
        rows = [(p.nbytes, p.numel() * max(p.itemsize, 4), p.requires_grad) for p in parameters]
        return cls(
            sum(size for size, _, _ in rows),
            sum(size for size, _, is_trained in rows if is_trained),
            sum(wide for _, wide, is_trained in rows if is_trained),
            sum(wide for _, wide, _ in rows),
        )


class Footprints:
    """`activations` is one microbatch's, or one piece's. `ranks` are the job's."""

    def __init__(self, task: Task, config: Config, ranks: int, activations: float = 0) -> None:
        self._accumulates = (
            config.batch.microbatches_per_step(ranks) > ranks or config.batch.split != 1
        )
        self._task, self._config, self._activations = task, config, activations
        cluster = config.cluster
        is_elsewhere = bool(cluster.hosts) or cluster.scheduler != "none"
        self._on_gpus = cluster.device != "cpu" and (
            cluster.device == "cuda" or is_elsewhere or torch.cuda.is_available()
        )
        self._by_owner = needs_whole_tensors(locate(config.optim._target_, "optim"))
        parameters = list(task.parameters())
        dense = (buffer for buffer in task.buffers() if buffer.layout == torch.strided)
        self._all, self._buffers = _Sizes.of(parameters), sum(b.nbytes for b in dense)
        self._largest = max((_Sizes.of([p]).gradients for p in parameters), default=0)

    def at(self, level: str, ranks: int, copies: float | None = None) -> Footprint:
        """`ranks` share one copy of the model. `copies` is the optimizer's state, in weights."""
        copies = state_copies(self._config.optim) if copies is None else copies
        if level == "weights" and ranks > 1:
            return self._sharded(ranks, copies)
        share = 1 / ranks if level == "optimizer" else 1
        state = self._kept(self._all, copies * share) + self._buffers
        # A gradient on its way into its bucket, and a bucket on its way to the other ranks.
        return Footprint(state, self._activations + 2 * self._largest)

    @functools.cached_property
    def _units(self) -> tuple[_Sizes, _Sizes, _Sizes]:
        """The task's own unit, its largest block, and what stays whole."""
        task = self._task
        left, units = set(task.parameters()), []
        for module in [*reversed(find_units(task, self._config.train.shard_units)), task]:
            units.append(shardable([p for p in module.parameters() if p in left]))
            left.difference_update(units[-1])
        *blocks, root = map(_Sizes.of, units)
        block = max(blocks, key=lambda each: each.weights, default=_Sizes.of([]))
        return root, block, _Sizes.of(left)

    def _kept(self, sizes: _Sizes, copies: float) -> float:
        train = self._config.train
        sums = sizes.gradients * (
            3 if train.exact else 1 + (self._config.sync.method == "powersgd")
        )
        return sizes.weights + sums + copies * sizes.trained + sizes.average * bool(train.ema_decay)

    def _sharded(self, ranks: int, copies: float) -> Footprint:
        train, (root, block, left_whole) = self._config.train, self._units
        whole = self._kept(left_whole, copies)
        divided = self._kept(self._all, copies) - whole + 2 * self._all.trained * self._by_owner
        divided -= self._all.gradients * train.exact  # whole numbers take the floats' place
        # A unit's gradient is copied to be sent; an exact run's is also rounded.
        sending = 4 if train.exact else 2
        # A GPU also holds the next block's weights, and the last one's gradient.
        in_block = block.weights + sending * block.gradients
        in_block += (block.weights + block.gradients) * self._on_gpus
        in_pass = root.weights + root.gradients + in_block
        # Backward frees the activations as the gradients come, unless some are there already.
        growth = self._activations - self._all.gradients / ranks * (not self._accumulates)
        working = max(in_pass + max(growth, 0), root.weights + sending * root.gradients)
        return Footprint(divided / ranks + whole + self._buffers, working)


def require_fit(world: World, task: Task, config: Config, room: float) -> None:
    """Refuse a job that is sure to run out of memory. All ranks must call this."""
    room, rank = min((size, rank) for rank, size in enumerate(world.allgather(room)))
    on_host = min(map(world.hosts.count, world.hosts))
    with world.fail_together():
        train, footprints = config.train, Footprints(task, config, world.size)
        by_host = train.shard == "weights" and train.shard_within == "host"
        # An optimizer of unknown kind may keep next to nothing.
        is_plain = can_shard_weights(task, config)
        is_known = is_plain and not needs_whole_tensors(locate(config.optim._target_, "optim"))
        copies = None if is_known else 0
        needed = footprints.at(train.shard, on_host if by_host else world.size, copies).state
        if needed > room:
            raise UsageError(
                f"{type(task).__name__} does not fit in memory: with train.shard={train.shard}, "
                f"its weights, gradients and optimizer state take {byte_size(needed)} on each "
                f"rank, and {world.name(rank)} has {byte_size(room)}. "
                + next(_remedies(footprints, config, world.size, on_host, room, is_plain))
            )


def _remedies(
    footprints: Footprints,
    config: Config,
    ranks: int,
    on_host: int,
    room: float,
    may_shard_weights: bool,
) -> Iterator[str]:
    """The first is the one that costs least speed."""
    room *= 1 - _SPARE
    by_job = " train.shard_within=job" * (config.train.shard_within == "host")
    choices = [("optimizer", ranks, "")]
    if may_shard_weights:
        choices += [("weights", on_host, " train.shard_within=host")] * (1 < on_host < ranks)
        choices += [("weights", ranks, by_job)]
    for level, sharing, more in choices:
        if (needed := footprints.at(level, sharing).total) <= room:
            also = "".join(f" {remedy} too." for _, remedy in config.against_sharding(level))
            yield f"Set train.shard={level}{more}, which needs {byte_size(needed)}.{also}"
    if not may_shard_weights:
        yield (
            "Freeze some of its layers, or use larger GPUs: train.shard=weights does not work with "
            "this task."
        )
    for more_ranks in range(ranks + 1, _MOST_RANKS):
        if footprints.at("weights", more_ranks).total <= room:
            yield f"With train.shard=weights{by_job} it would fit on {plural(more_ranks, 'rank')}."
    yield (
        "No number of ranks is enough, since the layers whose weights are gathered together are "
        "too large. With train.shard=weights, name smaller layers in train.shard_units."
    )
