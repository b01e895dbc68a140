"""Refuse a dataset whose plan cannot fit in the host's memory."""

from hvdtrain.config.schema import DEFAULT_BATCH_SIZE, Config
from hvdtrain.data.source import Source
from hvdtrain.errors import UsageError
from hvdtrain.text import byte_size, plural

# Measured peaks in bytes, at most: for an example, for one with sizes, and for a microbatch.
_FIRST_EPOCH, _LATER_EPOCHS = (12, 37, 36), (28, 53, 95)


def check_plan_fits(source: Source, config: Config, ranks_on_host: int, free: float) -> None:
    train = config.train
    is_repeated = source.where == "data.train" and not train.max_steps and train.epochs > 1
    plain, sized, microbatch = _LATER_EPOCHS if is_repeated else _FIRST_EPOCH
    size = config.batch.size or DEFAULT_BATCH_SIZE
    each = (plain if source.sizes is None else sized) + microbatch / size
    if (needed := each * source.epoch_length) > free:
        key = "train" if source.where == "data.train" else "eval"
        remedy = f"Let each example hold several records, or use a subset: {key}.max_examples=N."
        if key == "train":
            remedy += " Or put it in a Mixture, which plans data.train.block examples at a time."
        raise UsageError(
            f"{source.where} has {source.epoch_length:,} examples, and shuffling and batching them "
            f"takes {byte_size(needed)} on each rank. This host has {byte_size(free)} free for "
            f"each of its {plural(ranks_on_host, 'rank')}, which is enough for "
            f"{int(free / each):,}. {remedy}"
        )
