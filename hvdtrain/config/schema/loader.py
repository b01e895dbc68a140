"""`loader`: the processes that read examples."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key


@dataclass
class LoaderConfig(Section):
    workers: int | None = key(
        None, "Loader processes per rank. Default: up to 8 for a GPU, none for a CPU", ge=0
    )
    prefetch: int = key(2, "Microbatches that each worker loads ahead", ge=1)
    max_unreadable: int = key(0, "Unreadable training examples to skip before stopping", ge=0)
    cache_gb: float = key(50.0, "Most gigabytes of remote shards that a host keeps on disk", gt=0)
