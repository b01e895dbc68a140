"""What all labelled image datasets share, whatever files they read."""

from functools import cached_property
from typing import Any

import torch

from hvdtrain.recipes.image.pixels import Pixels, natural_shape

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
        as_bytes: bool,
    ) -> None:
        self._asked = (image_size, channels)
        self._treatment = (augment, flip, as_bytes)

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, index: int) -> tuple[bytes, int]:
        """Return an example's encoded image and its label."""
        raise NotImplementedError

    def class_names(self) -> list[str]:
        raise NotImplementedError

    @cached_property
    def pixels(self) -> Pixels:
        size, channels = self._asked
        if size is None or channels is None:
            shapes = []
            for index in range(0, len(self), -(-len(self) // _SAMPLES)):
                try:
                    shapes.append(natural_shape(self.read(index)[0]))
                except OSError:
                    continue  # reported when training reaches it
            size = size or max((shape[0] for shape in shapes), default=224)
            channels = channels or max((shape[1] for shape in shapes), default=3)
        return Pixels(size, channels, *self._treatment)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        data, label = self.read(index)
        return self.pixels(data), label

    def collate(self, examples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, ...]:
        # Stacked as they lie in memory, channels last, which is how the model wants them.
        images = torch.stack([image.permute(1, 2, 0) for image, _ in examples])
        return images.permute(0, 3, 1, 2), torch.tensor([label for _, label in examples])

    def metadata(self) -> dict[str, Any]:
        shape = {"image_size": self.pixels.size, "channels": self.pixels.channels}
        return {"classes": self.class_names(), **shape}
