"""The datasets behind a LightningDataModule's loaders, or behind a module's own."""

import bisect
import itertools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from filelock import FileLock
from torch.utils import data

from hvdtrain.config.schema.batch import DEFAULT_BATCH_SIZE
from hvdtrain.config.targets import build
from hvdtrain.errors import UsageError
from hvdtrain.files import cache_folder, short_hash
from hvdtrain.recipes.lightning.inspection import base_class, overrides
from hvdtrain.recipes.lightning.trainer import Trainer
from hvdtrain.seeding import reseed

_STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}
_open: "weakref.WeakValueDictionary[str, Loaders]" = weakref.WeakValueDictionary()


class Loaders:
    """One owner for a process, so that training, validation and the model see one `setup`."""

    def __init__(self, node: Any, seed: int, stage: str) -> None:
        self.seed, self._stage = seed, stage
        self._is_prepared = self._is_set_up = False
        self._loaders: dict[str, list[Any]] = {}
        reseed(seed)
        self.owner = owner = build(node, "data.module")
        self.name, self.is_datamodule = type(owner).__name__, _is_datamodule(owner)
        owner.trainer = Trainer()

    @classmethod
    def shared(cls, module: Any, seed: int, stage: str = "fit") -> "Loaders":
        key = repr((module, seed, stage))
        _open[key] = loaders = _open.get(key) or cls(module, seed, stage)
        return loaders

    def prepare(self) -> None:
        if not self._is_prepared:
            self._is_prepared = True
            self.owner.prepare_data()

    def ready(self, alone: bool = False) -> Any:
        """Return the owner after its `setup`. It is `alone` if no dataset has been opened."""
        if not self._is_set_up:
            self._is_set_up = True
            if alone:
                prepare_in_turn(self.owner)
            reseed(self.seed)  # for random_split
            self.owner.setup(stage=self._stage)
        return self.owner

    def of(self, split: str, alone: bool = False) -> list[Any]:
        method = f"{split}_dataloader"
        if split not in self._loaders:
            owner = self.ready(alone)
            reseed(self.seed)  # each method may make the same random split for itself
            found = getattr(owner, method)() if overrides(owner, method) else None
            found = getattr(found, "flattened", found)  # a CombinedLoader
            found = list(found.values()) if isinstance(found, Mapping) else found
            loaders = found if isinstance(found, list | tuple) else [found]
            self._loaders[split] = [loader for loader in loaders if loader is not None]
        return self._loaders[split]

    def differences(self, batch: Mapping[str, Any]) -> Iterator[str]:
        """Yield what the loaders in use ask for, and the config's `batch` does not give."""
        size = batch["size"] or DEFAULT_BATCH_SIZE
        for loader in self._loaders.get("train", ()):
            where, sampler = f"{self.name}.train_dataloader", loader.sampler
            if loader.batch_size is None or _indices(loader) is None:
                kind = type(sampler if loader.batch_size else loader.batch_sampler).__name__
                yield (
                    f"{where}'s {kind} is not used: an epoch takes each example of the dataset "
                    "once, in batches of batch.size. For a part of it, give the loader a Subset."
                )
                continue
            if loader.batch_size != size:
                yield (
                    f"{where} has batch_size={loader.batch_size}, but a microbatch has up to "
                    f"{size} examples. Set batch.size={loader.batch_size}."
                )
            in_order = isinstance(sampler, data.SequentialSampler | list | range)
            if (shuffles := getattr(sampler, "shuffle", not in_order)) != batch["shuffle"]:
                yield (
                    f"{where} has shuffle={shuffles}, but batch.shuffle decides. "
                    f"Set batch.shuffle={str(shuffles).lower()}, or change the loader."
                )
            count = len(_indices(loader))
            if isinstance(sampler, data.WeightedRandomSampler) and (
                len(sampler) != count or not sampler.replacement
            ):
                yield (
                    f"{where}'s sampler is used only for its weights: an epoch has {count:,} "
                    "draws, whatever its num_samples and replacement. Set the length by "
                    "train.max_steps."
                )
            if loader.drop_last and count % size:
                yield (
                    f"{where}'s drop_last is not followed: all {count:,} examples are used, and "
                    "the last two microbatches share what is left. If the module needs one "
                    f"size, give the loader a Subset of {count - count % size:,}."
                )
        for loader in self._loaders.get("val", ()):
            if loader.drop_last and len(loader.dataset) % (loader.batch_size or 1):
                yield f"{self.name}.val_dataloader has drop_last, but every example is scored."
        if any(loader.worker_init_fn for found in self._loaders.values() for loader in found):
            yield (
                f"{self.name}'s worker_init_fn is never called. Every example is seeded already; "
                "open files in __getitem__."
            )
        if self.is_datamodule and overrides(self.owner, "state_dict"):
            yield (
                f"{self.name}.state_dict is not saved. A resume keeps its position in the epoch "
                "without it; keep no other state in the data."
            )


@dataclass
class LoaderBatches:
    """A microbatch from several loaders: (dataloader_idx, batch_idx, batch) for each."""

    batches: list[tuple[int, int, Any]]


@dataclass
class _Part:
    """What a loader would read, and how it would collate."""

    dataset: Any
    indices: Any
    collate: Any
    batch_size: int

    def __len__(self) -> int:
        return len(self.indices)


