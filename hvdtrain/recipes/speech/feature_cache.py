"""A whole set's features in one file, computed once per disk."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.children import process_pool
from hvdtrain.files import replacing
from hvdtrain.recipes.speech.index import read_at
from hvdtrain.text import byte_size

# Starting workers takes longer than computing this many frames.
_WORTH_WORKERS = 2 * 10**6


class FeatureCache:
    """It holds float32, so that a run is the same with it as without."""

    def __init__(self, file: Path, frames: np.ndarray, bins: int) -> None:
        self._file, self._bins = file, bins
        self._edges = np.concatenate([[0], np.cumsum(frames)]) * bins * 4

    def fill(self, compute: Callable[[int], Tensor]) -> None:
        if self._file.exists():
            return
        needed, free = int(self._edges[-1]), shutil.disk_usage(self._file.parent).free
        if needed > free:
            raise UsageError(
                f"The features take {byte_size(needed)}, but {self._file.parent} has "
                f"{byte_size(free)} free. Set HVDTRAIN_CACHE to a larger disk, or set "
                "data.train.cache_features=false."
            )
        count, workers = len(self._edges) - 1, min(len(os.sched_getaffinity(0)), 16)
        with replacing(self._file) as staging:
            if workers == 1 or needed < _WORTH_WORKERS * self._bins * 4:
                return self._write(staging.name, compute, range(count))
            with process_pool(workers) as pool:
                shares = (range(first, count, workers) for first in range(workers))
                for job in [pool.submit(self._write, staging.name, compute, s) for s in shares]:
                    job.result()

    def _write(self, path: str, compute: Callable[[int], Tensor], examples: range) -> None:
        with open(path, "r+b") as file:
            for example in examples:
                file.seek(self._edges[example])
                file.write(compute(example).numpy().tobytes())

    def __getitem__(self, example: int) -> Tensor:
        start, end = self._edges[example : example + 2].tolist()
        content = bytearray(read_at(self._file, start, end - start))
        return torch.frombuffer(content, dtype=torch.float32).view(-1, self._bins)
