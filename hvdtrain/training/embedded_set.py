"""An evaluation set's rows from `embed`, and the groups in which `joint_loss` gets them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hvdtrain.data.plan.microbatches import even_cuts
from hvdtrain.data.transfer import map_tensors
from hvdtrain.distributed.world import World
from hvdtrain.seeding import derive
from hvdtrain.task import start_logging
from hvdtrain.training.rows import Rows, joined


class EmbeddedBatch:
    """On the host. It is no container, so that its rows travel in their own types."""

    def __init__(self, task: Any, device: torch.device, batch: Any, examples: list[int]) -> None:
        logged, self.examples = start_logging(task), examples
        rows = Rows.of(task, task.embed(batch), len(examples), device)
        self.rows = rows.copied(torch.device("cpu"))
        self.logged = map_tensors(lambda tensor: tensor.cpu(), logged), len(examples)


def own_groups(
    batches: list[EmbeddedBatch], most: int, world: World, device: torch.device
) -> Iterator[tuple[int, Any, list[int]]]:
    """Yield this rank's groups: each one's number, its rows, and its examples.

    The set's own order, and no setting of the cluster or the batch, decides which rows meet.
    A rank that has none gets the first, since `joint_loss` may clamp a weight, as all must then.
    """
    examples = np.concatenate([batch.examples for batch in batches])
    rows, order = joined([batch.rows for batch in batches]), np.argsort(examples)
    drawn = np.random.default_rng(derive(0, "joint_loss")).permutation(len(order))
    groups = np.split(drawn, even_cuts(len(order), most)[1:-1])
    for number in range(world.rank, len(groups), world.size) or [0]:
        chosen = order[np.sort(groups[number])]
        own = Rows(rows.form, [tensor[chosen].to(device) for tensor in rows.tensors])
        yield number, own.embedded(), examples[chosen].tolist()
