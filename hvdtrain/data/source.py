"""A user's dataset, with the defaults for all that it may leave out."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Sizes
from hvdtrain.errors import UsageError


class Source:
    """`where` is the dataset's config key, for messages."""

    def __init__(self, dataset: Any, where: str) -> None:
        self.dataset, self.where = dataset, where
        indexed = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise UsageError(
                f"{where} ({type(dataset).__name__}) cannot be indexed, so its examples cannot be "
                "planned or resumed. Give it __len__ and __getitem__ in place of __iter__: list "
                "each record's file and offset once, in prepare(), and seek to it in __getitem__. "
                "For a Hugging Face data set, set streaming=false."
            )

    def offers(self, method: str) -> bool:
        return callable(getattr(self.dataset, method, None))

    @cached_property
    def length(self) -> int:
        if not (length := len(self.dataset)):
            raise UsageError(f"{self.where} has no examples. Check its path and arguments.")
        return length

    @cached_property
    def sizes(self) -> Sizes | None:
        given = (
            self.dataset.sizes() if self.offers("sizes") else getattr(self.dataset, "sizes", None)
        )
        if given is None:
            return None
        wanted = f"{self.where}'s sizes must hold a number or a row for each of its examples"
        try:
            sizes = np.asarray(given, dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{wanted}: {error}") from error
        if sizes.ndim not in (1, 2) or len(sizes) != self.length:
            raise UsageError(f"{wanted} ({self.length:,}), but have the shape {sizes.shape}.")
        sizes = sizes.reshape(self.length, -1)
        if len(bad := np.flatnonzero(~(np.isfinite(sizes) & (sizes >= 0)).all(axis=1))):
            raise UsageError(f"{wanted}, finite and not negative; {bad[0]} has {sizes[bad[0]]}.")
        return sizes

    def size_unit(self, batch: BatchConfig) -> str | None:
        """Return what `sizes` counts, if there are any."""
        if self.sizes is None:
            return None
        return getattr(self.dataset, "size_unit", "seconds" if batch.max_seconds else "tokens")

    def collate(self, examples: list[Any]) -> Any:
        return (self.dataset.collate if self.offers("collate") else default_collate)(examples)

    def name(self, index: int) -> str:
        """Return what a person would call the example: its file or id, or else its number."""
        return str(self.dataset.example_name(index) if self.offers("example_name") else index)

    def names(self, indices: list[int], most: int = 16) -> str:
        rest = f" and {len(indices) - most:,} more" if len(indices) > most else ""
        return ", ".join(map(self.name, indices[:most])) + rest

    def metadata(self) -> dict[str, Any]:
        return dict(self.dataset.metadata()) if self.offers("metadata") else {}

    def fingerprint(self) -> str:
        digest = hashlib.sha256(b"" if self.sizes is None else self.sizes.tobytes())
        if self.offers("fingerprint"):
            digest.update(str(self.dataset.fingerprint()).encode())
        return f"{self.length:,} examples, {digest.hexdigest()[:16]}"

    def plan(self, batch: BatchConfig, seed: int, epochs: int | None = None) -> EpochPlan:
        if (batch.unit != "examples" or batch.bucket_bounds) and self.sizes is None:
            limit = "bucket_bounds" if batch.bucket_bounds else f"max_{batch.unit}"
            raise UsageError(
                f"batch.{limit} needs each example's length, but {self.where} has no "
                "`sizes`. Add that attribute, or limit microbatches by batch.size alone."
            )
        shards: Any = getattr(self.dataset, "shards", None) if batch.shard_window else None
        if batch.shard_window and self.where == "data.train" and np.shape(shards) != (self.length,):
            raise UsageError(
                f"batch.shard_window needs each example's shard number, but {self.where} has no "
                "such `shards`. Add that attribute, or unset the key."
            )
        shards = None if shards is None else np.asarray(shards)
        return EpochPlan(self.length, self.sizes, batch, seed, shards, epochs)
