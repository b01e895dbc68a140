"""One checkpoint on disk: a folder of safetensors and JSON, with a manifest of checksums."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from hvdtrain.checkpoint import codec
from hvdtrain.errors import UsageError
from hvdtrain.files import sync, to_json

VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS, TENSORS, STATE = FILES = ("model.safetensors", "state.safetensors", "state.json")
# Entries of the state that a snapshot adds: what in the model's state_dict is no tensor, and the
# names of the state's tensors that were on a GPU, if any were.
MODEL_EXTRA, ON_DEVICE = "model_extra", "on_device"


class DamagedError(Exception):
    """The files are not what was written."""


@dataclass
class Snapshot:
    """A checkpoint's content. `structure` is JSON that refers to `tensors` by name."""

    weights: dict[str, Tensor]
    structure: Any
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, model: Mapping[str, Any], state: dict[str, Any]) -> "Snapshot":
        """Copy a model's `state_dict` and the rest of the state, so that training can go on."""
        tensors: dict[str, Tensor] = {}
        extra = {name: value for name, value in model.items() if not torch.is_tensor(value)}
        structure = codec.encode({**state, MODEL_EXTRA: extra}, tensors)
        if on_device := [name for name, tensor in tensors.items() if not tensor.is_cpu]:
            structure["dict"].append((ON_DEVICE, codec.encode(on_device, {})))
        weights = {name: value for name, value in model.items() if torch.is_tensor(value)}
        return cls(_copies(weights), structure, _copies(tensors))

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
                    f"{name.partition('#')[0]} is of {dtype}, which a checkpoint cannot hold. "
                    "Keep it in another type, or with torch.view_as_real."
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
    files = {name: sha256(folder / name) for name in FILES}
    manifest = {"format": VERSION, **facts, "sha256": files}
    (folder / MANIFEST).write_text(to_json(manifest, indent=2))
    for name in (*FILES, MANIFEST, "."):
        sync(folder / name)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > VERSION:
            raise UsageError(
                f"{folder} has format {manifest['format']}, and this hvdtrain reads up to "
                f"{VERSION}. Upgrade hvdtrain."
            )
        if sorted(manifest["sha256"]) != sorted(FILES) or type(manifest["step"]) is not int:
            raise ValueError("it lists other files")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{MANIFEST} cannot be read ({error})") from error
    return manifest


def read(folder: Path) -> Snapshot:
    """Return a checkpoint's content, after checking every file."""
    for name, expected in read_manifest(folder)["sha256"].items():
        if not (folder / name).is_file():
            raise DamagedError(f"{name} is missing")
        if sha256(folder / name) != expected:
            raise DamagedError(f"{name} does not match its checksum")
    structure = json.loads((folder / STATE).read_bytes())
    # Copied, since loaded tensors map a file that retention will delete.
    return Snapshot(load_file(folder / WEIGHTS), structure, _copies(load_file(folder / TENSORS)))


def weights_sha256(model: Mapping[str, Any]) -> str:
    """Hash a `state_dict`'s tensors, in name order and contiguous layout."""
    digest = hashlib.sha256()
    for name in sorted(model):
        if torch.is_tensor(model[name]):
            digest.update(as_bytes(model[name]).cpu().numpy().data)
    return digest.hexdigest()


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()
