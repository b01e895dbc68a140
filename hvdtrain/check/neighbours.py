"""An example's loss must be the same alone, beside others, and under any padding."""

import contextlib
import itertools
import logging
from collections.abc import Iterator

import numpy as np
import torch

from hvdtrain.data.source import Source
from hvdtrain.data.transfer import leaves
from hvdtrain.distributed.advice import gpu_fault
from hvdtrain.seeding import derive
from hvdtrain.training.rehearsal.stage import EMBED, Stage

log = logging.getLogger(__name__)

_PAIRS = 6
# Rounding alone gives about 1e-7 in fp32, and 1e-2 with weights in half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2


def dependence_on_neighbours(stage: Stage, source: Source) -> Iterator[str]:
    for part in source.parts:
        yield from _test_source(stage, part)


def _test_source(stage: Stage, source: Source) -> Iterator[str]:
    pairs = _pairs(source, stage.loader_options.seed)
    groups = [group for a, b in pairs for group in ([a], [b], [a, b], [a, a], [a, b])]
    batches = stage.batches(source, 0, groups)
    what = "embedding" if stage.method == EMBED else stage.method
    is_half = any(p.element_size() < 4 and p.is_floating_point() for p in stage.task.parameters())
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    with _reporting_failure(), stage.evaluating(), _full_precision():
        for (a, b), start in zip(pairs, range(0, len(batches), 5), strict=False):
            *tried, again = batches[start : start + 5]
            first, second, both, twice = (stage.loss(batch).values["loss"] for batch in tried)
            limit = tolerance * (abs(first) + abs(second)) + 1e-7
            if abs(stage.loss(again, trial=1).values["loss"] - both) > limit / 10:
                log.info(
                    "Not tested: whether an example's loss depends on the rest of its batch, since "
                    "the loss is random in eval mode too."
                )
                return
            if not abs(both - first - second) > limit:
                continue
            evidence = (
                f"Examples {source.name(a)} and {source.name(b)} give {first:.6g} and "
                f"{second:.6g} alone, but {both:.6g} together"
            )
            if abs(twice - 2 * first) <= limit and _shapes(tried[0]) != _shapes(tried[1]):
                yield (
                    f"An example's {what} depends on its padding. {evidence}. Mask the padding in "
                    "the loss, and in every attention, pooling, convolution and backward RNN."
                )
            else:
                yield (
                    f"An example's {what} depends on its neighbours in the batch. {evidence}. Look "
                    "for a softmax, mean or reshape along the batch, shapes that broadcast, or a "
                    "term that is added once a batch. If it is meant, as with in-batch negatives, "
                    "move that part to joint_loss. Otherwise the result will change with "
                    "batch.size and batch.split."
                )
            return


def _pairs(source: Source, seed: int) -> list[tuple[int, int]]:
    """Pair the short with the long, where lengths are known."""
    random = np.random.default_rng(derive(seed, "check"))
    chosen = random.choice(source.length, min(source.length, 4 * _PAIRS), replace=False)
    if source.sizes is not None:
        chosen = chosen[np.argsort(source.sizes[chosen].sum(axis=1), kind="stable")]
    pairs = zip(chosen[: len(chosen) // 2].tolist(), chosen[::-1].tolist(), strict=False)
    return list(itertools.islice(pairs, _PAIRS))


def _shapes(batch: object) -> list[object]:
    return [leaf.shape for _, leaf in leaves(batch) if torch.is_tensor(leaf)]


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if gpu_fault():
            raise
        log.info(
            "Not tested: whether an example's loss depends on the rest of its batch, since a batch "
            f"of one or two examples fails in eval mode ({error})."
        )


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
