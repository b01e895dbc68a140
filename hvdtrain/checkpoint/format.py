"""One checkpoint on disk: a folder of safetensors and JSON, with a manifest of checksums."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from hvdtrain.checkpoint import codec
from hvdtrain.checkpoint.manifest import (
    FILES,
    MANIFEST,
    STATE,
    TENSORS,
    WEIGHTS,
    WHOLE,
    Files,
    Manifest,
    opened,
    read_manifest,
    sha256,
    verify,
)
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.checkpoint.tensor_files import as_bytes
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.files import link_or_copy, sync, to_json

# Entries of the state that a snapshot adds: what in the model's state_dict is no tensor, and the
# names of the state's tensors that were on a GPU, if any were.
MODEL_EXTRA, ON_DEVICE = "model_extra", "on_device"
_COMPARED_BYTES = 2**25


@dataclass
class Snapshot:
    """A checkpoint's content. `structure` is JSON that refers to `tensors` by name.

    In the view of a sharded run, a `Shard` stands for each tensor that no rank has whole.
    """

    weights: dict[str, Any]
    structure: Any
    tensors: dict[str, Any]

    @classmethod
    def of(cls, model: Mapping[str, Any], state: dict[str, Any]) -> "Snapshot":
        """Copy a model's `state_dict` and the rest of the state, so that training can go on."""
        return cls.view(model, state).copy()

    @classmethod
    def view(cls, model: Mapping[str, Any], state: dict[str, Any]) -> "Snapshot":
        """Return one that holds the live tensors."""
        tensors: dict[str, Tensor] = {}
        weights = {name: each for name, each in model.items() if isinstance(each, Tensor | Shard)}
        # Each name gets an object of its own, and so a copy of its own.
        weights |= {name: each.detach() for name, each in weights.items() if torch.is_tensor(each)}
        extra = {name: value for name, value in model.items() if name not in weights}
        structure = codec.encode({**state, MODEL_EXTRA: extra}, tensors)
        if on_device := [name for name, tensor in tensors.items() if not tensor.is_cpu]:
            structure["dict"].append((ON_DEVICE, codec.encode(on_device, {})))
        return cls(weights, structure, tensors)

    def copy(self) -> "Snapshot":
        return self.mapped(host_copy)

    def mapped(self, function: Callable[[Any], Any]) -> "Snapshot":
        weights, tensors = (
            {name: function(value) for name, value in each.items()}
            for each in (self.weights, self.tensors)
        )
        return Snapshot(weights, self.structure, tensors)

    def given_by(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors and parts of a sharded run's view that a save takes from this rank."""
        for name, value in (*self.weights.items(), *self.tensors.items()):
            if not isinstance(value, Shard):
                if rank == 0:
                    yield name, value
            elif value.split.spans.index(value.split.spans[rank]) == rank:
                yield name, value.part

    def has_tensors_of(self, live: "Snapshot") -> bool:
        """Compare the bits where `live` has them, and read the answer from the device once."""
        on_gpu = []
        for mine, theirs in ((self.weights, live.weights), (self.tensors, live.tensors)):
            if _kinds(mine) != _kinds(theirs):
                return False
            for own, other in (pair for n in mine for pair in _rows(mine[n], theirs[n])):
                if not other.is_cpu:
                    on_gpu.append((own.to(other.device, non_blocking=True) != other).any())
                elif not torch.equal(own, other):
                    return False
        return not (on_gpu and torch.stack([each.to(on_gpu[0].device) for each in on_gpu]).any())

    @staticmethod
    def check(model: Mapping[str, Any], state: dict[str, Any]) -> None:
        """Refuse what could not be written, without copying anything."""
        tensors: dict[str, Tensor] = {}
        for name, part in (("model", dict(model)), *state.items()):
            codec.encode(part, tensors, name)
        for dtype, name in {tensor.dtype: name for name, tensor in tensors.items()}.items():
            try:
                save({name: torch.empty(1, dtype=dtype)})
            except (KeyError, SafetensorError) as error:
                raise UsageError(
                    f"{name.partition('#')[0]} has the dtype {dtype}, which a checkpoint cannot "
                    "hold. Use another dtype, or store a complex tensor with torch.view_as_real."
                ) from error

    def unpack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what `of` was given."""
        state = codec.decode(self.structure, self.tensors)
        state.pop(ON_DEVICE, None)
        return {**self.weights, **state.pop(MODEL_EXTRA)}, state


def write(folder: Path, snapshot: Snapshot, facts: dict[str, Any]) -> None:
    """Fill an empty folder and sync it. `facts` go in the manifest."""
    (folder / STATE).write_text(json.dumps(snapshot.structure))
    for name, tensors in ((WEIGHTS, snapshot.weights), (TENSORS, snapshot.tensors)):
        save_tensors(tensors, folder / name)
        # safetensors makes private files, whatever the umask.
        (folder / name).chmod((folder / STATE).stat().st_mode)
    seal(folder, facts)


def seal(folder: Path, facts: dict[str, Any]) -> None:
    """Add the manifest to a folder that has the other files, and sync it."""
    _seal(folder, facts, {name: sha256(folder / name) for name in FILES})


def write_like(folder: Path, earlier: Path, structure: Any, facts: dict[str, Any]) -> None:
    """Fill an empty folder with a checkpoint that has the tensors of an `earlier` one."""
    (folder / STATE).write_text(json.dumps(structure))
    for name in (WEIGHTS, TENSORS):
        link_or_copy(earlier / name, folder / name)
    _seal(folder, facts, {**read_manifest(earlier)["sha256"], STATE: sha256(folder / STATE)})


def _seal(folder: Path, facts: dict[str, Any], checksums: dict[str, str]) -> None:
    manifest = {"format": WHOLE, **facts, "sha256": checksums}
    (folder / MANIFEST).write_text(to_json(manifest, indent=2))
    for name in (*FILES, MANIFEST, "."):
        sync(folder / name)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    with os_errors():
        save_file(tensors, file, metadata={"format": "pt"})


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """Raise a full disk and its like as OSError. Libraries in Rust have only its text."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error)):
            raise OSError(code := int(found[1] or found[2]), os.strerror(code)) from error
        raise


def read(folder: Path) -> Snapshot:
    """Return a checkpoint's content, after checking every file. Its tensors map the files."""
    with opened(folder) as (manifest, files):
        return read_files(manifest, files)


def read_files(manifest: Manifest, files: Files) -> Snapshot:
    verify(manifest, files)
    structure = json.loads(files[STATE].read_bytes())
    return Snapshot(load_file(files[WEIGHTS]), structure, load_file(files[TENSORS]))


def weights_sha256(model: Mapping[str, Any], world: World | None = None) -> str:
    """Hash a `state_dict`'s tensors, in name order and contiguous layout.

    If it has shards, all ranks of `world` must call this, and only rank 0's result counts.
    """
    digest = hashlib.sha256()
    for _, value in sorted(model.items()):
        if torch.is_tensor(
            whole := value.gather(world or World()) if isinstance(value, Shard) else value
        ):
            digest.update(as_bytes(whole).cpu().numpy().data)
    return digest.hexdigest()


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _kinds(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def _rows(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the bits of both, in stretches that a full GPU has room for."""
    rows = [as_bytes(tensor) for tensor in (first, second)]
    if all(row.numel() and row.numel() % 8 == 0 == row.storage_offset() % 8 for row in rows):
        rows = [row.view(torch.int64) for row in rows]  # several times as fast
    own, other = (row.split(_COMPARED_BYTES // row.itemsize) for row in rows)
    return zip(own, other, strict=True)
