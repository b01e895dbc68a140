"""A model that is mostly communication, and recipes that are hindered on purpose."""

import os
import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import hvdtrain
from hvdtrain.recipes.image import ImageFolder, ResNet
from hvdtrain.recipes.speech import KaldiFolder, TdnnLstm
from hvdtrain.recipes.translation import GNMT, ParallelText


class Mlp(hvdtrain.Task):
    def __init__(self, classes: Sequence[str], image_size: int, channels: int, width: int) -> None:
        super().__init__()
        inputs = image_size**2 * channels
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, len(classes))
        )

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels, reduction="sum"), len(
            labels
        )

    def statistics(self, batch: Any) -> dict[str, Any]:
        right = self.layers(batch[0]).argmax(1) == batch[1]
        return {**super().statistics(batch), "accuracy": right.sum()}


class HalfSpeed:
    """Rank 1 rests for as long as it has worked."""

    _worked_until = 0.0

    def loss(self, batch: Any) -> Any:
        if os.environ.get("OMPI_COMM_WORLD_RANK") == "1" and self._worked_until:
            time.sleep(time.thread_time() - self._worked_until)
        self._worked_until = time.thread_time()
        return super().loss(batch)  # type: ignore[misc]


class SlowDisk:
    """On rank 1, each example takes 6 ms to arrive."""

    def __getitem__(self, index: int) -> Any:
        if os.environ.get("OMPI_COMM_WORLD_RANK") == "1":
            time.sleep(0.006)
        return super().__getitem__(index)  # type: ignore[misc]


class SlowResNet(HalfSpeed, ResNet): ...


class SlowGNMT(HalfSpeed, GNMT): ...


class SlowTdnnLstm(HalfSpeed, TdnnLstm): ...


class SlowImageFolder(SlowDisk, ImageFolder): ...


class SlowParallelText(SlowDisk, ParallelText): ...


class SlowKaldiFolder(SlowDisk, KaldiFolder): ...
