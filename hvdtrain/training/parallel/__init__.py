"""Who holds what (`Parallel`), and how gradients travel (`wire/`)."""

from hvdtrain.config.schema import SyncConfig, TrainConfig
from hvdtrain.distributed.world import World
from hvdtrain.task import Task
from hvdtrain.training.parallel.interface import Parallel
from hvdtrain.training.parallel.local_sgd import LocalSgd
from hvdtrain.training.parallel.replicated import Replicated
from hvdtrain.training.parallel.wire import WIRES, Int64Wire

# Part of an exact run's arithmetic, since clipping multiplies by the norm.
_EXACT_NORM_MEGABYTES = 4


def build_parallel(
    task: Task, sync: SyncConfig, train: TrainConfig, world: World, on_gpu: bool
) -> Parallel:
    megabytes = train.bucket_megabytes(on_gpu)
    if sync.method == "local":
        return LocalSgd(task, sync, world, megabytes, train.overlap)
    if train.exact:
        return Replicated(task, Int64Wire(world), megabytes, train.overlap, _EXACT_NORM_MEGABYTES)
    return Replicated(task, WIRES[sync.method](world), megabytes, train.overlap)
