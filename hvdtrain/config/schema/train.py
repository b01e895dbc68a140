"""`train`: the run's length, its arithmetic and its starting weights."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
SHARD_LEVELS = ("none", "optimizer", "weights")


@dataclass
class TrainConfig(Section):
    epochs: int = key(30, "Length of the run and its schedule", ge=1)
    max_steps: int | None = key(None, "The length in steps; wins over `epochs`", ge=1)
    max_examples: int | None = key(
        None,
        "Train on a fixed subset of this many examples, for a dry run or to overfit one batch",
        ge=1,
    )
    stop_after: int | None = key(None, "Save and pause at this step", ge=1)
    max_minutes: float | None = key(None, "Save and pause after this long in one job", gt=0)
    exact: bool = key(False, "Sum in integers, for bit-identical weights on any number of ranks")
    precision: str = key("fp32", "Precision of the forward pass", choices=PRECISIONS)
    compile: bool = key(
        False, "Run the model's repeated blocks, or else its loss, under torch.compile"
    )
    overlap: bool = key(True, "Send gradients while backward still runs")
    bucket_mb: float | None = key(
        None,
        "Bucket size. Default: 25 on GPUs, 4 on CPUs or with `exact`; less between hosts",
        gt=0,
    )
    shard: str = key("none", "What the ranks divide among them, to fit", choices=SHARD_LEVELS)
    shard_within: str = key(
        "job", "Which ranks share a copy of the model under `weights`", choices=("job", "host")
    )
    shard_units: list[str] = key(
        [], "Layers that `weights` gathers one at a time, by class or name. Default: the blocks"
    )
    init_from: str | None = key(None, "Starting weights: a run, an export or a safetensors file")
    init_new: list[str] = key([], "Layers that `init_from` leaves fresh, such as a new head")
    ema_decay: float | None = key(
        None, "Keep a moving average of the weights, to evaluate and export", gt=0, le=1
    )
    weight_noise: float | None = key(
        None, "Standard deviation of the noise added to the weights during each step", gt=0
    )
    weight_noise_from: float = key(0.0, "Steps of the reference batch before it starts", ge=0)
    max_bad_steps: int = key(
        10, "Non-finite steps in a row that end the run; or first steps with no gradient", ge=1
    )

    def bucket_megabytes(self, on_gpu: bool) -> float:
        return self.bucket_mb or (25 if on_gpu and not self.exact else 4)
