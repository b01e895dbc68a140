"""What all labelled image datasets share, whatever files they read."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from hvdtrain import UsageError
from hvdtrain.recipes.image.decoding import is_deep, open_image, unit_values
from hvdtrain.recipes.image.pixels import Pixels, natural_shape
from hvdtrain.recipes.image.preprocessing import Preprocessing
from hvdtrain.recipes.image.stacking import stacked
from hvdtrain.recipes.settings import check_count, check_switch
from hvdtrain.text import some

log = logging.getLogger(__name__)

# Images that are looked at to choose a size and channels.
_SAMPLES = 16


class ImageDataset:
    """Subclasses give `__len__`, `read` and `class_names`.

    `image_size` and `channels` follow the images when unset: small ones keep their size, and large
    ones become 224x224 RGB.
    """

    def __init__(
        self,
        image_size: int | None,
        channels: int | None,
        augment: bool,
        flip: bool,
        preprocessing: Preprocessing,
    ) -> None:
        if image_size is not None:
            check_count("The dataset's image_size", image_size)
        check_switch("The dataset's augment", augment)
        check_switch("The dataset's flip", flip)
        self._asked = (image_size, channels)
        self._augmentation, self._preprocessing = (augment, flip), preprocessing

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, index: int) -> tuple[bytes, int]:
        """Return an example's encoded image and its label."""
        raise NotImplementedError

    def class_names(self) -> list[str]:
        raise NotImplementedError

    def example_name(self, index: int) -> str:
        return str(index)

    @cached_property
    def pixels(self) -> Pixels:
        size, channels = self._asked
        if size is None or channels is None:
            shapes = [natural_shape(image) for _, image in self._samples()]
            size = size or max((shape[0] for shape in shapes), default=224)
            channels = channels or max((shape[1] for shape in shapes), default=3)
        return Pixels(size, channels, *self._augmentation, **vars(self._preprocessing))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        data, label = self.read(index)
        return self.pixels(data), label

    def collate(self, examples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, ...]:
        if len(shapes := {tuple(image.shape) for image, _ in examples}) > 1:
            raise UsageError(
                f"The transform gives images of several shapes: {some(sorted(shapes), 3)}. It "
                "replaces the built-in crop, so make it resize them."
            )
        # Stacked as they lie in memory, channels last, which is how the model wants them.
        images = stacked([image.permute(1, 2, 0) for image, _ in examples])
        return images.permute(0, 3, 1, 2), torch.tensor([label for _, label in examples])

    def metadata(self) -> dict[str, Any]:
        self._warn_of_losses()
        shape = {"image_size": self.pixels.size, "channels": self.pixels.channels}
        return {"classes": self.class_names(), **shape, **self._preprocessing.record(self._trial)}

    def _samples(self) -> Iterator[tuple[int, Image.Image]]:
        for index in range(0, len(self), -(-len(self) // _SAMPLES)):
            with contextlib.suppress(OSError):  # reported when training reaches it
                yield index, open_image(self.read(index)[0])

    def _trial(self) -> torch.Tensor:
        for _, image in self._samples():
            with contextlib.suppress(OSError):
                return self.pixels.of(image)
        return self[0][0]  # raises the cause

    def _warn_of_losses(self) -> None:
        if self._augmentation[0] and self._preprocessing.transform is not None:
            log.warning(
                "data.train.transform replaces the built-in augmentation. Set "
                "data.train.augment=false to confirm that and end this warning."
            )
        stacks, peaks = [], {}
        for index, image in self._samples():
            with contextlib.suppress(OSError):
                # A camera's JPEG may hold a preview too.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    stacks.append(self.example_name(index))
                if is_deep(image):
                    peaks[index] = unit_values(image).max()
        if stacks:
            log.warning(
                f"Only an image's first frame or page is used, and there are more in files such as "
                f"{stacks[0]}. Save those that you need as files of their own."
            )
        # As with 12 bits of data in a 16-bit file.
        if peaks and max(peaks.values()) <= 1 / 16 and self._preprocessing.std is None:
            log.warning(
                f"Images such as {self.example_name(min(peaks))} reach only "
                f"{max(peaks.values()):.2%} of their format's range, so they are nearly black. Set "
                "data.train.mean and data.train.std to the images' own, or save them at full range."
            )
