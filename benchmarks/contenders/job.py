"""A config's task, optimizer and planned microbatches, as plain PyTorch objects for the peers."""

import itertools
import os
import time
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.peers import WARM_UP_STEPS
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.sources import Sources
from hvdtrain.config.targets import locate
from hvdtrain.data.opening import open_source
from hvdtrain.data.plan import Position
from hvdtrain.distributed.placement import MOST_WORKERS
from hvdtrain.distributed.world import World
from hvdtrain.training.model import build_task
from hvdtrain.training.optim.lr_schedule import LrSchedule


class MeanLoss(torch.nn.Module):
    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any) -> torch.Tensor:
        loss, count = self.task.loss(batch)
        return loss / count


class Job:
    def __init__(self, overrides: list[str]) -> None:
        rank, size, local, neighbours = (
            int(os.environ[name])
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        self.config = config = load_config(Sources(), overrides)
        self.device = torch.device(f"cuda:{local}" if torch.cuda.is_available() else "cpu")
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        torch.set_num_threads(1)
        source = open_source(World(), config.data["train"], "data.train", config.seed, {})
        plan = source.plan(config.batch, config.seed)
        steps = itertools.islice(plan.steps(Position(size)), config.train.max_steps)
        mine = [step.microbatches[rank % len(step.microbatches)].examples for step in steps]
        workers = on_gpu * min(MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) // neighbours - 1))
        self.loader = DataLoader(
            source.dataset,
            batch_sampler=mine,
            collate_fn=source.collate,
            num_workers=workers,
            pin_memory=on_gpu,
        )
        self.model = MeanLoss(build_task(config, source.metadata(), self.device))
        self._schedule = LrSchedule.of(config, size, source.length, len(plan.epoch(0)))
        self._ends: list[float] = []

    def optimizer(self, **settings: Any) -> Any:
        optim = self.config.optim
        self._optimizer = locate(optim._target_, "optim")(
            self.model.parameters(), lr=self._lr(), **optim.arguments, **settings
        )
        return self._optimizer

    def _lr(self) -> float:
        step, rate = len(self._ends), self._schedule
        examples = step * rate.per_step * rate.examples_per_epoch // rate.microbatches_per_epoch
        return self.config.optim.lr * rate.factor(step, examples, step * rate.per_step)

    def clip(self) -> None:
        if self.config.optim.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optim.clip_norm)

    def end_step(self, loss: torch.Tensor, *optimizers: Any) -> None:
        """Read the loss as often as hvdtrain logs it, and follow the same schedule."""
        if (step := len(self._ends) + 1) % 10 == 0 or step in (WARM_UP_STEPS, len(self.loader)):
            assert loss.isfinite().item()
        self._ends.append(time.perf_counter())
        for optimizer in optimizers or [self._optimizer]:
            optimizer.param_groups[0]["lr"] = self._lr()

    def seconds_a_step(self) -> float:
        return (self._ends[-1] - self._ends[WARM_UP_STEPS - 1]) / (len(self._ends) - WARM_UP_STEPS)
