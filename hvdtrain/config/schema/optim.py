"""`optim`: the optimizer, its learning rate, and gradient clipping."""

from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key


@dataclass
class OptimConfig(Section):
    """Other keys under `optim` are the optimizer's constructor arguments."""

    _target_: str = key("torch.optim.SGD", "The optimizer's class")
    lr: float = key(0.01, "The learning rate at the reference batch", ge=0)
    scaling: str | None = key(
        None,
        "How the learning rate follows the global batch. Default: linear for SGD, else sqrt",
        choices=("linear", "sqrt", "none"),
    )
    reference_batch: float | None = key(
        None, "The global batch at which `lr` was tuned. Default: one microbatch", gt=0
    )
    reference_unit: str | None = key(
        None,
        "The unit of `reference_batch`. Default: that of the microbatch's limit",
        choices=("examples", "tokens", "seconds"),
    )
    decay_norms_and_biases: bool = key(True, "Apply weight decay to 0-D and 1-D parameters too")
    clip_norm: float | None = key(None, "Largest norm of the step's gradient", gt=0)
    clip_value: float | None = key(None, "Largest absolute value of any one gradient element", gt=0)
    skip_norm: float | None = key(None, "Skip a step whose gradient has a larger norm", gt=0)

    def __post_init__(self) -> None:
        self.arguments: dict[str, Any] = {}
