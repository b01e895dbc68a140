"""Run a task on a few examples."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hvdtrain.activity import activity
from hvdtrain.data.loader import LoaderOptions, WorkerError, load
from hvdtrain.data.plan import Microbatch
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import copied, map_tensors
from hvdtrain.distributed.advice import gpu_fault
from hvdtrain.errors import UsageError
from hvdtrain.modes import eval_mode
from hvdtrain.seeding import derive
from hvdtrain.task import Task, start_logging
from hvdtrain.training.evaluation import NoGrad, widened
from hvdtrain.training.layout import ShardingError
from hvdtrain.training.logged import as_numbers
from hvdtrain.training.losses import batch_loss
from hvdtrain.training.precision import autocast
from hvdtrain.training.rehearsal.traces import untouched
from hvdtrain.training.rows import Rows

# As a stage's method: a sum over the rows of `embed`, which stands in for a loss.
EMBED = "embed"


@dataclass
class Outcome:
    """What a task gave for one batch. `logged` has each name's total and count."""

    values: dict[str, Any]
    logged: dict[str, tuple[float, float]]


@dataclass
class Stage:
    """`method` is the task's that gives the loss."""

    task: Task
    loader_options: LoaderOptions
    precision: str
    method: str = "loss"

    def __post_init__(self) -> None:
        self._no_grad = NoGrad(self.loader_options.device)

    @property
    def name(self) -> str:
        return type(self.task).__name__

    def batches(self, source: Source, epoch: int, groups: list[list[int]]) -> list[Any]:
        """Return a batch for each group of examples, or none at all if any cannot be read."""
        microbatches = [Microbatch(epoch, number, group) for number, group in enumerate(groups)]
        options = self.loader_options.for_a_sample(split=1)
        loaded = list(load(source, microbatches, options, skip_unreadable=True))
        activity.examples = ""
        return [] if any(each.unreadable for each in loaded) else [e.batches[0] for e in loaded]

    def loss(self, batch: Any, trial: int = 0) -> Outcome:
        """Run `loss` in the mode that the task is in. Each `trial` has other random numbers."""

        def loss_and_count(batch: Any) -> dict[str, Any]:
            if self.method == EMBED:
                rows = self._rows(batch)
                return {"loss": sum(map(_weighted_sum, rows.tensors)), "count": len(rows)}
            loss, count = batch_loss(self.task, self.method)(batch)
            return {"loss": loss, "count": count}

        return self._outcome(loss_and_count, batch, trial)

    def embed(self, batch: Any) -> Rows:
        return self.call(self._rows, batch).copied(self.loader_options.device)

    def statistics(self, batch: Any, trial: int = 0) -> Outcome:
        return self._outcome(self.task.statistics, batch, trial)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout or BatchNorm's batch statistics, an example's loss is its own."""
        with untouched(self.task), eval_mode(self.task):
            yield

    @contextlib.contextmanager
    def training_steadily(self) -> Iterator[None]:
        """The user's own layers train, as a detector must to give a loss. torch's do not."""
        with untouched(self.task):
            for module in self.task.modules():
                if type(module).__module__.startswith("torch.nn."):
                    module.training = False
            yield

    def call(self, method: Callable[[Any], Any], batch: Any, trial: int = 0) -> Any:
        seed = derive(self.loader_options.seed, "rehearsal", trial)
        with autocast(self.precision, self.loader_options.device):
            return self._no_grad(seed, method, copied(batch))

    def _rows(self, batch: Any) -> Rows:
        embedded = getattr(self.task, EMBED)(batch)
        return Rows.of(self.task, embedded, None, self.loader_options.device)

    def _outcome(self, method: Callable[[Any], Any], batch: Any, trial: int) -> Outcome:
        logged, result = self.call(lambda b: (start_logging(self.task), method(b)), batch, trial)
        values = map_tensors(widened, dict(result))
        sums: dict[str, tuple[float, float]] = {}
        for name, total, count in as_numbers(logged, values.get("count", float("nan"))):
            before = sums.get(name, (0.0, 0.0))
            sums[name] = (before[0] + total, before[1] + count)
        return Outcome(values, sums)


def _weighted_sum(rows: torch.Tensor) -> torch.Tensor:
    """The weights tell apart rows that all have one norm."""
    flat = rows.reshape(len(rows), -1).double().abs()
    return (flat * (1 + torch.arange(flat.shape[1], device=flat.device).cos())).sum()


@contextlib.contextmanager
def tolerating_errors() -> Iterator[None]:
    """A task need not take a test's odd batches. If it takes no batch, step 1 will say so."""
    try:
        yield
    except (RefusedError, ShardingError, WorkerError):
        raise
    except Exception:
        if gpu_fault():
            raise


class RefusedError(UsageError):
    """What a test has found is so wrong that the run does not start."""
