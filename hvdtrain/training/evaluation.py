"""Exact evaluation: sums over every example once, added in plan order."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hvdtrain.activity import activity, phase
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.loader import LoadedBatch, LoaderOptions, load
from hvdtrain.data.plan import EVALUATION
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import map_tensors
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.modes import eval_mode
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Logged, Task, start_logging
from hvdtrain.training.logged import as_numbers, ratios
from hvdtrain.training.precision import autocast

Scores = dict[str, Any]


class Evaluator:
    def __init__(
        self,
        sources: dict[str, Source],
        world: World,
        loader_options: LoaderOptions,
        batch: BatchConfig,
        precision: str,
    ) -> None:
        self.sources, self._world, self._precision = sources, world, precision
        self._loader_options, self._seed = loader_options, loader_options.seed
        self._plans = {
            name: source.plan(batch, self._seed).epoch(EVALUATION)
            for name, source in sources.items()
        }

    def run(self, task: Task) -> tuple[Scores, dict[str, str]]:
        """Return the scores, the same on every rank, and on rank 0 the task's reports.

        A named set's are called NAME/SCORE and NAME/FILE.
        """
        scores: Scores = {}
        reports: dict[str, str] = {}
        for name in self.sources:
            results = self._each_microbatch(task, name, functools.partial(_statistics, task))
            with phase("scoring", long_running=True), self._world.fail_together():
                totals = _added([sums for sums, _ in results])
                logged = ratios([{n: as_numbers(*entry) for n, (_, entry) in enumerate(results)}])
                own = {**task.scores(totals), **logged, "examples": totals["examples"]}
                texts = task.reports(totals) if self._world.rank == 0 else {}
            reports |= {f"{name}/{file}".lstrip("/"): text for file, text in texts.items()}
            scores |= {f"{name}/{key}".lstrip("/"): _plain(value) for key, value in own.items()}
        return self._world.broadcast_object(scores), reports

    def score(self, scores: Scores, metric: str) -> float | None:
        """Find `eval.metric` among the scores. A bare name means the first set's."""
        found = scores.get(metric, scores.get(f"{next(iter(self.sources))}/{metric}"))
        return found if isinstance(found, int | float) else None

    def predict(self, task: Task, name: str) -> list[Any]:
        """Return a result for each example of a set, in the set's order."""
        results = self._each_microbatch(task, name, functools.partial(_predictions, task))
        by_example = dict(pair for pairs in results for pair in pairs)
        return [_plain(by_example[index]) for index in range(len(by_example))]

    @torch.no_grad()
    def _each_microbatch(
        self, task: Task, name: str, work: Callable[[LoadedBatch], Any]
    ) -> list[Any]:
        """Share a set out among the ranks. Returns every microbatch's result, in plan order."""
        world, device, plan = self._world, self._loader_options.device, self._plans[name]
        mine = (plan[number] for number in range(world.rank, len(plan), world.size))
        results = {}
        batches = load(self.sources[name], mine, self._loader_options)
        with phase("evaluation"), eval_mode(task), contextlib.closing(batches):
            for loaded in batches:
                reseed(derive(self._seed, "evaluation", loaded.microbatch.number), device)
                with phase("evaluation"), autocast(self._precision, device):
                    results[loaded.microbatch.number] = map_tensors(_widened, work(loaded))
        activity.examples = None
        for theirs in world.allgather(results):
            results.update(theirs)
        return [results[number] for number in range(len(plan))]


def _statistics(task: Task, loaded: LoadedBatch) -> tuple[dict[str, Any], tuple[Logged, Any]]:
    logged, examples = start_logging(task), len(loaded.microbatch.examples)
    sums = {**task.statistics(loaded.batch), "examples": examples}
    return sums, (logged, sums.get("count", examples))


def _predictions(task: Task, loaded: LoadedBatch) -> list[tuple[int, Any]]:
    results, examples = task.predict(loaded.batch), loaded.microbatch.examples
    if isinstance(results, dict | str) or len(results) != len(examples):
        raise UsageError(f"{type(task).__name__}.predict must return one result for each example.")
    return list(zip(examples, results.cpu() if torch.is_tensor(results) else results, strict=True))


def _added(parts: list[dict[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            if isinstance(value, list):
                totals.setdefault(key, []).extend(value)
            else:
                totals[key] = totals.get(key, 0) + value
    return totals


def _widened(tensor: torch.Tensor) -> Any:
    wide = (tensor.double() if tensor.is_floating_point() else tensor.long()).cpu()
    return wide.item() if wide.dim() == 0 else wide.numpy()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
