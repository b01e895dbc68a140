"""Who holds what (`Parallel`), and how gradients travel (`wire/`)."""

import functools
import logging
from dataclasses import replace

from hvdtrain.adapter import has_hooks
from hvdtrain.config.schema import Config, OptimConfig
from hvdtrain.config.targets import locate
from hvdtrain.distributed.world import World
from hvdtrain.training.optim.dividing import needs_whole_tensors
from hvdtrain.training.parallel.bucket import bucket_megabytes, partition
from hvdtrain.training.parallel.interface import Parallel
from hvdtrain.training.parallel.local_sgd import LocalSgd
from hvdtrain.training.parallel.placing import Model
from hvdtrain.training.parallel.power_sgd import PowerSgd
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.sharded.hook_gradients import HookGradients
from hvdtrain.training.parallel.sharded.optimizer import SlicedOptimizer
from hvdtrain.training.parallel.sharded.owners import OwnedOptimizer
from hvdtrain.training.parallel.wire import WIRES, Int64Wire, Wire
from hvdtrain.training.progress import Progress
from hvdtrain.training.selection import Selection

log = logging.getLogger(__name__)

# Part of an exact run's arithmetic, since clipping multiplies by the norm.
_EXACT_NORM_MEGABYTES = 4


def build_parallels(
    model: Model,
    config: Config,
    phases: list[tuple[Selection, OptimConfig | None]],
    on_gpu: bool,
    progress: Progress,
) -> list[Parallel]:
    """Return one for each phase. Without an `optim`, its optimizer takes slices. All must call."""
    world, train = model.layout.world, config.train
    norm_megabytes = _EXACT_NORM_MEGABYTES if train.exact else None
    megabytes = bucket_megabytes(config, model.task.parameters(), on_gpu, len(set(world.hosts)) > 1)
    settings = Settings(megabytes, train.overlap, norm_megabytes)
    with world.fail_together():
        partition(model.task.named_parameters(), settings.bucket_megabytes)  # is any trained?
        by_owner = [bool(o and needs_whole_tensors(locate(o._target_, "optim"))) for _, o in phases]
        selections = [selection for selection, _ in phases]
        if not model.sharded:
            parallels = _on_whole_model(model, config, settings, selections, by_owner, progress)
    if model.sharded:
        from hvdtrain.training.parallel.sharded.weights import ShardedWeights

        # Horovod's sums must wait until FSDP2's are over.
        settings = replace(settings, overlap=False)
        parallels = [ShardedWeights(model.sharded, _wire(world, config), settings, by_owner[0])]
    for parallel in parallels:
        parallel.layout.replaced = model.layout.replaced
    return parallels


def _on_whole_model(
    model: Model,
    config: Config,
    settings: Settings,
    selections: list[Selection],
    by_owner: list[bool],
    progress: Progress,
) -> list[Parallel]:
    world = model.layout.world
    wire = functools.partial(_wire, world, config)
    if config.sync.method == "local":
        return [LocalSgd(each, config.sync, world, settings) for each in selections]
    if config.sync.method == "powersgd":
        return [PowerSgd(each, config.sync, world, settings, progress) for each in selections]
    if config.train.shard != "optimizer" or world.size == 1:
        return [Replicated(each, wire(), settings) for each in selections]
    # All phases alike, so that a hook finds every gradient in one place.
    how = "whole tensors" if any(by_owner) else "slices"
    log.info(f"Sharding: the optimizer's state over all {world.size} ranks, in {how}")
    if any(by_owner):
        return [OwnedOptimizer(each, wire(), settings) for each in selections]
    for_hooks = HookGradients(world), has_hooks(model.task, config)
    return [SlicedOptimizer(each, wire(), settings, *for_hooks) for each in selections]


def _wire(world: World, config: Config) -> Wire:
    return (Int64Wire if config.train.exact else WIRES[config.sync.method])(world)
