"""How an optimizer's work may be divided among ranks, under `train.shard`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.nn import Parameter

from hvdtrain.seeding import reseed
from hvdtrain.training.optim.groups import Group

# A subclass may do anything, so only these very classes get slices.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
_TRIAL_STEPS, _TRIAL_GROUPS = 8, 4


def needs_whole_tensors(target: Any) -> bool:
    return target not in _ELEMENTWISE


def couples_parameters(build: Callable[[list[Group]], Any], groups: list[Group]) -> bool:
    """Does a parameter's update depend on the others, as through a global norm or step size?

    Each group's settings are tried on small tensors: together, and with no gradient for the others.
    """
    groups = groups[:_TRIAL_GROUPS]
    shapes = [(8, 4, 3, 3, 3)[: group["params"][0].dim()] for group in groups for _ in range(2)]

    def trained(only: int | None) -> list[Parameter]:
        reseed(0)
        small = [
            Parameter(0.01 * torch.randn(shape).to(groups[0]["params"][0].device))
            for shape in shapes
        ]
        drifts = list(map(torch.randn_like, small))
        optimizer = build([{**g, "params": small[2 * n : 2 * n + 2]} for n, g in enumerate(groups)])
        for step in range(_TRIAL_STEPS):
            reseed(step)
            for number, parameter in enumerate(small):
                # The tensors take turns to be largest, or a common factor could cancel out.
                gradient = (drifts[number] + torch.randn_like(parameter)) * 4 ** (
                    (step + number) % 3
                )
                parameter.grad = gradient if only in (None, number % 2) else None
            optimizer.step()
        return small

    together = trained(None)
    pairs = (zip(trained(only)[only::2], together[only::2], strict=True) for only in range(2))
    return not all(alone.equal(other) for alone, other in itertools.chain(*pairs))