class LightningData:
    """The examples of `module`'s loaders for a `split`: train, val, test or predict.

    Several validation loaders are one set, so that the module's epoch ends once, after them all.
    """

    # `module` is built here, and only once for all the splits.
    _recursive_ = False

    def __init__(self, module: Any, split: str) -> None:
        if not (isinstance(module, Mapping) and "_target_" in module):
            raise UsageError(
                "data=lightning needs a LightningDataModule in data.module._target_, or a "
                "model.module that has a train_dataloader."
            )
        if split not in _STAGES:
            raise UsageError(f"LightningData's split is {split!r}. Use {', '.join(_STAGES)}.")
        # The engine has just seeded this from the run's seed, alike for every set and rank.
        self._node, self._split, seed = module, split, torch.initial_seed()
        self._loaders = Loaders.shared(module, seed, _STAGES[split])

    def __getstate__(self) -> dict[str, Any]:
        """A loader worker gets the datasets as `setup` has left them, and not their owner."""
        return {"_parts": self._parts, "_ends": self._ends}

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._ends, index)
        part = self._parts[number]
        own = index - self._ends[number] + len(part)
        example = part.dataset[int(part.indices[own])]
        return example if len(self._parts) == 1 else (number, own, example)

    def prepare(self) -> None:
        self._loaders.prepare()

    def collate(self, examples: list[Any]) -> Any:
        if len(self._parts) == 1:
            return self._parts[0].collate(examples)
        batches = []
        for number, group in itertools.groupby(examples, lambda example: example[0]):
            part, (_, places, own) = self._parts[number], zip(*group, strict=True)
            batches.append((number, -(-places[0] // part.batch_size), part.collate(list(own))))
        return LoaderBatches(batches)

    def metadata(self) -> dict[str, Any]:
        return {"lightning_data": {"module": self._node, "seed": self._loaders.seed}}

    @property
    def weights(self) -> Any:
        sampler = self._loaders.of(self._split)[0].sampler
        return sampler.weights if isinstance(sampler, data.WeightedRandomSampler) else None

    @cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(map(len, self._parts)))

    @cached_property
    def _parts(self) -> list[_Part]:
        where = f"{self._loaders.name}.{self._split}_dataloader"
        is_training = self._split == "train"
        if not (loaders := self._loaders.of(self._split)):
            remedy = "Name a DataModule: data.module._target_=..."
            raise UsageError(
                f"There is no {where}. {remedy if is_training else 'Set data.val=null.'}"
            )
        if is_training and len(loaders) > 1:
            raise UsageError(
                f"{where} returns {len(loaders)} loaders, but a microbatch comes from one "
                "dataset. Return one loader whose examples combine theirs, or use a Mixture: see "
                "docs/mixing.md."
            )
        return [_part(loader, where, is_training) for loader in loaders]


def prepare_in_turn(owner: Any) -> None:
    """Where no rank is chosen for it, all take turns, and the later ones find the files."""
    if overrides(owner, "prepare_data"):
        (locks := cache_folder() / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(locks / short_hash(type(owner).__qualname__)):
            owner.prepare_data()


def _is_datamodule(owner: Any) -> bool:
    if not base_class(owner, "DataHooks"):
        raise UsageError(
            f"data.module is a {type(owner).__name__}, not a LightningDataModule. For a plain "
            "dataset, name it in data.train._target_ in place of data=lightning."
        )
    return not base_class(owner, "LightningModule")


def _part(loader: Any, where: str, is_training: bool) -> _Part:
    if not isinstance(loader, data.DataLoader):
        raise UsageError(f"{where} returns a {type(loader).__name__}. Return a torch DataLoader.")
    dataset: Any = loader.dataset
    if isinstance(dataset, data.IterableDataset):
        raise UsageError(
            f"{where} reads a {type(dataset).__name__}, which cannot be indexed, so its batches "
            "cannot be assigned to ranks or resumed. Give it __len__ and __getitem__ in place of "
            "__iter__."
        )
    if loader.batch_sampler is None:
        raise UsageError(
            f"{where} has batch_size=None, but hvdtrain makes the batches. Let the dataset "
            "return one example, and give the loader a batch_size."
        )
    indices = _indices(loader) if loader.batch_size else None
    if indices is None:
        drawn = (index for batch in loader.batch_sampler for index in batch)
        indices = range(len(dataset)) if is_training else list(drawn)
    return _Part(dataset, indices, loader.collate_fn, loader.batch_size or 1)


def _indices(loader: Any) -> Any:
    """Return the examples that a loader's sampler keeps to, or None if that is not known."""
    sampler, kind = loader.sampler, type(loader.sampler)
    if kind is data.SequentialSampler:
        return range(len(sampler))
    if kind is data.RandomSampler:
        is_whole = not sampler.replacement and len(sampler) == len(sampler.data_source)
        return range(len(sampler)) if is_whole else None
    if kind is data.SubsetRandomSampler:
        return list(map(int, sampler.indices))
    if kind in (data.DistributedSampler, data.WeightedRandomSampler):
        return range(len(loader.dataset))
    return sampler if kind in (list, range) else None
