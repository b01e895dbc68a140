"""Schedule-free optimizers (Defazio et al. 2024) train at one point, and evaluate at another."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError
from hvdtrain.task import Task

log = logging.getLogger(__name__)


def has_modes(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


@contextlib.contextmanager
def restoring(optimizer: Any) -> Iterator[None]:
    """Put back the optimizer's parameters after a block, by copying, so that no bit is lost."""
    weights = [parameter.detach() for parameter in _parameters(optimizer)]
    weights += [p.detach() for p in optimizer.state if torch.is_tensor(p) and not p.requires_grad]
    originals = [weight.clone() for weight in weights]
    yield
    torch._foreach_copy_(weights, originals)


def _parameters(optimizer: Any) -> Iterator[Tensor]:
    return (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)


class OptimizersAverage:
    """The weights after `optimizer.eval()`. They take the place of an EMA, in a checkpoint too."""

    def __init__(self, task: Task, optimizers: list[Any], config: Config) -> None:
        self._task, self._optimizers = task, list(filter(has_modes, optimizers))
        name = type(self._optimizers[0]).__name__
        if config.train.ema_decay:
            raise UsageError(f"{name} averages the weights itself. Unset train.ema_decay.")
        if config.sync.method == "local":
            raise UsageError(
                f"{name} does not work with sync=local, where each rank has weights of its own. "
                "Set sync=ring."
            )
        holders = Counter(p for each in optimizers for p in _parameters(each))
        if any(holders[p] > 1 for each in self._optimizers for p in _parameters(each)):
            raise UsageError(
                f"{name} averages its weights, so no other phase may train them. Give the phases "
                "separate params, or use another optimizer."
            )
        if any(isinstance(layer, _BatchNorm) and layer.training for layer in task.modules()):
            log.warning(
                f"{name} evaluates averaged weights, but BatchNorm's statistics are those of the "
                "weights in training, which can lower the scores. GroupNorm keeps no statistics."
            )

    def update(self, updates: int) -> None:
        """The optimizer's own step has done that."""

    @contextlib.contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(restoring(optimizer))
                optimizer.eval()
            yield
            for optimizer in self._optimizers:
                optimizer.train()

    def state_dict(self) -> dict[str, Tensor]:
        weights = self._task.state_dict(keep_vars=True)
        state = {weight for optimizer in self._optimizers for weight in optimizer.state}
        with self.in_place_of_weights():
            return {
                name: weight.detach().to("cpu", copy=True)
                for name, weight in weights.items()
                if torch.is_tensor(weight) and weight in state
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """They follow from the weights and the optimizer's state."""
