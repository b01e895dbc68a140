"""Random data in the shapes that the recipes take, for `hvdtrain selftest`.

The loader seeds the generators for each example, so every rank and device gets the same values.
"""

import os
import random
import string
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hvdtrain.recipes.huggingface import library
from hvdtrain.recipes.speech.batches import padded
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.vocabulary import Units, restored
from hvdtrain.recipes.translation.tokenizer import BOS, EOS


class _MadeUp:
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def _lengths(self, longest: int) -> np.ndarray:
        return np.random.default_rng(0).integers(longest * 4 // 5, longest + 1, self._count)


class Images(_MadeUp):
    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.randint(256, (3, 224, 224), dtype=torch.uint8), index % 1000

    def metadata(self) -> dict[str, Any]:
        return {"classes": 1000, "channels": 3, "image_size": 224}


class Pairs(_MadeUp):
    """Sentences of up to `length` of `words` words, each its own translation."""

    def __init__(self, count: int, words: int, length: int) -> None:
        super().__init__(count)
        self._words, self.sizes = words, self._lengths(length)[:, None].repeat(2, 1)

    def __getitem__(self, index: int) -> Tensor:
        words = torch.randint(self._words, (self.sizes[index, 0] - 2,)) + EOS + 1
        return torch.tensor([BOS, *words, EOS])

    def collate(self, examples: list[Tensor]) -> dict[str, Any]:
        ids = pad_sequence(examples, batch_first=True)
        return {"source": ids, "target": ids, "reference": ["w1 w2"] * len(ids)}

    def metadata(self) -> dict[str, Any]:
        vocabulary = "\n".join(f"w{number}" for number in range(self._words))
        return {"tokenizer": {"vocabulary": vocabulary.encode(), "language": "en"}}


class Utterances(_MadeUp):
    """Up to `seconds` of noise, with as many of the model's `units` as read speech would have."""

    size_unit = "seconds"

    def __init__(self, count: int, seconds: float, units: Mapping[str, Any]) -> None:
        super().__init__(count)
        self._features, chosen = Features(), Units(**units)
        self._frames = self._lengths(round(seconds / self._features.shift))
        self.sizes = self._frames * self._features.shift
        # As many as LibriSpeech has phones.
        letters = list(string.ascii_lowercase)
        letters += [chr(0x4E00 + n) for n in range(58)] if chosen.kind == "lexicon" else []
        if chosen.kind == "pieces":
            self._words, self._words_a_second = letters, 4.0
            pieces = ["<unk>", "<s>", "</s>", *(f"▁{letter}" for letter in letters)]
            pieces += map(str, range(chosen.size - len(pieces)))
            saved = {**asdict(chosen), "entries": "\n".join(pieces).encode(), "upper": False}
            self._vocabulary = restored(saved)
        else:
            self._words = ["".join(letters[n : n + 4]) for n in range(len(letters) - 3)]
            self._words_a_second, self._vocabulary = 2.7, chosen.vocabulary(self._words)

    def __getitem__(self, index: int) -> tuple[Tensor, str, list[str]]:
        words = random.choices(self._words, k=max(1, int(self.sizes[index] * self._words_a_second)))
        return torch.randn(self._frames[index], self._features.bins), str(index), words

    def collate(self, examples: list[tuple[Tensor, str, list[str]]]) -> dict[str, Any]:
        features, ids, transcripts = map(list, zip(*examples, strict=True))
        texts, targets = list(map(" ".join, transcripts)), self._vocabulary.targets(transcripts)
        return {**padded(features), "ids": ids, "texts": texts, "targets": targets}

    def metadata(self) -> dict[str, Any]:
        return {"features": asdict(self._features), "vocabulary": self._vocabulary.saved}


class Tokens(_MadeUp):
    """Rows of tokens, for a tiny GPT-2 that `prepare` writes to `path`."""

    path_arguments: tuple[str, ...] = ("path",)
    _WORDS, _LENGTH = 64, 16

    def __init__(self, count: int, path: str) -> None:
        super().__init__(count)
        self._path = Path(path)

    def prepare(self) -> None:
        if self._path.exists():
            return
        transformers, staging = library.transformers(), f"{self._path}.{os.getpid()}"
        shape = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": self._LENGTH}
        zeros = ("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id")
        config = transformers.GPT2Config(vocab_size=self._WORDS, **shape, **dict.fromkeys(zeros, 0))
        transformers.GPT2LMHeadModel(config).save_pretrained(staging)
        os.rename(staging, self._path)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids = (torch.arange(self._LENGTH) + random.randrange(self._WORDS)) % self._WORDS
        return {"input_ids": ids, "labels": ids}
