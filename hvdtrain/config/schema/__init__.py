"""Every config key, with its type, default, limits and meaning."""

from hvdtrain.config.schema.batch import DEFAULT_BATCH_SIZE, GLOBAL_BATCH_KEYS, BatchConfig
from hvdtrain.config.schema.cluster import (
    SLURM_CPUS_PER_GPU,
    ClusterConfig,
    LaunchConfig,
    SlurmConfig,
)
from hvdtrain.config.schema.eval import EvalConfig
from hvdtrain.config.schema.keys import Section, flatten, within
from hvdtrain.config.schema.loader import LoaderConfig
from hvdtrain.config.schema.log import LogConfig, ProfileConfig
from hvdtrain.config.schema.optim import OptimConfig
from hvdtrain.config.schema.phases import PhaseConfig
from hvdtrain.config.schema.root import Config
from hvdtrain.config.schema.run import CheckpointConfig, RunConfig
from hvdtrain.config.schema.schedule import NEAR_ZERO, SCHEDULER_KEYS, WARMUP_KEYS, ScheduleConfig
from hvdtrain.config.schema.sync import SYNC_METHODS, SyncConfig
from hvdtrain.config.schema.train import PRECISIONS, TrainConfig

__all__ = [
    "DEFAULT_BATCH_SIZE",
    "GLOBAL_BATCH_KEYS",
    "NEAR_ZERO",
    "PRECISIONS",
    "SCHEDULER_KEYS",
    "SLURM_CPUS_PER_GPU",
    "SYNC_METHODS",
    "WARMUP_KEYS",
    "BatchConfig",
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "EvalConfig",
    "LaunchConfig",
    "LoaderConfig",
    "LogConfig",
    "OptimConfig",
    "PhaseConfig",
    "ProfileConfig",
    "RunConfig",
    "ScheduleConfig",
    "Section",
    "SlurmConfig",
    "SyncConfig",
    "TrainConfig",
    "flatten",
    "within",
]
