"""Exact evaluation: sums over every example once, added in plan order."""

import contextlib
import functools
import operator
from typing import Any

import numpy as np
import torch

from hvdtrain.activity import activity
from hvdtrain.cluster.world import World
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import Loading, load
from hvdtrain.data.plan import EVALUATION
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import map_tensors
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.training.precision import autocast

Scores = dict[str, Any]


class Evaluator:
    def __init__(
        self, sources: dict[str, Source], world: World, loading: Loading, config: Config
    ) -> None:
        self.sources, self._world, self._loading, self._config = sources, world, loading, config
        self._plans = {
            name: source.plan(config.batch, config.seed).epoch(EVALUATION)
            for name, source in sources.items()
        }

    def run(self, task: Task) -> Scores:
        """Return the scores, the same on every rank. A named set's are called NAME/SCORE."""
        was_training = task.training
        task.eval()
        scores: Scores = {}
        for name in self.sources:
            totals = self._totals(task, name)
            with activity.patiently("scoring"), self._world.together():
                own = {**task.scores(totals), "examples": totals["examples"]}
            scores |= {f"{name}/{key}".lstrip("/"): _plain(value) for key, value in own.items()}
        task.train(was_training)
        return self._world.share(scores)

    @torch.no_grad()
    def _totals(self, task: Task, name: str) -> dict[str, Any]:
        world, device, plan = self._world, self._loading.device, self._plans[name]
        mine = (plan[number] for number in range(world.rank, len(plan), world.size))
        results = {}
        activity.enter("evaluation")
        with contextlib.closing(load(self.sources[name], mine, self._loading)) as batches:
            for loaded in batches:
                activity.enter("evaluation")
                number = loaded.microbatch.number
                reseed(derive(self._config.seed, "evaluation", number), device)
                with autocast(self._config.train.precision, device):
                    sums = dict(task.statistics(loaded.batch))
                results[number] = {**sums, "examples": len(loaded.microbatch.examples)}
        activity.examples = None
        for theirs in world.gather(map_tensors(_widened, results)):
            results.update(theirs)
        columns: dict[str, list[Any]] = {}
        for number in sorted(results):
            for key, value in results[number].items():
                columns.setdefault(key, []).append(value)
        return {key: functools.reduce(operator.add, values) for key, values in columns.items()}


def _widened(tensor: torch.Tensor) -> Any:
    wide = (tensor.double() if tensor.is_floating_point() else tensor.long()).cpu()
    return wide.item() if wide.numel() == 1 else wide.numpy()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
