"""The 1,797 handwritten digits that ship with scikit-learn (UCI; Alpaydin and Kaynak)."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdtrain import UsageError
from hvdtrain.recipes.image.pixels import Pixels
from hvdtrain.recipes.image.preprocessing import Levels, Preprocessing, Transform
from hvdtrain.recipes.settings import check_choice


class Digits:
    """8x8 grey images. Every fifth is in the `val` split, and the rest in `train`."""

    path_arguments: tuple[str, ...] = ()

    def __init__(
        self,
        split: str = "train",
        mean: Levels = None,
        std: Levels = None,
        transform: Transform = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("The dataset's split", split, ("train", "val"))
        # Read from its file: importing scikit-learn takes a second and 100 MB on every rank.
        package = importlib.util.find_spec("sklearn")
        if not (package and package.origin):
            raise UsageError("data=digits needs scikit-learn. Run: pip install scikit-learn")
        file = Path(package.origin).parent / "datasets/data/digits.csv.gz"
        rows = np.loadtxt(file, delimiter=",", dtype=np.int64)
        rows = rows[(np.arange(len(rows)) % 5 == 0) == (split == "val")]
        self._grey = (rows[:, :-1] * 255 // 16).astype(np.uint8).reshape(-1, 8, 8)
        own = Preprocessing(mean, std, transform).following(preprocessing, "data.val")
        self._preprocessing, self._pixels = own, Pixels(8, 1, **vars(own))
        self._images = self._pixels.normalised(self._grey.reshape(-1, 8, 1)).reshape(-1, 1, 8, 8)
        self._labels = rows[:, -1].tolist()

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self._preprocessing.transform is None:
            return self._images[index], self._labels[index]
        return self._pixels.of(Image.fromarray(self._grey[index])), self._labels[index]

    def metadata(self) -> dict[str, Any]:
        preprocessing = self._preprocessing.record(lambda: self[0][0])
        return {"classes": list("0123456789"), "channels": 1, "image_size": 8, **preprocessing}
