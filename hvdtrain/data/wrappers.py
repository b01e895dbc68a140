"""Look through torch's `Subset` and `ConcatDataset`, which hide their datasets' methods."""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset


def offering(dataset: Any, method: str) -> Iterator[Any]:
    """Yield the outermost datasets that have `method`, and the innermost that lack it."""
    if hasattr(dataset, method) or not isinstance(dataset, Subset | ConcatDataset):
        yield dataset
    else:
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from offering(inner, method)


def owner(dataset: Any, index: int, method: str) -> tuple[Any, int]:
    """Return the one of those datasets that holds an example, and its index there."""
    while not hasattr(dataset, method) and isinstance(dataset, Subset | ConcatDataset):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
            dataset = dataset.datasets[number]
    return dataset, index


def sizes_of(dataset: Any, look_inside: bool) -> Any:
    """Return a dataset's `sizes`, or None."""
    given = getattr(dataset, "sizes", None)
    if given is not None or not look_inside:
        return given() if callable(given) else given
    if isinstance(dataset, Subset):
        whole = sizes_of(dataset.dataset, look_inside)
        return None if whole is None else np.asarray(whole)[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [sizes_of(inner, look_inside) for inner in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    return None
