"""From an image file's bytes to a tensor, with the usual augmentation or the user's transform."""

import math
import random
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdtrain import UsageError
from hvdtrain.recipes.image.decoding import converted, eight_bit, is_grey, open_image
from hvdtrain.recipes.image.preprocessing import Levels, Preprocessing, Transform

# Up to this size, images are padded and cropped, not scaled.
SMALL = 64
_CENTRE_SHARE = 224 / 256

Box = tuple[float, float, float, float]


def natural_shape(image: Image.Image) -> tuple[int, int]:
    """Return the size and channels that suit a data set with this image."""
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
        if channels not in (1, 3):
            raise UsageError(f"channels={channels} is not possible. Use 1 (grey) or 3 (RGB).")
        self.size, self.channels, self.augment, self.flip = size, channels, augment, flip
        self._settings = Preprocessing(mean, std, transform, as_bytes)
        self._levels = self._settings.levels(channels)
        self._transform = None if transform is None else self._settings.function()

    def __call__(self, data: bytes) -> torch.Tensor:
        return self.of(open_image(data))

    def of(self, image: Image.Image) -> torch.Tensor:
        if self._transform is not None:
            return self._checked(self._transform(eight_bit(image, self.channels)))
        width, height = image.size
        if self.size > SMALL and self.augment:
            box = _random_box(width, height)
        else:
            side = min(width, height) * (_CENTRE_SHARE if self.size > SMALL else 1)
            box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        array = np.atleast_3d(np.asarray(self._resized(image, box)))
        if array.shape[2] != self.channels:  # a deep image is always grey
            array = array.repeat(self.channels, 2)
        if self.augment and self.size <= SMALL:
            array = _shifted(array, self.size // 8)
        if self.augment and self.flip and random.random() < 0.5:
            array = array[:, ::-1]
        return self.normalised(array)

    def normalised(self, array: np.ndarray) -> torch.Tensor:
        """Turn values up to 255, with channels last, into the model's input."""
        if self._settings.as_bytes:
            array = (array if array.dtype == np.uint8 else array.round()).astype(np.uint8, "C")
        else:
            # Row by row: numpy is slow over an inner axis of three.
            mean, std = (np.tile(level, array.shape[1]) for level in self._levels)
            array = ((array.reshape(len(array), -1) - mean) / std).reshape(array.shape)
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

    def _resized(self, image: Image.Image, box: Box) -> Image.Image:
        # JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, for much less.
        shrink = min(box[2] - box[0], box[3] - box[1]) / self.size
        if shrink >= 2:
            width = image.width
            wanted = (math.ceil(width / shrink), math.ceil(image.height / shrink))
            if drafted := image.draft(None, wanted):
                box = tuple(edge * drafted[1][2] / width for edge in box)  # type: ignore[assignment]
        image = converted(image, self.channels)
        if image.size == (self.size, self.size) and box == (0, 0, self.size, self.size):
            return image
        return image.resize((self.size, self.size), Image.Resampling.BILINEAR, box)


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
