"""`sync`: how the replicas are kept alike."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key

SYNC_METHODS = ("ring", "fp16", "powersgd", "local")


@dataclass
class SyncConfig(Section):
    method: str = key("ring", "How replicas agree; `sync=` sets it", choices=SYNC_METHODS)
    approximation_rank: int = key(
        16, "`powersgd`: the rank of the factors that travel for each matrix", ge=1, le=1024
    )
    warmup_steps: int = key(
        10, "`powersgd`: the run's first steps, which send whole gradients", ge=0
    )
    local_steps: int = key(16, "`local`: steps from one average to the next", ge=1)
    outer_lr: float = key(0.7, "`local`: the learning rate of the outer step", gt=0)
    outer_momentum: float = key(0.5, "`local`: its Nesterov momentum", ge=0, le=0.99)
