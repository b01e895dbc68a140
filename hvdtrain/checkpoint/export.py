"""A trained model on its own: read from checkpoints or an export, and written as an export."""

import contextlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.backup.reading import is_mirror
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.manifest import VERSION, WHOLE
from hvdtrain.checkpoint.selection import read_checkpoints
from hvdtrain.checkpoint.tensor_files import TensorFile, drop_pages
from hvdtrain.config.trees import from_yaml, repointed, to_yaml
from hvdtrain.errors import UsageError
from hvdtrain.files import cache_folder, sync, to_json, write_remedy
from hvdtrain.text import some

EXPORT, CONFIG, METADATA, TENSORS = (
    "export.json",
    "config.yaml",
    "metadata.json",
    "metadata.safetensors",
)
_SHARDS = f"{layout.WEIGHTS}.index.json"


@dataclass
class Trained:
    """`weights` is empty when the model's constructor loads them itself.

    `base` records those that a checkpoint has left out, and `reference` has `Task.reference_rows`.
    """

    config: dict[str, Any]
    metadata: dict[str, Any]
    weights: dict[str, Any]
    steps: list[int]
    base: dict[str, Any] | None = None
    reference: dict[str, Any] | None = None

    def pack(self) -> Snapshot:
        names = ("config", "metadata", "base", "reference")
        return Snapshot.view(self.weights, {name: getattr(self, name) for name in names})


def read_trained(path: str, which: str = "last", count: int = 1, ema: bool = True) -> Trained:
    """Read an export, or the mean of `count` of a run's checkpoints."""
    if (Path(path).expanduser() / EXPORT).exists():
        if which != "last" or count != 1 or not ema:
            raise UsageError(
                f"{path} is an export, with one set of weights. Leave out --checkpoint, --average "
                "and --no-ema, or name the run folder that it came from."
            )
        return _read_export(Path(path).expanduser().absolute())
    steps, checkpoints, bases = [], [], []
    for snapshot in read_checkpoints(path, which, count):
        weights, state = snapshot.unpack()
        averaged = state["average"] if ema and state["average"] else {}
        weights |= {n: value.to(weights[n].dtype) for n, value in averaged.items() if n in weights}
        steps.append(state["progress"]["step"])
        checkpoints.append(weights)
        bases.append((state.get("base") or {}).get("checksums"))
    if any(base != bases[0] for base in bases):
        raise UsageError(
            f"Steps {some(steps)} of {path} have different frozen weights, so they cannot be "
            "averaged. Lower --average."
        )
    try:
        weights |= _mean(checkpoints) if count > 1 else {}
    except OSError as error:
        problem = (
            f"The mean of the checkpoints cannot be kept in {cache_folder()}: {error.strerror}."
        )
        raise UsageError(f"{problem} Name another folder in $HVDTRAIN_CACHE.") from error
    # The limit was to shorten the run's own evaluations. A trained model is scored on all.
    state["config"]["eval"].pop("max_examples", None)
    more = state.get("base"), state.get("reference")
    return Trained(state["config"], state["metadata"], weights, steps, *more)


