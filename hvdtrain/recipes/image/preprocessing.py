"""How decoded pixels become a model's input, alike in training, validation and prediction."""

import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdtrain import UsageError
from hvdtrain.config.targets import locate
from hvdtrain.recipes.settings import check_switch

Levels = float | Sequence[float] | None
# A function or callable object, or its dotted name.
Transform = str | Callable[[Image.Image], Any] | None

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are on a scale of 1. With `as_bytes` it is the model that applies them."""

    mean: Levels = None
    std: Levels = None
    transform: Transform = None
    as_bytes: bool = False

    def __post_init__(self) -> None:
        check_switch("The dataset's as_bytes", self.as_bytes)

    def following(self, training: Mapping[str, Any] | None, keys: str) -> "Preprocessing":
        """Fill what is unset from `training`, a `record`. `keys` is where a transform is set."""
        training = training or {}
        if self.transform is None and (reason := training.get("not_reusable")):
            raise UsageError(
                f"data.train.transform {reason}, so {keys}.transform must say how to prepare "
                "images outside training. Set it to a dotted name or a _target_, or to "
                "'${data.train.transform}'."
            )
        mean, std, transform = (
            training.get(name) if getattr(self, name) is None else getattr(self, name)
            for name in ("mean", "std", "transform")
        )
        return Preprocessing(mean, std, transform, self.as_bytes or "as_bytes" in training)

    def record(self, trial: Callable[[], torch.Tensor]) -> dict[str, Any]:
        """Return a dataset's metadata entry, if any key is set. `trial` treats one image."""
        kept = {name: v for name, v in vars(self).items() if v is not None and v is not False}
        if self.transform is not None:
            if _is_random(trial):
                kept |= {"transform": None, "not_reusable": "is random"}
            elif not isinstance(self.transform, str):
                kept |= {"transform": None, "not_reusable": "is an object and not a dotted name"}
        # One entry: a constructor gets each that it names, and many have a `std` of their own.
        return {"preprocessing": kept} if kept else {}

    def levels(self, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each channel's mean and standard deviation, on a scale of 255."""
        return _level("mean", self.mean, channels), _level("std", self.std, channels)

    def function(self) -> Callable[[Image.Image], Any]:
        function: Any = self.transform
        if isinstance(function, str):
            try:
                function = locate(function, "transform")
            except UsageError as error:
                raise UsageError(str(error).replace("._target_=", "=", 1)) from error
        if isinstance(function, type) or not callable(function):
            raise UsageError(
                f"transform={self.transform} is not a function that takes an image. Name a "
                "function or a callable object, or build a class with transform._target_=..."
            )
        return function


def _level(name: str, given: Levels, channels: int) -> np.ndarray:
    if given is None:
        colour = 255 * np.array(_IMAGENET[name], np.float32)
        return colour if channels == 3 else colour.mean(keepdims=True).repeat(channels)
    values = list(given) if isinstance(given, list | tuple) else [given]
    in_range = all(
        isinstance(value, int | float) and 0 <= value <= 1 and (value or name == "mean")
        for value in values
    )
    if not in_range or len(values) not in (1, channels):
        raise UsageError(
            f"{name}={given} does not suit images with channels={channels}. Give one number, or "
            f"one for each channel, {'from 0' if name == 'mean' else 'above 0 and up'} to 1: "
            "divide values on a scale of 255 by 255."
        )
    return 255 * np.array(values * (channels // len(values)), np.float32)


def _is_random(trial: Callable[[], torch.Tensor]) -> bool:
    def generators() -> bytes:
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    # Two random flips agree half of the time, but they draw. A private generator shows in results.
    before, first = generators(), trial()
    return generators() != before or not all(torch.equal(first, trial()) for _ in range(8))
