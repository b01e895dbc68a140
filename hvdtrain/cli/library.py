"""`hvdtrain.train(config)`: train from the user's own script."""

import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from hvdtrain.checkpoint.run_folder import new_run_dir
from hvdtrain.cli import assembly
from hvdtrain.cli.arguments import load_config
from hvdtrain.cli.job import as_a_rank, joined
from hvdtrain.config.schema import ClusterConfig
from hvdtrain.config.sources import Sources
from hvdtrain.config.trees import escape
from hvdtrain.distributed import tuning
from hvdtrain.distributed.launcher import detect
from hvdtrain.errors import JobError, ReportedError, UsageError


@as_a_rank()
def train(
    config: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    config_dir: str | None = None,
) -> dict[str, Any]:
    """Train, alone or as one rank under horovodrun, and return the run's summary.

    `config` has the command line's keys, nested or dotted. A `_target_` may be a class, and text
    under a group's name chooses a file, as in {"optim": "adamw"}. `overrides` are applied last.
    A failure raises an error in a lone process; under a launcher it is shown once, and all exit.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        print(
            f"Each loader worker imports {sys.argv[0]}, which then starts to train again. "
            "Put the call of hvdtrain.train under `if __name__ == '__main__':`.",
            file=sys.stderr,
            flush=True,
        )
        raise SystemExit(2)
    settings, problem = None, None
    try:
        given = (
            OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
        )
        sources = Sources([config_dir] if config_dir else [])
        tree, groups = dict(_plain(given or {}, "config")), sources.groups()
        choices = [
            f"{k}={tree.pop(k)}"
            for k, v in list(tree.items())
            if k in groups and isinstance(v, str)
        ]
        settings = load_config(sources, [*choices, *overrides], given=escape(tree))
    except Exception as error:
        problem = error
    if settings and settings.profile.timeline:
        tuning.allow_timeline()
    try:
        with joined(settings.cluster if settings else ClusterConfig(), stay=True) as job:
            with job.world.fail_together():
                if problem:
                    raise problem
            assert settings
            settings.run.dir = job.world.broadcast_object(settings.run.dir or new_run_dir())
            return assembly.train(job, settings)
    except ReportedError as error:
        if detect().kind != "none":
            raise SystemExit(error.exit_status) from None
        kind = UsageError if error.exit_status == 2 else JobError
        raise error.__cause__ or kind(str(error)) from None


def _plain(value: Any, where: str) -> Any:
    """Return `value` as it can be written to config.yaml."""
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{where}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    if where.endswith("._target_") and "<" not in getattr(value, "__qualname__", "<"):
        return f"{value.__module__}.{value.__qualname__}"
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"{where} is a {type(value).__name__}, which cannot be saved in the run's config for a "
        "resume. In place of an object, give a class or function of a module's top level as "
        "_target_, with its arguments beside it."
    )
