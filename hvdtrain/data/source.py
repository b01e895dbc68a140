"""A user's dataset, with the defaults for all that it may leave out."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, default_collate

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Sizes
from hvdtrain.data.plan.draws import Draws
from hvdtrain.data.plan.mixture import MixturePlan
from hvdtrain.data.transfer import content_digest, leaves
from hvdtrain.data.wrappers import offering, owner, sizes_of
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed

log = logging.getLogger(__name__)


class Source:
    """`where` is the dataset's config key, for messages.

    A `Subset` or `ConcatDataset` has the sizes of the datasets in it only with `needs_sizes`,
    since sizes change the plan.
    """

    # A row of `Task.reference_rows` for each example, if the task has that method.
    reference: np.ndarray | None = None

    def __init__(self, dataset: Any, where: str, needs_sizes: bool = False) -> None:
        self.dataset, self.where, self._needs_sizes = dataset, where, needs_sizes
        self._epoch: int | None = None
        indexed = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise UsageError(
                f"{where} ({type(dataset).__name__}) cannot be indexed, so its examples cannot be "
                "planned or resumed. Give it __len__ and __getitem__ in place of __iter__: list "
                "each record's file and offset once, in prepare(), and seek to it in __getitem__. "
                "For a Hugging Face dataset, set streaming=false."
            )

    @property
    def parts(self) -> list["Source"]:
        """The sources of a mixture, or else this one."""
        return [self]

    @property
    def whole(self) -> "Source":
        """The source that this is a subset of, or else this one."""
        return self

    @property
    def epoch_length(self) -> int:
        return self.length

    def locate(self, example: int) -> tuple["Source", int]:
        """Return the one of the `parts` that has an example of the plan, and its index there."""
        return self, example % self.length

    def number(self, example: int) -> int:
        """Return what an example of the plan would be numbered in a plan of the `whole`."""
        return example

    def read(self, index: int) -> Any:
        return self.dataset[index]

    def siblings(self, example: int) -> range:
        """Return the examples that may share a microbatch with that one."""
        return range(self.length)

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
                    f"{len(self.dataset):,}, but every epoch must have the same length. Keep the "
                    "length fixed."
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
        if sizes.ndim == 0 and 0 <= sizes < np.inf:
            return np.broadcast_to(sizes, (self.length, 1))
        if sizes.ndim not in (1, 2) or len(sizes) != self.length:
            raise UsageError(f"{wanted} ({self.length:,}), but have the shape {sizes.shape}.")
        sizes = np.ascontiguousarray(sizes.reshape(self.length, -1))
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
        dataset, place = owner(self.dataset, index % self.length, "example_name")
        name = getattr(dataset, "example_name", None)
        return str(name(place) if callable(name) else index % self.length)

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
                        f"examples may mean different things. Give them the same {name}."
                    )
        return merged

    def fingerprint(self) -> str:
        digest, sizes = hashlib.sha256(), self.sizes
        if sizes is not None:
            digest.update(sizes.data if sizes.strides[0] else sizes[0].tobytes())
        if callable(getattr(self.dataset, "fingerprint", None)):
            digest.update(str(self.dataset.fingerprint()).encode())
        return f"{self.length:,} examples, {digest.hexdigest()[:16]}"

    def plan(self, batch: BatchConfig, seed: int, epochs: int | None = None) -> EpochPlan:
        """Return the plan for training."""
        if batch.weighted:
            if (draws := self.draws("", batch)).weights is None:
                raise UsageError(
                    f"batch.weighted needs a weight for each example, but {self.where} has no "
                    "`weights`. Add that attribute, or unset the key."
                )
            return MixturePlan([draws], [self.length], batch, seed, epochs)
        self._require_sizes(batch)
        self._weights(batch)
        shards = self._shard_numbers(needed=True) if batch.shard_window else None
        return EpochPlan(self.length, self.sizes, batch, seed, shards, epochs, self._is_packed)

    def evaluation_plan(self, batch: BatchConfig, seed: int) -> EpochPlan:
        """Return a plan whose epoch `EVALUATION` has every example once."""
        self._require_sizes(batch)
        # Sorted by length through all shards, they would be fetched again and again.
        is_local = batch.shard_window and self._shard_lengths is not None
        shards = self._shard_numbers(needed=False) if is_local else None
        return EpochPlan(self.length, self.sizes, batch, seed, shards, packed=self._is_packed)

    def draws(self, name: str, batch: BatchConfig) -> Draws:
        self._require_sizes(batch)
        lengths, by_shard = self._shard_lengths if batch.shard_window else None, None
        if batch.shard_window and lengths is None:
            # In a mixture, a source that has no shards is read as one.
            shards = self._shard_numbers(needed=not name)
            if shards is not None:
                lengths, by_shard = np.bincount(shards), np.argsort(shards, kind="stable")
        bounds = None if lengths is None else np.concatenate([[0], np.cumsum(lengths)])
        weights = self._weights(batch)
        return Draws(name, self.length, self.sizes, self._is_packed, weights, bounds, by_shard)

    def shards_in_use(self) -> list[int] | None:
        """Return the shards that hold its examples, or None for all."""
        return None

    def shards_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the shard of each of those examples."""
        if self._shard_lengths is None:
            return self._shards[indices]
        return np.searchsorted(self._shard_ends, indices, "right")

    @cached_property
    def _shards(self) -> np.ndarray:
        return np.asarray(self.dataset.shards)

    @cached_property
    def _shard_ends(self) -> np.ndarray:
        return np.cumsum(self.dataset.shard_lengths)

    @property
    def _is_packed(self) -> bool:
        packing = offering(self.dataset, "packs_examples")
        return all(getattr(each, "packs_examples", False) is True for each in packing)

    @cached_property
    def _shard_lengths(self) -> np.ndarray | None:
        if (given := getattr(self.dataset, "shard_lengths", None)) is None:
            return None
        # A dataset that has `shards` too, or whose lengths do not add up, means something else.
        fits = np.ndim(given) == 1 and np.sum(given) == self.length
        return np.asarray(given) if fits and not hasattr(self.dataset, "shards") else None

    def _shard_numbers(self, needed: bool) -> np.ndarray | None:
        if (lengths := self._shard_lengths) is not None:
            return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        shards: Any = getattr(self.dataset, "shards", None)
        if np.shape(shards) == (self.length,):
            return np.asarray(shards)
        if needed:
            raise UsageError(
                f"batch.shard_window needs each example's shard number, but {self.where} has no "
                "such `shards`. Add that attribute, or unset the key."
            )
        return None

    def _require_sizes(self, batch: BatchConfig) -> None:
        if batch.needs_sizes and self.sizes is None:
            limit = "bucket_bounds" if batch.bucket_bounds else f"max_{batch.unit}"
            raise UsageError(
                f"batch.{limit} needs each example's length, but {self.where} has no "
                "`sizes`. Add that attribute, or limit microbatches by batch.size alone."
            )

    def _weights(self, batch: BatchConfig) -> NDArray[np.float64] | None:
        """They may as well be a loss's weights, so only `batch.weighted` makes them the plan's."""
        with contextlib.suppress(Exception):
            if batch.weighted is None and len(self.dataset.weights) == self.length:
                log.warning(
                    f"{self.where} has `weights`, but every example is drawn equally often. Set "
                    "batch.weighted=true to draw by them, or batch.weighted=false to silence this "
                    "warning."
                )
        if not batch.weighted or (given := getattr(self.dataset, "weights", None)) is None:
            return None
        wanted = f"{self.where}'s weights must hold a number for each of its examples"
        try:
            weights = np.asarray(given() if callable(given) else given, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{wanted}: {error}") from error
        if weights.shape != (self.length,):
            raise UsageError(f"{wanted} ({self.length:,}), but have the shape {weights.shape}.")
        if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
            raise UsageError(f"{wanted}, finite and not negative; {bad[0]} has {weights[bad[0]]}.")
        if not weights.any():
            raise UsageError(f"{wanted}, and at least one must be above 0.")
        return weights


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
