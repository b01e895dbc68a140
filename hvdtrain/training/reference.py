"""`Task.reference_rows`: figures that the starting weights give each example, computed once."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from hvdtrain.data.source import Source
from hvdtrain.task import Task
from hvdtrain.training.evaluation import Evaluator

log = logging.getLogger(__name__)

# Each set's rows, by its fingerprint.
Reference = dict[str, torch.Tensor]


def attach_reference(
    task: Task,
    sets: Iterable[Source],
    known: Reference,
    evaluator_of: Callable[[dict[str, Source]], Evaluator],
    prepare_weights: Callable[[], None],
) -> Reference:
    """Give each source its rows, and return them all. All ranks must call this.

    `prepare_weights` puts the starting weights in place, and is called only if rows are missing.
    """
    method: Any = getattr(task, "reference_rows", None)
    if not callable(method):
        return {}
    sources = [(part.fingerprint(), part) for each in sets for part in each.parts]
    found = {key: known[key] for key, _ in sources if key in known}
    if missing := {key: source for key, source in sources if key not in known}:
        prepare_weights()
        evaluator = evaluator_of(missing)
        for key, source in missing.items():
            log.info(
                f"Running the reference over the {source.length:,} examples of {source.where}."
            )
            rows = evaluator.predict(task, key, method)
            found[key] = torch.from_numpy(np.array(rows, np.float32))
    for key, source in sources:
        source.reference = found[key].numpy()
    return found
