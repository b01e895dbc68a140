"""Which frames of a padded batch are real, and BatchNorm over those alone."""

import numpy as np
import torch
from torch import Tensor, nn

from hvdtrain.data.transfer import sent


class Frames:
    """Made from lengths on the host, so that a GPU is never asked for them."""

    def __init__(self, lengths: list[int], longest: int, device: torch.device) -> None:
        self.lengths, self._longest, self._device = lengths, longest, device
        padding = np.arange(longest) >= np.array(lengths)[:, None]
        self.padding = sent(padding, device)
        self._real = sent(np.flatnonzero(~padding), device)

    def strided(self, stride: int) -> "Frames":
        """Return what a convolution of width 3 with a padding of 1 leaves."""
        lengths = [-(-length // stride) for length in self.lengths]
        return Frames(lengths, -(-self._longest // stride), self._device)

    def normalised(self, norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
        """Apply `norm` to (batch, time, ..., channels). Padding becomes zero."""
        rows = x.flatten(0, 1)
        real = rows.index_select(0, self._real)
        real = norm(real.view(-1, x.shape[-1])).view(real.shape)
        return real.new_zeros(rows.shape).index_copy_(0, self._real, real).view(x.shape)
