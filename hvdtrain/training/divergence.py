"""Tell weights that have diverged from a few bad examples, and say how to go back."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch.nn import Parameter

from hvdtrain.activity import phase
from hvdtrain.checkpoint.checkpointer import Checkpointer
from hvdtrain.checkpoint.shards import is_dtensor, local
from hvdtrain.data.reading import in_pieces
from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.text import some
from hvdtrain.training.progress import Progress
from hvdtrain.training.rehearsal.stage import Stage, tolerating_errors
from hvdtrain.training.rehearsal.traces import untouched
from hvdtrain.training.step import StepResult
from hvdtrain.training.stream import AssignedStep

log = logging.getLogger(__name__)

# A loss has exploded when it is above the run's first by this many times that one's size.
_EXPLOSION = 10
_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_sound(loss: float, first: float | None) -> bool:
    return math.isfinite(loss) and (
        first is None or loss <= first + _EXPLOSION * max(abs(first), 1)
    )


def note_step(progress: Progress, step: AssignedStep, result: StepResult, is_local: bool) -> None:
    """A step with a sound loss and gradient vouches for the weights that it started from.

    Only a loss that `is_local` has a value for one microbatch, to test later weights with.
    """
    decision, totals = result.decision, result.totals
    if is_local and decision.count and not decision.skipped:
        slot = next(slot for slot, count in enumerate(totals["count"]) if count)
        microbatch = step.microbatches[slot]
        progress.sample, progress.sample_epoch = microbatch.examples, microbatch.data_epoch
        progress.sample_loss = totals["loss"][slot] / totals["count"][slot]
    if decision.skipped in (None, "empty") and not decision.count:
        is_good = progress.good_until == progress.step - 2
    else:
        is_good = decision.skipped in (None, "overflow")
        is_good &= is_sound(decision.loss, progress.first_loss)
        if is_good and progress.first_loss is None:
            progress.first_loss = decision.loss
    if is_good:
        progress.good_until = progress.step - 1


class DivergenceGuard:
    """All ranks must make the same calls. `way_back` gives the words for going back to a step."""

    def __init__(
        self,
        world: World,
        stage: Stage,
        source: Source,
        checkpointer: Checkpointer,
        recorder: Recorder,
        way_back: Callable[[int], str],
    ) -> None:
        self._world, self._stage, self._source = world, stage, source
        self._checkpointer, self._recorder, self._way_back = checkpointer, recorder, way_back
        self._exempt: set[str] = set()

    def note_start(self) -> None:
        """Masks and sentinels, which never were finite, are no sign of divergence."""
        self._exempt = set(self._non_finite())

    def require_sound(self, progress: Progress) -> None:
        """Before a save: fail if the weights are not finite, or are why steps are skipped."""
        if names := [name for name in self._non_finite() if name not in self._exempt]:
            self._fail(f"After step {progress.step}, values in {some(names, 3)} are not finite")
        if progress.bad_in_a_row:
            self._retry_sample(progress)

    def good_at_the_end(self, progress: Progress) -> int:
        """Return the last good step of a job that ends here, since no step will follow to tell."""
        step, has_risen = progress.step, not self._retry_sample(progress)
        if not has_risen and progress.good_until >= step - 1 - progress.bad_in_a_row:
            return step
        if has_risen or (progress.good_until < step - 3 and not progress.bad_in_a_row):
            since = min(progress.good_until + 2, step)
            log.warning(
                f"Since step {since} the loss has been far above its first value, "
                f"{progress.first_loss or 0:.4g}. If that is a divergence: {self.advice()}"
            )
        return progress.good_until

    def advice(self) -> str:
        step = self._checkpointer.last_good()
        self._recorder.note(last_good=step)
        if not step:
            return (
                "There is no checkpoint from before the divergence. Start again "
                f"{self._way_back(0)}"
            )
        return f"The last good checkpoint is that of step {step}. Go back {self._way_back(step)}"

    def _fail(self, symptom: str) -> NoReturn:
        raise SharedError(f"{symptom}: the run has diverged. {self.advice()}")

    def _retry_sample(self, progress: Progress) -> bool:
        """Run the last microbatch that trained well again. Returns whether it still does.

        If not, the weights are at fault, and the run fails unless its loss has only risen.
        """
        if not (examples := progress.sample):
            return True
        stage = self._stage
        loss: Any = None
        with phase("testing the weights"):
            with tolerating_errors(), untouched(stage.task):
                pieces = in_pieces(examples, stage.loader_options.split)
                batches = stage.batches(self._source, progress.sample_epoch, pieces)
                values = [stage.loss(batch).values for batch in batches]
                if count := sum(each["count"] for each in values):
                    loss = sum(each["loss"] for each in values) / count
            losses = self._world.allgather(loss)
        usual = max(progress.sample_loss, progress.first_loss or -math.inf)
        if any(each is None or is_sound(each, usual) for each in losses):
            return True
        if progress.bad_in_a_row or not math.isfinite(losses[0]):
            self._fail(
                f"After step {progress.step}, the loss is {losses[0]:.4g} on examples whose loss "
                f"was {progress.sample_loss:.4g}"
            )
        return False

    def _non_finite(self) -> list[str]:
        """Return the parameters with a NaN or an infinity, and the buffers with a NaN."""
        state = self._stage.task.state_dict(keep_vars=True)
        own = {name: local(value) for name, value in state.items() if torch.is_tensor(value)}
        names = [
            name
            for name, tensor in _with_non_finite_sums(own).items()
            if (~tensor.isfinite() if isinstance(state[name], Parameter) else tensor.isnan()).any()
        ]
        if not any(map(is_dtensor, state.values())):
            return names
        found = set().union(*self._world.allgather(names))
        return [name for name in state if name in found]


@torch.no_grad()
def _with_non_finite_sums(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A sum needs no memory, and all are read from the device at once."""
    tensors = {n: t for n, t in state.items() if torch.is_tensor(t) and t.dtype in _SUMMABLE}
    if not (sums := [tensor.sum().float() for tensor in tensors.values()]):
        return {}
    finite = torch.stack([each.to(sums[0].device) for each in sums]).isfinite().tolist()
    return {name: tensors[name] for name, ok in zip(tensors, finite, strict=True) if not ok}
