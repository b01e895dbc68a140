"""Who holds what (`Parallel`), and how gradients travel (`wire/`)."""

import logging
from dataclasses import replace

from hvdtrain.config.schema import Config
from hvdtrain.config.targets import locate
from hvdtrain.training.optim.dividing import needs_whole_tensors
from hvdtrain.training.parallel.bucket import partition
from hvdtrain.training.parallel.interface import Parallel
from hvdtrain.training.parallel.local_sgd import LocalSgd
from hvdtrain.training.parallel.placing import Model
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.sharded.optimizer import SlicedOptimizer
from hvdtrain.training.parallel.sharded.owners import OwnedOptimizer
from hvdtrain.training.parallel.wire import WIRES, Int64Wire, Wire

log = logging.getLogger(__name__)

# Part of an exact run's arithmetic, since clipping multiplies by the norm.
_EXACT_NORM_MEGABYTES = 4


def build_parallel(model: Model, config: Config, on_gpu: bool) -> Parallel:
    """All ranks must call this."""
    world, train = model.layout.world, config.train
    norm_megabytes = _EXACT_NORM_MEGABYTES if train.exact else None
    settings = Settings(train.bucket_megabytes(on_gpu), train.overlap, norm_megabytes)
    with world.fail_together():
        partition(model.task.named_parameters(), settings.bucket_megabytes)  # is any trained?
        by_owner = needs_whole_tensors(locate(config.optim._target_, "optim"))
        parallel = None if model.sharded else _on_whole_model(model, config, settings, by_owner)
    if not parallel:
        from hvdtrain.training.parallel.sharded.weights import ShardedWeights

        assert model.sharded
        # Horovod's sums must wait until FSDP2's are over.
        settings = replace(settings, overlap=False)
        parallel = ShardedWeights(model.sharded, _wire(model, config), settings, by_owner)
    parallel.layout.replaced = model.layout.replaced
    return parallel


def _on_whole_model(model: Model, config: Config, settings: Settings, by_owner: bool) -> Parallel:
    task, world = model.task, model.layout.world
    if config.sync.method == "local":
        return LocalSgd(task, config.sync, world, settings)
    if config.train.shard != "optimizer" or world.size == 1:
        return Replicated(task, _wire(model, config), settings)
    how = "whole tensors" if by_owner else "slices"
    log.info(f"Sharding: the optimizer's state over all {world.size} ranks, in {how}")
    if by_owner:
        return OwnedOptimizer(task, _wire(model, config), settings)
    return SlicedOptimizer(task, _wire(model, config), settings, any(config.hooks.values()))


def _wire(model: Model, config: Config) -> Wire:
    return (Int64Wire if config.train.exact else WIRES[config.sync.method])(model.layout.world)
