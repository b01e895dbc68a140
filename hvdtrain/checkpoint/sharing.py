"""Hand rank 0's checkpoint to every rank, a part at a time, so that no other needs its disk."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hvdtrain.checkpoint import codec
from hvdtrain.checkpoint.format import MODEL_EXTRA, ON_DEVICE, Snapshot
from hvdtrain.checkpoint.replicas import HOST, broadcast_state
from hvdtrain.checkpoint.shards import Shard, Split
from hvdtrain.checkpoint.tensor_files import drop_pages
from hvdtrain.distributed.world import World

Shapes = dict[str, tuple[torch.Size, torch.dtype]]


class SharedSnapshot:
    """Taking a part is a collective, so all ranks must take the same ones in the same order.

    Until then the other ranks hold meta tensors, so eight ranks of a host hold one copy, not eight.
    """

    def __init__(self, world: World, snapshot: Snapshot) -> None:
        self._world, self._weights, self._tensors = world, snapshot.weights, snapshot.tensors
        self._parts = codec.items(snapshot.structure)
        self._on_device = set(codec.decode(self._parts.pop(ON_DEVICE, None), {}) or ())
        self.has_weights = bool(self._weights or codec.items(self._parts[MODEL_EXTRA]))

    @classmethod
    def of(cls, world: World, snapshot: Snapshot | None) -> "SharedSnapshot | None":
        """`snapshot` is None except on rank 0. If it is None there too, so is the result."""
        outline = world.broadcast_object(
            snapshot and (_shapes(snapshot.weights), snapshot.structure, _shapes(snapshot.tensors))
        )
        if not outline:
            return None
        weights, structure, tensors = outline
        return cls(world, snapshot or Snapshot(_meta(weights), structure, _meta(tensors)))

    def take(
        self,
        name: str,
        device: torch.device = HOST,
        large: bool = False,
        divide: Callable[[Any, Mapping[str, Tensor]], dict[str, Split]] | None = None,
    ) -> Any:
        """Remove and return a part, or None. Tensors that were saved from a GPU go to `device`.

        A `large` part grows with the model. Wherever it was saved from, it goes straight to
        `device`, apart from scalars such as a step count. `divide` gets the encoded part and the
        saved tensors, and names those of which a rank takes only its span.
        """
        structure, tensors = self._parts.pop(name, None), {}
        splits = divide(structure, self._tensors) if divide and structure else {}
        for key, kind in codec.tensor_kinds(structure).items():
            saved = self._tensors.pop(key)
            moves = kind == "tensor" and saved.dim() if large else key in self._on_device
            if split := splits.get(key):
                start, stop = split.spans[self._world.rank]
                part = torch.empty(stop - start, dtype=saved.dtype, device=device)
                Shard(split, part).fill(self._world, saved)
                tensors[key] = part.view(split.shape) if split.is_owned and len(part) else part
            else:
                # Copied, since it maps a file that retention will delete.
                tensors[key] = _real(saved, device if moves else HOST, copy=True)
            drop_pages(saved)
        whole = {key: tensor for key, tensor in tensors.items() if key not in splits}
        broadcast_state(self._world, {k: v for k, v in whole.items() if v.is_cpu})
        broadcast_state(self._world, {k: v for k, v in whole.items() if not v.is_cpu}, device)
        return codec.decode(structure, tensors)

    def take_weights(self, into: Mapping[str, Any], through: torch.device = HOST) -> dict[str, Any]:
        """Return the model's `state_dict`. Where they fit, tensors land in those of `into`.

        A `Shard` there is filled and returned, or if it does not fit, a meta tensor is. The rest
        travel over the device `through`.
        """

        def place(name: str, saved: Tensor) -> Tensor | Shard:
            own = into.get(name)
            if isinstance(own, Shard):
                if own.shape != saved.shape:
                    return torch.empty_like(saved, device="meta")
                own.fill(self._world, saved)
                drop_pages(saved)
                return own
            fits = torch.is_tensor(own) and (own.shape, own.dtype) == (saved.shape, saved.dtype)
            return into[name] if fits and saved.is_meta else _real(saved, HOST)

        weights = {name: place(name, saved) for name, saved in self._weights.items()}
        self._weights = {}
        whole = {n: each for n, each in weights.items() if not isinstance(into.get(n), Shard)}
        broadcast_state(self._world, whole, through)
        return {**weights, **self.take(MODEL_EXTRA)}

    def discard(self, *names: str) -> None:
        for name in names:
            self._parts.pop(name, None)


def _real(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    if tensor.is_meta:
        return torch.empty_like(tensor, device=device)
    return tensor.to(device, copy=copy, non_blocking=device.type == "cuda")


def _shapes(tensors: dict[str, Tensor]) -> Shapes:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _meta(shapes: Shapes) -> dict[str, Tensor]:
    return {
        name: torch.empty(shape, dtype=dtype, device="meta")
        for name, (shape, dtype) in shapes.items()
    }
