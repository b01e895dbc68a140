"""`optim`: the optimizer, its learning rate, and gradient clipping."""

from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key


@dataclass
class OptimConfig(Section):
    """Other keys under `optim` are the optimizer's constructor arguments."""

    _target_: str = key(
        "torch.optim.SGD",
        "The optimizer's class. Keys under `optim` that are not listed here are its arguments",
    )
    lr: float = key(
        0.01,
        "The learning rate for a global batch of `optim.reference_batch`; `optim.scaling` adapts "
        "it to the real one",
        ge=0,
    )
    scaling: str | None = key(
        None,
        "How the learning rate grows with the global batch. Default: linear for SGD, sqrt for "
        "other optimizers",
        choices=("linear", "sqrt", "none"),
    )
    reference_batch: float | None = key(
        None, "The global batch at which `optim.lr` was tuned. Default: one microbatch", gt=0
    )
    reference_unit: str | None = key(
        None,
        "The unit of `optim.reference_batch`. Default: the unit that limits the microbatch",
        choices=("examples", "tokens", "seconds"),
    )
    decay_norms_and_biases: bool = key(
        True, "Apply weight decay also to biases, norms' weights and other 0-D and 1-D parameters"
    )
    clip_norm: float | None = key(None, "Clip the global batch's gradient to this norm", gt=0)
    clip_value: float | None = key(
        None, "Clip each element of the gradient to this absolute value", gt=0
    )
    skip_norm: float | None = key(None, "Skip a step whose gradient norm is above this", gt=0)

    def __post_init__(self) -> None:
        self.arguments: dict[str, Any] = {}
