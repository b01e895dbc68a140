"""Residual networks (He et al. 2016), under torchvision's parameter names, as a classifier."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvdtrain import Task
from hvdtrain.recipes.image.files import ImageFiles
from hvdtrain.recipes.image.preprocessing import Preprocessing, Transform
from hvdtrain.recipes.labels import labelled, widened
from hvdtrain.recipes.settings import check_count, check_fraction, require

_LARGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


class Block(nn.Module):
    """Two 3x3 convolutions or, as a bottleneck, a 3x3 between two 1x1."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        shapes = (
            [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3, 1)]
        )
        self._pairs = [(f"conv{n}", f"bn{n}") for n in range(1, len(shapes) + 1)]
        for (conv, norm), shape in zip(self._pairs, shapes, strict=True):
            self.add_module(conv, _convolution(*shape))
            self.add_module(norm, nn.BatchNorm2d(shape[1]))
        # The block starts as the identity, which lets large batches train (Goyal et al. 2017).
        nn.init.zeros_(getattr(self, norm).weight)
        self.downsample = None
        if stride != 1 or inputs != self.outputs:
            shortcut = _convolution(inputs, self.outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs
        for conv, norm in self._pairs:
            x = getattr(self, norm)(getattr(self, conv)(x if x is inputs else x.relu_()))
        return x.add_(inputs if self.downsample is None else self.downsample(inputs)).relu_()


class ResNet(Task):
    """Depths 18, 34 and 50 are for 224-pixel images; any other 6n+2 is for small ones.

    Batches are (images, labels). Images are floats, or bytes that are normalised on the device.
    `classes` is their names or their number. `transform` is for the files given to `predict`.
    """

    def __init__(
        self,
        classes: Sequence[str] | int,
        depth: int = 20,
        channels: int = 3,
        image_size: int | None = None,
        width: int | None = None,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        transform: Transform = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        _check_depth(depth)
        large = depth in _LARGE
        check_count("model.channels", channels)
        if width is not None:
            check_count("model.width", width)
        check_fraction("model.dropout", dropout)
        check_fraction("model.label_smoothing", label_smoothing)
        self.classes = list(map(str, range(classes) if isinstance(classes, int) else classes))
        self.dropout, self.label_smoothing = dropout, label_smoothing
        inputs = width = width or (64 if large else 16)
        self.conv1 = _convolution(channels, width, *((7, 2) if large else (3, 1)))
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if large else nn.Identity()
        self._stages = []
        for stage, count in enumerate(_LARGE.get(depth, [depth // 6] * 3)):
            layer = nn.Sequential()
            for number in range(count):
                block = Block(inputs, width << stage, 2 if stage and not number else 1, depth == 50)
                layer.append(block)
                inputs = block.outputs
            self._stages.append(f"layer{stage + 1}")
            self.add_module(self._stages[-1], layer)
        self.fc = nn.Linear(inputs, len(self.classes))
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)
        self._picture = (image_size or (224 if large else 32), channels, preprocessing, transform)
        mean, std = ((preprocessing or {}).get(name) for name in ("mean", "std"))
        levels = Preprocessing(mean, std).levels(channels)
        for name, level in zip(("mean", "deviation"), levels, strict=True):
            self.register_buffer(name, torch.tensor(level).view(-1, 1, 1), persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(self._normalised(images))).relu_())
        for stage in self._stages:
            x = getattr(self, stage)(x)
        return self.fc(functional.dropout(x.mean((2, 3)), self.dropout, self.training))

    def _normalised(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=torch.channels_last)
        if x.dtype != torch.uint8:
            return x
        mean, deviation = self.get_buffer("mean"), self.get_buffer("deviation")
        if x.is_cpu:  # spread over a row, since a CPU is slow over an inner axis of three
            mean, deviation = (
                each.expand(1, -1, 1, x.shape[3]).contiguous(memory_format=torch.channels_last)
                for each in (mean, deviation)
            )
        return x.float().sub_(mean).div_(deviation)

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        images, labels = batch
        loss = functional.cross_entropy(
            widened(self(images)), labels, reduction="sum", label_smoothing=self.label_smoothing
        )
        return loss, len(labels)

    def statistics(self, batch: Any) -> Mapping[str, float | Tensor]:
        images, labels = batch
        logits = self(images).float()
        hits = logits.topk(min(5, len(self.classes))).indices == labels[:, None]
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        sums = {"loss": loss, "accuracy": hits[:, 0].sum()}
        return {**sums, "top5": hits.sum()} if len(self.classes) > 5 else sums

    def inputs(self, files: list[str]) -> ImageFiles:
        return ImageFiles(files, *self._picture)

    def predict(self, batch: Any) -> list[dict[str, Any]]:
        return labelled(self(batch[0]), self.classes)


def _check_depth(depth: Any) -> None:
    is_known = isinstance(depth, Integral) and (
        depth in _LARGE or (int(depth) >= 8 and depth % 6 == 2)
    )
    wanted = "18, 34 or 50 for large images, or 6n+2 (8, 14, 20, ...) for small ones"
    require(is_known, "model.depth", depth, wanted)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
