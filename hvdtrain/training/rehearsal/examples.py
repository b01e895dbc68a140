"""An example must be the same each time that it is read, on every rank, and after a resume."""

import contextlib
import hashlib
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from hvdtrain.activity import activity, phase
from hvdtrain.data.loader import LoaderOptions, load
from hvdtrain.data.plan import EVALUATION, Microbatch
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import content_digest, leaves
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.training.rehearsal.stage import tolerating_errors

_EXAMPLES, _SECONDS = 8, 1
UNSTABLE_NUMBERS = (
    "Look for labels or a vocabulary numbered from a set(), hash() or os.listdir(): sort them."
)


@dataclass
class Sample:
    """`labels` has a digest of each example's integers. Floats may differ by hardware."""

    labels: dict[int, str] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)

    def differs_from(self, labels: dict[int, str]) -> int | None:
        return next((n for n, own in self.labels.items() if labels.get(n, own) != own), None)


def read_sample(source: Source, options: LoaderOptions, world: World) -> Sample:
    """All ranks must call this, before anything else has read the examples."""
    sample = Sample()
    with phase("reading a few examples", long_running=True), world.fail_together():
        with tolerating_errors():
            sample = _read_twice(source, options)
        activity.examples = ""
    samples = world.allgather(sample)
    if unsteady := next((each for each in samples if each.findings), None):
        return unsteady
    for rank, theirs in enumerate(samples):
        if (index := theirs.differs_from(samples[0].labels)) is not None:
            raise SharedError(
                f"Example {index} of {source.where} has different labels or tokens on "
                f"{world.name(rank)} than on rank 0. {UNSTABLE_NUMBERS} Every rank needs the same "
                "files and the whole set, since hvdtrain divides the examples among the ranks "
                "itself.",
                exit_status=2,
            )
    return sample


def _read_twice(source: Source, options: LoaderOptions) -> Sample:
    indices = np.unique(np.linspace(0, source.length - 1, _EXAMPLES).astype(int)).tolist()
    twice = [Microbatch(EVALUATION, 0, [index]) for index in indices for _ in range(2)]
    options = replace(options.for_a_sample(1), device=torch.device("cpu"), keep_on_host=())
    sample, end = Sample(), None
    with contextlib.closing(load(source, twice, options, skip_unreadable=True)) as reads:
        for index in indices:
            first = _digests(next(reads).batches)
            again = _digests(next(reads).batches)
            if first and again and first != again:
                return Sample(findings=[_unsteady(source, source.number(index))])
            if first:
                sample.labels[source.number(index)] = first["i"]
            end = end or time.monotonic() + _SECONDS  # a worker has taken its time to start
            if time.monotonic() > end:
                break
    return sample


def _unsteady(source: Source, index: int) -> str:
    return (
        f"Example {index} of {source.where} differs when it is read again with the same seeds. "
        "If __getitem__ or collate changes stored data in place, the damage grows with each "
        "epoch: work on a copy. Draw random numbers from torch, np.random or random themselves."
    )


def _digests(batches: list[Any]) -> dict[str, str]:
    """Return one for each `_kind` of content, or none for an example that was unreadable."""
    return {kind: _digest(batches, kind) for kind in "fi"} if batches else {}


def _digest(batches: list[Any], kind: str) -> str:
    parts = (content_digest(leaf) for _, leaf in leaves(batches) if _kind(leaf) == kind)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _kind(leaf: Any) -> str | None:
    """Return "i" for what may be labels or tokens, and "f" for other arrays, such as pixels."""
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return "i" if str(leaf.dtype).endswith(("int32", "int64")) else "f"
    return "i" if isinstance(leaf, int) else None
