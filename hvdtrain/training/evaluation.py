"""Exact evaluation: sums over every example once, added in plan order."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hvdtrain.activity import activity, phase
from hvdtrain.adapter import Adapter, note_batch_index
from hvdtrain.config.phases import main_phase, phases_of
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import Loader, LoaderOptions
from hvdtrain.data.plan import EVALUATION
from hvdtrain.data.reading import LoadedBatch
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import copied, map_tensors
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.errors import UsageError
from hvdtrain.media import Media
from hvdtrain.modes import eval_mode
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Logged, Task, start_logging
from hvdtrain.text import suggestion
from hvdtrain.training import metric_objects
from hvdtrain.training.embedded_set import EmbeddedBatch, own_groups
from hvdtrain.training.logged import as_numbers, ratios
from hvdtrain.training.losses import JOINT, checked_loss, loss_methods
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.precision import autocast
from hvdtrain.training.task_media import MediaCollector

log = logging.getLogger(__name__)

Scores = dict[str, Any]
Work = Callable[[Any, list[int]], Any]
# One batch's sums, and what was logged for it with the count that goes with that.
BatchResult = tuple[dict[str, Any], tuple[Logged, Any]]


class ScoringError(SharedError):
    """The sums were made, but could not be turned into the scores that the run needs."""


class StoppedError(Exception):
    """Every rank has left an evaluation early, since one was asked to stop."""


class NoGrad:
    """Calls without autograd, until a task turns out to need it, as for a gradient in its loss."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._needed = device, False

    def __call__(self, seed: int, function: Callable[..., Any], batch: Any, *more: Any) -> Any:
        if not self._needed:
            # A try that fails may have drawn random numbers, and changed its batch.
            reseed(seed, self._device)
            try:
                with torch.no_grad():
                    return function(copied(batch), *more)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
            self._needed = True
        reseed(seed, self._device)
        with torch.enable_grad():
            return function(batch, *more)


