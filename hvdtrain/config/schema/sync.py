"""`sync`: how the replicas are kept alike."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key

SYNC_METHODS = ("ring", "fp16", "powersgd", "local")


@dataclass
class SyncConfig(Section):
    method: str = key(
        "ring",
        "How ranks combine their work: a plain allreduce of gradients (`ring`), one in fp16, "
        "PowerSGD compression, or local SGD. Set it with `sync=NAME`",
        choices=SYNC_METHODS,
    )
    approximation_rank: int = key(
        16,
        "For `sync=powersgd`: the matrix rank to which each gradient is compressed",
        ge=1,
        le=1024,
    )
    warmup_steps: int = key(
        10, "For `sync=powersgd`: how many first steps send uncompressed gradients", ge=0
    )
    local_steps: int = key(
        16,
        "For `sync=local`: the steps that each rank takes alone before the weights are averaged",
        ge=1,
    )
    outer_lr: float = key(
        0.7,
        "For `sync=local`: the learning rate of the outer optimizer, which applies the ranks' mean "
        "change of weights",
        gt=0,
    )
    outer_momentum: float = key(
        0.5, "For `sync=local`: the outer optimizer's Nesterov momentum", ge=0, le=0.99
    )
