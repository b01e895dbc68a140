"""`Task.reference_rows`: figures that the starting weights give each example, computed once."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.frozen_base import FrozenBase

log = logging.getLogger(__name__)

# `start` is a digest of the starting weights, and `rows` has each set's by its fingerprint.
Reference = dict[str, Any]


def attach_reference(
    base: FrozenBase,
    sets: Iterable[Source],
    known: Reference,
    evaluator_of: Callable[[dict[str, Source]], Evaluator],
    prepare_weights: Callable[[], None],
) -> Reference:
    """Give each source its rows, and return them all. All ranks must call this.

    `prepare_weights` puts the starting weights in place, and is called only if rows are missing.
    """
    method: Any = getattr(base.task, "reference_rows", None)
    if not callable(method):
        return {}
    sources = [(part.fingerprint(), part) for each in sets for part in each.parts]
    start, found = known.get("start"), {key: known.get("rows", {}).get(key) for key, _ in sources}
    if missing := {key: source for key, source in sources if found[key] is None}:
        prepare_weights()
        if known.get("start", start := base.digest_of_all()) != start:
            raise SharedError(
                f"The reference model must score {next(iter(missing.values())).where} with the "
                "weights that the run started from, but model.name and train.init_from now give "
                "different weights. Restore those keys and their files.",
                exit_status=2,
            )
        with contextlib.closing(evaluator_of(missing)) as evaluator:
            for key, source in missing.items():
                log.info(
                    f"Running the reference model over the {source.length:,} examples of "
                    f"{source.where}."
                )
                rows = evaluator.predict(base.task, key, method)
                found[key] = torch.from_numpy(np.array(rows, np.float32))
    for key, source in sources:
        source.reference = found[key].numpy()
    return {"start": start, "rows": found}
