"""Unlabelled image files, for prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hvdtrain.data.formats.folders import files_in
from hvdtrain.recipes.image.pixels import Pixels
from hvdtrain.recipes.image.preprocessing import Preprocessing, Transform

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)


class ImageFiles:
    """Files of any name, and the images in folders, as they are treated in evaluation.

    `preprocessing` is that entry of the training set's metadata. A `transform` overrides its own.
    """

    def __init__(
        self,
        paths: list[str],
        size: int,
        channels: int,
        preprocessing: Mapping[str, Any] | None = None,
        transform: Transform = None,
    ) -> None:
        settings = Preprocessing(transform=transform).following(preprocessing, "model")
        self._pixels = Pixels(size, channels, **vars(settings))
        self._files = files_in(paths, SUFFIXES)

    def __len__(self) -> int:
        return len(self._files)

    def example_name(self, index: int) -> str:
        return self._files[index]

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self._pixels(Path(self._files[index]).read_bytes()),)
