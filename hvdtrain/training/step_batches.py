"""This rank's microbatches of one step, for as many passes as the step makes over them."""

import copy
from dataclasses import replace
from typing import Any

import torch

from hvdtrain.activity import activity, phase
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.data.reading import LoadedBatch
from hvdtrain.data.transfer import map_tensors, to_device
from hvdtrain.monitor.clock import Clock


class StepBatches:
    """Between passes they wait in host memory, so a GPU holds one at a time."""

    def __init__(self, prefetcher: Prefetcher, options: LoaderOptions, clock: Clock) -> None:
        self._prefetcher, self._options, self._clock = prefetcher, options, clock
        self._kept: dict[int, LoadedBatch] = {}

    def take(self, slot: int) -> LoadedBatch:
        """The first pass must take the slots in their order."""
        if kept := self._kept.get(slot):
            activity.examples, how = kept.names, self._options
            with phase("loading data", "data"):
                moved = [to_device(batch, how.device, how.keep_on_host) for batch in kept.batches]
                return _for_one_pass(replace(kept, batches=moved))
        loaded = self._prefetcher.take()
        self._clock.count_microbatch(loaded.seconds, loaded.processor_seconds)
        if loaded.on_host is None:
            return loaded
        self._kept[slot] = replace(loaded, batches=loaded.on_host)
        return _for_one_pass(loaded)


def _for_one_pass(loaded: LoadedBatch) -> LoadedBatch:
    """A task may change its batch in place, which the next pass must not see."""
    return replace(loaded, batches=map_tensors(_not_shared, loaded.batches))


def _not_shared(item: Any) -> Any:
    if not torch.is_tensor(item):
        return copy.deepcopy(item)
    return item if item.is_cuda else item.clone()
