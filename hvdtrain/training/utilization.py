"""Check before the first step that every rank will have work."""

import logging
import math

from hvdtrain.config.schema import BatchConfig
from hvdtrain.errors import UsageError
from hvdtrain.text import plural

log = logging.getLogger(__name__)


def idle_ranks(per_step: int, ranks: int, batch: BatchConfig) -> tuple[str, str] | None:
    """Return the problem and its remedy, if some ranks would never have work."""
    if per_step >= ranks:
        return None
    return (
        f"The global batch has {plural(per_step, 'microbatch')}, so {ranks - per_step} of "
        f"{ranks} ranks would never work",
        f"Start {plural(per_step, 'rank')}. {_remedies(ranks, batch)}",
    )


def _remedies(per_step: int, batch: BatchConfig) -> str:
    instead = [f"batch.{n}" for n in ("per_rank", "total") if getattr(batch, n) is not None]
    replacing = f" in place of {instead[0]}" if instead else ""
    limit = "size" if batch.unit == "examples" else f"max_{batch.unit}"
    smaller = (
        f"Or lower batch.{limit}, which cuts the same batch.total into more microbatches "
        "(BatchNorm then sees fewer examples). "
    )
    return (
        f"{smaller * bool(batch.total)}Or set batch.per_step={per_step}{replacing}, which enlarges "
        "the global batch and rescales the learning rate by optim.scaling."
    )


def check_utilization(per_step: int, per_epoch: int, ranks: int, batch: BatchConfig) -> None:
    """Refuse a global batch that gives some ranks no work, and warn of one that makes them wait."""
    if problem := idle_ranks(per_step, ranks, batch):
        raise UsageError(". ".join(problem))
    even = math.ceil(per_step / ranks) * ranks
    if per_step != even:
        log.warning(
            f"The global batch's {per_step} microbatches do not divide evenly among {ranks} ranks, "
            f"which will be {per_step / even:.0%} busy. That costs only speed, so you may leave "
            f"it. {_remedies(even, batch)}"
        )
    if per_epoch < per_step:
        idle = f", and {ranks - per_epoch} of {ranks} ranks have no work" * (per_epoch < ranks)
        log.warning(
            f"An epoch has only {plural(per_epoch, 'microbatch')}, but the global batch has "
            f"{per_step}. So each step trains on the whole epoch, with a learning rate that is "
            f"meant for a larger batch{idle}. That is fine for a dry run. Otherwise lower "
            "batch.size or the global batch."
        )
