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
    size: int | None = key(
        None,
        "Most examples in a microbatch (one forward and backward pass on one rank). Default: 32, "
        "if no other limit is set",
        ge=1,
    )
    max_tokens: int | None = key(None, "Most tokens in a microbatch, padding included", ge=1)
    max_seconds: float | None = key(
        None, "Most seconds of audio in a microbatch, padding included", gt=0
    )
    bucket_bounds: list[float] = key(
        [],
        "Length buckets: the longest example of each, in ascending order. The last bucket takes "
        "all longer ones too",
        gt=0,
    )
    bucket_sizes: list[int] = key(
        [], "Most examples in a microbatch, for each bucket of `batch.bucket_bounds`", ge=1
    )
    per_rank: int | None = key(
        None,
        "The global batch as microbatches per rank, that is, gradient accumulation steps. Default: "
        "1",
        ge=1,
    )
    per_step: int | None = key(
        None, "The global batch as microbatches over all ranks, in place of `batch.per_rank`", ge=1
    )
    total: float | None = key(
        None,
        "The global batch in examples, or in tokens or seconds if those limit the microbatch, in "
        "place of `batch.per_rank`",
        gt=0,
    )
    split: Any = key(
        1,
        "Run each microbatch in this many pieces, to save memory at the same global batch; `auto` "
        "finds the fewest that fit",
    )
    shuffle: bool = key(
        True, "Shuffle the examples in each epoch; `false` takes them in the dataset's order"
    )
    by_length: bool | None = key(
        None,
        "Batch examples of similar length together, to save padding. Default: true, except for a "
        "`joint_loss`",
    )
    weighted: bool | None = key(
        None, "`true` samples examples in proportion to the dataset's `weights` attribute"
    )
    deal: str = key(
        "even",
        "How a step's microbatches are assigned to ranks; `speed` gives slower ranks fewer",
        choices=("even", "speed"),
    )
    shard_window: int | None = key(
        None,
        "For a dataset in shard files: shuffle within this many shards at a time, so that few are "
        "open or cached. Default: all",
        ge=1,
    )
    keep_on_host: list[str] = key(
        [], "Fields of a batch that stay on the CPU and are not moved to the GPU, as in [lengths]"
    )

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
            yield (
                f"{' and '.join(ways)} each set the global batch. Keep one, and set the rest to "
                "null."
            )
        if self.max_tokens and self.max_seconds:
            yield "batch.max_tokens and batch.max_seconds are both set. Set one to null."
        if self.split != "auto" and not (type(self.split) is int and self.split >= 1):
            yield f"batch.split is {self.split!r}, but must be auto, or a whole number from 1."
        if self.shard_window and not self.shuffle:
            yield (
                "batch.shard_window needs batch.shuffle=true. Set that, or batch.shard_window=null."
            )
        bounds = self.bucket_bounds
        if bounds != sorted(set(bounds)):
            yield f"batch.bucket_bounds={bounds} must rise. Sort the lengths, and remove repeats."
        elif len(bounds) != len(self.bucket_sizes):
            yield (
                f"batch.bucket_bounds={bounds} and batch.bucket_sizes={self.bucket_sizes} differ "
                "in length. Give one size for each bound."
            )
        count = (self.total or 0) / self.limit
        if not math.isclose(count, round(count)):
            yield (
                f"batch.total={self.total:.10g} is not a whole number of microbatches of "
                f"{self.limit:.10g} {self.unit}. Use "
                f"batch.total={math.ceil(count) * self.limit:.10g}, or change the microbatch's "
                "limit."
            )
