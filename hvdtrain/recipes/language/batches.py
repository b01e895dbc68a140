"""Examples as tokens, and a microbatch of them: padded rows, or joined in one."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class Example:
    """Nothing in one of `sequences` sees another. A token that is trained is held as ~id."""

    number: int
    sequences: list[np.ndarray]
    # Then they are a chosen answer and a rejected one, each after the prompt.
    is_pair: bool = False


def ids_of(sequence: np.ndarray) -> np.ndarray:
    return np.where(sequence < 0, ~sequence, sequence).astype(np.int64)


@dataclass
class TokenBatch:
    """The output at place `scored[i]` of the flattened rows is to predict `targets[i]`.

    `position_ids` is None unless it is packed. `lengths` and `counts` have each sequence's
    number of inputs and of targets.
    """

    input_ids: Tensor
    position_ids: Tensor | None
    scored: Tensor
    targets: Tensor
    lengths: list[int]
    counts: list[int]
    examples: list[Example]


def collate(examples: list[Example], pack: bool) -> TokenBatch:
    sequences = [sequence for example in examples for sequence in example.sequences]
    # The last token is only ever a target.
    lengths = np.array([len(sequence) - 1 for sequence in sequences])
    starts = np.cumsum(lengths) - lengths if pack else np.arange(len(lengths)) * lengths.max()
    positions = np.concatenate([np.arange(length) for length in lengths])
    places = np.repeat(starts, lengths) + positions
    inputs = np.zeros((1, len(places)) if pack else (len(lengths), lengths.max()), np.int64)
    inputs.flat[places] = ids_of(np.concatenate([sequence[:-1] for sequence in sequences]))
    following = np.concatenate([sequence[1:] for sequence in sequences])
    return TokenBatch(
        input_ids=torch.from_numpy(inputs),
        position_ids=torch.from_numpy(positions)[None] if pack else None,
        scored=torch.from_numpy(places[following < 0]),
        targets=torch.from_numpy(ids_of(following[following < 0])),
        lengths=lengths.tolist(),
        counts=[int((sequence[1:] < 0).sum()) for sequence in sequences],
        examples=examples,
    )
