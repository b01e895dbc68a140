"""Check before the first step that every rank will have work."""

import logging
import math

from hvdtrain.config.schema import BatchConfig
from hvdtrain.errors import UsageError
from hvdtrain.text import plural

log = logging.getLogger(__name__)


def check_utilization(per_step: int, per_epoch: int, ranks: int, batch: BatchConfig) -> None:
    """Refuse a step that leaves ranks with no work, and warn of one that leaves them waiting."""
    instead = [f"batch.{n}" for n in ("per_rank", "total") if getattr(batch, n) is not None]
    replacing = f" in place of {instead[0]}" if instead else ""
    if per_step < ranks:
        raise UsageError(
            f"A step has {plural(per_step, 'microbatch')}, so {ranks - per_step} of {ranks} ranks "
            f"would never work. Set batch.per_step={ranks}{replacing}, which makes the step larger "
            f"and rescales the learning rate by optim.scaling, "
            f"or start {plural(per_step, 'rank')}."
        )
    even = math.ceil(per_step / ranks) * ranks
    if per_step != even:
        log.warning(
            f"{per_step} microbatches a step divide unevenly, and keep {ranks} ranks "
            f"{per_step / even:.0%} busy. batch.per_step={even}{replacing} would fill them."
        )
    if per_epoch < per_step:
        log.warning(
            f"An epoch has only {plural(per_epoch, 'microbatch')}, fewer than a step's {per_step}, "
            "so steps are smaller than the learning rate is meant for. "
            "Make microbatches or steps smaller."
        )
