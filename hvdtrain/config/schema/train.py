"""`train`: the run's length, its arithmetic and its starting weights."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
SHARD_LEVELS = ("none", "optimizer", "weights")


@dataclass
class TrainConfig(Section):
    epochs: int = key(
        30, "The length of the run in epochs, which the learning-rate schedule spans", ge=1
    )
    max_steps: int | None = key(
        None, "The length of the run in optimizer steps, in place of `train.epochs`", ge=1
    )
    max_examples: int | None = key(
        None,
        "Train on a fixed subset of this many examples, for a dry run or to overfit one batch",
        ge=1,
    )
    stop_after: int | None = key(
        None,
        "Save and pause after this step. The schedule is unchanged, and the run can resume",
        ge=1,
    )
    max_minutes: float | None = key(
        None, "Save and pause once this job has run for this many minutes", gt=0
    )
    exact: bool = key(
        False, "Sum gradients as integers, for bit-identical weights on any number of ranks"
    )
    precision: str = key(
        "fp32", "The precision of the forward pass; bf16 and fp16 use autocast", choices=PRECISIONS
    )
    compile: bool = key(
        False,
        "Use torch.compile on the model's repeated blocks, or on its whole loss if it has few",
    )
    overlap: bool = key(True, "Overlap the gradients' allreduce with the backward pass")
    bucket_mb: float | None = key(
        None,
        "Megabytes of gradients in each allreduce. Default: 25 on GPUs, 4 on CPUs or with "
        "`train.exact`; less between hosts",
        gt=0,
    )
    shard: str = key(
        "none",
        "What to shard across ranks to save memory: the optimizer's state, or the weights and "
        "gradients too (FSDP2)",
        choices=SHARD_LEVELS,
    )
    shard_within: str = key(
        "job",
        "For `train.shard=weights`: shard across all of the job's ranks, or within each host",
        choices=("job", "host"),
    )
    shard_units: list[str] = key(
        [],
        "For `train.shard=weights`: the layers, by class or name, whose weights are gathered one "
        "layer at a time. Default: the repeated blocks",
    )
    init_from: str | None = key(
        None, "Start from the weights of this run folder, export or safetensors file"
    )
    init_new: list[str] = key(
        [], "Layers that are not loaded from `train.init_from`, such as a new head"
    )
    ema_decay: float | None = key(
        None,
        "Keep an exponential moving average of the weights with this decay, and evaluate and "
        "export that",
        gt=0,
        le=1,
    )
    weight_noise: float | None = key(
        None, "Standard deviation of Gaussian noise added to the weights during each step", gt=0
    )
    weight_noise_from: float = key(
        0.0,
        "The step at which `train.weight_noise` starts, counted as if the global batch were "
        "`optim.reference_batch`",
        ge=0,
    )
    max_bad_steps: int = key(
        10,
        "Fail after this many steps in a row are skipped for a non-finite value or "
        "`optim.skip_norm`, or if this many first steps have no gradient",
        ge=1,
    )

    def bucket_megabytes(self, on_gpu: bool) -> float:
        return self.bucket_mb or (25 if on_gpu and not self.exact else 4)