class Evaluator:
    """All sets share one set of loader workers, which stay until `close`."""

    def __init__(
        self,
        sources: dict[str, Source],
        world: World,
        loader_options: LoaderOptions,
        config: Config,
    ) -> None:
        self.sources, self._world, self._precision = sources, world, config.train.precision
        self._config, batch = config, config.batch
        self._loader_options, self._seed = loader_options, loader_options.seed
        self._no_grad = NoGrad(loader_options.device)
        self._measured: list[Any] = []
        # The text and images that the task logged in the last `run`.
        self.media: list[Media] = []
        self._collector, self._passes = MediaCollector(), 0
        # Asked after each microbatch. It need not be true on all ranks at once.
        self.should_stop: Callable[[], bool] = lambda: False
        self.plans = {
            name: source.evaluation_plan(batch, self._seed).epoch(EVALUATION)
            for name, source in sources.items()
        }
        most = max((len(self._mine(name)) for name in sources), default=0)
        workers = min(loader_options.workers, most)
        self._loader = Loader(sources, replace(loader_options, workers=workers))

    def close(self) -> None:
        self._loader.close()

    def run(self, task: Task, sample: bool = False) -> tuple[Scores, dict[str, str]]:
        """Return the scores, the same on every rank, and on rank 0 the task's reports.

        A named set's are called NAME/SCORE and NAME/FILE. A `sample` is one microbatch a rank.
        """
        scores: Scores = {}
        reports: dict[str, str] = {}
        self._measured, self.media = [], []
        methods, main = self._methods(task)
        for name in self.sources:
            self._collector = MediaCollector()
            if isinstance(task, Adapter):
                with phase("evaluation"), self._world.fail_together():
                    task.begin_evaluation()
            with metric_objects.measuring(task, self._world) as measured:
                by_phase = {p: self._sums(task, name, m, sample) for p, m in methods.items()}
            self._measured += measured
            if None in by_phase.values():
                if isinstance(task, Adapter):
                    task.leave_evaluation()
                raise StoppedError
            with phase("scoring", long_running=True), self._world.fail_together(ScoringError):
                totals, logged = _added([sums for sums, _ in by_phase[main] or ()]), Scores()
                for phase_name, results in by_phase.items():
                    logged |= _logged_scores(phase_name, results or [])
                with self._collector.listening(task, math.inf):
                    own = {**task.scores(totals), **logged, "examples": totals["examples"]}
                    texts = task.reports(totals) if self._world.rank == 0 else {}
            with phase("logging"):
                self.media += self._collector.gather(
                    self._world, f"val/{name}/" if name else "val/"
                )
            reports |= {f"{name}/{file}".lstrip("/"): text for file, text in texts.items()}
            scores |= {f"{name}/{key}".lstrip("/"): _plain(value) for key, value in own.items()}
        return self._world.broadcast_object(scores), reports

    def reset_metrics(self) -> None:
        """Clear the torchmetrics objects that the last `run` filled."""
        metric_objects.reset(self._measured)

    def score(self, scores: Scores, metric: str) -> float:
        """Find `eval.metric` among the scores. A bare name means the first set's."""
        found = scores.get(metric, scores.get(f"{next(iter(self.sources))}/{metric}"))
        if not isinstance(found, int | float):
            numbers = [name for name, value in scores.items() if isinstance(value, int | float)]
            raise ScoringError(
                f"eval.metric={metric} is not among the scores ({', '.join(numbers)})."
                + (suggestion(metric, numbers) or " Set it to one of them."),
                exit_status=2,
            )
        return found

    def predict(
        self, task: Task, name: str, method: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """Return what `task.predict`, or that method, gives each example, in the set's order."""
        work = functools.partial(_predictions, task, method or task.predict)
        results = self._each_piece(task, name, work)
        by_example = dict(pair for pairs in results or () for pair in pairs)
        return [_plain(by_example[index]) for index in range(len(by_example))]

    def read_examples(self, seconds: float) -> None:
        """Load this rank's share of each set, for that long at most, to meet an unreadable one."""
        for name, source in self.sources.items():
            end, left = time.monotonic() + seconds / len(self.sources), len(self._mine(name))
            with contextlib.closing(self._load(name, self._mine(name))) as batches:
                while left and time.monotonic() < end:
                    with phase(f"reading {source.where}"):
                        next(batches)
                    left -= 1
            if left:
                share = 1 - left / len(self._mine(name))
                log.info(
                    f"Checked that the first {share:.0%} of {source.where} can be read. The rest "
                    "is first read at an evaluation."
                )
        activity.examples = ""

    def _methods(self, task: Task) -> tuple[dict[str, str], str]:
        """Return the methods that score a set, by phase, and the phase whose sums are the set's."""
        kind, phases = type(task), phases_of(self._config)
        methods = loss_methods(kind, self._config)
        if kind.statistics is not Task.statistics or methods == {"": "loss"}:
            return {"": "statistics"}, ""
        return methods, phases[main_phase(phases)].name

    def _sums(self, task: Task, name: str, method: str, sample: bool) -> list[BatchResult] | None:
        world, device = self._world, self._loader_options.device
        work = functools.partial(_sums, task, method)
        if method != JOINT:
            return self._each_piece(task, name, work, sample)
        (buffers := Buffers(task, world, exact=False)).snapshot()
        batches = self._each_piece(
            task, name, functools.partial(EmbeddedBatch, task, device), sample
        )
        if batches is None:
            return None
        mine, groups = {}, own_groups(batches, self._config.eval.joint_examples, world, device)
        with world.fail_together(), phase(f"{JOINT} in an evaluation"), eval_mode(task):
            for number, rows, examples in groups:
                buffers.restore()  # a queue would hold this rank's earlier groups
                seed = derive(self._seed, JOINT, -1, number)
                if number % world.size == world.rank:
                    with self._listening(task, 1, number):
                        mine[number] = self._call(seed, work, rows, examples)
                    continue
                with metric_objects.unmeasured(task):
                    self._call(seed, work, rows, examples)
        merged = {n: each for theirs in world.allgather(mine) for n, each in theirs.items()}
        return [merged[n] for n in sorted(merged)] + [({}, batch.logged) for batch in batches]

    def _mine(self, name: str) -> range:
        return range(self._world.rank, len(self.plans[name]), self._world.size)

    def _load(self, name: str, numbers: range) -> Any:
        microbatches = (self.plans[name][number] for number in numbers)
        self._loader.follow_changes(name)
        return self._loader.load(name, microbatches)

    def _each_piece(
        self, task: Task, name: str, work: Work, sample: bool = False
    ) -> list[Any] | None:
        """Share a set out among the ranks. Returns every piece's result in plan order, or None."""
        world, results = self._world, {}
        self._passes += 1
        batches = self._load(name, mine := self._mine(name)[: 1 if sample else None])
        # A sample is short, so its ranks can wait for each other and fail with one message.
        together = world.fail_together() if sample else contextlib.nullcontext()
        with together, phase("evaluation"), eval_mode(task), contextlib.closing(batches):
            for loaded in batches:
                note_batch_index(task, loaded.microbatch.number)
                results[loaded.microbatch.number] = list(self._results(task, loaded, work))
                if self.should_stop():
                    break
        activity.examples = ""
        gathered = world.allgather(results if len(results) == len(mine) else None)
        if None in gathered:
            return None
        for theirs in gathered:
            results.update(theirs or {})
        return [result for number in sorted(results) for result in results[number]]

    def _results(self, task: Task, loaded: LoadedBatch, work: Work) -> Iterator[Any]:
        for piece, (batch, examples) in enumerate(zip(loaded.batches, loaded.pieces, strict=True)):
            seed = derive(self._seed, "evaluation", *loaded.microbatch.place(piece)[1:])
            with self._listening(task, 0, loaded.microbatch.number, piece):
                result = self._call(seed, work, batch, examples)
            yield result

    def _listening(self, task: Task, *position: int) -> contextlib.AbstractContextManager[None]:
        """A rank goes through a set in order, so a name that it has is not worth another copy."""
        self._collector.unwanted = frozenset(self._collector.found)
        return self._collector.listening(task, self._passes, *position)

    def _call(self, seed: int, work: Work, given: Any, examples: list[int]) -> Any:
        with phase("evaluation"), autocast(self._precision, self._loader_options.device):
            return map_tensors(widened, self._no_grad(seed, work, given, examples))


def _sums(task: Task, method: str, given: Any, examples: list[int]) -> BatchResult:
    logged = start_logging(task)
    result = getattr(task, method)(given)
    if method != "statistics":
        result = dict(zip(("loss", "count"), checked_loss(task, result, method), strict=True))
    sums = {**result, "examples": len(examples)}
    return sums, (logged, sums.get("count", len(examples)))


def _logged_scores(phase_name: str, results: list[BatchResult]) -> Scores:
    """Return what was logged, and for a named phase its loss."""
    found = ratios([{n: as_numbers(*entry) for n, (_, entry) in enumerate(results)}])
    if not phase_name:
        return found
    totals = _added([sums for sums, _ in results])
    loss = totals["loss"] / totals["count"] if totals["count"] else math.nan
    return {f"{phase_name}/{name}": value for name, value in {"loss": loss, **found}.items()}


def _predictions(
    task: Task, method: Callable[[Any], Any], batch: Any, examples: list[int]
) -> list[tuple[int, Any]]:
    results = method(batch)
    if isinstance(results, dict | str) or len(results) != len(examples):
        raise UsageError(f"{type(task).__name__}.predict must return one result for each example.")
    return list(zip(examples, results.cpu() if torch.is_tensor(results) else results, strict=True))


def _added(parts: list[dict[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            if isinstance(value, list):
                totals.setdefault(key, []).extend(value)
                continue
            shapes = {getattr(each, "shape", ()) for each in (totals.get(key), value)} - {()}
            if len(shapes) > 1:
                raise UsageError(
                    f"statistics gives {key!r} in the shapes {' and '.join(map(str, shapes))}, "
                    "which cannot be added. Return a value for each example as a list (.tolist()): "
                    "lists are joined."
                )
            totals[key] = totals.get(key, 0) + value
    return totals


def widened(tensor: torch.Tensor) -> Any:
    """Return a number or an array on the host, wide enough to be summed over a whole set."""
    tensor = tensor.detach()
    wide = (tensor.double() if tensor.is_floating_point() else tensor.long()).cpu()
    return wide.item() if wide.dim() == 0 else wide.numpy()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
