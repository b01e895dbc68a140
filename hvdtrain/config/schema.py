"""Every config key, with its type, default, limits and meaning."""

import copy
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

DEFAULT_BATCH_SIZE = 32
GLOBAL_BATCH_KEYS = ("per_rank", "per_step", "total")
SYNC_METHODS = ("ring", "fp16", "local")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
SLURM_CPUS_PER_GPU = 8
_PATH_WORDS = ("path", "paths", "root", "dir", "folder", "file", "files", "cache")


def key(default: Any, meaning: str, **limits: Any) -> Any:
    """Declare a key. The limits are `least`, `above`, `most` and `choices`."""
    metadata = {"meaning": meaning, **limits}
    return field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclass
class RunConfig:
    dir: str | None = key(None, "The run folder; one that holds a run resumes it. Default: new")
    allow_changes: list[str] = key([], "Keys that may differ from the checkpoint's on a resume")


@dataclass
class BatchConfig:
    size: int | None = key(None, "Most examples in a microbatch; 32 if no limit is set", least=1)
    max_tokens: int | None = key(None, "Most tokens in a microbatch, padding included", least=1)
    max_seconds: float | None = key(None, "Most seconds in a microbatch, padding included", above=0)
    bucket_bounds: list[float] = key(
        [], "Rising lengths, each the longest of a bucket; the last takes all longer too", above=0
    )
    bucket_sizes: list[int] = key([], "Most examples in a microbatch of each bucket", least=1)
    per_rank: int | None = key(None, "Step size in microbatches per rank; 1 by default", least=1)
    per_step: int | None = key(None, "Step size in microbatches", least=1)
    total: float | None = key(None, "Step size as the global batch, in the limit's unit", above=0)
    deal: str = key(
        "even", "`speed` gives slower ranks fewer microbatches", choices=("even", "speed")
    )
    shard_window: int | None = key(
        None, "Read this many shards at a time, to keep reads local. Default: all", least=1
    )
    keep_on_host: list[str] = key([], "Fields of a batch that stay on the CPU, as in [lengths]")

    @property
    def unit(self) -> str:
        return "seconds" if self.max_seconds else "tokens" if self.max_tokens else "examples"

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


@dataclass
class OptimConfig:
    """Other keys under `optim` are the optimizer's constructor arguments."""

    _target_: str = key("torch.optim.SGD", "The optimizer's class")
    lr: float = key(0.01, "The rate at the reference batch", least=0)
    scaling: str | None = key(
        None,
        "How the rate follows the global batch. Default: linear for SGD, else sqrt",
        choices=("linear", "sqrt", "none"),
    )
    reference_batch: float | None = key(
        None, "The global batch at which `lr` was tuned. Default: one microbatch", above=0
    )
    reference_unit: str | None = key(
        None,
        "The unit of `reference_batch`. Default: that of the microbatch's limit",
        choices=("examples", "tokens", "seconds"),
    )
    decay_norms_and_biases: bool = key(True, "Apply weight decay to 0-D and 1-D parameters too")
    clip_norm: float | None = key(None, "Largest norm of the step's gradient", above=0)
    clip_value: float | None = key(None, "Largest size of any one gradient value", above=0)
    skip_norm: float | None = key(None, "Skip a step whose gradient has a larger norm", above=0)

    def __post_init__(self) -> None:
        self.arguments: dict[str, Any] = {}


@dataclass
class ScheduleConfig:
    shape: str = key(
        "cosine",
        "How the rate falls from its peak",
        choices=("constant", "cosine", "step", "exponential"),
    )
    warmup: float = key(0.1, "Share of the run spent warming up", least=0, most=1)
    warmup_epochs: float | None = key(None, "The warm-up in epochs, in place of `warmup`", least=0)
    warmup_steps: float | None = key(
        None, "The warm-up in steps of the reference batch, in place of `warmup`", least=0
    )
    warmup_from: float | None = key(
        None, "The first rate, as a share of the peak. Default: the unscaled rate", least=0, most=1
    )
    warmup_curve: str = key("linear", "How the warm-up rises", choices=("linear", "exponential"))
    milestones: list[float] = key(
        [0.5, 0.75], "`step`: shares of the run at which the rate drops", least=0, most=1
    )
    factor: float = key(0.1, "`step`: what each drop multiplies the rate by", above=0)
    final: float | None = key(
        None,
        "The last rate, as a share of the peak. Default: 0 for cosine, 0.01 for exponential",
        least=0,
        most=1,
    )
    half_life_steps: float | None = key(
        None, "`exponential`: halve in this many reference steps, down to `final`", above=0
    )
    hold_steps: float = key(0.0, "Reference steps before `half_life_steps` start", least=0)


