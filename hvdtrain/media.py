"""Text and images that tasks and hooks log: check them, copy them, and encode images as PNG."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.errors import UsageError
from hvdtrain.text import clipped

_LONGEST_NAME, _MOST_IN_GRID, _LONGEST_SIDE, _GAP = 200, 64, 1024, 2
_CHANNELS = (1, 3, 4)


class Media(NamedTuple):
    """`kind` is text or image. An image is a list of NHWC tensors, and once `encoded` a PNG."""

    kind: str
    name: str
    content: Any


def copied(kind: str, name: Any, value: Any) -> Media:
    """Check what the user gave, and copy it. A tensor stays on its device, so nothing waits."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"The first argument of log_{kind} must be a name: one line of up to {_LONGEST_NAME} "
            f"characters. It is {name!r:.60}."
        )
    call = f"log_{kind}({name!r}, ...)"
    if kind == "text":
        if not isinstance(value, str):
            raise UsageError(f"{call} needs a str, but got {type(value).__name__}. Use str().")
        return Media(kind, name, value)
    parts = value[:_MOST_IN_GRID] if isinstance(value, list | tuple) else [value]
    if not parts:
        raise UsageError(f"{call} got an empty list. Give it at least one image.")
    return Media(kind, name, [_as_batch(part, call) for part in parts])


def encoded(media: Media, prefix: str = "") -> Media:
    """Return it as it is stored, with `prefix` before its name. This reads from the device."""
    if media.kind == "text":
        content: Any = clipped(media.content).encode(errors="replace").decode()
    else:
        file = io.BytesIO()
        _grid([image for batch in media.content for image in _as_bytes(batch)]).save(file, "png")
        content = file.getvalue()
    return Media(media.kind, prefix + media.name, content)


def _as_batch(image: Any, call: str) -> Tensor:
    if not isinstance(image, Tensor | np.ndarray):
        return _from_picture(image, call)
    shape, dtype = tuple(image.shape), str(image.dtype).removeprefix("torch.")
    if not dtype.startswith(("uint8", "bool", "float", "bfloat")):
        raise UsageError(
            f"{call} got {dtype} values, whose range is not known. Convert them to uint8 for 0 to "
            "255, or to float for any other range."
        )
    if not 2 <= len(shape) <= 4 or 0 in shape:
        raise UsageError(
            f"{call} got the shape {shape}. Give it an image as HW, CHW or HWC, or a batch as NCHW "
            "or NHWC."
        )
    first, last = len(shape) > 2 and shape[-3] in _CHANNELS, shape[-1] in _CHANNELS
    if len(shape) > 2 and not (first or last):
        raise UsageError(
            f"{call} cannot tell which axis of {shape} is the channels. There must be 1, 3 or 4. "
            "For a batch of grey images, give it images[:, None]."
        )
    # A short input can make both ends fit, late in a run. Then each library's custom decides.
    first = first and (isinstance(image, Tensor) or not last)
    image = image[:_MOST_IN_GRID] if len(shape) == 4 else image
    tensor = image.detach().clone() if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    tensor = tensor[..., None] if len(shape) == 2 else tensor.movedim(-3, -1) if first else tensor
    return tensor if len(shape) == 4 else tensor[None]


def _from_picture(image: Any, call: str) -> Tensor:
    from PIL import Image

    if hasattr(image, "savefig"):
        image.savefig(file := io.BytesIO(), format="png")
        image = Image.open(file)
    if not isinstance(image, Image.Image):
        raise UsageError(
            f"{call} got {type(image).__name__}. Give it a tensor, a numpy array, a PIL image, a "
            "matplotlib figure, or a list of those."
        )
    if image.mode.startswith(("I", "F")):  # more than 8 bits of grey
        return torch.from_numpy(np.array(image, np.float32))[None, ..., None]
    has_alpha = image.mode.endswith("A") or "transparency" in image.info
    return torch.from_numpy(np.array(image.convert("RGBA" if has_alpha else "RGB")))[None]


def _as_bytes(batch: Tensor) -> np.ndarray:
    """Floats are taken as 0 to 1. If any lies outside, the least is black and the most white."""
    batch = batch.cpu()
    if batch.dtype != torch.uint8:
        batch = batch.double()
        if (finite := batch[batch.isfinite()]).numel():
            low, high = finite.min(), finite.max()
            batch = (batch - low) / (high - low) if low < 0 or high > 1 else batch
        batch = (batch.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
    return (batch[..., 0] if batch.shape[-1] == 1 else batch).contiguous().numpy()


def _grid(arrays: list[np.ndarray]) -> Any:
    from PIL import Image

    images = [Image.fromarray(array) for array in arrays[:_MOST_IN_GRID]]
    columns = math.ceil(math.sqrt(len(images)))
    side = (_LONGEST_SIDE + _GAP) // columns - _GAP
    for image in images:
        image.thumbnail((side, side))
    if len(images) == 1:
        return images[0]
    width, height = (max(image.size[axis] for image in images) + _GAP for axis in (0, 1))
    rows = math.ceil(len(images) / columns)
    grid = Image.new("RGB", (columns * width - _GAP, rows * height - _GAP), "white")
    for number, image in enumerate(images):
        corner = number % columns * width, number // columns * height
        grid.paste(image, corner, image if image.mode == "RGBA" else None)
    return grid
