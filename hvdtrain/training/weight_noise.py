"""Variational noise: a step's gradient is taken at w + N(0, train.weight_noise²)."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.checkpoint.shards import Split, is_dtensor, local
from hvdtrain.config.schema import TrainConfig
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.training.layout import Layout
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.progress import Progress


@dataclass
class WeightNoise:
    task: Task
    train: TrainConfig
    schedule: LrSchedule
    seed: int
    layout: Layout

    def applied(self, progress: Progress) -> contextlib.AbstractContextManager[None]:
        """Add the next step's noise, the same on every rank, for the length of a block."""
        deviation, start = self.train.weight_noise, self.train.weight_noise_from
        if not deviation or self.schedule.reference_steps(progress.microbatches) < start:
            return contextlib.nullcontext()
        return self._noisy(deviation, derive(self.seed, "weight noise", progress.step + 1))

    @contextlib.contextmanager
    def _noisy(self, deviation: float, seed: int) -> Iterator[None]:
        chosen = dict.fromkeys(self.layout.replaced.get(p, p) for p in self.task.noisy_parameters())
        parameters = [parameter for parameter in chosen if parameter.requires_grad]
        weights = list(map(local, parameters))
        # Undone by copying: subtracting the noise would leave rounding errors behind.
        originals = [weight.clone() for weight in weights]
        reseed(seed, weights[0].device if weights else None)
        for parameter, weight in zip(parameters, weights, strict=True):
            weight.add_(self._noise(parameter), alpha=deviation)
        yield
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)

    def _noise(self, parameter: Parameter) -> Tensor:
        """A shard gets its rows of what the whole tensor would get."""
        if not is_dtensor(parameter):
            return torch.randn_like(parameter.detach())
        own, layout = local(parameter), self.layout
        whole = Split(parameter.shape, (), layout.strides.get(parameter)).empty(
            own.dtype, own.device
        )
        span = Split.by_rows(parameter.shape, layout.places).spans[layout.world.rank]
        return whole.normal_().reshape(-1)[slice(*span)].view_as(own)