@dataclass
class TrainConfig:
    epochs: int = key(30, "Length of the run and its schedule", least=1)
    max_steps: int | None = key(None, "The length in steps; wins over `epochs`", least=1)
    stop_after: int | None = key(None, "Save and pause at this step", least=1)
    max_minutes: float | None = key(None, "Save and pause after this long in one job", above=0)
    exact: bool = key(False, "Sum in integers, for bit-identical weights on any number of ranks")
    precision: str = key("fp32", "Precision of the forward pass", choices=PRECISIONS)
    compile: bool = key(False, "Run the task's loss under torch.compile")
    overlap: bool = key(True, "Send gradients while backward still runs")
    bucket_mb: float | None = key(
        None, "Bucket size. Default: 25 on GPUs, and 4 on CPUs or with `exact`", above=0
    )
    init_from: str | None = key(None, "Starting weights: a run, an export or a safetensors file")
    init_new: list[str] = key([], "Layers that `init_from` leaves fresh, such as a new head")
    ema_decay: float | None = key(
        None, "Keep a moving average of the weights, to evaluate and export", above=0, most=1
    )
    weight_noise: float | None = key(
        None, "Deviation of the noise that is added to the weights during each step", above=0
    )
    weight_noise_from: float = key(0.0, "Steps of the reference batch before it starts", least=0)
    max_bad_steps: int = key(10, "Non-finite steps in a row that end the run", least=1)

    def bucket_megabytes(self, on_gpu: bool) -> float:
        # The gradient's norm is added up by bucket, so an exact run has one size on any device.
        return self.bucket_mb or (25 if on_gpu and not self.exact else 4)


@dataclass
class SyncConfig:
    method: str = key("ring", "How replicas agree; `sync=` sets it", choices=SYNC_METHODS)
    local_steps: int = key(16, "`local`: steps from one average to the next", least=1)
    outer_lr: float = key(0.7, "`local`: the rate of the outer step", above=0)
    outer_momentum: float = key(0.5, "`local`: its Nesterov momentum", least=0, most=0.99)


@dataclass
class EvalConfig:
    every_steps: int | None = key(None, "When to evaluate. Default: after each epoch", least=1)
    metric: str = key("loss", "The score that decides which checkpoint is best")
    mode: str | None = key(
        None, "Whether less or more is better. Default: from the name", choices=("min", "max")
    )
    patience: int | None = key(None, "Stop after this many evaluations with no new best", least=1)
    target: float | None = key(None, "Stop when the metric reaches this")

    @property
    def direction(self) -> str | None:
        from types import SimpleNamespace

        from hvdtrain.config.checks import metric_mode

        return metric_mode(SimpleNamespace(eval=self))  # type: ignore[arg-type]


@dataclass
class CheckpointConfig:
    every_steps: int | None = key(
        None, "When to save. Default: after each epoch and evaluation", least=1
    )
    every_minutes: float | None = key(15.0, "Also save when this long has passed", above=0)
    keep_last: int = key(3, "Keep this many of the newest", least=1)
    keep_best: int = key(1, "Keep this many of the best", least=0)
    keep_every: int | None = key(None, "Save and keep every step that this divides", least=1)


@dataclass
class SlurmConfig:
    nodes: int = key(1, "Nodes to ask for", least=1)
    ranks_per_node: int = key(1, "Ranks on each; each gets a GPU unless `device` is cpu", least=1)
    cpus_per_rank: int | None = key(
        None, f"Cores to ask for, per rank. Default: {SLURM_CPUS_PER_GPU} with a GPU", least=1
    )
    memory_gb_per_rank: float | None = key(
        None, "Host memory to ask for, per rank. Default: the site's", above=0
    )
    minutes: int | None = key(None, "The time limit of one allocation", least=1)
    warn_seconds: int = key(300, "Save and requeue this long before the limit", least=1)
    partition: str | None = key(None, "The partition to ask for")
    options: list[str] = key([], "Further sbatch options, such as --account=lab")


