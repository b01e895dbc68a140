"""A user's dataset, with the defaults for all that it may leave out."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Sizes
from hvdtrain.data.transfer import content_digest, leaves
from hvdtrain.data.wrappers import offering, owner, sizes_of
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed


class Source:
    """`where` is the dataset's config key, for messages.

    A `Subset` or `ConcatDataset` has the sizes of the datasets in it only with `needs_sizes`,
    since sizes change the plan.
    """

    def __init__(self, dataset: Any, where: str, needs_sizes: bool = False) -> None:
        self.dataset, self.where, self._needs_sizes = dataset, where, needs_sizes
        self._epoch: int | None = None
        indexed = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise UsageError(
                f"{where} ({type(dataset).__name__}) cannot be indexed, so its examples cannot be "
                "planned or resumed. Give it __len__ and __getitem__ in place of __iter__: list "
                "each record's file and offset once, in prepare(), and seek to it in __getitem__. "
                "For a Hugging Face data set, set streaming=false."
            )

    def offers(self, method: str) -> bool:
        return bool(self.methods(method))

    def methods(self, name: str) -> list[Callable[..., Any]]:
        """Return the dataset's method of that name, or those of the datasets that it wraps."""
        datasets = {id(each): each for each in offering(self.dataset, name)}.values()
        return list(filter(callable, (getattr(each, name, None) for each in datasets)))

    def set_epoch(self, epoch: int, seed: int) -> None:
        if epoch == self._epoch:
            return
        self._epoch, length = epoch, self.length
        for method in self.methods("set_epoch"):
            reseed(derive(seed, "set_epoch", epoch))
            method(epoch)
            if len(self.dataset) != length:
                raise UsageError(
                    f"set_epoch({epoch}) has changed the length of {self.where} from {length:,} to "
                    f"{len(self.dataset):,}, but the run is planned for one length. Keep it."
                )

    @cached_property
    def length(self) -> int:
        if not (length := len(self.dataset)):
            raise UsageError(f"{self.where} has no examples. Check its path and arguments.")
        return length

    @cached_property
    def sizes(self) -> Sizes | None:
        if (given := sizes_of(self.dataset, self._needs_sizes)) is None:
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

    @cached_property
    def collate(self) -> Callable[[list[Any]], Any]:
        """This may read examples, and draw random numbers."""
        first, *others = offering(self.dataset, "collate")
        for other in others if self.offers("collate") else ():
            if len(other) and not _collate_alike(first, other):
                raise UsageError(
                    f"{self.where} joins a {type(first).__name__} and a {type(other).__name__} "
                    "that collate an example differently, but a microbatch may hold examples of "
                    "both. Subclass ConcatDataset, and give it one collate(examples) for all."
                )
        return _collate_of(first)

    def name(self, index: int) -> str:
        """Return what a person would call the example: its file or id, or else its number."""
        dataset, place = owner(self.dataset, index, "example_name")
        name = getattr(dataset, "example_name", None)
        return str(name(place) if callable(name) else index)

    def names(self, indices: list[int], most: int = 16) -> str:
        rest = f" and {len(indices) - most:,} more" if len(indices) > most else ""
        return ", ".join(map(self.name, indices[:most])) + rest

    def metadata(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for method in self.methods("metadata"):
            for name, value in dict(method()).items():
                if _digests(merged.setdefault(name, value)) != _digests(value):
                    raise UsageError(
                        f"{self.where} joins datasets whose metadata differ in {name!r}, so their "
                        f"examples may mean different things. Give them one {name}."
                    )
        return merged

    def fingerprint(self) -> str:
        digest = hashlib.sha256(b"" if self.sizes is None else self.sizes.tobytes())
        if callable(getattr(self.dataset, "fingerprint", None)):
            digest.update(str(self.dataset.fingerprint()).encode())
        return f"{self.length:,} examples, {digest.hexdigest()[:16]}"

    def plan(self, batch: BatchConfig, seed: int, epochs: int | None = None) -> EpochPlan:
        if batch.needs_sizes and self.sizes is None:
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


def _collate_of(dataset: Any) -> Callable[[list[Any]], Any]:
    collate = getattr(dataset, "collate", None)
    return collate if callable(collate) else default_collate


def _collate_alike(first: Any, other: Any) -> bool:
    def collated(dataset: Any) -> list[tuple[str, bytes]]:
        reseed(0)
        return _digests(_collate_of(dataset)([other[0]]))

    own = collated(other)
    try:
        return collated(first) == own
    except Exception:
        return False


def _digests(value: Any) -> list[tuple[str, bytes]]:
    return [(name, content_digest(leaf)) for name, leaf in leaves(value)]
