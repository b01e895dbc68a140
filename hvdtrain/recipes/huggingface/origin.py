"""Load pretrained weights, and keep track of where they came from."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from hvdtrain.recipes.huggingface import library


class Origin:
    """Where a model's weights are from, and which of them are still as they were there."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self._options = name, options
        self._loaded: dict[torch.nn.Parameter, torch.Size] = {}

    def load(self, loader: Any, **options: Any) -> Any:
        model, report = library.pretrained(loader, self.name, output_loading_info=True, **options)
        unlike = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
        new = {*report["missing_keys"], *unlike}
        self._loaded = {p: p.shape for name, p in model.named_parameters() if name not in new}
        return model

    def new_parameters(self, model: Any) -> list[str]:
        named = model.named_parameters(remove_duplicate=False)
        return [name for name, p in named if self._loaded.get(p) != p.shape]

    def take_loaded(self, model: Any) -> list[str]:
        """Return the others' names, and let go of the tensors."""
        names = dict(model.named_parameters(remove_duplicate=False)).keys()
        found, self._loaded = sorted(names - set(self.new_parameters(model))), {}
        return found

    @property
    def revision(self) -> str | None:
        """The commit on the hub. A folder has none."""
        if os.path.isdir(self.name):
            return None
        from huggingface_hub import try_to_load_from_cache

        where = {key: self._options.get(key) for key in ("cache_dir", "revision")}
        file = "/".join(filter(None, [self._options.get("subfolder"), "config.json"]))
        found = re.search(
            r"/snapshots/(\w+)/", str(try_to_load_from_cache(self.name, file, **where))
        )
        return found[1] if found else None