@dataclass
class ClusterConfig:
    hosts: Any = key(None, "Hosts and slots, as in [server2:8,server3:8]. Default: as launched")
    gpus: Any = key(None, "Which visible GPUs to use: a list, or a list for each host name")
    ranks_per_gpu: int = key(1, "Most ranks that may share a GPU, for trials", least=1)
    device: str = key("auto", "What to train on", choices=("auto", "cuda", "cpu"))
    threads: int | None = key(None, "Threads per rank. Default: its share of the cores", least=1)
    interface: str | None = key(None, "The network interface. Default: horovodrun's choice")
    ssh_port: int | None = key(None, "The hosts' ssh port", least=1, most=65535)
    env: dict[str, Any] = key({}, "Environment variables for every rank")
    scheduler: str = key("none", "What `launch` submits to", choices=("none", "slurm"))
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    hang_timeout: float = key(300.0, "Seconds without progress that end the job", least=2)
    long_work_timeout: float = key(
        21600.0, "The same for building, preparing data, scoring and saving", least=2
    )
    start_timeout: float = key(600.0, "Seconds to wait for all ranks to start", least=2)

    def slots(self) -> dict[str, int]:
        """Return `hosts` as slots by host name. It may be a list, a mapping, or text as for -H."""
        hosts = self.hosts or []
        if isinstance(hosts, dict):
            hosts = [f"{name}:{count}" for name, count in hosts.items()]
        items = hosts if isinstance(hosts, list) else str(hosts).split(",")
        # A name never starts with a dash, so ssh cannot take it for an option.
        found = [re.fullmatch(r"(\w[\w.-]*):([1-9]\d*)", str(item).strip()) for item in items]
        slots = {match[1]: int(match[2]) for match in found if match}
        if len(slots) != len(items):
            raise ValueError("must name each host once, with its slots: [server2:8,server3:8]")
        return slots

    def variables(self) -> dict[str, str]:
        """Return the environment variables that the cluster's settings ask for."""
        names = ("OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME") if self.interface else ()
        given = {name: str(value) for name, value in self.env.items() if value is not None}
        return {**dict.fromkeys(names, str(self.interface)), **given}


@dataclass
class LaunchConfig:
    max_restarts: int = key(5, "How often `launch` restarts a failed job", least=0)
    backoff: float = key(10.0, "Seconds before the first restart; doubles, up to 600", least=0)
    min_hosts: int = key(1, "The fewest hosts that a restart may use", least=1)


@dataclass
class LoaderConfig:
    workers: int | None = key(
        None, "Loader processes per rank. Default: up to 8 for a GPU, none for a CPU", least=0
    )
    prefetch: int = key(2, "Microbatches that each worker loads ahead", least=1)
    max_unreadable: int = key(0, "Unreadable training examples to skip before stopping", least=0)


@dataclass
class LogConfig:
    every_steps: int = key(10, "How often metrics are written", least=1)
    weight_norm: bool = key(False, "Write the norm of all parameters too")
    tensorboard: bool = key(True, "Write TensorBoard events too")
    writers: dict[str, Any] = key(
        {}, "More metric writers by name, each a `_target_` and its arguments"
    )


@dataclass
class ProfileConfig:
    steps: list[int] = key([], "The first and the last step to trace, as in [10,12]", least=1)
    ranks: list[int] = key([0], "The ranks to trace", least=0)


@dataclass
class Config:
    seed: int = key(0, "Decides the first weights, the order of examples and all other chance")
    model: dict[str, Any] = key({}, "`_target_`, a Task, and its constructor arguments")
    data: dict[str, Any] = key({}, "`train` and `val`, each a `_target_` and its arguments")
    hooks: dict[str, Any] = key({}, "Hooks by name, each a `_target_` and its arguments")
    run: RunConfig = field(default_factory=RunConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    sync: SyncConfig = field(default_factory=SyncConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    log: LogConfig = field(default_factory=LogConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    def to_dict(self) -> dict[str, Any]:
        tree = asdict(self)
        tree["optim"].update(copy.deepcopy(self.optim.arguments))
        return tree

    def val_nodes(self) -> dict[str, dict[str, Any]]:
        """Return the evaluation sets by name. A single, unnamed one has the name ''."""
        val = self.data.get("val") or {}
        if "_target_" in val:
            return {"": val}
        return {name: node for name, node in val.items() if node is not None}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config tree's leaves by dotted key."""
    leaves = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            leaves.update(flatten(value, f"{prefix}{name}."))
        else:
            leaves[f"{prefix}{name}"] = value
    return leaves


def within(key: str, prefixes: Iterable[str]) -> bool:
    """Is a dotted name one of `prefixes`, or below one?"""
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def is_path(key: str, value: Any) -> bool:
    """Does this config key say where files are, as opposed to how to treat them?"""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | None) for item in values):
        return False
    named = key.replace(".", "_").split("_")[-1] in _PATH_WORDS
    return named or any(item and "/" in item and os.path.exists(item) for item in values)


def paths_in(node: dict[str, Any]) -> list[str]:
    found = [value for key, value in flatten(node).items() if is_path(key, value)]
    return [path for v in found for path in (v if isinstance(v, list) else [v]) if path]
