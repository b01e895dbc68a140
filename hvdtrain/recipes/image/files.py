"""Unlabelled image files, for prediction."""

from pathlib import Path

import torch

from hvdtrain.data.formats.folders import files_in
from hvdtrain.recipes.image.pixels import Pixels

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
    """Files of any name, and the images in folders, as they are treated in evaluation."""

    def __init__(self, paths: list[str], size: int, channels: int) -> None:
        self._pixels, self._files = Pixels(size, channels), files_in(paths, SUFFIXES)

    def __len__(self) -> int:
        return len(self._files)

    def example_name(self, index: int) -> str:
        return self._files[index]

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self._pixels(Path(self._files[index]).read_bytes()),)
