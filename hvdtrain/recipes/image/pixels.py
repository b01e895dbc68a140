"""From an image file's bytes to a tensor, with the usual augmentation or the user's transform."""

import functools
import math
import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from hvdtrain import UsageError
from hvdtrain.recipes.image.decoding import converted, eight_bit, is_grey, open_image
from hvdtrain.recipes.image.jpeg import upper_part
from hvdtrain.recipes.image.preprocessing import Levels, Preprocessing, Transform
from hvdtrain.recipes.settings import require

# Up to this size, images are padded and cropped, not scaled.
SMALL = 64
_CENTRE_SHARE = 224 / 256
# With these, torch resizes bytes four times as fast as Pillow. Without them it is slower.
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

Box = tuple[float, float, float, float]


def natural_shape(image: Image.Image) -> tuple[int, int]:
    """Return the size and channels that suit a dataset with this image."""
    if max(image.size) > SMALL:
        return 224, 3
    return max(image.size), 1 if is_grey(image) else 3


class Pixels:
    """Large images get a random 8-100% crop, or else the centre; small ones a random shift.

    A `transform` takes the place of all that. With `as_bytes` the model must normalise, and a
    quarter as much goes to the device.
    """

    def __init__(
        self,
        size: int,
        channels: int = 3,
        augment: bool = False,
        flip: bool = True,
        as_bytes: bool = False,
        mean: Levels = None,
        std: Levels = None,
        transform: Transform = None,
    ) -> None:
        require(channels in (1, 3), "The dataset's channels", channels, "1 (grey) or 3 (RGB)")
        self.size, self.channels, self.augment, self.flip = size, channels, augment, flip
        self._crops_at_random = augment and size > SMALL
        self._settings = Preprocessing(mean, std, transform, as_bytes)
        self._levels = [tuple(level.tolist()) for level in self._settings.levels(channels)]
        self._transform = None if transform is None else self._settings.function()

    def __call__(self, data: bytes) -> torch.Tensor:
        return self.of(open_image(data))

    def of(self, image: Image.Image) -> torch.Tensor:
        if self._transform is not None:
            return self._checked(self._transform(eight_bit(image, self.channels)))
        width, height = image.size
        if self._crops_at_random:
            box = _random_box(width, height)
        else:
            side = min(width, height) * (_CENTRE_SHARE if self.size > SMALL else 1)
            box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        array = np.atleast_3d(self._resized(image, box))
        if array.shape[2] != self.channels:  # a deep image is always grey
            array = array.repeat(self.channels, 2)
        if self.augment and self.size <= SMALL:
            array = _shifted(array, self.size // 8)
        if self.augment and self.flip and random.random() < 0.5:
            array = _mirrored(array)
        return self.normalised(array)

    def normalised(self, array: np.ndarray) -> torch.Tensor:
        """Turn values up to 255, with channels last, into the model's input."""
        if self._settings.as_bytes:
            array = (array if array.dtype == np.uint8 else array.round()).astype(np.uint8, "C")
        else:
            # Row by row: numpy is slow over an inner axis of three.
            mean, std = (_tiled(level, array.shape[1]) for level in self._levels)
            array = array.astype(np.float32, "C")
            rows = array.reshape(len(array), -1)
            rows -= mean
            rows /= std
        return torch.from_numpy(array).permute(2, 0, 1)

    def _checked(self, result: Any) -> torch.Tensor:
        """Take what the transform has returned."""
        if isinstance(result, Image.Image):
            if result.mode != ("RGB" if self.channels == 3 else "L"):
                result = eight_bit(result, self.channels)
            return self.normalised(np.atleast_3d(np.asarray(result)))
        if not (torch.is_tensor(result) and result.dim() == 3):
            shape = f" of the shape {list(result.shape)}" if hasattr(result, "shape") else ""
            raise UsageError(
                f"The transform returned a {type(result).__name__}{shape}. Make it return a PIL "
                "image, or a tensor of (channels, height, width)."
            )
        if self._settings.as_bytes and result.dtype == torch.uint8:
            return result
        if self._settings != Preprocessing(transform=self._settings.transform):
            raise UsageError(
                "The transform returns a tensor, which goes to the model as it is. Unset mean, std "
                "and as_bytes, or make it return a PIL image."
            )
        return result

    def _resized(self, image: Image.Image, box: Box) -> np.ndarray:
        # JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, for much less.
        shrink = min(box[2] - box[0], box[3] - box[1]) / self.size
        if shrink >= 2:
            width = image.width
            wanted = (math.ceil(width / shrink), math.ceil(image.height / shrink))
            if drafted := image.draft(None, wanted):
                box = tuple(edge * drafted[1][2] / width for edge in box)  # type: ignore[assignment]
        # The quick ways round differently, so a model's scores and predictions do not take them.
        if self._crops_at_random:
            # The filter reaches past the box, by up to a pixel of the result.
            image = upper_part(image, math.ceil(box[3] + (box[3] - box[1]) / self.size) + 1)
        image, shape = converted(image, self.channels), (self.size, self.size)
        if image.size == shape and box == (0, 0, *shape):
            return np.asarray(image)
        if self._crops_at_random and image.mode != "F" and all(edge % 1 == 0 for edge in box):
            return _scaled(image.crop(box), shape)
        return np.asarray(image.resize(shape, Image.Resampling.BILINEAR, box))


def _scaled(image: Image.Image, shape: tuple[int, int]) -> np.ndarray:
    """Resize an 8-bit image. With antialias, torch's filter is Pillow's, but for rounding."""
    if not _HAS_AVX2:
        return np.asarray(image.resize(shape, Image.Resampling.BILINEAR))
    # With the channels last in memory, which the fast kernels need.
    batch = torch.from_numpy(np.atleast_3d(np.array(image)))[None].permute(0, 3, 1, 2)
    batch = functional.interpolate(batch, shape, mode="bilinear", antialias=True)
    return batch[0].permute(1, 2, 0).numpy()


def _mirrored(array: np.ndarray) -> np.ndarray:
    # numpy takes several times as long to copy a reversed view. torch wants a writable array.
    return torch.from_numpy(np.require(array, requirements="W")).flip(1).numpy()


@functools.lru_cache(maxsize=8)
def _tiled(level: tuple[float, ...], width: int) -> np.ndarray:
    return np.tile(np.array(level, np.float32), width)


def _random_box(width: int, height: int) -> Box:
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - high)
            return left, top, left + wide, top + high
    side = min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _shifted(array: np.ndarray, reach: int) -> np.ndarray:
    size = len(array)
    padded = np.zeros((size + 2 * reach, size + 2 * reach, array.shape[2]), array.dtype)
    padded[reach : reach + size, reach : reach + size] = array
    top, left = random.randint(0, 2 * reach), random.randint(0, 2 * reach)
    return padded[top : top + size, left : left + size]
