"""`batch`: the microbatch's limit and the global batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key

DEFAULT_BATCH_SIZE = 32
GLOBAL_BATCH_KEYS = ("per_rank", "per_step", "total")


@dataclass
class BatchConfig(Section):
    size: int | None = key(None, "Most examples in a microbatch; 32 if no limit is set", ge=1)
    max_tokens: int | None = key(None, "Most tokens in a microbatch, padding included", ge=1)
    max_seconds: float | None = key(None, "Most seconds in a microbatch, padding included", gt=0)
    bucket_bounds: list[float] = key(
        [], "Rising lengths, each the longest of a bucket; the last takes all longer too", gt=0
    )
    bucket_sizes: list[int] = key([], "Most examples in a microbatch of each bucket", ge=1)
    per_rank: int | None = key(None, "Global batch, in microbatches per rank; 1 by default", ge=1)
    per_step: int | None = key(None, "Global batch, in microbatches", ge=1)
    total: float | None = key(None, "Global batch, in the unit of the microbatch's limit", gt=0)
    split: Any = key(1, "Pieces that a microbatch runs in, to save memory: a number, or `auto`")
    shuffle: bool = key(True, "`false` takes the examples in their own order, in every epoch")
    by_length: bool | None = key(
        None, "Put examples of like length together. Default: true, but not for a joint loss"
    )
    weighted: bool | None = key(
        None, "`true` draws examples in proportion to a dataset's `weights`"
    )
    deal: str = key(
        "even", "`speed` gives slower ranks fewer microbatches", choices=("even", "speed")
    )
    shard_window: int | None = key(
        None, "Read this many shards at a time, to keep reads local. Default: all", ge=1
    )
    keep_on_host: list[str] = key([], "Fields of a batch that stay on the CPU, as in [lengths]")

    @property
    def unit(self) -> str:
        return "seconds" if self.max_seconds else "tokens" if self.max_tokens else "examples"

    @property
    def needs_sizes(self) -> bool:
        return self.unit != "examples" or bool(self.bucket_bounds)

    @property
    def limit(self) -> float:
        """The size of a full microbatch, in `unit`."""
        counts = [count for count in (self.size, *self.bucket_sizes) if count]
        return self.max_seconds or self.max_tokens or min(counts, default=DEFAULT_BATCH_SIZE)

    def microbatches_per_step(self, ranks: int) -> int:
        """Return the microbatches in a step of a run that starts on `ranks` ranks."""
        if self.total:
            return round(self.total / self.limit)
        return self.per_step or ranks * (self.per_rank or 1)

    def conflicts(self) -> Iterator[str]:
        ways = [f"batch.{name}" for name in GLOBAL_BATCH_KEYS if getattr(self, name) is not None]
        if len(ways) > 1:
            yield f"{' and '.join(ways)} each set the global batch. Keep one."
        if self.max_tokens and self.max_seconds:
            yield "batch.max_tokens and batch.max_seconds are both set. Set one to null."
        if self.split != "auto" and not (type(self.split) is int and self.split >= 1):
            yield f"batch.split is {self.split!r}, but must be auto, or a whole number from 1."
        if self.shard_window and not self.shuffle:
            yield "batch.shard_window needs batch.shuffle=true. Unset either."
        bounds = self.bucket_bounds
        if len(bounds) != len(self.bucket_sizes) or bounds != sorted(set(bounds)):
            yield (
                f"batch.bucket_bounds={bounds} must rise, and have one of batch.bucket_sizes each."
            )
        count = (self.total or 0) / self.limit
        if not math.isclose(count, round(count)):
            yield (
                f"batch.total={self.total:.10g} is not a whole number of microbatches of "
                f"{self.limit:.10g} {self.unit}. "
                f"Use batch.total={math.ceil(count) * self.limit:.10g}, or another limit."
            )