def read_weights(path: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Read the weights of a run, a checkpoint, an export, or a safetensors file or its folder.

    The record of any that were left out comes with them.
    """
    if not is_mirror(path) and (weights := _plain_weights(path)) is not None:
        return weights, None
    trained = read_trained(path)
    return trained.weights, trained.base


def _plain_weights(path: str) -> dict[str, Any] | None:
    place = Path(path).expanduser()
    if not place.exists():
        raise UsageError(f"{path} does not exist. Name a run, an export or a safetensors file.")
    if place.is_dir() and not (place / layout.MANIFEST).exists():
        if (place / _SHARDS).exists():
            shards = set(json.loads((place / _SHARDS).read_bytes())["weight_map"].values())
            return {k: v for name in sorted(shards) for k, v in _load(place / name).items()}
        is_partial = (place / EXPORT).exists() and "base" in _facts(place)
        if (place / layout.WEIGHTS).exists() and not is_partial:
            return _load(place / layout.WEIGHTS)
    return None if place.is_dir() else _load(place)


def _facts(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / EXPORT).read_bytes())
    return {}


def write_export(
    folder: Path, trained: Trained, add_files: Callable[[Path], Sequence[str] | Mapping[str, Any]]
) -> None:
    """Write a new folder, whole or not at all. `add_files` is the task's `export`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not empty. Export to a new folder.")
    staging = folder.absolute().with_name(f".{folder.absolute().name}.{secrets.token_hex(4)}.tmp")
    try:
        staging.mkdir(parents=True)
        (staging / CONFIG).write_text(to_yaml({**trained.config, "run": {}}), encoding="utf-8")
        with layout.os_errors():
            local = _changed_arguments(add_files(staging), trained.config, staging)
        own_weights = any((staging / name).exists() for name in (layout.WEIGHTS, _SHARDS))
        content = Snapshot.view({} if own_weights else trained.weights, trained.metadata)
        if not own_weights:
            _write_tensors(content.weights, staging / layout.WEIGHTS)
        if content.tensors:
            _write_tensors(content.tensors, staging / TENSORS)
        (staging / METADATA).write_text(json.dumps(content.structure, indent=1) + "\n")
        files = sorted(str(f.relative_to(staging)) for f in staging.rglob("*") if f.is_file())
        for name in files:
            (staging / name).chmod((staging / CONFIG).stat().st_mode)
        # The config and the task's own files are the user's to edit.
        sums = {n: layout.sha256(staging / n) for n in files if n.endswith(".safetensors")}
        facts = {"steps": trained.steps, "local": local, "own_weights": own_weights, "sha256": sums}
        is_partial = trained.base and not own_weights
        kind: dict[str, Any] = {"format": VERSION if is_partial else WHOLE}
        kind |= {"base": trained.base} if is_partial else {}
        if trained.reference:
            kind |= {"reference": {"start": trained.reference["start"], "rows": {}}}
        (staging / EXPORT).write_text(to_json(kind | facts, indent=2))
        for name in (*files, EXPORT):
            sync(staging / name)
        os.rename(staging, folder)
    except OSError as error:
        remedy = f"{write_remedy(error)} Or choose another folder."
        raise UsageError(f"{folder} cannot be written: {error}. {remedy}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _changed_arguments(
    said: Sequence[str] | Mapping[str, Any], config: dict[str, Any], folder: Path
) -> list[str]:
    """Write new values into the export's config. Returns the arguments that name the folder."""
    if not isinstance(said, Mapping):
        return list(said)
    model = config["model"] | {name: value for name, value in said.items() if value != folder}
    data = config["data"]
    for name, old in config["model"].items():
        if isinstance(old, str) and isinstance(model[name], str):
            data = repointed(data, old, model[name], below=False)
    tree = {**config, "model": model, "data": data, "run": {}}
    (folder / CONFIG).write_text(to_yaml(tree), encoding="utf-8")
    return [name for name, value in said.items() if value == folder]


def _write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    file = TensorFile(path, tensors)
    for name, tensor in tensors.items():
        file.write(name, tensor)
        drop_pages(tensor)


def _mean(checkpoints: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Average the float tensors one by one, into a file, so that they need not fit in memory."""
    last = checkpoints[-1]
    floats = {
        n: each for n, each in last.items() if torch.is_tensor(each) and each.is_floating_point()
    }
    cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp is often too small
    with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
        file = TensorFile(path := Path(folder, layout.WEIGHTS), floats)
        for name, like in floats.items():
            tensors = [weights[name] for weights in checkpoints if name in weights]
            total = sum(tensor.double() for tensor in tensors)
            file.write(name, torch.div(total, len(checkpoints)).to(like.dtype))
            for tensor in tensors:
                drop_pages(tensor)
        return load_file(path)


def _read_export(folder: Path) -> Trained:
    try:
        facts = json.loads((folder / EXPORT).read_bytes())
        if facts["format"] > VERSION:
            raise UsageError(f"{folder} was written by a newer hvdtrain. Upgrade hvdtrain.")
        for name, expected in facts["sha256"].items():
            if layout.sha256(folder / name) != expected:
                raise ValueError(f"{name} does not match its checksum")
        config = from_yaml((folder / CONFIG).read_text(encoding="utf-8-sig"))
        tensors = load_file(folder / TENSORS) if TENSORS in facts["sha256"] else {}
        extra, metadata = Snapshot(
            {}, json.loads((folder / METADATA).read_bytes()), tensors
        ).unpack()
    except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
        raise UsageError(f"The export {folder} is damaged ({error}). Copy it again.") from error
    for name in facts["local"]:
        # The data's tokenizer, if it has the model's name, moves with it.
        old, config["model"][name] = config["model"].get(name), str(folder)
        config["data"] = repointed(config["data"], old, str(folder), below=False)
    weights = {} if facts["own_weights"] else {**_load(folder / layout.WEIGHTS), **extra}
    more = facts.get("base"), facts.get("reference")
    return Trained(config, metadata, weights, facts["steps"], *more)


def _load(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise UsageError(
            f"{file} cannot be read as safetensors ({error}). Pickles are never loaded; convert "
            "one that you trust with safetensors.torch.save_file(torch.load(FILE), NEW)."
        ) from error
