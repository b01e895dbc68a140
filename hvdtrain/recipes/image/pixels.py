"""From an image file's bytes to a tensor, with the usual augmentation."""

import functools
import io
import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps

from hvdtrain import UsageError

# Up to this size, images are padded and cropped, not scaled.
SMALL = 64
_CENTRE_SHARE = 224 / 256

Box = tuple[float, float, float, float]


@functools.cache
def levels(channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ImageNet's mean and deviation of each channel, on a scale of 255."""
    colour = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
    mean, deviation = colour if channels == 3 else colour.mean(1, keepdims=True).repeat(channels, 1)
    return mean, deviation


def normalised(image: np.ndarray) -> np.ndarray:
    """Turn bytes, with channels last, into floats about zero."""
    height, width, channels = image.shape
    # Row by row: numpy is slow over an inner axis of three.
    mean, deviation = (np.tile(level, width) for level in levels(channels))
    return ((image.reshape(height, -1) - mean) / deviation).reshape(image.shape)


def open_image(data: bytes) -> Image.Image:
    """Open an image by its content, whatever its name says."""
    try:
        return Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise OSError("not an image of any known format") from None


def natural_shape(data: bytes) -> tuple[int, int]:
    """Return the size and channels that suit a data set with this image."""
    image = open_image(data)
    if max(image.size) > SMALL:
        return 224, 3
    return max(image.size), 1 if image.mode in ("1", "L", "I;16") else 3


@dataclass(frozen=True)
class Pixels:
    """Large images get a random 8-100% crop, or else the centre; small ones a random shift.

    With `as_bytes` the model must normalise, and a quarter as much goes to the device.
    """

    size: int
    channels: int = 3
    augment: bool = False
    flip: bool = True
    as_bytes: bool = False

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise UsageError(f"channels={self.channels} is not possible. Use 1 (grey) or 3 (RGB).")

    def __call__(self, data: bytes) -> torch.Tensor:
        image = open_image(data)
        if image.format == "JPEG" and "exif" in image.info and image.getexif().get(0x0112, 1) != 1:
            image = ImageOps.exif_transpose(image)
        width, height = image.size
        if self.size > SMALL and self.augment:
            box = _random_box(width, height)
        else:
            side = min(width, height) * (_CENTRE_SHARE if self.size > SMALL else 1)
            box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        array = np.asarray(self._resized(image, box)).reshape(self.size, self.size, self.channels)
        if self.augment and self.size <= SMALL:
            array = _shifted(array, self.size // 8)
        if self.augment and self.flip and random.random() < 0.5:
            array = array[:, ::-1]
        array = np.ascontiguousarray(array)
        return torch.from_numpy(array.copy() if self.as_bytes else normalised(array)).permute(
            2, 0, 1
        )

    def _resized(self, image: Image.Image, box: Box) -> Image.Image:
        # JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, for much less.
        shrink = min(box[2] - box[0], box[3] - box[1]) / self.size
        if shrink >= 2:
            width = image.width
            wanted = (math.ceil(width / shrink), math.ceil(image.height / shrink))
            if drafted := image.draft(None, wanted):
                box = tuple(edge * drafted[1][2] / width for edge in box)  # type: ignore[assignment]
        if image.mode.startswith("I"):
            image = image.point(lambda value: value / 257)
        mode = "RGB" if self.channels == 3 else "L"
        if image.mode != mode:
            image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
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
    padded = np.zeros((size + 2 * reach, size + 2 * reach, array.shape[2]), np.uint8)
    padded[reach : reach + size, reach : reach + size] = array
    top, left = random.randint(0, 2 * reach), random.randint(0, 2 * reach)
    return padded[top : top + size, left : left + size]
