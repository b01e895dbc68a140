"""Feed the image datasets to a `transformers` model as its own processor would."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import library
from hvdtrain.recipes.image.files import ImageFiles
from hvdtrain.recipes.image.pixels import SMALL
from hvdtrain.recipes.image.preprocessing import Preprocessing, Transform

log = logging.getLogger(__name__)


class ProcessorCrop:
    """A `transform` that resizes and crops as the processor of the model `name` does."""

    def __init__(self, name: str, **options: Any) -> None:
        self._processor = _load_processor(name, options)

    def __call__(self, image: Image.Image) -> Image.Image:
        steps = ("do_rescale", "do_normalize", "do_flip_channel_order")
        colours_stay = {step: False for step in steps if getattr(self._processor, step, None)}
        pixels = _processed(self._processor, np.atleast_3d(np.array(image)), **colours_stay)
        array = pixels.float().round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy()
        return Image.fromarray(array)


@dataclass(frozen=True)
class _Format:
    """What a processor gives. `levels` are each channel's mean and deviation, on a scale of 255."""

    shape: torch.Size
    levels: Tensor
    is_bgr: bool
    filter: str

    @classmethod
    def of(cls, processor: Any, channels: int) -> "_Format":
        """Measure it on plain images, since processors have many ways to set the same thing."""
        colours = (0, 255, [255, 0, 0][:channels])
        results = [_processed(processor, np.full((32, 32, channels), c, np.uint8)) for c in colours]
        height, width = shape = results[0].shape[1:]
        black, white, red = (result[:, height // 2, width // 2].float() for result in results)
        std = 255 / (white - black)
        cubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
        levels, is_bgr = torch.stack([-black * std, std]), bool(red[0] == black[0])
        return cls(shape, levels, is_bgr, "bicubic" if cubic else "bilinear")

    def arranged(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape:
            # With antialias, torch's filters are Pillow's.
            images = functional.interpolate(images, self.shape, mode=self.filter, antialias=True)
            images = images.clamp(0, 255)
        return images.flip(1) if self.is_bgr else images


class ImageInputs(nn.Module):
    """Turns batches of (images, labels) into a model's arguments.

    The dataset crops and augments. Its normalisation is undone, and the processor's size and
    normalisation take its place, unless the config has chosen a `transform`, `mean` or `std`.
    """

    def __init__(
        self,
        model: Any,
        name: str,
        options: Mapping[str, Any],
        size: int,
        channels: int,
        preprocessing: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self._name, self._options, self._data = name, options, (size, channels, preprocessing)
        self._channels = getattr(model.config, "num_channels", 3)
        if channels not in (1, self._channels):
            raise UsageError(f"{name} takes grey images. Set data.train.channels=1.")
        chosen = preprocessing or {}
        levels = Preprocessing(chosen.get("mean"), chosen.get("std")).levels(channels)
        theirs = torch.tensor(np.stack(levels)).expand(2, self._channels)
        self._wanted = self._choose(theirs, bool(set(chosen) - {"as_bytes"}), size)
        ours = self._wanted.levels if self._wanted else theirs
        self.register_buffer("levels", torch.cat([theirs, ours])[..., None, None], persistent=False)

    def forward(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        images, *labels = batch
        data_mean, data_std, mean, std = self.get_buffer("levels")
        pixels = images.expand(-1, self._channels, -1, -1)
        if self._wanted or images.dtype == torch.uint8:
            pixels = pixels * data_std + data_mean if images.is_floating_point() else pixels.float()
            pixels = ((self._wanted.arranged(pixels) if self._wanted else pixels) - mean) / std
        return {"pixel_values": pixels, **({"labels": labels[0]} if labels else {})}

    def files(self, paths: list[str], transform: Transform) -> ImageFiles:
        if transform is None and self._wanted:
            transform = ProcessorCrop(self._name, **self._options)
        return ImageFiles(paths, *self._data, transform)

    def _choose(self, levels: Tensor, by_config: bool, size: int) -> _Format | None:
        """Return the processor's format, if it is to be used, and say which it is."""
        name = self._name
        try:
            wanted = _Format.of(_load_processor(name, self._options), self._channels)
        except UsageError as error:
            cause = str(error).partition("\n")[0]
            log.warning(f"Images go to the model as the dataset normalises them. {cause}")
            return None
        mean, std = (
            "[" + ",".join(f"{abs(value):.3g}" for value in level) + "]"
            for level in (wanted.levels / 255).tolist()
        )
        if by_config:
            if not torch.allclose(levels, wanted.levels, atol=0.5):
                log.warning(
                    f"data.train sets its own transform, mean or std, so {name}'s processor is not "
                    f"used. To normalise as it does, set data.train.mean={mean} "
                    f"data.train.std={std}."
                )
            return None
        height, width = wanted.shape
        log.info(
            f"Images: the dataset's crops, at {height}x{width} pixels with mean {mean} and "
            f"std {std}, as {name}'s processor says"
        )
        if size > SMALL and size not in wanted.shape:
            log.warning(
                f"Images are cropped at {size} pixels and then resized for {name}. Set "
                f"data.train.image_size={max(wanted.shape)}."
            )
        return wanted


def _load_processor(name: str, options: Mapping[str, Any]) -> Any:
    return library.pretrained(library.transformers().AutoImageProcessor, name, **options)


def _processed(processor: Any, array: np.ndarray, **options: Any) -> Tensor:
    output = processor(array, input_data_format="channels_last", return_tensors="pt", **options)
    return output["pixel_values"][0]
