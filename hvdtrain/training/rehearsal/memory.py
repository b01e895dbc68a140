"""Try the hardest microbatches now, not hours into the run, and find `batch.split=auto`."""

import gc
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from hvdtrain.activity import activity, phase
from hvdtrain.data.loader import LoaderOptions, load
from hvdtrain.data.plan import Microbatch
from hvdtrain.data.source import Source
from hvdtrain.errors import LESS_MEMORY, UsageError, is_out_of_memory
from hvdtrain.task import Task
from hvdtrain.training.rehearsal.traces import untouched
from hvdtrain.training.step import TrainStep

log = logging.getLogger(__name__)

# The share of a GPU's memory that `auto` leaves for fragmentation and for the optimizer's step.
_HEADROOM = 0.05


@dataclass
class MemoryProbe:
    task: Task
    train_step: TrainStep
    source: Source
    hardest: list[Microbatch]
    loader_options: LoaderOptions

    def require_fit(self, split: int) -> None:
        if not self._fits(split):
            pieces = f", in {split} pieces" * (split > 1)
            raise UsageError(
                f"The largest microbatch does not fit in memory{pieces}. {LESS_MEMORY}"
            )

    def find_split(self, least: int, most: int) -> int:
        """Double from `least` until this rank has room. `most` leaves one example in a piece."""
        split = min(least, most)
        while not self._fits(split, with_headroom=split < most):
            if split == most:
                raise UsageError(
                    "Even one example at a time does not fit in memory (batch.split=auto). Try "
                    "train.precision=bf16, activation checkpointing, shorter examples, or "
                    "train.shard=weights."
                )
            split = min(2 * split, most)
        return split

    def _fits(self, split: int, with_headroom: bool = False) -> bool:
        options = self.loader_options.for_a_sample(split)
        spare = 0
        if with_headroom and options.device.type == "cuda":
            spare = int(_HEADROOM * torch.cuda.get_device_properties(options.device).total_memory)
        try:
            with phase("trying the largest microbatch", long_running=True):
                for loaded in list(load(self.source, self.hardest, options, skip_unreadable=True)):
                    activity.examples = loaded.names
                    with untouched(self.task):
                        self.train_step.probe_memory(loaded, spare)
            return True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only now has the traceback let go of the activations.
        gc.collect()
        if options.device.type == "cuda":
            torch.cuda.empty_cache()
        activity.examples = ""
        return False


def split_after(summary: dict[str, Any]) -> int:
    """Return the least split that is worth trying after the run's last job."""
    error = summary.get("error") or {}
    ran_out = is_out_of_memory(error.get("report", "")) and error["phase"] != "loading data"
    return summary.get("split", 1) * (2 if ran_out else 1)


def describe_split(task: Task, split: int, before: int | None, exact: bool) -> None:
    """`before` is that of the checkpoint, on a resume."""
    if split > 1:
        log.info(f"Each microbatch runs in {split} pieces (batch.split).")
    if split > 1 and any(isinstance(m, _BatchNorm) and m.training for m in task.modules()):
        log.warning(
            f"With batch.split={split}, BatchNorm takes its statistics over one piece, so the "
            "result differs from that of whole microbatches. GroupNorm would not."
        )
    if exact and before not in (None, split):
        log.warning(
            f"batch.split goes from {before} to {split}, which changes the rounding and the random "
            "numbers. From here on the weights differ from those of an uninterrupted run, despite "
            "train.exact."
        )
