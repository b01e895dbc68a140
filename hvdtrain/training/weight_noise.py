"""Variational noise: a step's gradient is taken at w + N(0, train.weight_noise²)."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hvdtrain.config.schema import TrainConfig
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.progress import Progress


@dataclass
class WeightNoise:
    task: Task
    train: TrainConfig
    schedule: LrSchedule
    seed: int

    def applied(self, progress: Progress) -> contextlib.AbstractContextManager[None]:
        """Add the next step's noise, the same on every rank, for the length of a block."""
        deviation, start = self.train.weight_noise, self.train.weight_noise_from
        if not deviation or self.schedule.reference_steps(progress.microbatches) < start:
            return contextlib.nullcontext()
        return self._noisy(deviation, derive(self.seed, "weight noise", progress.step + 1))

    @contextlib.contextmanager
    def _noisy(self, deviation: float, seed: int) -> Iterator[None]:
        chosen = dict.fromkeys(self.task.noisy_parameters())
        weights = [parameter.detach() for parameter in chosen if parameter.requires_grad]
        # Undone by copying: subtracting the noise would leave rounding errors behind.
        originals = [weight.clone() for weight in weights]
        reseed(seed, weights[0].device if weights else None)
        for weight in weights:
            weight.add_(torch.randn_like(weight), alpha=deviation)
        yield
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
