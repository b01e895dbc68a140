"""`loader`: the processes that read examples."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key


@dataclass
class LoaderConfig(Section):
    workers: int | None = key(
        None,
        "Data loader worker processes per rank. Default: up to 8 for a GPU, none for a CPU",
        ge=0,
    )
    prefetch: int = key(2, "Microbatches that each worker loads ahead", ge=1)
    max_unreadable: int = key(
        0, "How many unreadable training examples may be skipped before the run fails", ge=0
    )
    cache_gb: float = key(
        50.0, "Most gigabytes of remote data shards that each host caches on disk", gt=0
    )
