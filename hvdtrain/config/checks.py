"""Turn a plain tree into a typed `Config`, collecting every problem on the way."""

import math
import re
from dataclasses import Field, fields, is_dataclass
from typing import Any, get_args, get_origin

from hvdtrain.config.schema import GLOBAL_BATCH_KEYS, ClusterConfig, Config, OptimConfig, flatten
from hvdtrain.errors import UsageError
from hvdtrain.text import plural, suggestion

TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list, such as [a,b]",
    dict: "a mapping",
}
LOWER_IS_BETTER = ("loss", "wer", "cer", "error", "perplexity", "ppl", "mse", "mae", "rmse")
HIGHER_IS_BETTER = ("acc", "accuracy", "top1", "top5", "bleu", "f1", "auc", "precision", "recall")


def refuse(problems: list[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise UsageError(problems[0])
    if problems:
        lines = "".join(f"\n  - {problem}" for problem in problems)
        raise UsageError(f"The config has {plural(len(problems), 'problem')}:{lines}")


def to_config(tree: dict[str, Any]) -> Config:
    problems: list[str] = []
    config = parse(tree, problems)
    refuse(problems)
    return config


def parse(tree: dict[str, Any], problems: list[str]) -> Config:
    """Return the config, with the default in place of each value that has a problem."""
    config = Config()
    _fill(config, tree, "", problems)
    problems.extend(_conflicts(config))
    return config


def metric_mode(config: Config) -> str | None:
    """Return `eval.mode`, or what the metric's name implies."""
    words = config.eval.metric.lower().replace("/", "_").split("_")
    for word in reversed(words):
        if word in LOWER_IS_BETTER + HIGHER_IS_BETTER:
            return config.eval.mode or ("min" if word in LOWER_IS_BETTER else "max")
    return config.eval.mode


def _fill(section: Any, tree: dict[str, Any], prefix: str, problems: list[str]) -> None:
    declared = {item.name: item for item in fields(section)}
    for name, value in tree.items():
        where = f"{prefix}{name}"
        if name not in declared:
            if isinstance(section, OptimConfig):
                section.arguments[name] = value
            else:
                problems.extend(_unknown(key) for key in flatten({where: value}))
        elif not is_dataclass(getattr(section, name)):
            try:
                setattr(section, name, _checked(value, declared[name].type, declared[name]))
            except ValueError as wanted:
                problems.append(f"{where} is {value!r}, but must be {wanted}.")
        elif isinstance(value, dict):
            _fill(getattr(section, name), value, f"{where}.", problems)
        else:
            known = ", ".join(item.name for item in fields(getattr(section, name)))
            problems.append(f"{where} is {value!r}, but is a section. Set its keys: {known}.")


def _unknown(key: str) -> str:
    known = [*flatten(Config().to_dict()), "experiment"]
    same_end = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    hint = suggestion(key, same_end) or suggestion(key, known)
    if same_end and "." not in key:
        hint = f" Did you mean {' or '.join(same_end)}?"
    return f"{key} is not a config key.{hint or ' --help lists the keys.'}"


def _checked(value: Any, kind: Any, declaration: Field[Any]) -> Any:
    """Return `value` as a `kind`, or raise a ValueError that says what is wanted."""
    if kind is Any:
        return value
    if type(None) in get_args(kind):
        return None if value is None else _checked(value, get_args(kind)[0], declaration)
    base = get_origin(kind) or kind
    number = type(value) in (int, float) and math.isfinite(value)
    if number and (base in (float, str) or (base is int and value == int(value))):
        value = base(value)
    if type(value) is not base or (base is float and not number):
        raise ValueError(TYPE_NAMES[base])
    if isinstance(value, list):
        return [_checked(item, get_args(kind)[0], declaration) for item in value]
    limits = declaration.metadata
    if "choices" in limits and value not in limits["choices"]:
        raise ValueError(f"one of {', '.join(limits['choices'])}")
    if "least" in limits and value < limits["least"]:
        raise ValueError(f"at least {limits['least']}")
    if "above" in limits and value <= limits["above"]:
        raise ValueError(f"above {limits['above']}")
    if "most" in limits and value > limits["most"]:
        raise ValueError(f"at most {limits['most']}")
    return value


def _conflicts(config: Config) -> list[str]:
    batch, schedule, problems = config.batch, config.schedule, []
    ways = [f"batch.{name}" for name in GLOBAL_BATCH_KEYS if getattr(batch, name) is not None]
    if len(ways) > 1:
        problems.append(f"{' and '.join(ways)} each set the step's size. Keep one.")
    if batch.max_tokens and batch.max_seconds:
        problems.append("batch.max_tokens and batch.max_seconds are both set. Set one to null.")
    bounds = batch.bucket_bounds
    if len(bounds) != len(batch.bucket_sizes) or bounds != sorted(set(bounds)):
        problems.append(
            f"batch.bucket_bounds={bounds} must rise, and have one of batch.bucket_sizes each."
        )
    if schedule.half_life_steps and schedule.shape != "exponential":
        problems.append(
            "schedule.half_life_steps needs schedule.shape=exponential. Set it to null."
        )
    if batch.total:
        count = batch.total / batch.limit
        if not math.isclose(count, round(count)):
            problems.append(
                f"batch.total={batch.total:.10g} is not a whole number of microbatches of "
                f"{batch.limit:.10g} {batch.unit}. "
                f"Use batch.total={math.ceil(count) * batch.limit:.10g}, or another limit."
            )
    if schedule.warmup_epochs is not None and schedule.warmup_steps is not None:
        problems.append("schedule.warmup_epochs and .warmup_steps are both set. Set one to null.")
    if schedule.warmup_curve == "exponential" and schedule.warmup_from == 0:
        problems.append("An exponential warm-up cannot start at schedule.warmup_from=0. Try 0.01.")
    if config.optim.reference_unit not in (None, "examples", batch.unit):
        unit = config.optim.reference_unit
        problems.append(f"optim.reference_unit={unit} needs a limit in them. Set batch.max_{unit}.")
    if schedule.shape == "exponential" and schedule.final == 0:
        problems.append("An exponential schedule never reaches schedule.final=0. Try 0.01.")
    if config.train.exact and config.sync.method != "ring":
        problems.append(f"train.exact needs sync=ring, not {config.sync.method}. Change either.")
    if config.train.ema_decay and config.sync.method == "local":
        problems.append(
            "train.ema_decay needs one set of weights, which sync=local lacks. Unset it."
        )
    if (steps := config.profile.steps) and (len(steps) != 2 or steps[0] > steps[1]):
        problems.append(f"profile.steps={steps} must be a first and a last step, as in [10,12].")
    if metric_mode(config) is None:
        problems.append(
            f"Is a higher eval.metric ({config.eval.metric}) better? "
            "Set eval.mode=max or eval.mode=min."
        )
    if not config.data.get("val"):
        problems.extend(
            f"eval.{name} is set, but there is no data.val to evaluate. Add one, or unset it."
            for name in ("patience", "target")
            if getattr(config.eval, name) is not None
        )
    return problems + _cluster_problems(config.cluster)


def _cluster_problems(cluster: ClusterConfig) -> list[str]:
    problems, gpus = [], cluster.gpus
    try:
        slots = cluster.slots()
    except ValueError as error:
        slots = {}
        problems.append(f"cluster.hosts is {cluster.hosts!r}, but {error}.")
    if slots and isinstance(gpus, dict):
        problems.extend(
            f"cluster.gpus names {host}, which is not in cluster.hosts.{suggestion(host, slots)}"
            for host in map(str, gpus)
            if host not in slots
        )
    problems.extend(
        f"cluster.env has {name!r}, which is not a variable's name. Use letters, digits and _."
        for name in cluster.env
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII)
    )
    lists = list(gpus.values()) if isinstance(gpus, dict) else [] if gpus is None else [gpus]
    if not all(_is_gpu_list(indices) for indices in lists):
        problems.append(
            f"cluster.gpus is {gpus!r}, but must list different GPU numbers, "
            "as in [0,1] or {server2:[0,1],server3:[2,3]}."
        )
    return problems


def _is_gpu_list(indices: Any) -> bool:
    return (
        isinstance(indices, list)
        and all(type(index) is int and index >= 0 for index in indices)
        and 0 < len(indices) == len(set(indices))
    )
