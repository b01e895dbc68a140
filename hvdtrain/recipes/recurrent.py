"""LSTMs over padded batches of the shape (batch, time, width)."""

from typing import Any

import torch
from torch import Tensor, nn


class _LSTM(nn.LSTM):
    """Stays in fp32 under bf16 on a GPU: autocast may give cuDNN fp16, with no loss scale."""

    def forward(self, x: Tensor, state: Any = None) -> Any:  # type: ignore[override]
        mixed = x.is_cuda and torch.is_autocast_enabled("cuda")
        if not (mixed and torch.get_autocast_dtype("cuda") == torch.bfloat16):
            return super().forward(x, state)
        with torch.autocast("cuda", enabled=False):
            return super().forward(x.float(), state)


def lstm(inputs: int, width: int) -> nn.LSTM:
    return _LSTM(inputs, width, batch_first=True)


class TwoWayLSTM(nn.Module):
    """Two LSTMs in place of one on packed sequences, which has no fused CPU kernel."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.forwards, self.backwards = lstm(inputs, width), lstm(inputs, width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        count, length = padding.shape
        steps, lengths = torch.arange(length, device=x.device), (~padding).sum(1, keepdim=True)
        starts = torch.arange(count, device=x.device)[:, None] * length
        order = (starts + torch.where(padding, steps, lengths - 1 - steps)).flatten()

        def mirrored(rows: Tensor) -> Tensor:
            return rows.flatten(0, 1).index_select(0, order).view(count, length, -1)

        return torch.cat([self.forwards(x)[0], mirrored(self.backwards(mirrored(x))[0])], 2)
