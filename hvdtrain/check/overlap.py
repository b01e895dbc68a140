"""Validation examples that are training examples too."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hvdtrain.activity import activity
from hvdtrain.data.loader import LoaderOptions, load
from hvdtrain.data.plan import EVALUATION, Microbatch
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import content_digest, leaves
from hvdtrain.seeding import derive

log = logging.getLogger(__name__)

_MOST_EXAMPLES, _SECONDS, _READ_TWICE = 20_000, 4, 8
_DISTINCT = 0.9

# Digests of an example's arrays, and of all of it.
Content = tuple[bytes, bytes]


def shared_examples(train: Source, val: list[Source], options: LoaderOptions) -> Iterator[str]:
    if not val:
        return
    options = replace(options, device=torch.device("cpu"), workers=0, split=1, keep_on_host=())
    read = _sample(train, options, _SECONDS)
    # Ids and names differ by set, so they count only where the arrays are mere labels.
    part = int(len({arrays for arrays, _ in read.values()}) < _DISTINCT * len(read))
    seen = {content[part]: index for index, content in read.items()}
    # Or two sets that draw their examples at random would draw the same.
    options = replace(options, seed=derive(options.seed, "validation"))
    train_varies = _varies(train, read, options)
    for source in val:
        sample = _sample(source, options, _SECONDS / len(val))
        theirs = {n: each[part] for n, each in sample.items()}
        log.info(
            f"Compared {len(theirs):,} of the {source.length:,} examples of {source.where} with "
            f"{len(read):,} of the {train.length:,} of {train.where}."
        )
        if shared := sorted(index for index, content in theirs.items() if content in seen):
            yield (
                f"{source.where} has examples that are in {train.where} too, so its scores are too "
                f"good: {len(shared):,} of the {len(theirs):,} that were read. Its example "
                f"{source.name(shared[0])} is training example "
                f"{train.name(seen[theirs[shared[0]]])}. Remove them from one of the sets."
            )
        elif train_varies or _varies(source, sample, options):
            log.info(
                f"Random augmentation or noise in {(train if train_varies else source).where} "
                "would hide an example that is in both. Check how you split them."
            )


def _sample(source: Source, options: LoaderOptions, seconds: float) -> dict[int, Content]:
    random = np.random.default_rng(derive(options.seed, "check"))
    indices = random.choice(source.length, min(source.length, _MOST_EXAMPLES), replace=False)
    return dict(_read(source, indices.tolist(), options, seconds))


def _varies(source: Source, read: dict[int, Content], options: LoaderOptions) -> bool:
    """Return whether other random numbers give other examples."""
    options = replace(options, seed=derive(options.seed, "again"))
    again = dict(_read(source, list(read)[:_READ_TWICE], options, 1))
    return any(content != read[index] for index, content in again.items())


def _read(
    source: Source, indices: list[int], options: LoaderOptions, seconds: float
) -> Iterator[tuple[int, Content]]:
    alone = (Microbatch(EVALUATION, 0, [index]) for index in indices)
    end = time.monotonic() + seconds
    with contextlib.closing(load(source, alone, options, skip_unreadable=True)) as batches:
        for loaded in batches:
            if loaded.batches and (content := _content(loaded.batches[0])):
                yield loaded.microbatch.examples[0], content
            if time.monotonic() > end:
                break
    activity.examples = ""


def _content(batch: Any) -> Content | None:
    """Return None for a batch of one that has nothing to know it by."""
    items = [(leaf, content_digest(leaf)) for _, leaf in leaves(batch)]
    arrays = [digest for leaf, digest in items if np.prod(getattr(leaf, "shape", ())) > 1]
    texts = [digest for leaf, digest in items if isinstance(leaf, str | bytes)]
    if not (arrays or texts):
        return None
    return b"".join(arrays or texts), b"".join(digest for _, digest in items)
